"""Asks the rules, decides which fixes apply themselves, and keeps the findings of one cell."""

from __future__ import annotations

import ast
import os
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from portnb.facts.evidence import Evidence, message_of
from portnb.model import Finding, Fix, Options
from portnb.rules import registry
from portnb.rules.registry import Moment, Trigger
from portnb.source import edits, tree
from portnb.source.ledger import Change, Ledger
from portnb.targets import xla

PASSES = 12  # over the source, before a cell runs
MOST_FIXES = 400  # in one cell
MOST_REPEATS = 8  # of one finding


class RuleRunner:
    def __init__(self, ledger: Ledger, options: Options, has_xla: bool):
        self.ledger = ledger
        self.options = options
        self.has_xla = has_xla
        self.findings: list[Finding] = []
        self.notes: dict[str, None] = {
            f"The rule `{name}` could not be loaded ({reason}).": None
            for name, reason in registry.broken.items()
        }
        self.accepted: frozenset[Any] = frozenset()  # keys of the offers that the user has chosen
        self._crashed: set[str] = set()
        self._applied: Counter[Any] = Counter()

    def triggers(self, moment: Moment) -> list[Trigger]:
        return [trigger for stage in self.stages(moment) for trigger in stage]

    def stages(self, moment: Moment) -> list[list[Trigger]]:
        on_xla = self.options.target == "xla"
        usable = {"xla": on_xla and self.has_xla, "torch": True, "target": not on_xla}
        left_out = self.options.ignore | self._crashed
        return [
            [t for t in stage if usable[t.needs] and t.rule not in left_out]
            for stage in registry.stages(moment)
        ]

    def note(self, sentence: str) -> None:
        self.notes[sentence] = None

    @contextmanager
    def contained(self, part: str) -> Iterator[None]:
        """A fault in portnb becomes one line of the report, and the user's cell goes on."""
        try:
            yield
        except Exception as error:
            self.crashed(part, error)

    def crashed(self, part: str, error: Exception) -> None:
        if error in xla.received:
            return
        self._crashed.add(part)
        first_line = message_of(error).partition("\n")[0][:200]
        self.note(f"portnb's `{part}` crashed and was skipped ({first_line}).")
        if os.environ.get("PORTNB_DEBUG"):
            traceback.print_exception(error)

    def has_crashed(self, part: str) -> bool:
        return part in self._crashed

    def ask(self, trigger: Trigger, evidence: Evidence, *arguments: Any) -> list[Finding]:
        """One rule's findings, without those on lines that the user has marked."""
        with self.contained(trigger.rule):
            found = [
                replace(finding, rule=trigger.rule) for finding in trigger.function(evidence, *arguments)
            ]
            return [finding for finding in found if not self._is_ignored(finding)]
        return []

    def _is_ignored(self, finding: Finding) -> bool:
        if finding.unit and (cell := self.ledger[finding.unit].original).ignored:
            statement = tree.node_at(cell, (finding.line, finding.line, None, None))
            simple = isinstance(statement, ast.stmt) and not tree.blocks(statement)
            lines = range(statement.lineno, statement.end_lineno + 1) if simple else [finding.line]  # type: ignore[union-attr]
            if cell.ignored.intersection(lines):
                return True
        for edit in finding.fix.edits if finding.fix else ():
            cell = self.ledger[edit.cell]
            while cell.version != edit.version and cell.previous:
                cell = cell.previous
            whole_lines = edit.start == edit.end and "\n" in edit.text
            touched = range(cell.line_at(edit.start), cell.line_at(max(edit.start, edit.end - 1)) + 1)
            if not whole_lines and cell.ignored.intersection(touched):
                return True
        return False

    def reason_to_wait(self, finding: Finding) -> str:
        """Why the options leave a fix to the user. It is "" if the fix applies itself."""
        assert finding.fix is not None
        if self._applied[finding.key] >= MOST_REPEATS or self._applied.total() >= MOST_FIXES:
            return "portnb stopped here, because its fixes kept leading to more fixes."
        if choice_key(finding) in self.accepted:
            return ""
        if self.options.fix == "none":
            return "`--fix none` applies nothing."
        if finding.fix.safety == "unsafe" and self.options.fix != "all":
            return finding.fix.risk or "It may change results."
        return ""

    def fits(self, fix: Fix) -> bool:
        """One that does not is never dropped: its finding is reported without it."""
        try:
            self.ledger.preview(fix)
        except edits.Conflict:
            return False
        return True

    def preview(self, fix: Fix) -> list[Change] | None:
        """What a fix would change, or None if it no longer fits or would do nothing."""
        try:
            changes = self.ledger.preview(fix)
        except edits.Conflict:
            return None
        return changes if changes or fix.live else None

    def keep(self, finding: Finding, changes: Iterable[Change] = (), waiting: str = "") -> Finding:
        """Put a finding in the report. Its fix counts as applied unless there is a reason for `waiting`."""
        if fix := finding.fix:
            diff = "".join(edits.diff(old, new) for old, new in changes)
            # A live action holds frames and tensors, which a report must not keep alive.
            live = _needs_live_objects if fix.live and waiting else None
            finding = replace(
                finding, fix=replace(fix, applied=not waiting, waiting=waiting, diff=diff, live=live)
            )
        if finding.fix and finding.fix.applied:
            self._applied[finding.key] += 1
            self.findings = [f for f in self.findings if f.key != finding.key or (f.fix and f.fix.applied)]
        elif any(f.key == finding.key and not (f.fix and f.fix.applied) for f in self.findings):
            return finding
        self.findings.append(finding)
        return finding

    def look_ahead(
        self,
        evidence: Callable[[], Evidence],
        apply: Callable[[Finding, list[Change]], object],
        announce: Callable[[Finding, Evidence], object] = lambda finding, evidence: None,
    ) -> None:
        """Apply the source rules' fixes until none is left. Each rule sees the edits of those before it."""
        for _ in range(PASSES):
            waiting: list[tuple[Finding, str]] = []
            changed = False
            for trigger in self.triggers("source"):
                seen = evidence()
                for finding in self.ask(trigger, seen):
                    if finding.fix is None or (reason := self.reason_to_wait(finding)):
                        waiting.append((finding, reason if finding.fix else ""))
                    elif (changes := self.preview(finding.fix)) is not None:
                        announce(finding, seen)
                        apply(finding, changes)
                        changed = changed or bool(changes)
                    elif not changed and not self.fits(finding.fix):
                        waiting.append((finding, ""))
            if not changed:
                break
        for finding, reason in waiting:
            announce(finding, evidence())
            self.offer(finding, reason)

    def offer(self, finding: Finding, reason: str = "") -> None:
        """Report a finding without applying its fix."""
        changes = self.preview(finding.fix) if finding.fix else None
        self.keep(finding if changes is not None else replace(finding, fix=None), changes or (), reason)


def choice_key(finding: Finding) -> tuple[str, str, int | None]:
    """Names an offer across runs of its cell, whose execution count may differ."""
    return finding.rule, finding.title, finding.line


def _needs_live_objects() -> None:
    """Marks an offer that must be found again, in a running cell, before it can be applied."""
