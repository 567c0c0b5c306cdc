"""One run of one cell: look ahead, run it watched, fix what turns up, and report."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from types import CodeType, FrameType
from typing import Any

from portnb.engine import report
from portnb.engine.dispatch import Dispatcher
from portnb.engine.patcher import Patcher
from portnb.engine.recovery import Recovery
from portnb.engine.rule_runner import RuleRunner
from portnb.facts import stack
from portnb.facts.evidence import Evidence
from portnb.facts.observations import Observations
from portnb.live.objects import HIDDEN
from portnb.live.transfers import Transfers
from portnb.model import Finding, Options, Report
from portnb.rules.registry import Moment, Trigger
from portnb.runtime import instrumentable
from portnb.runtime.alignment import align
from portnb.runtime.compiler import Compiler
from portnb.runtime.functions import Functions
from portnb.runtime.slots import Runtime, Slot
from portnb.source import edits, tree
from portnb.source.cell import Cell
from portnb.source.ledger import Change
from portnb.source.program import Program
from portnb.targets import xla


@dataclass
class Outcome:
    report: Report
    value: Any = None
    error: BaseException | None = None  # with a traceback of the user's frames only


class Run:
    """The runtime's listener, and the view that observers have of a run."""

    def __init__(self, compiler: Compiler, cell: Cell, options: Options):
        self.compiler, self.ledger, self.key, self.options = compiler, compiler.ledger, cell.key, options
        self.namespace = compiler.host.namespace
        self.observations = Observations()
        self.xla_problem = xla.problem() if options.target == "xla" else ""
        self.rules = RuleRunner(self.ledger, options, has_xla=not self.xla_problem)
        self.functions = Functions(compiler)
        self.patcher = Patcher(self.functions, self.rules.note)
        self.runtime = Runtime(compiler, self, self.observations.of(Transfers), tapped=options.verify)
        self.recovery = Recovery(self)
        self.dispatcher = Dispatcher(self, self.rules)
        self.notify = self.dispatcher.notify
        self._program: Program | None = None
        self._code: CodeType | None = None
        self._here: tuple[Slot, FrameType] | None = None
        self._event = ""  # what is happening there
        self._evidence: Evidence | None = None
        self._value: Any = None

    # The run

    async def execute(self) -> Outcome:
        """A coroutine, for the sake of top-level `await`. Without one it finishes at its first step."""
        activity, error = xla.activity(), None
        xla.received.clear()
        try:
            with self.contained("look ahead"):
                self.rules.look_ahead(self.evidence, self.apply, partial(self.notify, "found"))
            error = self.recovery.ending(await self._run(activity))
            if isinstance(error, Exception):
                self.runtime.unheard(self.notify, "ended_by", self.recovery.evidence_of(error, []))
            self.runtime.unheard(self.consult, "stop")
        except BaseException as interruption:  # an Interrupt that arrived while portnb's own code was running
            error = interruption
        while True:  # no `suppress`, whose own calls an Interrupt could hit
            try:
                self._finish()
                break
            except KeyboardInterrupt:
                continue
        if error:
            error.__traceback__ = stack.users_traceback(error.__traceback__)
            self.recovery.report(error)
        outcome = Outcome(
            report.of(self, error, xla.activity() != activity), None if error else self._value, error
        )
        self._value, self._program, error = None, None, None
        self.dispatcher.close()
        xla.received.clear()
        self.observations.forget()
        return outcome

    async def _run(self, activity: tuple[int, ...]) -> BaseException | None:
        try:
            self._code = self._compile()
            self.notify("starting")
            result = eval(self._code, self.namespace)
            if self._code.co_flags & inspect.CO_COROUTINE:
                await result
            if xla.started() and xla.activity() != activity:
                xla.wait()  # the last step's error belongs to this cell
            self.runtime.unheard(self.consult, "end")
            _pass_on_device_error()
            self.recovery.halt_if_asked("found that the results of this cell may be wrong")
        except BaseException as error:
            return error
        return None

    def _compile(self) -> CodeType:
        cell = self.ledger[self.key]
        try:
            self._watch_functions()
            code = self.compiler.compile(
                self.runtime.instrumenter().block(cell.tree.body), cell, self.runtime
            )
        except Exception:
            code = self.compiler.plain(cell.tree.body, cell)  # the user's own SyntaxError is raised here
            self.note("This cell could not be watched while it ran, so only its source was checked.")
        # They are there from the start, so that a loop over `globals()` sees no change of size.
        self.namespace.update({name: self.runtime for name in code.co_names if name.startswith(HIDDEN)})
        return code

    def _watch_functions(self) -> None:
        with self.contained("watching"):
            self.functions.watch(self.program, self.runtime.instrumenter, self.runtime)

    def _forget_hidden_variables(self) -> None:
        for name in [name for name in self.namespace if isinstance(name, str) and name.startswith(HIDDEN)]:
            del self.namespace[name]

    def _finish(self) -> None:
        """Take back every hook. Each step can be repeated, so an Interrupt only delays it."""
        steps = [self.runtime.close, *(o.finish for o in self.dispatcher.observers), self.recovery.finish]
        for step in (*steps, self.functions.release, self._forget_hidden_variables):
            with self.contained("clean-up"):
                step()

    # What observers may ask

    @property
    def program(self) -> Program:
        if self._program is None:
            self._program = self.ledger.program(self.key, self.namespace)
        return self._program

    def latest(self, cell: Cell) -> Cell:
        return self.ledger[cell.key]

    def evidence(self) -> Evidence:
        if self._evidence and self._evidence.program is self._program:
            return self._evidence
        sites = []
        if self._here:
            slot, frame = self._here
            sites = list(stack.sites(self.callers(frame), self.compiler, self.runtime))
            own = stack.site(slot.compiled, frame, self.compiler, self.runtime, slot.now.own)
            sites += [own] if own else []
        ran = self._code is not None
        evidence = Evidence(
            self.program,
            self.options,
            self.namespace,
            tuple(sites),
            ran=ran,
            observations=self.observations,
            definition=self.functions.source_of,
        )
        self._evidence = evidence if self._here else None  # kept while the cell stands still
        return evidence

    def callers(self, frame: FrameType) -> list[stack.Place]:
        """The frames from the cell's own down to the one that called this one."""
        return stack.outward(frame, lambda outer: outer.f_code is self._code)[:-1]

    def arm(self, statements: Container[ast.stmt] | None = None) -> None:
        self.runtime.arm(statements)

    def triggers(self, moment: Moment) -> list[Trigger]:
        return self.rules.triggers(moment)

    def ask(self, trigger: Trigger, *arguments: Any) -> list[Finding]:
        with instrumentable.unrecorded():
            found = self.rules.ask(trigger, self.evidence(), *arguments)
        return self.settle(found)

    def consult(self, moment: Moment, *arguments: Any) -> list[Finding]:
        return [finding for trigger in self.triggers(moment) for finding in self.ask(trigger, *arguments)]

    def settle(self, findings: Iterable[Finding]) -> list[Finding]:
        findings = list(findings)
        for finding in findings:
            self.notify("found", finding, self.evidence())
            reason = self.rules.reason_to_wait(finding) if finding.fix else ""
            if reason or finding.fix is None or not self.rules.fits(finding.fix):
                self.rules.offer(finding, reason)
                self.recovery.halt = finding if finding.halts else self.recovery.halt
            elif finding.fix.redo:
                self.recovery.redo_now(finding, has_ended=self._event == "leaving")
            elif (changes := self.rules.preview(finding.fix)) is not None:
                self.apply(finding, changes)
        return findings

    def apply(self, finding: Finding, changes: list[Change]) -> bool:
        """Returns False if the fix's live action crashed, in which case the source is unchanged."""
        fix = finding.fix
        assert fix is not None
        with self.contained(finding.rule):
            self.patcher.apply(fix, changes, waits_for=None if self._code else self.key)
            self._program = None
            for old, new in changes if self._code else ():
                self.runtime.advance(successors := align(old, new))
                self.notify("edited", successors, fix)
            self.rules.keep(finding, changes)
            self.notify("applied", fix)
            return True
        return False

    def watches(self, function: tree.Function) -> bool:
        return instrumentable.can_watch(self.program, function)

    def contained(self, part: str) -> AbstractContextManager[None]:
        return self.rules.contained(part)

    def has_crashed(self, part: str) -> bool:
        return self.rules.has_crashed(part)

    def note(self, sentence: str) -> None:
        self.rules.note(sentence)

    # What the runtime reports

    def _at(self, slot: Slot, frame: FrameType, event: str, *details: Any) -> bool:
        """Tell the observers of a moment in a statement. Their findings may stop the cell."""
        self._here, self._event = (slot, frame), event
        try:
            answer = slot.now.own is not None and self.notify(event, slot.now.own, frame, *details)
        finally:
            self._here = self._evidence = None
        _pass_on_device_error()
        self.recovery.halt_if_asked()
        return answer

    def entering(self, slot: Slot, frame: FrameType) -> None:
        if not instrumentable.is_tracing():
            slot.visits -= 1
            again = self._at(slot, frame, "entering")
            slot.visits = max(slot.visits, again)
            slot.entered = True

    def leaving(self, slot: Slot, frame: FrameType) -> None:
        slot.entered = False
        if isinstance(slot.compiled, (ast.Import, ast.ImportFrom)) and self.ledger.helpers.cells:
            self._watch_functions()
        again = self._at(slot, frame, "leaving")
        slot.visits = max(slot.visits, again)

    def on_iteration(self, slot: Slot, frame: FrameType) -> bool:
        return instrumentable.is_tracing() or self._at(slot, frame, "on_iteration")

    def failed(
        self, slot: Slot, frame: FrameType, error: BaseException
    ) -> Callable[[], Mapping[ast.AST, Any]] | None:
        slot.entered = False
        with self.contained("recovery"):
            return self.recovery.failed(slot, frame, error)
        return None

    def moving(self, slot: Slot, frame: FrameType, call: ast.Call, module: Any) -> None:
        """A fix may have made another call of it, on the same module."""
        subject = edits.follow(tree.receiver(call), self.latest(tree.cell_of(call)))
        if subject and not instrumentable.is_tracing() and (now := tree.enclosing(subject, ast.Call)):
            self._at(slot, frame, "moving", now, module)

    def evaluated(self, statement: ast.stmt, value: Any) -> None:
        cell = tree.cell_of(statement)
        last = statement is cell.tree.body[-1]
        shown = self.compiler.host.evaluated(value, last)
        if last and not cell.text[tree.span(statement)[1] :].lstrip().startswith(";"):
            self._value = shown

    def defined(self, function: Any) -> None:
        self.functions.defined(function)


def _pass_on_device_error() -> None:
    if xla.received:
        raise xla.received.pop()
