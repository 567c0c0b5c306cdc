"""What closes a run: a row for each cell that matters, each open item once, and one sentence."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from portnb.model import Report
from portnb.rehearsal.verification import Verification, brief
from portnb.source.secrets import masked
from portnb.verify import comparison
from portnb.views.wording import count

if TYPE_CHECKING:
    from portnb.rehearsal.plan import CellOutcome, Difference
    from portnb.rehearsal.triage import Failure

_SETTLED = 2  # steps at a loop's end that compile nothing
# Listed, but no reason to stay off a TPU.
_ONLY_SLOWER = ("host-read", "cpu-fallback", "one-core", "data-parallel")
# Nor are these, in a cell whose steps matched the original's: it has the same fault.
_OF_ANY_DEVICE = ("not-learning", "loss-broadcast")
_BLOCKERS = {
    "failure": ("cell fails", "cells fail"),
    "difference": ("cell differs from the CPU", "cells differ from the CPU"),
    "offer": ("fix waits for you", "fixes wait for you"),
    "finding": ("finding has no fix", "findings have no fix"),
}
_FOLLOWS = {
    "consequence": "Fails only because In [{}] did",
    "cut": "Not rehearsed: it seems to need the whole loop of In [{}]",
    "skipped": "Not rehearsed: it needs a statement that was skipped in In [{}]",
}


@dataclass
class Row:
    cell: int
    device: str = ""
    compiles: str = ""
    agreement: str = ""
    items: list[str] = field(default_factory=list)

    @property
    def matters(self) -> bool:
        return self.device not in ("", "cpu", "unknown") or bool(self.agreement or self.items)


@dataclass(frozen=True)
class Summary:
    rows: list[Row]
    notes: list[str]
    ready: bool
    verdict: str
    losses: dict[str, list[float]]  # of each step, by the run

    def to_dict(self) -> dict[str, Any]:
        finite = {name: [x if x - x == 0 else None for x in curve] for name, curve in self.losses.items()}
        return asdict(self) | {"losses": finite}


def summarise(
    reports: Sequence[Report],
    verification: Verification | None = None,
    numbers: Sequence[int] = (),
    obstacles: Sequence[str] = (),
    may_fail: Container[int] = (),
) -> Summary:
    """`numbers` has the number under which to list each of the verified notebook's cells."""
    table = _Table(list(obstacles))
    if verification:
        table.add_verification(verification, numbers)
    table.add_reports(reports, verification is not None, may_fail)
    return table.summary()


