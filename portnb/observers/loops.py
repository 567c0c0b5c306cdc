"""Measures each iteration of the user's loops, and shows the slow ones to the rules while they run."""

from __future__ import annotations

import ast
import time
from collections import deque
from dataclasses import dataclass, field, replace
from types import FrameType

from portnb.facts import placement
from portnb.facts.evidence import Evidence
from portnb.facts.profile import LONG_GRAPH, WARM_UP, Cost, Profile
from portnb.live import frames, objects
from portnb.model import Finding, Fix, Report, Step
from portnb.observers.base import Observer, RunView
from portnb.observers.sampler import Sampler, cost_between, value_of
from portnb.runtime.alignment import Successor
from portnb.source import tree
from portnb.targets import xla_metrics
from portnb.targets.xla_metrics import Reading

MOST_SAMPLES = 20  # of one loop, between two fixes
MOST_STEADY_SAMPLES = 3  # of those, in iterations that follow no compile
MOST_JUDGED = 40  # times that a loop is shown to the rules with no new sample
IDLE_ITERATIONS = 8  # without any XLA work, after which a loop is no longer watched
FIRST_STEPS, LATER_STEPS = 200, 100  # kept for the report: the first, and the latest that compiled
_LIBRARY_STEPS = ("training_step", "compute_loss")
SETTLED, STRIDE = 8, 32  # after so many iterations alike, the counters are read once in so many


@dataclass(eq=False)
class _Loop:
    profile: Profile
    start: Reading | None = None  # of the iteration that is running
    began: float = 0.0
    holds_steps: bool = False  # that iteration ran a whole loop of steps, which is measured by itself
    wants_sample: bool = False
    unsettled: bool = False  # several recent iterations compiled, so the next may too
    samples: int = 0
    judged: int = 0
    idle: int = 0  # iterations in a row in which nothing ran on the device
    watched: bool = True
    count: int = 0
    executions: int = 0
    fixed: bool = False
    found: bool = False
    first: list[Step] = field(default_factory=list)
    later: deque[Step] = field(default_factory=lambda: deque(maxlen=LATER_STEPS))
    usual: Cost | None = None  # of each iteration, once the loop has settled
    may_skip: bool = False  # the runtime asks `skips`
    skipped: int = 0  # iterations since the last reading

    def skips(self) -> bool:
        """Whether the iteration that has just ended passes without a reading. One that compiled never does."""
        if self.usual is None or self.start is None or self.skipped >= STRIDE - 1:
            return False
        if xla_metrics.compiles() != self.start.compiles:
            return False
        self.skipped, self.began = self.skipped + 1, time.perf_counter()
        return True

    def settled_cost(self) -> Cost | None:
        """Every step that the report plots is measured, so a loop settles only after those."""
        if len(self.first) < FIRST_STEPS or len(self.profile.recent) < SETTLED:
            return None
        *others, latest = list(self.profile.recent)[-SETTLED:]
        healthy = latest.executions and not (latest.compiles or latest.fallbacks or self.wants_sample)
        return latest if healthy and all(cost == latest for cost in others) else None


def _only_yields(loop: ast.stmt) -> bool:
    """An iteration of a generator's loop spans an iteration of the loop that it feeds, which is the one to measure."""
    nodes = list(tree.walk(loop))
    return any(isinstance(n, (ast.Yield, ast.YieldFrom)) for n in nodes) and not any(
        tree.method_name(node) in ("backward", "sync", "mark_step") for node in nodes
    )


