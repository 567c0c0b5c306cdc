"""Gives a before/after graph to the findings that come without one.

Nothing is recorded until a rule has found something. Then one step is: the cell's first for a finding made
before the run, and the one under way for a finding made during it. The exception is a loop whose first steps
run their graph early or keep compiling: one of its steps is recorded at once, to have a "before" for the
finding that is about to come.
"""

from __future__ import annotations

import ast
import sys
from dataclasses import dataclass, field, replace
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

from portnb.facts import stack, training
from portnb.facts.evidence import Evidence
from portnb.live.op_graph import OpRecorder
from portnb.model import Finding, Fix, Graph, Report
from portnb.observers import graph_sides
from portnb.observers.base import Observer
from portnb.rules import registry
from portnb.runtime.slots import Runtime
from portnb.source import flow, tree
from portnb.targets import xla

_FAMILIES = ("devices", "sparse", "speed")  # their faults show in the ops; for the others, only errors do
_MOST_TAKES = 6
_ITERATIONS_WATCHED = 4
# These read or replace the dispatcher's modes, or run the code in other processes.
_SENSITIVE = {
    "compile",
    "trace",
    "trace_module",
    "script",
    "export",
    "add_graph",
    "make_fx",
    "scan",
    "FlopCounterMode",
}
_SENSITIVE |= {"profile", "vmap", "jacrev", "jacfwd", "hessian", "spawn", "launch"}
_HARMLESS = ("re.compile", "torch.trace", "numpy.trace")


@dataclass(eq=False)
class _Take:
    """One stretch of recording. It ends when the code around its start comes round again."""

    recorder: OpRecorder
    frames: set[int]
    top: int  # the line of the top-level statement that it began in
    loop: graph_sides.Line | None = None
    seen: set[ast.stmt] = field(default_factory=set)


@dataclass
class _Subject:
    """What is known for one finding."""

    line: graph_sides.Line
    failure: Graph | None = None
    before: tuple[Graph, ...] = ()  # from an earlier run of the cell
    take: _Take | None = None
    start: int = 0  # how many of its take's nodes came before its fix
    ran_before: bool = False  # it was found while the cell ran
    earlier: _Take | None = None  # a whole step from before it was found


