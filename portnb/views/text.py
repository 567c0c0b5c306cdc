"""The report as plain text, for a terminal."""

from __future__ import annotations

import re
from textwrap import indent

from portnb.model import Finding, Report
from portnb.views import wording

# Control characters other than tab and newline would drive the terminal; lone surrogates cannot be printed.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def render(report: Report) -> str:
    """One line for a cell with nothing to fix; otherwise each finding with its diff."""
    if report.status == "clean":
        lines = _clean(report)
    else:
        lines = [f"portnb: {wording.headline(report)}. Device: {report.device}. {report.device_note}".strip()]
        if report.error:
            lines.append(f"Error: {report.error}")
        for number, finding in enumerate(report.findings, 1):
            lines += ["", *_finding(number, finding)]
        rest = [f"{label}: {counts}." for label, counts in wording.step_counts(report.steps)]
        rest += _checks(report) + _notes(report)
        if rest:
            lines += ["", *rest]
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], "\n".join(lines).replace("\r\n", "\n"))


def _clean(report: Report) -> list[str]:
    line = f"portnb: {wording.clean_line(report)}"
    if report.checks and all(check.outcome == "matched" for check in report.checks):
        return [f"{line} Matched: {', '.join(check.item for check in report.checks)}.", *_notes(report)]
    return [line, *_checks(report), *_notes(report)]


def _finding(number: int, finding: Finding) -> list[str]:
    place = f" ({finding.place})" if finding.place else ""
    rule = f" [{finding.rule}]" if finding.rule else ""
    body = [finding.cause]
    if fix := finding.fix:
        body.append(f"{'Applied' if fix.applied else 'Offered'}: {fix.summary}")
        if not fix.applied:
            body.append(f"Why it waits: {wording.why_waiting(fix)}")
        if fix.risk:
            body.append(f"Risk: {fix.risk}")
        body.append(indent(fix.diff.rstrip("\n"), "  "))
    return [f"{number}. {finding.title}{place}{rule}", *(indent(part, "   ") for part in body if part)]


def _checks(report: Report) -> list[str]:
    """Items with the same outcome, for the same reason, share a line."""
    alike: dict[tuple[str, str], list[str]] = {}
    for check in report.checks:
        alike.setdefault((check.outcome, check.detail), []).append(check.item)
    return [
        f"{outcome.capitalize()}: {', '.join(items)}" + (f" ({detail})" if detail else "")
        for (outcome, detail), items in alike.items()
    ]


def _notes(report: Report) -> list[str]:
    return [f"Note: {note}" for note in report.notes]
