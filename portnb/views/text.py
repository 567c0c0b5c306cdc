"""The report as plain text, for a terminal."""

from __future__ import annotations

import re
from textwrap import indent

from portnb.model import Finding, Report
from portnb.views import diff, wording

# Control characters other than tab and newline would drive the terminal; lone surrogates cannot be printed.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def render(report: Report, in_notebook: bool = False) -> str:
    """One line for a cell with nothing to fix; otherwise each finding, and then what changed."""
    if report.status == "clean":
        lines = _clean(report)
    else:
        device = f" Device: {report.device}." if wording.names_device(report) else ""
        lines = [f"portnb: {wording.headline(report)}.{device} {report.device_note}".strip()]
        if report.error:
            lines.append(f"Error: {report.error}")
        said: set[str] = set()
        for number, group in enumerate(wording.groups(report), 1):
            lines += ["", *_finding(number, group, said)]
        if changes := wording.net_diff(report):
            lines += ["", "What changed:", _diff(changes)]
        rest = [f"{label}: {counts}." for label, counts in wording.step_counts(report.steps)]
        rest += _checks(report) + _notes(report)
        rest += filter(None, [wording.next_step(report, buttons=False)] if in_notebook else [])
        if rest:
            lines += ["", *rest]
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], "\n".join(lines).replace("\r\n", "\n"))


def _clean(report: Report) -> list[str]:
    line = f"portnb: {wording.clean_line(report)}"
    if report.checks and all(check.outcome == "matched" for check in report.checks):
        return [
            f"{line} Matched: {', '.join(dict.fromkeys(check.item for check in report.checks))}.",
            *_notes(report),
        ]
    return [line, *_checks(report), *_notes(report)]


def _finding(number: int, group: list[Finding], said: set[str]) -> list[str]:
    finding = group[0]
    place = f" ({wording.places(group)})" if finding.place else ""
    rule = f" [{finding.rule}]" if finding.rule else ""
    body = [wording.cause(group)]
    if fix := finding.fix:
        body.append(f"{'Applied' if fix.applied else 'Offered'}: {wording.summary(group)}")
        body += [f"{label}: {reason}" for label, reason in wording.reasons(group, said)]
        body.append(_diff(wording.offered_diff(group)))
    return [f"{number}. {finding.title}{place}{rule}", *(indent(part, "   ") for part in body if part)]


def _diff(text: str) -> str:
    return indent(diff.abridged(text).rstrip("\n"), "  ")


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