class Graphs(Observer):
    def __init__(self, run: Any):
        super().__init__(run)
        self._subjects: dict[Any, _Subject] = {}  # by `Finding.key`
        self._waiting: list[_Subject] = []  # for the first step
        self._current: list[_Subject] = []  # for the step under way
        self._frames: set[int] = set()
        self._top = 0
        self._iterations: dict[ast.stmt, list[tuple[int, ...]]] = {}  # XLA's counters as each iteration began
        self._takes: list[_Take] = []
        self._take: _Take | None = None
        self._nodes: dict[tuple[CodeType, int], ast.AST | None] = {}

    def found(self, finding: Finding, evidence: Evidence) -> None:
        rule = registry.all_rules().get(finding.rule)
        shows = evidence.error is not None or (finding.fix and rule and rule.family in _FAMILIES)
        # An offer that has been accepted brings the "before" of the run that made it.
        offered = (
            finding.graphs if finding.graphs and finding.graphs.after_note == graph_sides.OFFERED else None
        )
        shows = bool(offered) or (shows and not finding.graphs)
        if finding.key in self._subjects or not shows or self.run.options.target != "xla":
            return
        subject = self._subjects[finding.key] = _Subject((finding.unit, finding.line or 0))
        subject.before = offered.before if offered else ()
        if not evidence.stack:
            self._waiting.append(subject)
            return
        if evidence.error is not None:
            subject.line = graph_sides.line_of(evidence.site.node)
            subject.failure = graph_sides.failure(evidence, self._take.recorder if self._take else None)
        else:
            steps = [take for take in self._takes if take.loop and take is not self._take]
            subject.earlier, subject.ran_before = steps[-1] if steps else None, True
            self.run.arm()
        self._current.append(subject)
        self._frames = {id(site.frame) for site in evidence.stack}
        self._top = graph_sides.line_of(tree.top_statement(evidence.stack[0].node))[1]

    def applied(self, fix: Fix) -> None:
        self._record_current()  # a statement that is tried again is not announced

    def entering(self, statement: ast.stmt, frame: FrameType) -> bool:
        if (take := self._take) and (not take.recorder.recording or _ends(take, statement, frame)):
            self._stop()
        self._current = [subject for subject in self._current if not subject.failure]
        self._record_current()
        if self._waiting and not self._take and not self._step_loops() and not isinstance(statement, _QUIET):
            line = graph_sides.line_of(statement)
            if here := [subject for subject in self._waiting if subject.line == line]:
                self._waiting = [subject for subject in self._waiting if subject.line != line]
                self._record(here, {id(frame)})
        if self._take:
            self._take.seen.add(statement)
        return self._take is not None

    def on_iteration(self, loop: ast.stmt, frame: FrameType) -> bool:
        if self._take and self._take.loop == graph_sides.line_of(loop):
            self._stop()
        elif self._waiting and loop in self._step_loops():
            self._stop()
            self._record(self._waiting, {id(frame)}, graph_sides.line_of(loop))
            self._waiting = []
        iterations = self._iterations.setdefault(loop, [])
        if len(iterations) < _ITERATIONS_WATCHED:
            iterations.append(tuple(map(xla.counter, ("MarkStep", "CachedCompile", "UncachedCompile"))))
            if not self._takes and _is_wasteful(iterations):
                self._record([], {id(frame)}, graph_sides.line_of(loop))
        return len(iterations) < _ITERATIONS_WATCHED or bool(self._take and self._take.loop)

    def finish(self) -> None:
        for take in self._takes:
            take.recorder.stop()
        self._take = None

    def amend(self, report: Report) -> Report:
        graphs = {}
        steps: dict[tuple[Any, ...], list[Finding]] = {}
        for finding in report.findings:
            subject = self._subjects.get(finding.key)
            if subject is None:
                continue
            tape = subject.take.recorder if subject.take else None
            if subject.before:
                graphs[finding.key] = graph_sides.of_accepted(
                    finding, subject.before[0], tape, subject.start, subject.line
                )
            elif subject.failure:
                graphs[finding.key] = graph_sides.of_error(
                    finding, subject.failure, tape, subject.start, subject.line
                )
            elif subject.take and finding.fix:
                steps.setdefault(
                    (subject.take, subject.earlier, subject.ran_before, finding.fix.applied), []
                ).append(finding)
        for (take, earlier, ran_before, _), findings in steps.items():
            title = "The first step" if take.loop else "The next step" if earlier else "What ran next"
            shared = graph_sides.of_step(
                findings, take.recorder, title, earlier and earlier.recorder, ran_before
            )
            graphs.update({finding.key: shared for finding in findings})
        if fault := next((take.recorder.fault for take in self._takes if take.recorder.fault), None):
            self.run.note(f"The graph is incomplete ({type(fault).__name__}: {fault}).")
        drawn = (replace(f, graphs=graphs.get(f.key, f.graphs)) for f in report.findings)
        return replace(report, findings=tuple(drawn)) if graphs else report

    def _record_current(self) -> None:
        if self._current:
            self._record(self._current, self._frames)
            self._current = []

    def _record(
        self, subjects: list[_Subject], frames: set[int], loop: graph_sides.Line | None = None
    ) -> None:
        if self._take and not self._take.recorder.recording:
            self._stop()
        if self._take is None and len(self._takes) < _MOST_TAKES and self._may_record():
            self._take = _Take(OpRecorder(self._origin), frames, self._top, loop)
            self._takes.append(self._take)
            self._take.recorder.start()
            self.run.arm()
        for subject in subjects if self._take else ():
            subject.take, subject.start = self._take, len(self._takes[-1].recorder.nodes)

    def _stop(self) -> None:
        if self._take:
            self._take.recorder.stop()
            self._take = None

    def _may_record(self) -> bool:
        program = self.run.program
        for node in program.nodes(ast.Attribute, ast.Name, ast.keyword):
            if isinstance(node, ast.keyword):
                if node.arg == "torch_compile":
                    return False
            elif getattr(node, "attr", None) in _SENSITIVE or getattr(node, "id", None) in _SENSITIVE:
                call = tree.parent(node)
                if not isinstance(call, ast.Call) or program.called(call) not in _HARMLESS:
                    return False
        return "torch" in sys.modules and not program.references("torch.compile", "torch.jit.trace")

    def _step_loops(self) -> list[ast.AST]:
        """The innermost loops that train. Without any, those around a finding."""
        program = self.run.program
        if "step loops" not in program.cache:
            body = [
                statement for statement in program.cell.tree.body if not isinstance(statement, tree.SCOPES)
            ]
            loops = [node for node in flow.runs(program, body) if isinstance(node, tree.LOOPS)]
            inside = {loop: set(flow.runs(program, loop.body)) for loop in loops}
            lines = {subject.line for subject in self._waiting}
            wanted: list[Any] = [loop for loop in training.training_loops(program) if loop in inside]
            wanted = wanted or [
                loop
                for loop in loops
                if any(
                    isinstance(n, ast.stmt) and graph_sides.line_of(n) in lines for n in [loop, *inside[loop]]
                )
            ]
            program.cache["step loops"] = [
                loop
                for loop in wanted
                if not any(other in inside[loop] for other in wanted if other is not loop)
            ]
        return program.cache["step loops"]

    def _origin(self, frame: FrameType | None) -> tuple[ast.AST, ...] | bool:
        """The user's expressions that an op ran under, innermost first. False for portnb's own ops."""
        nodes = []
        while frame and frame.f_globals.get("__name__") != "portnb.engine.run":
            if frame.f_code is Runtime.unheard.__code__ or _is_own_hook(frame):
                return False
            if (place := (frame.f_code, frame.f_lasti)) not in self._nodes:
                ours = stack.is_ours(frame)
                self._nodes[place] = (
                    None if ours else stack.node_of((frame, frame.f_lasti), self.run.compiler)
                )
            if node := self._nodes[place]:
                nodes.append(node)
            frame = frame.f_back
        return tuple(nodes) if frame and frame.f_code.co_name == "_run" else False


