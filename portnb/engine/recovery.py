"""What happens after an error: ask the rules, then go on in place, redo the step, or stop."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

from portnb.engine import resumption
from portnb.engine.redo import Redo
from portnb.engine.resumption import Resumption
from portnb.engine.retry import Refusal
from portnb.facts import stack
from portnb.facts.evidence import Evidence, message_of
from portnb.facts.step_records import StepRecords
from portnb.model import Finding
from portnb.runtime import handlers, instrumentable
from portnb.runtime.alignment import align
from portnb.runtime.fragments import can_run
from portnb.runtime.slots import Slot
from portnb.source import edits, tree
from portnb.targets import xla

if TYPE_CHECKING:
    from portnb.engine.run import Run


@dataclass
class _Unwinding:
    """A fix that waits for its error to reach the frame in which the statement will be tried again."""

    error: BaseException
    findings: list[Finding]
    plan: Resumption


class Recovery:
    def __init__(self, run: Run):
        self.run = run
        self.causes: set[object] = set()  # the keys of the findings behind the error that ended the cell
        self.halt: Finding | None = None  # what the cell must not run into
        self._hidden: Exception | None = None  # the port's own error, which no handler may swallow
        self._unwinding: _Unwinding | None = None
        self._examined: tuple[int, str] | None = None
        self._unapplied: list[tuple[Finding, str]] = []  # to report if the error ends the cell
        self._handles: list[Any] = []

    def failed(
        self, slot: Slot, frame: FrameType, error: BaseException
    ) -> Callable[[], Mapping[ast.AST, Any]] | None:
        """Called for each statement that an error passes through, innermost first."""
        if not isinstance(error, Exception):
            return None
        if self._unwinding and not _is_caused_by(error, self._unwinding.error):
            self._unwinding = None  # a library caught it
        if self._unwinding is None and self._examined != (id(error), message_of(error)):
            if instrumentable.is_tracing():
                return None  # the rules see it once it has left the tracer
            self._consider(frame, error)
        if self._unwinding is None or self._unwinding.plan.retry.site.frame is not frame:
            return None
        unwinding, self._unwinding, self._examined = self._unwinding, None, None
        findings, plan = unwinding.findings, unwinding.plan
        applied = [self._apply(finding) for finding in findings]
        if not any(applied) or not self._took_effect(slot):
            self._examined = id(error), message_of(error)
            return None
        return partial(self._resume, plan)

    def _resume(self, plan: Resumption) -> Mapping[ast.AST, Any]:
        """Runs in the user's frame, just before the statement. Returns the values that it reuses."""
        site = plan.retry.site
        self._note_redo(plan.redo)
        self._handles += plan.prepare(
            lambda statements: self.run.runtime.fragments.run(self._latest(statements), site.frame)
        )
        old = tree.cell_of(site.node)
        now = self.run.latest(old)
        retried = site.statement if old is now else align(old, now)[site.statement].own
        if plan.first_try and retried:
            self.run.observations.of(StepRecords).first_tries[retried] = plan.first_try
        return {new: value for node, value in plan.retry.reused.items() if (new := edits.follow(node, now))}

    def _latest(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        """Statements of a previewed version of their cell, as they are in the latest."""
        found: list[ast.stmt] = []
        for statement in statements:
            cell = tree.cell_of(statement)
            latest = self.run.latest(cell)
            found += [statement] if cell is latest else align(cell, latest)[statement].all
        return found

    def _note_redo(self, redo: Redo) -> None:
        if redo.line:
            self.run.note(
                f"Computed the step again from line {redo.line}, with the fixed code. Nothing else ran twice."
            )

    def _took_effect(self, slot: Slot) -> bool:
        """A statement that awaits or yields cannot be run from outside its frame."""
        current = all(tree.cell_of(s) is self.run.latest(tree.cell_of(s)) for s in slot.now.all)
        if current and can_run(slot.now.all, slot.compiled):
            return True
        self.run.note(
            "The fix is in the source, but this statement cannot be tried again where it stands. Run the cell again."
        )
        return False

    def _apply(self, finding: Finding) -> bool:
        assert finding.fix is not None
        changes = self.run.rules.preview(finding.fix)
        return changes is not None and self.run.apply(finding, changes)

    def _consider(self, frame: FrameType, error: Exception) -> None:
        """An error that the user catches is theirs, unless the port has caused it."""
        run, callers = self.run, self.run.callers(frame)
        places = callers + stack.inward(error.__traceback__)[:1]
        handler = stack.handler_of(error, places, run.compiler, run.program)
        if handler and (stack.is_prepared_for_xla(run.program, handler) or not self._is_xlas(callers, error)):
            return
        self._examine(callers, error)
        if not handler:
            return
        if self._unwinding:
            run.runtime.handlers.forget()  # each statement on the error's way must report it
            retried = [frame for frame, _ in places].index(self._unwinding.plan.retry.site.frame)
            if not stack.handler_of(error, places[retried + 1 :], run.compiler, run.program):
                return
            reason = "The fix lies outside the `try` that catches the error."
            self._unapplied, self._unwinding = [(f, reason) for f in self._unwinding.findings], None
        run.note(f"The handler of line {tree.line_of(handler)} would hide this error, which only XLA raises.")
        self._end_cell(error)

    def _is_xlas(self, callers: list[stack.Place], error: Exception) -> bool:
        """Whether only XLA raises it."""
        if handlers.is_placement_error(error):
            return True
        message, rules = message_of(error), self.run.rules
        triggers = [t for t in rules.triggers("error") if t.only_on_xla and t.matches(message)]
        if not (triggers and xla.started() and (evidence := self.evidence_of(error, callers)).stack):
            return False
        if "xla" in message.lower() and any(trigger.phase != "fallback" for trigger in triggers):
            return True
        with instrumentable.unrecorded():
            return any(rules.ask(trigger, evidence) for trigger in triggers)

    def _end_cell(self, error: Exception) -> NoReturn:
        self._hidden = self._hidden or error
        raise handlers.Uncatchable

    def ending(self, raised: BaseException | None) -> BaseException | None:
        """The error with which the cell ends, given what came out of it."""
        hidden, self._hidden = self._hidden, None
        if hidden and raised and not hidden.__traceback__:
            hidden.__traceback__ = raised.__traceback__
        return hidden or raised

    def _examine(self, callers: list[stack.Place], error: Exception) -> None:
        run, message = self.run, message_of(error)
        stages = [[t for t in stage if t.matches(message)] for stage in run.rules.stages("error")]
        if not any(stages):
            return
        if not self._has_examined(_chain(error)[1:]):  # a `finally` may fail because its `try` has
            self._unapplied = []
        self._examined = id(error), message
        evidence = self.evidence_of(error, callers)
        if not evidence.stack:
            return
        run.notify("failing", evidence)
        for stage in stages:
            with instrumentable.unrecorded():
                answers = [found for trigger in stage if (found := run.rules.ask(trigger, evidence))]
            if answers:
                # One rule's fix is tried at a time. If the error comes back, the rules are asked again.
                ready = [found for found in answers if any(map(self._applies_itself, found))]
                self._decide(ready[0] if ready else [f for found in answers for f in found], evidence)
                return

    def evidence_of(self, error: BaseException, callers: list[stack.Place]) -> Evidence:
        places = callers + stack.inward(error.__traceback__)
        sites = tuple(stack.sites(places, self.run.compiler, self.run.runtime))
        through = tuple(frame for frame, _ in stack.visible(places))
        return replace(self.run.evidence(), stack=sites, error=error, raised_through=through)

    def _applies_itself(self, finding: Finding) -> bool:
        rules = self.run.rules
        return bool(
            finding.fix and not rules.reason_to_wait(finding) and rules.preview(finding.fix) is not None
        )

    def _decide(self, findings: list[Finding], evidence: Evidence) -> None:
        run, rules = self.run, self.run.rules
        for finding in findings:
            run.notify("found", finding, evidence)
        ready = [finding for finding in findings if self._applies_itself(finding)]
        others = [(f, rules.reason_to_wait(f) if f.fix else "") for f in findings if f not in ready]
        self._unapplied = others
        if not ready:
            return
        fixes = [finding.fix for finding in ready if finding.fix]
        whole = replace(
            fixes[0],
            edits=tuple(edit for fix in fixes for edit in fix.edits),
            needs=tuple(need for fix in fixes for need in fix.needs),
            live=next((fix.live for fix in fixes if fix.live), None),
            redo=any(fix.redo for fix in fixes),
            live_suffices=all(fix.live_suffices for fix in fixes),
        )
        assert evidence.error is not None
        try:
            changes = rules.preview(whole) or rules.preview(fixes[0]) or []
            plan = resumption.after_error(evidence, whole, changes, run.runtime)
        except Refusal as refusal:
            reason = f"portnb stopped and kept the state as it was at the failure, because {refusal}."
            self._unapplied = others + [(finding, reason) for finding in ready]
            return
        self._unwinding = _Unwinding(evidence.error, ready, plan)
        for finding, reason in others:
            rules.offer(finding, reason)
        self._unapplied = []

    def halt_if_asked(self, what: str = "stopped the cell before any harm was done") -> None:
        if finding := self.halt:
            self.halt, self.causes = None, {finding.key}
            self._end_cell(RuntimeError(f"portnb {what}. {finding.cause}"))

    def redo_now(self, finding: Finding, has_ended: bool) -> None:
        """For a fix that lies in code that has run, and that is found while nothing has failed."""
        run, evidence = self.run, self.run.evidence()
        assert finding.fix is not None
        if (changes := run.rules.preview(finding.fix)) is None:
            return
        try:
            if not evidence.stack:
                redo = resumption.at_end(evidence, finding.fix, changes)
            else:
                plan = resumption.while_running(evidence, finding.fix, changes, has_ended)
        except Refusal as refusal:
            run.rules.offer(finding, f"The cell must run again for it, because {refusal}.")
            return
        if not run.apply(finding, changes):
            return
        if evidence.stack:
            run.runtime.retry(evidence.site.frame, partial(self._resume, plan))
        else:
            self._note_redo(redo)
            resumption.perform(
                redo,
                lambda statements: exec(
                    run.compiler.plain(self._latest(statements), run.program.cell), run.namespace
                ),
                run.namespace,
                run.namespace.update,
            )

    def report(self, error: BaseException) -> None:
        """Put what is known about the error that ended the cell into the report."""
        if self._has_examined(_chain(error)):
            for finding, reason in self._unapplied:
                self.run.rules.offer(finding, reason)
            self.causes |= {finding.key for finding, _ in self._unapplied}
        self._unapplied = []

    def _has_examined(self, errors: list[BaseException]) -> bool:
        return self._examined is not None and self._examined[0] in map(id, errors)

    def finish(self) -> None:
        self._unwinding = None
        while self._handles:
            self._handles.pop().remove()


def _chain(error: BaseException | None) -> list[BaseException]:
    chain: list[BaseException] = []
    while error is not None and not any(error is seen for seen in chain):
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


def _is_caused_by(error: BaseException, cause: BaseException) -> bool:
    return any(link is cause for link in _chain(error))
