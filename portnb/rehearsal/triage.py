"""Tells a cell that fails by itself from one that lacks what an earlier failure, a skip or a cut loop withheld."""

from __future__ import annotations

import ast
import re
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from portnb.rehearsal.plan import CellOutcome
from portnb.source import scopes, tree
from portnb.source.cell import Cell

Kind = Literal["cause", "consequence", "cut", "skipped"]
_OF_TOO_LITTLE = re.compile(
    r"(Index|Key|Value|Assertion|ZeroDivision|Name|FileNotFound)Error|RuntimeError.*(size|shape|empty)"
)
_SCRIPT = re.compile(r"\w\.py\b")
_FILLS = ("append", "extend", "add", "update", "insert", "setdefault")


@dataclass(frozen=True)
class Failure:
    error: str
    kind: Kind = "cause"
    origin: int = 0  # the cell that it follows from


def error_type(error: str) -> str:
    return error.partition(":")[0]


def failures(
    cells: Sequence[str],
    errors: dict[int, str],
    outcomes: Sequence[CellOutcome],
    also_there: Container[str] | None,
) -> dict[int, Failure]:
    """`also_there` has the types of the original's errors, since the cutting breaks both notebooks or neither."""
    found: dict[int, Failure] = {}
    lacking: dict[str, tuple[Kind, int]] = {}  # variables that are not what a full run would make them
    unfinished: list[tuple[str, Kind, int]] = []  # the text of such statements, for the files that they name
    for index, text in enumerate(cells):
        outcome = outcomes[index] if index < len(outcomes) else CellOutcome()
        error = errors.get(index, "")
        for statement in Cell(text).tree.body:
            lines = range(statement.lineno, (statement.end_lineno or 0) + 1)
            written = "\n".join(text.splitlines()[lines[0] - 1 : lines[-1]])  # with its `!` lines
            reasons = [lacking[name] for name in sorted(_inputs(statement)) if name in lacking]
            if error and index not in found and outcome.failed_at <= lines[-1]:
                reasons += _named_by(error, lacking, unfinished)
                reasons += [("cut", index)] * any(line in lines for line in outcome.cuts)
                found[index] = _judge(error, reasons, index, also_there)
            state: tuple[Kind, int] | None = next((reason for reason in reasons if reason[0] == "cut"), None)
            if failure := found.get(index):
                state = ("consequence", index) if failure.kind == "cause" else (failure.kind, failure.origin)
            elif any(skipped in written for skipped in outcome.skipped):
                state = "skipped", index
            elif any(line in lines for line in outcome.cuts):
                state = "cut", index
            for name in tree.names_written(statement):
                lacking.pop(name, None)
            if state:
                lacking |= dict.fromkeys(_outputs(statement), state)
                unfinished.append((written, *state))
        if error:
            found.setdefault(index, Failure(error))
    return found


def _judge(
    error: str, reasons: list[tuple[Kind, int]], index: int, also_there: Container[str] | None
) -> Failure:
    if error_type(error) == "Skipped":
        return Failure(error, "skipped", index)
    is_shared = also_there is None or error_type(error) in also_there
    for kind, origin in sorted(reasons):
        if kind == "consequence" or (is_shared and _OF_TOO_LITTLE.match(error)):
            return Failure(error, kind, origin)
    return Failure(error)


def _named_by(
    error: str, lacking: dict[str, tuple[Kind, int]], unfinished: list[tuple[str, Kind, int]]
) -> Iterable[tuple[Kind, int]]:
    """The variable or the file that an error says is missing."""
    for name in re.findall(r"'([^']+)'", error):
        if error.startswith("NameError") and name in lacking:
            yield lacking[name]
        if error.startswith("FileNotFoundError") and (
            stem := re.search(r"[^\W\d]+", name.rpartition("/")[2])
        ):
            for text, kind, origin in unfinished:
                if stem[0] in text or (kind == "skipped" and _SCRIPT.search(text)):  # that may write any file
                    yield kind, origin


def _inputs(statement: ast.stmt) -> set[str]:
    own = tree.names_written(statement) if tree.blocks(statement) else set()
    return tree.names_read(statement) - own


def _outputs(statement: ast.stmt) -> set[str]:
    filled = (
        tree.root_name(tree.receiver(node) if isinstance(node, ast.Call) else node)
        for node in tree.walk(statement)
        if isinstance(getattr(node, "ctx", None), ast.Store) or tree.method_name(node) in _FILLS
    )
    named = (n for n in tree.walk(statement) if isinstance(n, ast.alias))
    defined = {statement.name} if isinstance(statement, (*tree.FUNCTIONS, ast.ClassDef)) else set()
    return {
        *tree.names_written(statement),
        *map(scopes.bound_name, named),
        *defined,
        *(n.id for n in filled if n),
    }
