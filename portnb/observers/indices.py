"""Has every lookup on XLA checked, for the rule on indices that are out of range."""

from __future__ import annotations

import ast
import inspect
import sys
from types import FrameType
from typing import Any

from portnb.facts import placement
from portnb.facts.evidence import Evidence
from portnb.live.index_bounds import IndexBounds
from portnb.observers.base import Observer, RunView
from portnb.runtime import instrumentable
from portnb.targets import xla

_RULE = "index-out-of-range"


class Indices(Observer):
    def __init__(self, run: RunView):
        super().__init__(run)
        self._bounds = run.observations.of(IndexBounds)
        self._triggers = [trigger for trigger in run.triggers("end") if trigger.rule == _RULE]
        self._started = False
        self._nodes: dict[Any, ast.AST | None] = {}

    def entering(self, statement: ast.stmt, frame: FrameType) -> None:
        if self._started or not (self._triggers and "torch_xla" in sys.modules):
            return
        if xla.started() or placement.uses_xla(self.run.evidence()):
            self._started = True
            if not instrumentable.uses_dynamo(self.run.program):  # its graphs are traced on dummy values
                self._bounds.start(self._place, self._crashed)

    def _place(self) -> ast.AST | None:
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            key = frame.f_code, frame.f_lasti
            if key not in self._nodes:
                self._nodes[key] = self.run.compiler.node_at(frame, frame.f_lasti)
            if node := self._nodes[key]:
                return node
        return None

    def _crashed(self, error: Exception) -> None:
        with self.run.contained(_RULE):
            raise error

    def failing(self, evidence: Evidence) -> None:
        self._bounds.let_go()

    def ended_by(self, evidence: Evidence) -> None:
        self.finish()

    def finish(self) -> None:
        if self._bounds.is_watching:  # the cell stopped early, and what it did run still counts
            self._bounds.finish(compute=False)
            for trigger in self._triggers:
                self.run.ask(trigger)
