"""The sentences that the terminal, the HTML report and the panel have in common."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from portnb.model import Check, Comparison, Fix, Report, Step


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def differs(report: Report) -> bool:
    return any(check.outcome == "differed" for check in report.checks)


def headline(report: Report) -> str:
    """How the cell came out, in a few words."""
    waiting = len(report.offers)
    applied = sum(1 for finding in report.findings if finding.fix and finding.fix.applied)
    unfixed = len(report.findings) - waiting - applied
    differed = sum(check.outcome == "differed" for check in report.checks)
    parts = []
    if report.error.startswith("KeyboardInterrupt"):
        parts.append("interrupted")
    elif report.error:
        parts.append("no fix is known for this error" if report.unfixed else "the cell stopped")
    if applied:
        parts.append(f"{count(applied, 'fix', 'fixes')} applied")
    if waiting:
        parts.append(f"{count(waiting, 'fix waits', 'fixes wait')} for you")
    if unfixed:
        parts.append(f"{count(unfixed, 'finding')} without a fix")
    if differed:
        parts.append(f"{count(differed, 'check')} differed")
    return ", ".join(parts) or "nothing to fix"


def clean_line(report: Report) -> str:
    return f"{headline(report)}, ran on {report.device}. {report.device_note}".strip()


def why_waiting(fix: Fix) -> str:
    if fix.waiting:
        return fix.waiting
    return "It can change results, so you decide." if fix.safety == "unsafe" else "It has not been applied."


def tally(checks: Sequence[Check]) -> str:
    return ", ".join(f"{n} {outcome}" for outcome, n in Counter(c.outcome for c in checks).items())


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:,.1f} s"


def step_counts(steps: Sequence[Step]) -> list[tuple[str, str]]:
    """A label and the counts for the steps before a fix and for those after it, where there are any."""
    before = [step for step in steps if not step.after_fix]
    after = [step for step in steps if step.after_fix]
    groups = (("Before the fix" if after else "Measured", before), ("After the fix", after))
    return [(label, _counts(group)) for label, group in groups if group]


def _counts(steps: Sequence[Step]) -> str:
    from statistics import median  # it brings `decimal` and `fractions`, which would slow `%load_ext`

    return (
        f"{count(sum(step.compiles for step in steps), 'compile')}, "
        f"{count(sum(step.executions for step in steps), 'execution')} and "
        f"{count(sum(step.fallbacks for step in steps), 'CPU fallback')} in {count(len(steps), 'step')}; "
        f"median step {duration(median(step.seconds for step in steps))}"
    )


def graphs(report: Report) -> list[tuple[Comparison, list[int]]]:
    """Each figure of a report that has something to draw, with the numbers of the findings that share it."""
    shared: dict[int, tuple[Comparison, list[int]]] = {}
    for number, finding in enumerate(report.findings, 1):
        if finding.graphs and (finding.graphs.before or finding.graphs.after):
            shared.setdefault(id(finding.graphs), (finding.graphs, []))[1].append(number)
    return list(shared.values())


def ported_cells(report: Report) -> list[tuple[str, str]]:
    """The name and source of each cell worth copying, earlier cells first. Empty if nothing was ported."""
    if not report.earlier and not any(f.fix and f.fix.applied for f in report.findings):
        return []
    this = "This cell" if report.cell is None else f"In [{report.cell}]"
    return [*((f"In [{number}]", source) for number, source in report.earlier), (this, report.source)]
