"""A report that leaves the notebook holds the changed lines, and not the rest of their cells."""

from __future__ import annotations

import re
from dataclasses import replace

from portnb.model import Finding, Report
from portnb.source.secrets import masked
from portnb.views import wording

_HUNK = re.compile(r"@@ -(\d+),\d+ \+(\d+),\d+ @@")


def shareable(report: Report) -> Report:
    findings = tuple(map(_finding, report.findings))
    changed = {line[1:] for line in wording.net_diff(report).splitlines() if line.startswith("+")}
    source = "\n".join(line for line in report.source.splitlines() if line in changed and line.strip())
    notes = tuple(map(masked, report.notes))
    report = replace(report, findings=findings, diff=masked(_without_context(report.diff)), notes=notes)
    return replace(report, source=masked(source), error=masked(report.error), earlier=(), files=())


def _finding(finding: Finding) -> Finding:
    fix = finding.fix and replace(
        finding.fix, diff=masked(_without_context(finding.fix.diff)), summary=masked(finding.fix.summary)
    )
    return replace(finding, title=masked(finding.title), cause=masked(finding.cause), fix=fix)


def _without_context(diff: str) -> str:
    """Each run of changed lines becomes a hunk of its own."""
    lines: list[str] = []
    run: list[str] = []
    old = new = 0
    for line in [*diff.splitlines(), ""]:
        if line.startswith(("+", "-")) and not re.match(r"(---|\+\+\+) (In \[\d+\]|cell|.*\.py)$", line):
            run.append(line)
            continue
        if run:
            removed = sum(item.startswith("-") for item in run)
            lines += [f"@@ -{old},{removed} +{new},{len(run) - removed} @@", *run]
            old, new, run = old + removed, new + len(run) - removed, []
        if hunk := _HUNK.match(line):
            old, new = int(hunk[1]), int(hunk[2])
        elif line.startswith(" "):
            old, new = old + 1, new + 1
        else:
            lines.append(line)
    return "\n".join(lines)
