"""Follows every optimizer's steps, for the rule that asks whether the model learned."""

from __future__ import annotations

import ast
import sys
import weakref
from types import FrameType
from typing import Any

from portnb.live.learning import Learners, Learning, WeightCopies
from portnb.observers.base import Observer, RunView
from portnb.runtime import instrumentable

_MOST_OPTIMIZERS = 16  # a search over settings makes one after another


class OptimizerSteps(Observer):
    def __init__(self, run: RunView):
        super().__init__(run)
        self._records: weakref.WeakKeyDictionary[Any, Learning] = weakref.WeakKeyDictionary()
        self._hooks: list[Any] = []

    def entering(self, statement: ast.stmt, frame: FrameType) -> None:
        module = None if self._hooks else sys.modules.get("torch.optim.optimizer")
        if module and instrumentable.may_hook_optimizers(self.run.program):
            self._hooks.append(module.register_optimizer_step_pre_hook(self._before))
            self._hooks.append(module.register_optimizer_step_post_hook(self._after))

    def _before(self, optimizer: Any, *arguments: Any) -> None:
        records = self.run.observations.of(Learners)
        if optimizer not in self._records and len(records) < _MOST_OPTIMIZERS:
            with self.run.contained("not-learning"):
                self._records[optimizer] = Learning(optimizer)
                records.append(self._records[optimizer])
                self.run.observations.of(WeightCopies).take(optimizer)

    def _after(self, optimizer: Any, *arguments: Any) -> None:
        if record := self._records.get(optimizer):
            record.stepped(optimizer)

    def finish(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
