"""Builds the report of a run that has ended."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import TYPE_CHECKING

from portnb.facts.evidence import message_of
from portnb.model import Report
from portnb.targets import xla

if TYPE_CHECKING:
    from portnb.engine.run import Run


def of(run: Run, error: BaseException | None, used_xla: bool) -> Report:
    cell, rules = run.ledger[run.key], run.rules
    if used_xla and xla.started():
        device, note = xla.describe()
    else:
        on_gpu = (cuda := sys.modules.get("torch.cuda")) and cuda.is_initialized()
        device, note = "cuda" if on_gpu else "cpu", f"No XLA device was used. {run.xla_problem}".strip()
    changed = {new.key: run.ledger[new.key] for _, new in run.patcher.changes if new.key != run.key}
    report = Report(
        cell.count,
        cell.text,
        device,
        note,
        tuple(rules.findings),
        message_of(error) if error else "",
        unfixed=bool(error) and not run.recovery.offered,
        checks=tuple(run.observations.checks),
        earlier=tuple(sorted((c.count or 0, c.text) for c in changed.values() if not c.path)),
    )
    for observer in run.dispatcher.observers:
        with rules.contained(part := type(observer).__name__):
            report = report if rules.has_crashed(part) else observer.amend(report)
    return replace(report, notes=(*report.notes, *rules.notes))
