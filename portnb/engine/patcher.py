"""Puts an accepted fix into effect: in the ledger, in live functions, and in live objects."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass, field

from portnb.engine import helper_imports
from portnb.model import Fix, Undo
from portnb.runtime import instrumentable
from portnb.runtime.functions import Functions, module_of
from portnb.source import pasting, tree
from portnb.source.cell import Cell
from portnb.source.ledger import Change


@dataclass
class Patcher:
    """Keeps what one run changed, so that it can be taken back."""

    functions: Functions
    note: Callable[[str], None]
    changes: list[Change] = field(default_factory=list)
    undos: list[Undo] = field(default_factory=list)

    def apply(self, fix: Fix, changes: list[Change], waits_for: int | None = None) -> None:
        """`waits_for` is the key of a cell that has not started, and so will run its own new imports."""
        compiler = self.functions.compiler
        for _, new in changes:
            module = module_of(new, compiler.host.namespace)
            codes = [need.code for need in fix.needs if need.cell == new.key]
            wanted = {ast.dump(Cell(code).tree.body[0]) for code in codes}
            needed: list[ast.stmt] = (
                [s for s in new.tree.body if isinstance(s, _NEEDS) and ast.dump(s) in wanted]
                if wanted
                else []
            )
            if needed and module is not None and (new.key != waits_for or fix.live):
                for statement in filter(pasting.is_pasted, needed):  # the cell's own imports may not have run
                    exec("\n".join(pasting.imports_of(tree.text(statement).replace("\r", ""))), module)
                exec(compiler.plain(needed, new), module)
        # The live action goes first. If it fails, the source is as it was and the error is still the user's.
        with instrumentable.unrecorded():
            if fix.live and (undo := fix.live()):
                self.undos.append(undo)
        for old, new in changes:
            compiler.ledger.commit(new)
            self.changes.append((old, new))
            if new.path:
                helper_imports.install(compiler)
            for name in self.functions.update(old, new):
                self.note(
                    f"`{name}` was made by another function, and takes its fix when that is next called."
                )

    def undo(self) -> None:
        ledger = self.functions.compiler.ledger
        for key, first in {old.key: old for old, _ in reversed(self.changes)}.items():
            latest = ledger[key]
            ledger.commit(first)
            self.functions.update(latest, first)
        while self.undos:
            self.undos.pop()()
        self.changes.clear()


_NEEDS = (ast.Import, ast.ImportFrom, ast.ClassDef, *tree.FUNCTIONS)
