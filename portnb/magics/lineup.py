"""From the order in which cells were run, rerun and edited, to the cells of a notebook."""

from __future__ import annotations

import ast
import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from portnb.magics.history import Entry, History
from portnb.source import scopes, tree
from portnb.source.cell import Cell
from portnb.source.plain import Stripper

_ALIKE = 0.6  # the share of words that an edited cell keeps
_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.ClassDef, *tree.FUNCTIONS)


@dataclass(eq=False)
class Run:
    """One execution, with the cell as it is ported now and without portnb's lines."""

    entry: Entry
    cell: Cell
    written: str  # as the user wrote it
    failed: bool

    @cached_property
    def binds(self) -> set[str]:
        return set(scopes.bound_in(self.cell.tree))

    @cached_property
    def makes(self) -> set[str]:
        """What it binds other than by import, which is the same in whichever cell it is done."""
        bound = scopes.bound_in(self.cell.tree)
        return {name for name, nodes in bound.items() if not isinstance(nodes[-1], ast.alias)}

    @cached_property
    def needs(self) -> dict[str, bool]:
        return needs_of(self.cell.tree.body)


def needs_of(statements: Sequence[ast.stmt]) -> dict[str, bool]:
    """The globals that top-level code takes from other cells, each with whether it is read at once."""
    found: dict[str, bool] = {}
    for statement in statements:
        cell = tree.cell_of(statement)
        bound = scopes.bound_in(cell.tree)
        for node in tree.all_nodes(statement):
            if isinstance(node, ast.Expr) and cell.escaped.get(node.lineno, "").startswith("%"):
                words = re.findall(r"(?<![%.\w])[^\W\d]\w*", cell.escaped[node.lineno])  # `%time train()`
                found = dict.fromkeys((word for word in words if word not in bound), False) | found
            if not isinstance(node, ast.Name) or scopes.local_bindings(node.id, node) is not None:
                continue
            if isinstance(node.ctx, ast.Store) and not isinstance(tree.parent(node), ast.AugAssign):
                continue
            at_once = tree.enclosing(node, (*tree.FUNCTIONS, ast.Lambda)) is None
            own = bound.get(node.id)
            if not own or (at_once and scopes.takes_effect(own[0]) > tree.span(node)[0]):
                found[node.id] = found.get(node.id, False) or at_once
    return found


def runs(history: History) -> list[Run]:
    strip, found = Stripper(), []
    for entry in history.entries:
        cell = history.session.ledger[entry.key]
        text = strip(cell.text).text.rstrip("\r\n")
        if text.strip():
            failed = entry.succeeded is False and not entry.interrupted
            failed = failed or not (cell.parses or entry.succeeded or history.is_python(text))
            plain = Cell(text, entry.count, offset=cell.offset)
            found.append(Run(entry, plain, cell.original.text.strip(), failed))
    return found


def choose(every: Sequence[Run]) -> list[Run]:
    """The latest version of each cell that ran to its end, or that the user interrupted."""
    by_id: dict[object, Run] = {}
    for run in every:
        if not run.failed:
            by_id[run.entry.cell_id or run] = run  # in the place where that cell first ran
    chosen = list(by_id.values())
    for run in reversed(chosen.copy()):
        if not run.entry.cell_id and _is_superseded(run, chosen[chosen.index(run) + 1 :]):
            chosen.remove(run)
    for run in chosen.copy():
        index = chosen.index(run)
        first = next((r for r in chosen[:index] if r.written == run.written and not r.entry.cell_id), None)
        if first and _adds_nothing(run, chosen[chosen.index(first) + 1 : index], chosen[index + 1 :]):
            chosen.remove(run)
    return chosen


def _is_superseded(run: Run, later: Sequence[Run]) -> bool:
    """Without ids: whether the cell ran again, perhaps edited, before any other had used what it made."""
    for other in later:
        if other.written == run.written or _is_edit(run, other):
            return True
        if (run.binds | _acts_on(run)) & other.needs.keys():
            return False
    return False


def _acts_on(run: Run) -> set[str]:
    """The objects that a cell may have changed, as training changes a model."""
    calls = (
        node
        for node in tree.walk(run.cell.tree)
        if isinstance(node, ast.Expr) and tree.method_name(node.value)
    )
    return {root.id for call in calls if (root := tree.root_name(call.value))}


def _is_edit(old: Run, new: Run) -> bool:
    """Two cells that only look alike, such as two steps on one variable, are both kept."""
    remade = bool(old.makes) and old.makes <= new.makes and not any(map(new.needs.get, old.makes))
    return remade and _looks_like(old, new)


def _looks_like(old: Run, new: Run) -> bool:
    before, after = (re.findall(r"\w+|\S", run.written) for run in (old, new))
    return difflib.SequenceMatcher(None, before, after).ratio() >= _ALIKE


def _adds_nothing(again: Run, between: Sequence[Run], later: Sequence[Run]) -> bool:
    """Whether a second run of a cell changes nothing that later cells see, as a fresh model would."""
    if any(again.makes & run.makes for run in between):
        return False
    constant = all(
        isinstance(s, _DEFINITIONS) or (isinstance(s, ast.Assign) and isinstance(s.value, ast.Constant))
        for s in again.cell.tree.body
    )
    seen = any((again.makes | _acts_on(again)) & run.needs.keys() for run in later)
    return (constant and again.cell.parses) or not seen


def never_mended(every: Sequence[Run]) -> list[Run]:
    """The failed runs after which that cell did not run again."""

    def same(old: Run, new: Run) -> bool:
        ids = old.entry.cell_id, new.entry.cell_id
        return ids[0] == ids[1] if all(ids) else _looks_like(old, new)

    return [r for i, r in enumerate(every) if r.failed and not any(same(r, new) for new in every[i + 1 :])]
