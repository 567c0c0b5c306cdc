"""Builds the report of a run that has ended."""

from __future__ import annotations

import re
import sys
from dataclasses import replace
from typing import TYPE_CHECKING

from portnb.facts.evidence import message_of
from portnb.model import Finding, Report
from portnb.rules import registry
from portnb.targets import xla

if TYPE_CHECKING:
    from portnb.engine.run import Run

_CHOOSES_XLA = r"""xla[._]device\(|["']xla["':]"""


def of(run: Run, error: BaseException | None, used_xla: bool) -> Report:
    cell, rules = run.ledger[run.key], run.rules
    message = message_of(error) if error else ""
    findings = _without_repeats(rules.findings)
    standing = [finding for finding in findings if error and not (finding.fix and finding.fix.applied)]
    causes = [f for f in standing if f.key in run.recovery.causes] or [
        f for f in standing if _causes(f, message)
    ]
    causes.sort(key=lambda finding: finding.fix is None)
    report = Report(
        cell.count,
        cell.text,
        *(xla.describe() if used_xla and xla.started() else _elsewhere(run, error)),
        findings=(*causes, *(finding for finding in findings if finding not in causes)),
        error=message,
        unfixed=bool(error) and not any(finding.fix for finding in causes),
        explained=bool(causes),
        checks=tuple(run.observations.checks),
    )
    for observer in run.dispatcher.observers:
        with rules.contained(part := type(observer).__name__):
            report = report if rules.has_crashed(part) else observer.amend(report)
    return replace(report, notes=(*report.notes, *rules.notes))


def _without_repeats(findings: list[Finding]) -> list[Finding]:
    """Two rules that offer the same edit have found one cause: one in the source, and one by its error."""
    offers = {f.fix.diff: f for f in findings if f.fix and f.fix.diff and not f.fix.applied}
    return [f for f in findings if not f.fix or f.fix.applied or offers.get(f.fix.diff, f) is f]


def _causes(finding: Finding, message: str) -> bool:
    """Whether a fix that waits is for a fault that is known to end in this error."""
    rule = registry.all_rules().get(finding.rule)
    patterns = rule.messages if rule and finding.fix else ()
    return any(re.search(pattern, message, re.DOTALL) for pattern in patterns)


def _elsewhere(run: Run, error: BaseException | None) -> tuple[str, str]:
    """The device of a cell that gave XLA no work, and what happened instead."""
    if (cuda := sys.modules.get("torch.cuda")) and cuda.is_initialized():
        return "cuda", f"This runtime has a GPU, and the cell gave XLA no work. {run.xla_problem}".strip()
    if run.xla_problem:
        return "cpu", f"The cell ran on the CPU. {run.xla_problem}"
    if error:
        return "cpu", "Nothing had gone to XLA by then."
    if any(cell.has_code(_CHOOSES_XLA) for cell in run.ledger.cells.values()):
        return "cpu", "The XLA device is chosen, and this cell put nothing on it."
    return "cpu", "The cell ran on the CPU, and gave XLA no work."