class Loops(Observer):
    """A healthy iteration costs one reading of the counters. Only an iteration after a suspect one is sampled."""

    def __init__(self, run: RunView):
        super().__init__(run)
        self._enabled = bool(run.triggers("loop"))
        self._loops: dict[ast.stmt, _Loop] = {}
        self._running: list[_Loop] = []  # outermost first
        self._sampled: tuple[_Loop, Sampler] | None = None
        self._judged: tuple[_Loop, Profile] | None = None

    def entering(self, statement: ast.stmt, frame: FrameType) -> bool:
        step = self._step_begun_by(statement)
        goes_on = step is not None and self.on_iteration(step, frame)
        if self._sampled:
            self._sampled[1].entering(statement, frame)
        if not (self._enabled and isinstance(statement, tree.LOOPS)):
            return goes_on
        loop = self._loop(statement)
        self._abandon(loop)
        return loop.watched or goes_on

    def _step_begun_by(self, statement: ast.stmt) -> ast.stmt | None:
        """A method that a library's loop calls once in each step stands for that loop."""
        method = tree.parent(statement)
        if not (isinstance(method, ast.FunctionDef) and method.name in _LIBRARY_STEPS):
            return None
        is_first = statement is method.body[min(ast.get_docstring(method) is not None, len(method.body) - 1)]
        return method if is_first and placement.is_managed(self.run.program, method) else None

    def leaving(self, statement: ast.stmt, frame: FrameType) -> bool:
        if self._sampled:
            self._sampled[1].leaving(statement, frame)
        if (loop := self._loops.get(statement)) and loop.start:
            self._end_iteration(loop, xla_metrics.read(), last=frame)
            self._abandon(loop)
        return False

    def on_iteration(self, loop: ast.stmt, frame: FrameType) -> bool:
        if not self._enabled or not (state := self._loop(loop)).watched:
            return False
        reading = xla_metrics.read()
        if state.start is None:
            self._running.append(state)
        elif self._end_iteration(state, reading):
            reading = xla_metrics.read()
        if not state.watched:
            self._abandon(state)
            return False
        if state.wants_sample and not self._sampled:
            state.samples += 1
            compiled = state.unsettled or state.profile.recent[-1].compiles > 0
            hashes = compiled and state.profile.iterations >= WARM_UP
            self._sampled = state, Sampler(state.profile.loop, frame, reading, hashes)
            self.run.arm()
        state.usual, state.skipped = None if self._sampled else state.settled_cost(), 0
        if state.usual and not state.may_skip:
            state.may_skip = True
            for slot in self.run.runtime.slots:
                slot.skips = state.skips if slot.now.own is loop else slot.skips
        state.start, state.holds_steps, state.began = reading, False, time.perf_counter()
        return True

    def _loop(self, statement: ast.stmt) -> _Loop:
        if (loop := self._loops.get(statement)) is None:
            loop = self._loops[statement] = _Loop(Profile(statement), watched=not _only_yields(statement))
        return loop

    def _abandon(self, loop: _Loop) -> None:
        """Forget the open iteration of a loop and of those inside it, which `return` ends unannounced."""
        while loop in self._running:
            inner = self._running.pop()
            inner.start, inner.profile.pending_iterations = None, 0
            if self._sampled and self._sampled[0] is inner:
                self._sampled = None

    def _end_iteration(self, loop: _Loop, reading: Reading, last: FrameType | None = None) -> bool:
        """Returns whether the rules were consulted. `last` is the loop's frame, after its last iteration."""
        assert loop.start is not None
        seconds, cost, profile = (
            time.perf_counter() - loop.began,
            cost_between(loop.start, reading),
            loop.profile,
        )
        if loop.usual and loop.skipped:
            cost = self._record_skipped(loop, loop.usual, cost)
        if self._running[-1] is not loop:
            self._abandon(self._running[self._running.index(loop) + 1])
        sample = None
        if self._sampled and self._sampled[0] is loop:
            sample, self._sampled = self._sampled[1].close(cost), None
        if cost.syncs:
            for outer in self._running[:-1]:
                outer.holds_steps = True
        loop.idle = 0 if cost.executions or cost.syncs or cost.fallbacks else loop.idle + 1
        loop.watched = loop.idle < (2 * LONG_GRAPH if cost.tensors else IDLE_ITERATIONS)
        if loop.holds_steps or not (cost.tensors or cost.executions):
            loop.wants_sample = False
            return False
        self._record(loop, cost, seconds)
        if cost.compiles or loop.unsettled:
            loop.unsettled = sum(past.compiles > 0 for past in profile.settled) > 1
        wasteful = bool(cost.fallbacks) or cost.executions > cost.syncs > 0
        limit = MOST_SAMPLES if cost.compiles or loop.unsettled else MOST_STEADY_SAMPLES if wasteful else 0
        loop.wants_sample = loop.samples < limit
        if sample:
            profile.samples.append(sample)
        if last and cost.compiles:
            self._note_last_batch(profile, last)
        recompiled = (
            cost.compiles and profile.iterations > WARM_UP and (sample or last or loop.judged < MOST_JUDGED)
        )
        if (
            recompiled
            or (sample and (wasteful or loop.unsettled))
            or profile.pending_iterations == LONG_GRAPH
        ):
            self._judge(loop, ended=last is not None)
            return True
        return False

    def _record_skipped(self, loop: _Loop, usual: Cost, total: Cost) -> Cost:
        """They count as usual ones. Returns what is left of the total for the iteration after them."""
        for _ in range(loop.skipped):
            self._record(loop, usual, 0.0)
        counted = ("executions", "syncs", "tensors")
        rest = {name: max(0, getattr(total, name) - loop.skipped * getattr(usual, name)) for name in counted}
        return Cost(total.compiles, **rest, fallbacks=total.fallbacks)

    @staticmethod
    def _record(loop: _Loop, cost: Cost, seconds: float) -> None:
        profile = loop.profile
        profile.iterations += 1
        profile.recent.append(cost)
        profile.pending_iterations = profile.pending_iterations + 1 if loop.idle else 0
        loop.count += 1
        loop.executions += cost.executions
        if len(loop.first) < FIRST_STEPS or cost.compiles:
            fallbacks = sum(cost.fallbacks.values())
            step = Step(loop.count, seconds, cost.compiles, cost.executions, fallbacks, loop.fixed)
            (loop.first if len(loop.first) < FIRST_STEPS else loop.later).append(step)

    @staticmethod
    def _note_last_batch(profile: Profile, frame: FrameType) -> None:
        if isinstance(profile.loop, ast.For):
            batch = value_of(profile.loop.target, frames.variables(frame))
            if tensors := [tensor for tensor in objects.tensors_in(batch) if not tensor.is_nested]:
                profile.last_batches = [*profile.last_batches[-7:], tuple(tensors[0].shape)]

    def _judge(self, loop: _Loop, ended: bool) -> None:
        loop.profile.ended, self._judged = ended, (loop, loop.profile)
        loop.judged += 1
        try:
            self.run.consult("loop", loop.profile)
        finally:
            self._judged = None

    def found(self, finding: Finding, evidence: Evidence) -> None:
        if self._judged:
            loop, profile = self._judged
            loop.found = True
            profile.explained.add(finding.rule)

    def edited(self, successors: dict[ast.stmt, Successor], fix: Fix) -> None:
        """What was measured describes the old code, so each loop starts afresh."""
        self._sampled, loops, self._loops = None, self._loops, {}
        for statement, loop in loops.items():
            now = (successors[statement].own if statement in successors else None) or statement
            self._loops[now] = loop
            loop.profile, loop.samples, loop.wants_sample = Profile(now), 0, False
            if loop.usual and loop.skipped:  # the open reading spans several iterations
                loop.start = loop.start and xla_metrics.read()
            loop.usual, loop.may_skip = None, False
            if loop in self._running:
                loop.fixed, loop.idle, loop.watched = loop.count > 0, 0, True

    def finish(self) -> None:
        """A loop that was interrupted, or left by `return`, is judged by the iterations that it finished."""
        running, self._running, self._sampled = self._running, [], None
        for loop in running:
            if loop.profile.samples and loop.profile.recent[-1].compiles and not loop.profile.explained:
                self._judge(loop, ended=True)

    def amend(self, report: Report) -> Report:
        measured = [
            loop for loop in self._loops.values() if loop.count > 1 and (loop.executions or loop.found)
        ]
        if not measured:
            return report
        main = max(measured, key=lambda loop: (loop.found, loop.executions))
        return replace(report, steps=(*main.first, *main.later))
