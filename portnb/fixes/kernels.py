"""Puts a pasted kernel in the place of one of XLA's. It then serves every caller: a subclass, a library, a script."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from functools import partial

from portnb.facts.evidence import Evidence
from portnb.fixes.editor import Editor
from portnb.live.kernel_faults import FAULTS, SYNCS, call_of
from portnb.live.kernel_watch import KernelWatch
from portnb.model import Fix
from portnb.source import pasting, tree
from portnb.source.cell import Cell
from portnb.source.program import Program

_BY_LINE = {call_of(name): name for name in (*FAULTS, SYNCS)}


@dataclass(frozen=True)
class Call:
    """A call of a faulty kernel, which has not run yet."""

    kernel: str  # the recipe that corrects it
    op: str
    node: ast.AST  # the innermost of the user's code that leads to it
    statement: ast.stmt  # and the cell's own


def is_written(program: Program, kernel: str) -> bool:
    """An earlier cell's call does not count: that text may not be in the notebook any more."""
    calls = program.nodes(ast.Call) if kernel in program.cell.text else []
    return any(pasting.name_called(call) == kernel and not program.has_run(call) for call in calls)


def written_in(program: Program, cell: Cell) -> list[str]:
    """The recipes that a cell calls. A function of the user's may have the same name."""
    found = []
    for line in cell.tree.body:
        if name := called_by(line):
            bindings = program.bindings(tree.text(line).partition("(")[0], line)
            found += [name] if bindings and all(map(pasting.is_pasted, bindings)) else []
    return found


def called_by(statement: ast.stmt) -> str | None:
    """The recipe of a line that `write` has added."""
    line = tree.text(statement).replace("'", '"') if isinstance(statement, ast.Expr) else ""
    return _BY_LINE.get(pasting.as_written(line))


def write(edit: Editor, names: list[str], above: ast.stmt) -> None:
    for name in names:
        recipe = name.split()[0]
        edit.before(above, call_of(name).replace(recipe, edit.recipe(f"kernels.{recipe}", above)))


def register(
    evidence: Evidence,
    names: list[str],
    use: ast.AST,
    redo: bool = False,
    summary: str = "Compute what the CPU computes.",
) -> Fix:
    """Call these recipes above the cell's statement that holds `use`."""
    write(edit := Editor(evidence), names, tree.top_statement(use))
    live = partial(evidence.observations.of(KernelWatch).correct, *names) if evidence.ran else None
    return edit.fix(summary, live=live, redo=redo)
