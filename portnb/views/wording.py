"""The sentences that the terminal, the HTML report and the panel have in common."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from portnb.model import Check, Comparison, Finding, Report, Step


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def differs(report: Report) -> bool:
    return any(check.outcome == "differed" for check in report.checks)


def headline(report: Report) -> str:
    """How the cell came out, in a few words."""
    states = Counter(group[0].fix and group[0].fix.applied for group in groups(report))
    applied, waiting, unfixed = states[True], states[False], states[None]
    differed = sum(check.outcome == "differed" for check in report.checks)
    parts = []
    if report.error.startswith("KeyboardInterrupt"):
        parts.append("interrupted")
    elif report.error:
        unknown = report.unfixed and not report.explained
        parts.append("no fix is known for this error" if unknown else "the cell stopped")
        if report.explained and not report.findings[0].fix:
            parts.append("for the cause below")
            unfixed -= 1
    if applied:
        parts.append(f"{count(applied, 'fix', 'fixes')} applied")
    if waiting:
        parts.append(f"{count(waiting, 'fix waits', 'fixes wait')} for you")
    if unfixed:
        parts.append(f"{count(unfixed, 'finding')} without a fix")
    if differed:
        parts.append(f"{count(differed, 'check')} differed")
    return ", ".join(parts) or "nothing to fix"


def names_device(report: Report) -> bool:
    """To name the CPU would read as a failed port. There the note says what happened."""
    return report.device != "cpu" or not report.device_note


def clean_line(report: Report) -> str:
    where = f", ran on {report.device}" if names_device(report) else ""
    return f"{headline(report)}{where}. {report.device_note}".strip()


def groups(report: Report) -> list[list[Finding]]:
    """The findings, with those together that are one fault in several places."""
    alike: dict[object, list[Finding]] = {}
    for finding in report.findings:
        fix = finding.fix
        alike.setdefault((finding.rule, finding.title, fix and (fix.applied, fix.safety)), []).append(finding)
    return list(alike.values())


def places(group: Sequence[Finding]) -> str:
    lines: dict[str, dict[int, None]] = {}
    for finding in group:
        own = lines.setdefault(replace(finding, line=None).place, {})
        own.update({finding.line: None} if finding.line else {})
    parts = []
    for unit, own in lines.items():
        listed = f"line{'s' * (len(own) > 1)} {', '.join(map(str, sorted(own)))}" if own else ""
        parts.append(", ".join(filter(None, (unit, listed))))
    return "; ".join(parts)


def cause(group: Sequence[Finding]) -> str:
    """A fix's diff shows each place, so one cause serves. Without one, each is needed."""
    return _once(finding.cause for finding in (group[:1] if group[0].fix else group))


def summary(group: Sequence[Finding]) -> str:
    return _once(finding.fix.summary for finding in group if finding.fix)


def _once(sentences: Iterable[str]) -> str:
    """Of sentences that differ only in the code that they quote, or in numbers, the first."""
    firsts: dict[str, str] = {}
    for sentence in sentences:
        firsts.setdefault(re.sub(r"`[^`]*`|\d+", "", sentence), sentence)
    kept = list(firsts.values())
    return " ".join(one for one in kept if not any(other.startswith(f"{one[:-1]},") for other in kept))


def reasons(group: Sequence[Finding], said: set[str]) -> list[tuple[str, str]]:
    """Why a group's fixes wait, and their risk, with labels. A reason that is in `said` is not given again."""
    fixes = [finding.fix for finding in group if finding.fix]
    risk = _once(fix.risk for fix in fixes)
    why = _once(fix.waiting for fix in fixes if not fix.applied and fix.waiting != fix.risk)
    found = [("Why it waits", why)] if why and why not in said else []
    said.add(why)
    if risk:
        found.append(("Risk" if why or fixes[0].applied else "Why it waits", risk))
    return found


def net_diff(report: Report) -> str:
    return report.diff or "".join(f.fix.diff for f in report.findings if f.fix and f.fix.applied)


def offered_diff(group: Sequence[Finding]) -> str:
    return "".join(dict.fromkeys(f.fix.diff for f in group if f.fix and not f.fix.applied))


def graph_of(group: Sequence[Finding]) -> Comparison | None:
    return next((finding.graphs for finding in group if finding.graphs), None)


def next_step(report: Report, buttons: bool) -> str:
    """How to take what waits, and how to keep what is applied. It must hold in a saved notebook too."""
    sentences = []
    if report.offers and buttons:
        sentences.append(
            "Take a waiting fix with the buttons below. They die with the kernel: after a restart, run the "
            "notebook down to here again, or add `--fix all` to take every fix."
        )
    elif report.offers:
        sentences.append("`--fix all` takes the fixes that wait.")
    if ported_cells(report):
        sentences.append(
            "The fixes last until the kernel restarts. To keep them, copy the ported code, or save the notebook "
            "and run `%port_tpu export PATH`."
        )
    return " ".join(sentences)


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
    for number, group in enumerate(groups(report), 1):
        if (drawn := graph_of(group)) and (drawn.before or drawn.after):
            shared.setdefault(id(drawn), (drawn, []))[1].append(number)
    return list(shared.values())


def ported_cells(report: Report) -> list[tuple[str, str]]:
    """The name and source of each cell worth copying, earlier cells first. Empty if nothing was ported."""
    if not any(finding.fix and finding.fix.applied for finding in report.findings):
        return []
    this = "This cell" if report.cell is None else f"In [{report.cell}]"
    others = [*report.files, *((f"In [{number}]", source) for number, source in report.earlier)]
    is_changed = not (others and report.diff) or f"--- {this}\n" in report.diff
    return [*others, *[(this, report.source)] * is_changed]