class _Table:
    def __init__(self, obstacles: list[str]):
        self._rows: dict[int, Row] = {}
        self._kinds: Counter[str] = Counter()
        self._obstacles, self._notes = obstacles, list[str]()
        self._failed: set[int] = set()
        self._matched: set[int] = set()  # the cells whose training steps are the original's
        self._losses: dict[str, list[float]] = {}
        self._evidence = "as far as the rules can tell: nothing was compared with the CPU"

    def _row(self, cell: int) -> Row:
        return self._rows.setdefault(cell, Row(cell))

    def _item(self, cell: int, kind: str, text: str) -> None:
        if (text := masked(text)) not in self._row(cell).items:
            self._row(cell).items.append(text)
            self._kinds[kind] += 1

    def add_reports(self, reports: Sequence[Report], is_verified: bool, may_fail: Container[int]) -> None:
        # A finding in a function comes again with each cell that calls it, and its latest state counts.
        found = [(finding, report.cell or 0) for report in reports for finding in report.findings]
        first = {finding.key: cell for finding, cell in reversed(found)}
        latest = {finding.key: (finding, cell) for finding, cell in found}
        for report in reports:
            cell = report.cell or 0
            row = self._row(cell)
            row.device, row.compiles = row.device or report.device.partition(":")[0], _compiles(report)
            row.agreement = row.agreement or _checked(report)
            self._notes += [report.device_note] * bool(report.device_note and report.device != "cpu")
            if report.error and not report.offers and cell not in self._failed and cell not in may_fail:
                # Where the port then runs, the rules have still not seen the rest of this cell.
                verb = "Failed while it was ported" if is_verified else "Fails"
                self._item(cell, "failure", f"{verb}: {brief(report.error)}")
                self._failed.add(cell)
        waiting = {finding.rule for finding, _ in latest.values() if finding.fix and not finding.fix.applied}
        # The offer is what stands in the way, and the loop that compiles is its symptom.
        remarks = (*_ONLY_SLOWER, *["keeps-compiling"] * ("varying-length" in waiting))
        for finding, cell in latest.values():
            place = f" ({finding.place})" if finding.place else ""
            if finding.fix and not finding.fix.applied:
                self._item(first[finding.key], "offer", f"Fix waits: {finding.title}{place}")
            elif not finding.fix and finding.rule in _OF_ANY_DEVICE and cell in self._matched:
                self._item(cell, "remark", f"{finding.title}, as in the original{place}")
            elif not finding.fix:
                has_settled = finding.rule == "boolean-mask" and self._row(cell).compiles.endswith(
                    ", settled"
                )
                is_remark = has_settled or finding.rule in remarks
                kind = "cause" if cell in self._failed else "remark" if is_remark else "finding"
                self._item(cell, "difference" if finding.rule == "verify" else kind, finding.title + place)
        if is_verified:
            return
        if not any(row.device.startswith("xla") for row in self._rows.values()):
            self._obstacles.append("no cell ran on XLA")
        if any(row.agreement.startswith("matched") for row in self._rows.values()):
            self._evidence = "as far as the rules and `--verify` can tell"

    def add_verification(self, verification: Verification, numbers: Sequence[int]) -> None:
        outcome = verification.port.outcome
        for index, cell in enumerate(outcome.cells):
            if cell.used_xla or cell.steps or cell.tensors:
                row = self._row(numbers[index])
                row.device, row.agreement = "xla" if cell.used_xla else "cpu", _agreement(cell)
            for statement, reason in cell.skipped.items():
                self._item(numbers[index], "skip", f"Skipped `{statement}`: {reason}")
        causes = (index for index, failure in verification.failures.items() if failure.kind == "cause")
        failed = min(causes, default=len(numbers))
        for index, difference in _first_differences(verification.differences, failed):
            self._row(numbers[index]).agreement = "differed" if difference else "differs as a result"
            if difference:
                self._item(numbers[index], "difference", _difference(difference))
        for index, failure in verification.failures.items():
            self._add_failure(numbers[index], failure, numbers[failure.origin])
        if not verification.stood_in:
            self._matched = {n for n, row in self._rows.items() if row.agreement.startswith("matched in")}
        self._obstacles += verification.obstacles
        self._notes += ["This is XLA's CPU backend, not a TPU.", *verification.notes]
        name = "the port on the CPU" if verification.stood_in else "the original"
        if outcome.losses or verification.reference.outcome.losses:
            self._losses = {name: verification.reference.outcome.losses, "the port": outcome.losses}
        steps, values = len(outcome.losses), sum(cell.variables for cell in outcome.cells)
        self._evidence = f"it matched {name} in {count(steps, 'training step')} and {count(values, 'value')}"
        if left := [f"In [{numbers[index]}]" for index in verification.failures]:
            self._evidence += f", but {', '.join(left)} could not be rehearsed"

    def _add_failure(self, cell: int, failure: Failure, origin: int) -> None:
        self._failed.add(cell)
        if (row := self._row(cell)).agreement != "differed":
            row.agreement = "not checked"
        if failure.kind == "cause":
            self._item(cell, "failure", f"Fails: {brief(failure.error)}")
        elif not failure.error.startswith("Skipped"):
            self._item(
                cell, failure.kind, f"{_FOLLOWS[failure.kind].format(origin)} ({brief(failure.error)})"
            )

    def summary(self) -> Summary:
        blockers = [
            count(self._kinds[kind], *words) for kind, words in _BLOCKERS.items() if self._kinds[kind]
        ]
        blockers += map(masked, self._obstacles)
        joint = ": " if self._evidence.startswith("it ") else ", "
        verdict = (
            f"Not ready for a TPU: {'; '.join(blockers)}."
            if blockers
            else f"Ready for a TPU{joint}{self._evidence}."
        )
        rows = [row for _, row in sorted(self._rows.items()) if row.matters]
        notes = list(dict.fromkeys(map(masked, self._notes)))
        return Summary(rows, notes, not blockers, verdict, self._losses)


def _compiles(report: Report) -> str:
    steps = [step for step in report.steps if step.after_fix] or report.steps
    if not steps:
        return ""
    total = sum(step.compiles for step in steps)
    goes_on = any(finding.rule == "keeps-compiling" for finding in report.findings)
    later = [step.compiles > 0 for step in steps[_SETTLED:] or steps]
    # A short last batch compiles once, however long the loop has been steady.
    is_steady = not any(later[-max(_SETTLED, len(later) // 2) :]) or (
        4 * sum(later) <= len(later) and not all(later[-_SETTLED:])
    )
    if is_steady and not goes_on:
        return f"{total}, settled"
    return f"{total}, too few steps to tell" if len(steps) <= 2 * _SETTLED else f"{total}, not settled"


def _checked(report: Report) -> str:
    outcomes = {check.outcome for check in report.checks if check.item in comparison.ITEMS}
    return "differed" if "differed" in outcomes else "matched in one step" if "matched" in outcomes else ""


def _agreement(cell: CellOutcome) -> str:
    if not (cell.tensors or cell.results):
        return "not checked"
    steps = f" in {count(cell.steps, 'step')}" if cell.steps else ""
    return f"matched{steps}" + (f", to {cell.worst:.0e}" if cell.worst else "")


def _first_differences(
    differences: Sequence[Difference], failed: int
) -> Iterator[tuple[int, Difference | None]]:
    """Each cell with a difference. Once training has gone another way or a cell has failed, the rest follows."""
    cells, names, has_diverged = set(), set(), False
    for difference in differences:
        if difference.cell not in cells and (difference.step is not None or difference.name not in names):
            cells.add(difference.cell)
            follows = has_diverged or difference.cell >= failed + (difference.step is not None)
            yield difference.cell, None if follows else difference
        names.add(difference.name)
        has_diverged |= difference.step is not None


def _difference(difference: Difference) -> str:
    size = comparison.size_of(difference.gap)
    if difference.step is None:
        return f"At the cell's end, `{difference.name}` differs {size}"
    what = {
        comparison.OUTPUTS: f"the output of `{difference.name}`",
        comparison.LOSS: difference.name,
        comparison.GRADIENTS: f"the gradient of `{difference.name}`",
        comparison.UPDATES: f"the update of `{difference.name}`",
    }
    return f"In step {difference.step + 1}, {what[difference.item]} differs {size}"
