"""Makes a line-up of cells run from the top.

A cell may rely on a run that is not in the line-up: the import that a fix added to its first version, or the
model that a cell built before it failed. Those statements come back, in a cell of their own.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence

from portnb.magics.lineup import Run, needs_of
from portnb.source import edits, overrides, scopes, tree
from portnb.source.helpers import Helpers

_NAMES_XLA = re.compile(r"""["']xla["':]""")  # such a device exists only once torch_xla is imported


def complete(chosen: Sequence[Run], every: Sequence[Run], helpers: Helpers) -> list[str]:
    """The sources of the notebook's cells."""
    supply = _Supply(chosen, every, helpers)
    while supply.waiting:
        supply.place(supply.waiting[0])
    return supply.sources


class _Supply:
    def __init__(self, chosen: Sequence[Run], every: Sequence[Run], helpers: Helpers):
        self.every, self.helpers = every, helpers
        self.waiting = list(chosen)
        self.sources: list[str] = []
        self._left_out = set(every) - set(chosen)
        self._bound: set[str] = set()
        self._edited_modules: set[str] = set()

    def place(self, run: Run) -> None:
        self.waiting.remove(run)
        borrowed: list[ast.stmt] = []
        needs = dict(run.needs)
        if _NAMES_XLA.search(run.cell.text) and "torch_xla" not in run.binds:
            needs["torch_xla"] = True
        self._meet(needs, run, borrowed)
        self._borrow(self._helper_edits(run), run, borrowed)
        if borrowed:
            borrowed.sort(key=lambda statement: (tree.cell_of(statement).count, tree.span(statement)))
            places = ", ".join(dict.fromkeys(edits.label(tree.cell_of(statement)) for statement in borrowed))
            lines = [f"# What the next cell needs from {places}.", *map(tree.text, borrowed)]
            self.sources.append("\n".join(lines))
        self.sources.append(run.cell.text)
        self._bound |= run.binds

    def _meet(self, needs: dict[str, bool], run: Run, borrowed: list[ast.stmt]) -> None:
        for name, at_once in needs.items():
            if name in self._bound:
                continue
            earlier = [r for r in self.every if r.entry.count < run.entry.count and _making(name, r)]
            later = [r for r in self.every if r in self._left_out and r is not run and _making(name, r)]
            below = next((r for r in self.waiting if name in r.binds), None)
            origin = earlier[-1] if earlier else later[-1] if later and not at_once else None
            if origin and name not in origin.makes:  # an import
                self._borrow(_making(name, origin), run, borrowed)
            elif below and at_once and origin:
                self.place(below)
            elif origin in self._left_out and origin and not below:
                self._borrow(_making(name, origin), run, borrowed)

    def _borrow(self, statements: list[ast.stmt], run: Run, borrowed: list[ast.stmt]) -> None:
        fresh = [statement for statement in statements if statement not in borrowed]
        borrowed += fresh
        for statement in fresh:
            needs = needs_of([statement])
            # What the statement took from those above it in its own cell.
            cell, start = tree.cell_of(statement), tree.span(statement)[0]
            origin = next(r for r in self.every if r.cell is cell)
            for name in tree.names_read(statement) & origin.binds - self._bound:
                above = [s for s in _making(name, origin) if tree.span(s)[0] < start]
                self._borrow(above, run, borrowed)
            self._meet(needs, origin, borrowed)
            self._bound |= {name for name in origin.binds if _binds(statement, name)}

    def _helper_edits(self, run: Run) -> list[ast.stmt]:
        """The calls that import a helper file with its fixes, where this cell is the first to import it."""
        self._edited_modules.update(overrides.calls_in(run.cell))
        calls = {m: call for r in self.every for m, (call, _) in overrides.calls_in(r.cell).items()}
        if not calls.keys() - self._edited_modules:
            return []
        imported = {m for statement in run.cell.tree.body for m in self.helpers.imported_by(statement)}
        missing = sorted(imported & calls.keys() - self._edited_modules)
        self._edited_modules.update(missing)
        return [calls[module] for module in missing]


def _binds(statement: ast.stmt, name: str) -> bool:
    bindings = scopes.bound_in(tree.cell_of(statement).tree).get(name, ())
    return any(tree.top_statement(binding) is statement for binding in bindings)


def _making(name: str, run: Run) -> list[ast.stmt]:
    """The statements of a run that bound a name or changed its object, as far as the run got."""
    if name not in run.binds:
        return []
    body, line = run.cell.tree.body, run.entry.failed_at
    if run.failed and line is None:
        return [s for s in body if _binds(s, name) and not isinstance(s, (ast.For, ast.While))][:1]
    done = [s for s in body if not run.failed or (s.end_lineno or 0) < (line or 0)]
    if not any(_binds(statement, name) for statement in done):
        return []
    return [s for s in done if _binds(s, name) or (name in run.makes and _changes(s, name))]


def _changes(statement: ast.stmt, name: str) -> bool:
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    if isinstance(statement, ast.Expr) and tree.method_name(statement.value):
        targets = [statement.value]
    return any((root := tree.root_name(target)) and root.id == name for target in targets)
