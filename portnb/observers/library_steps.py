"""Measures the steps of a loop that a library runs, at the optimizer's global hook."""

from __future__ import annotations

import ast
import sys
import time
from dataclasses import replace
from types import FrameType
from typing import Any

from portnb.facts import library_objects
from portnb.facts.profile import LibrarySteps
from portnb.model import Report, Step
from portnb.observers.base import Observer, RunView
from portnb.observers.loops import FIRST_STEPS, LATER_STEPS
from portnb.observers.sampler import cost_between
from portnb.runtime import instrumentable
from portnb.targets import xla_metrics


class LibraryLoops(Observer):
    def __init__(self, run: RunView):
        super().__init__(run)
        self._record = run.observations.of(LibrarySteps)
        self._hook: Any = None
        self._start, self._began = xla_metrics.read(), time.perf_counter()

    def entering(self, statement: ast.stmt, frame: FrameType) -> None:
        module, program = sys.modules.get("torch.optim.optimizer"), self.run.program
        if module and not self._hook and library_objects.are_used(program):
            self._hook = instrumentable.may_hook_optimizers(
                program
            ) and module.register_optimizer_step_post_hook(self._stepped)

    def _stepped(self, *ignored: Any) -> None:
        reading, now, record = xla_metrics.read(), time.perf_counter(), self._record
        cost, record.count = cost_between(self._start, reading), record.count + 1
        if record.count <= FIRST_STEPS or (cost.compiles and len(record.steps) < FIRST_STEPS + LATER_STEPS):
            fallbacks = sum(cost.fallbacks.values())
            record.steps.append(
                Step(record.count, now - self._began, cost.compiles, cost.executions, fallbacks)
            )
        self._start, self._began = reading, now

    def finish(self) -> None:
        if self._hook:
            self._hook.remove()

    def amend(self, report: Report) -> Report:
        steps = self._record.steps
        is_measured = len(steps) > 1 and any(step.executions for step in steps)
        return replace(report, steps=tuple(steps)) if is_measured and not report.steps else report
