"""Tells the rules of the first call of each faulty kernel, in time for their fix to correct that very call."""

from __future__ import annotations

import ast
import sys
import threading
from collections import Counter
from collections.abc import Mapping
from types import FrameType
from typing import Any

from portnb.facts import stack
from portnb.fixes import kernels
from portnb.live import frames
from portnb.live.kernel_faults import SYNCS
from portnb.live.kernel_watch import KernelWatch
from portnb.live.learning import Learners
from portnb.observers.base import Observer, RunView
from portnb.runtime import instrumentable
from portnb.source import pasting

_EARLY_SYNCS = 16


def _is_pasted(name: str, variables: Mapping[str, Any]) -> bool:
    return pasting.is_pasted_function(pasting.among(variables, name.split()[0]))


class Kernels(Observer):
    def __init__(self, run: RunView):
        super().__init__(run)
        self._watch = run.observations.of(KernelWatch)
        self._waiting = run.triggers("kernel")
        self._triggers = {name: trigger for trigger in self._waiting for name in trigger.kernels}
        self._thread = threading.get_ident()  # a backward pass has another, while this one waits
        self._syncs = Counter[int]()  # by how many weights stood in

    def starting(self) -> None:
        if self._waiting and hasattr(sys.modules.get("torch"), "compiler"):
            self._waiting = []
            names = [
                name
                for name, trigger in self._triggers.items()
                if not trigger.mentioning or self.run.program.mentions(trigger.mentioning)
            ]
            self._watch.start(names, self._heard, self._guard)
        if SYNCS in self._triggers:
            self._watch.hear_syncs(self._values, self._heard, self._guard)

    def _guard(self, kernel: Any) -> Any:
        is_compiled = instrumentable.uses_dynamo(self.run.program)
        return sys.modules["torch"].compiler.disable(kernel) if is_compiled else kernel

    def _values(self) -> list[list[Any]]:
        """No list of the pending tensors is to be had, so the variables and a weight of each optimizer stand in.

        An optimizer is known only from its first step. To meet the syncs before that, the next few go without too.
        """
        if threading.get_ident() != self._thread:
            return []
        values = [*self.run.namespace.values()]
        for frame, _ in self.run.callers(sys._getframe()):
            if frames.is_function(frame) and frame.f_globals is self.run.namespace:
                values += frames.locals_of(frame).values()
        weights = []
        for optimizer in filter(None, (record.optimizer() for record in self.run.observations.of(Learners))):
            for weight in optimizer.param_groups[-1]["params"][-1:]:
                weights += [weight, weight.grad]
        self._syncs[len(weights)] += 1
        if weights and self._syncs[len(weights)] <= _EARLY_SYNCS:
            return [values + weights, values]
        return [values + weights]

    def entering(self, statement: ast.stmt, frame: FrameType) -> None:
        self.starting()
        if (
            (name := kernels.called_by(statement))
            and name in self._triggers
            and _is_pasted(name, frame.f_globals)
        ):
            self._watch.correct(name)

    def _heard(self, name: str, op: str) -> None:
        with self.run.contained(self._triggers[name].rule):
            places = self.run.callers(sys._current_frames()[self._thread])
            if sites := list(stack.sites(places, self.run.compiler, self.run.runtime)):
                self.run.ask(self._triggers[name], kernels.Call(name, op, sites[-1].node, sites[0].statement))

    def finish(self) -> None:
        self._watch.stop()
