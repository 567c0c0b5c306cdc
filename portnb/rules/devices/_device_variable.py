"""Gives a notebook that names no device one variable for it."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence

from portnb.live.moves import Variable
from portnb.model import Undo
from portnb.rules import Editor, Evidence
from portnb.source import tree
from portnb.targets import xla

_BEFORE_THE_DEVICE = re.compile(r"spmd|environ|putenv|%env|%pip|!pip|spawn|launch|fork", re.IGNORECASE)


class DeviceEditor(Editor):
    """Writes `device = torch_xla.device()` above the first of `places`, and `device` from there on.

    It does not if the user has such a variable, or if code below may have to run before the device starts.
    """

    def __init__(self, evidence: Evidence, places: Sequence[ast.AST]):
        super().__init__(evidence)
        self._namespace, self._variable = evidence.namespace, ""
        self.missed_its_turn = False  # the assignment stands in a cell that has already run
        places = [place for place in places if not tree.cell_of(place).path]
        if not places or evidence.options.cores == "all":
            return
        first = tree.top_statement(min(places, key=self.program.order))
        if Editor(evidence).device(first).isidentifier() or self._is_too_early(first):
            return
        for name in ("device", "xla_device"):
            if name not in (self._namespace or {}) and all(self.fresh(name, at) == name for at in places):
                self.before(first, f"{name} = {super().device(first)}")
                self._variable, self.missed_its_turn = name, self.program.has_run(first)
                return

    def _is_too_early(self, first: ast.stmt) -> bool:
        index, start = self.program.order(first)
        below = [tree.cell_of(first).text[start:], *(cell.text for cell in self.program.cells[index + 1 :])]
        return any(map(_BEFORE_THE_DEVICE.search, below))

    def device(self, at: ast.AST) -> str:
        return self._variable if self._variable and not tree.cell_of(at).path else super().device(at)

    def catch_up(self) -> Undo | None:
        """Set the variable in the kernel, if its assignment will not run."""
        if not self.missed_its_turn or self._namespace is None:
            return None
        return Variable.item(self._namespace, self._variable).set(xla.device())
