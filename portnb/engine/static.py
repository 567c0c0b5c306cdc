"""Port source without running it, as `portnb check` does. Only the source rules take part."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from portnb.engine.rule_runner import RuleRunner
from portnb.facts.evidence import Evidence
from portnb.model import Finding, Fix, Need, Options
from portnb.rules.registry import Trigger
from portnb.source import edits
from portnb.source.cell import Cell
from portnb.source.helpers import Helpers
from portnb.source.ledger import Change, Ledger

_LONG = 4000  # characters


@dataclass(frozen=True)
class Checked:
    cells: list[Cell]  # the ported version of each cell; `.original` is the one that was given
    helpers: list[Cell]  # the helper files that were edited, in memory only
    findings: list[Finding]
    notes: list[str]


def check(
    cells: Sequence[Cell], options: Options, files: Path | Helpers, wanted: Callable[[Finding], bool] = bool
) -> Checked:
    """Port a whole notebook's cells at once. `files` are its helper files, or the folder that holds them."""
    if isinstance(files, Path):
        (files := Helpers(files)).follow(cells)
    ledger = Ledger(cells, files)
    runner = _Static(ledger, options, wanted)
    if cells:
        runner.look_ahead(runner.evidence, runner.apply)
        runner.evidence()
    helpers = [cell for cell in ledger.helpers.cells.values() if cell.previous]
    return Checked(list(ledger.cells.values()), helpers, runner.findings, list(runner.notes))


class _Static(RuleRunner):
    """Parsing a long cell after each fix would take quadratic time, so a rule's fixes go in together."""

    def __init__(self, ledger: Ledger, options: Options, wanted: Callable[[Finding], bool]):
        super().__init__(ledger, options, has_xla=True)
        self._wanted = wanted
        self._evidence: Evidence | None = None
        self._answers: dict[Trigger, list[Finding]] = {}  # for that evidence
        self._queue: list[Finding] = []
        self._queues = True  # until fixes fail to go in together

    def evidence(self) -> Evidence:
        if self._queue:
            self._apply_queue()
        self._evidence = self._evidence or Evidence(self.ledger.whole(), self.options)
        return self._evidence

    def ask(self, trigger: Trigger, evidence: Evidence, *arguments: Any) -> list[Finding]:
        if trigger not in self._answers:
            self._answers[trigger] = list(filter(self._wanted, super().ask(trigger, evidence)))
        return self._answers[trigger]

    def _waits(self, fix: Fix) -> bool:
        cells = {edit.cell for edit in fix.edits} | {need.cell for need in fix.needs}
        cell = self.ledger.cells.get(cells.pop()) if len(cells) == 1 else None
        return self._queues and bool(fix.edits) and cell is not None and len(cell.text) > _LONG

    def _is_met(self, need: Need) -> bool:
        """Whether another fix has put this import or definition in an earlier cell."""
        if need.cell not in self.ledger.cells:
            return False
        earlier = itertools.takewhile(lambda cell: cell.key != need.cell, self.ledger.cells.values())
        return any(f"\n{need.code}\n" in f"\n{cell.text}" for cell in earlier if cell.previous)

    def preview(self, fix: Fix) -> list[Change] | None:
        if not self._waits(fix):
            return super().preview(replace(fix, needs=tuple(n for n in fix.needs if not self._is_met(n))))
        queued = (edit for finding in self._queue if finding.fix for edit in finding.fix.edits)
        start, end = min(edit.start for edit in fix.edits), max(edit.end for edit in fix.edits)
        near = [edit for edit in queued if edit.start <= end and start <= edit.end]
        if any(a.cell == b.cell and a.start <= b.end and b.start <= a.end for a in near for b in fix.edits):
            return None  # it is found afresh in the next pass
        cell = self.ledger[fix.edits[0].cell]
        return [(cell, cell)]

    def apply(self, finding: Finding, changes: list[Change]) -> None:
        if finding.fix and self._waits(finding.fix):
            self._queue.append(finding)
        else:
            self._commit(changes)
            self.keep(finding, changes)

    def offer(self, finding: Finding, reason: str = "") -> None:
        self._queues = False
        super().offer(finding, reason)

    def _commit(self, changes: list[Change]) -> None:
        for _, cell in changes:
            self.ledger.commit(cell)
        self._evidence, self._answers = None, {}

    def _apply_queue(self) -> None:
        queue, self._queue = [(f, f.fix) for f in self._queue if f.fix], []
        needs = tuple(need for _, fix in queue for need in fix.needs)
        together = Fix("safe", "", tuple(edit for _, fix in queue for edit in fix.edits), needs)
        if changes := super().preview(together):
            for finding, fix in queue:
                self.keep(finding, [edits.excerpt(self.ledger[fix.edits[0].cell], fix.edits)])
            self._commit(changes)
            return
        self._queues = False
        for finding, fix in queue:
            if changes := self.preview(fix):
                self.apply(finding, changes)
