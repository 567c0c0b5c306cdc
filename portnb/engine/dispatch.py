"""Tells a run's observers of what happens, and drops one that crashes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from portnb.engine.rule_runner import RuleRunner
from portnb.observers.autograd_graphs import AutogradGraphs
from portnb.observers.autograd_trail import AutogradTrail
from portnb.observers.base import Observer, RunView
from portnb.observers.breakpoints import RuleBreakpoints
from portnb.observers.failed_sync import FailedSyncRecovery
from portnb.observers.graphs import Graphs
from portnb.observers.indices import Indices
from portnb.observers.kernels import Kernels
from portnb.observers.library_steps import LibraryLoops
from portnb.observers.limits import Limits
from portnb.observers.loops import Loops
from portnb.observers.optimizer_steps import OptimizerSteps
from portnb.observers.pickling import Pickling
from portnb.observers.step_recorder import StepRecorder
from portnb.verify import Verifier

_OBSERVERS: list[type[Observer]] = [
    StepRecorder,  # before a rule can edit the statement that it is told of
    RuleBreakpoints,
    AutogradTrail,
    AutogradGraphs,
    OptimizerSteps,
    Indices,
    Kernels,
    Verifier,
    FailedSyncRecovery,
    Graphs,
    Limits,
    Loops,
    LibraryLoops,
    Pickling,
]


class Dispatcher:
    def __init__(self, run: RunView, rules: RuleRunner):
        self.observers, self._rules = [kind(run) for kind in _OBSERVERS], rules
        self._listeners: dict[str, list[tuple[str, Callable[..., Any]]]] = {}  # by event

    def notify(self, event: str, *arguments: Any) -> bool:
        """Returns whether any of them answered True."""
        answer = False
        if event not in self._listeners:
            interested = (
                o for o in self.observers if getattr(type(o), event) is not getattr(Observer, event)
            )
            self._listeners[event] = [(type(o).__name__, getattr(o, event)) for o in interested]
        for part, listen in self._listeners[event]:
            if not self._rules.has_crashed(part):
                try:  # not `with contained`, which is slow for something that happens at every step
                    answer = bool(listen(*arguments)) or answer
                except Exception as error:
                    self._rules.crashed(part, error)
        return answer

    def close(self) -> None:
        self.observers.clear()
        self._listeners.clear()
