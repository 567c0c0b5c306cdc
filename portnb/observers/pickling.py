"""Gives functions their plain code while a statement pickles by value, so that the file holds only that."""

from __future__ import annotations

import ast
from types import FrameType

from portnb.observers.base import Observer
from portnb.source import tree

_PICKLERS = ("cloudpickle", "dill", "marshal")


class Pickling(Observer):
    def entering(self, statement: ast.stmt, frame: FrameType) -> bool:
        if pickles := statement in self._statements():
            self.run.functions.suspend()
        return pickles

    def leaving(self, statement: ast.stmt, frame: FrameType) -> None:
        if statement in self._statements():
            self.run.functions.resume()

    def _statements(self) -> set[ast.stmt]:
        program = self.run.program
        if "pickling" not in program.cache:
            writers = (f"{module}.{name}" for module in _PICKLERS for name in ("dump", "dumps"))
            given = (n for n in program.references(*_PICKLERS) if isinstance(tree.parent(n), ast.keyword))
            nodes = [*program.calls(*writers), *program.methods("dump_session", "dump_module"), *given]
            found = map(tree.statement_of, nodes)
            program.cache["pickling"] = {statement for statement in found if not tree.blocks(statement)}
        return program.cache["pickling"]