_QUIET = (ast.Import, ast.ImportFrom, *tree.SCOPES)


def _is_own_hook(frame: FrameType) -> bool:
    """A hook of portnb's on an optimizer, such as the one that copies weights for a checkpoint."""
    caller = frame.f_back
    return bool(
        caller and caller.f_code.co_qualname.endswith("hook_step.<locals>.wrapper")
    ) and stack.is_ours(frame)


def _is_wasteful(iterations: list[tuple[int, ...]]) -> bool:
    """Whether the last iteration was one step that ran several graphs, or the third in a row to compile."""
    costs = [[new - old for old, new in zip(*pair, strict=True)] for pair in pairwise(iterations)]
    if not costs or costs[-1][0] > 1:
        return False
    syncs, cached, compiled = costs[-1]
    return cached + compiled > syncs == 1 or sum(cost[2] > 0 for cost in costs) >= 3


def _ends(take: _Take, statement: ast.stmt, frame: FrameType) -> bool:
    if isinstance(tree.parent(statement), ast.Module):  # the one that failed is entered again
        return graph_sides.line_of(statement)[1] > take.top
    in_new_loop = any(loop in take.seen for loop in tree.loops_around(statement))
    return not take.loop and id(frame) in take.frames and statement in take.seen and not in_new_loop
