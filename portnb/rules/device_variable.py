"""Gives a notebook that has no variable for the device one, where fixes would name the device many times."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from portnb.live import moves
from portnb.model import Undo
from portnb.rules.editor import Editor, Live
from portnb.rules.evidence import Evidence
from portnb.source import flow, scopes, tree
from portnb.source.program import Program
from portnb.targets import xla

_SETTINGS = re.compile(r"spmd|environ|putenv|%env|[%!]pip", re.IGNORECASE)
_STARTS_PROCESSES = re.compile(r"spawn|launch|multiprocessing|lightning|accelerate", re.IGNORECASE)


@dataclass(frozen=True)
class DeviceVariable:
    name: str
    above: ast.stmt  # the top-level statement above which it is assigned


def device_variable(evidence: Evidence, places: Sequence[ast.AST]) -> DeviceVariable | None:
    """A new variable for these places. None if the user has one, or if the device must not start so early."""
    program, edit = evidence.program, Editor(evidence)
    places = [place for place in places if not tree.cell_of(place).path]
    if not places or evidence.options.cores == "all":
        return None
    first = tree.top_statement(min(places, key=program.order))
    if edit.device(first).isidentifier() or _is_too_early(program, first) or not _any_runs(program, places):
        return None
    for name in ("device", "xla_device"):
        hidden = any(scopes.local_bindings(name, place) for place in places)
        if not hidden and name not in (evidence.namespace or {}) and edit.fresh(name, first) == name:
            return DeviceVariable(name, first)
    return None


def _is_too_early(program: Program, first: ast.stmt) -> bool:
    index, start = program.order(first)
    texts = [cell.text for cell in program.cells]
    below = [texts[index][start:], *texts[index + 1 :]]
    return any(map(_SETTINGS.search, below)) or any(map(_STARTS_PROCESSES.search, texts))


def _any_runs(program: Program, places: Sequence[ast.AST]) -> bool:
    """A cell that only defines functions must not start the device."""
    running = flow.runs(program, [s for s in program.statements if not isinstance(s, tree.SCOPES)])
    return not set(places).isdisjoint(running)


class DeviceEditor(Editor):
    """Assigns the variable when it is first asked for the device.

    Of several fixes that assign it, one applies. The others conflict with it, and are found afresh.
    """

    def __init__(self, evidence: Evidence, variable: DeviceVariable | None):
        super().__init__(evidence)
        self._namespace, self._variable, self._is_assigned = evidence.namespace, variable, False

    def device(self, at: ast.AST) -> str:
        if self._variable is None or tree.cell_of(at).path:
            return super().device(at)
        name, above = self._variable.name, self._variable.above
        if not self._is_assigned:
            gap = "\n\n" if isinstance(above, tree.SCOPES) else ""
            self.before(above, f"{name} = {super().device(above)}{gap}")
            self._is_assigned = True
        return name

    def with_variable(self, live: Live | None) -> Live | None:
        """A live action that also sets the variable, if its assignment is in a cell that has already run."""
        variable, namespace = self._variable, self._namespace
        if variable and namespace is not None and self._is_assigned and self.program.has_run(variable.above):
            return partial(_assign, moves.Variable.item(namespace, variable.name), live)
        return live


def _assign(variable: moves.Variable, live: Live | None) -> Undo:
    return moves.together([live() if live else None, variable.set(xla.device())])
