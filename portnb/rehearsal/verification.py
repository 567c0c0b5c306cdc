"""Rehearses an original on the CPU and its port on XLA, and works out what the two runs show."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from portnb.rehearsal import alignment, triage
from portnb.rehearsal.plan import Difference, Outcome, Plan
from portnb.rehearsal.triage import Failure

_ACCELERATOR = re.compile(r"\bcuda\b|xla(?![a-z])")
STOPPED = "Stopped"  # the type of the error of a cell that the kernel did not live to finish


@dataclass(frozen=True)
class Script:
    """A notebook's code, and the folder to run it in."""

    cells: Sequence[str]
    folder: Path
    may_fail: frozenset[int] = frozenset()  # the cells that are tagged to raise


@dataclass
class Run:
    script: Script
    plan: Plan
    outcome: Outcome
    errors: dict[int, str]  # by cell, as "Type: message"

    def __post_init__(self) -> None:
        cells = enumerate(self.outcome.cells)
        swallowed = {
            i: cell.swallowed for i, cell in cells if cell.swallowed and i not in self.script.may_fail
        }
        self.errors = dict(sorted((swallowed | self.errors).items()))

    def failures(self, also_there: set[str] | None = None) -> dict[int, Failure]:
        return triage.failures(self.script.cells, self.errors, self.outcome.cells, also_there)


Runner = Callable[[Script, Plan], Run]


@dataclass
class Verification:
    port: Run
    reference: Run  # the original, or what stood in for it
    failures: dict[int, Failure]
    differences: list[Difference]  # the first comes first
    obstacles: list[str] = field(default_factory=list)  # anything else that forbids calling it a match
    notes: list[str] = field(default_factory=list)
    stood_in: bool = False

    @property
    def matched(self) -> bool:
        failed = any(failure.kind == "cause" for failure in self.failures.values())
        return not (failed or self.differences or self.obstacles)


def verify(original: Script, ported: Script, steps: int, folder: Path, runner: Runner) -> Verification:
    return _Verifier(steps, folder, runner).verify(original, ported)


class _Verifier:
    def __init__(self, steps: int, folder: Path, runner: Runner):
        self._steps, self._folder, self._runner = steps, folder, runner
        self._notes: list[str] = []
        self._obstacles: list[str] = []

    def _run(self, name: str, script: Script, leader: Run | None, on_cpu: bool, leads: bool = False) -> Run:
        plan = Plan(self._folder / name, self._steps, len(script.cells), True, on_cpu, leads)
        if leader:
            same = alignment.same_ends(script.cells, leader.script.cells)
            plan = replace(plan, leader=leader.plan.folder, same_cells=same)
        run = self._runner(script, plan)
        if run.outcome.fault:
            self._obstacles.append(f"portnb could not record the {name} ({run.outcome.fault})")
        return run

    def verify(self, original: Script, ported: Script) -> Verification:
        reference = first = self._run("original", original, None, on_cpu=True, leads=True)
        broken = [index for index, failure in first.failures().items() if failure.kind == "cause"]
        differences, lacks_reference = [], []
        if broken:
            stand_in = self._run("port on the CPU", ported, first, on_cpu=True, leads=True)
            why = f"fails on the CPU in its In [{broken[0] + 1}] ({brief(first.errors[broken[0]])})"
            if len(stand_in.errors) < len(first.errors):
                reference, early = (
                    stand_in,
                    [d for d in stand_in.outcome.differences if d.their_cell < broken[0]],
                )
                differences = self._repeatable(early, first)
                self._notes.append(
                    f"The original {why}. From there on the port itself, run on the CPU, stood in for it: "
                    "that checks the device, and not the edits."
                )
            else:
                lacks_reference.append(f"the original {why}, and the port cannot stand in for it there")
        port = self._run("port", ported, reference, on_cpu=False)
        differences += self._repeatable(port.outcome.differences, reference)
        differences.sort(key=lambda d: (d.cell, d.step is None, d.step or 0))
        failures = port.failures({triage.error_type(error) for error in reference.errors.values()})
        if not any(failure.kind == "cause" for failure in failures.values()):
            self._obstacles += lacks_reference or _gaps_in_evidence(port.outcome, reference)
        if not any(cell.used_xla for cell in port.outcome.cells):
            self._notes.append("The port gave XLA no work.")
        notes = [*self._notes, *port.outcome.notes]
        return Verification(
            port, reference, failures, differences, self._obstacles, notes, reference is not first
        )

    def _repeatable(self, differences: list[Difference], leader: Run) -> list[Difference]:
        """Without those in which the leader differs from itself, as a timer or an unseeded generator does."""
        if not differences:
            return []
        again = self._run(f"{leader.plan.folder.name}, again", leader.script, leader, on_cpu=True)
        by_chance = {difference.key for difference in again.outcome.differences}
        dropped = [difference for difference in differences if difference.key in by_chance]
        if step := next((difference for difference in dropped if difference.step is not None), None):
            self._obstacles.append(
                f"the original gives another `{step.name}` each time, so seed its generators"
            )
        elif names := list(dict.fromkeys(f"`{difference.name}`" for difference in dropped)):
            listed = ", ".join(names[:5]) + " and others" * (len(names) > 5)
            self._notes.append(f"Not compared, since the original gives other values each time: {listed}.")
        return [difference for difference in differences if difference.key not in by_chance]


def _gaps_in_evidence(ours: Outcome, reference: Run) -> list[str]:
    theirs = reference.outcome
    wants_a_device = theirs.losses or any(_ACCELERATOR.search(text) for text in reference.script.cells)
    if len(ours.losses) != len(theirs.losses):
        return [f"the port took {len(ours.losses)} training steps, and the original {len(theirs.losses)}"]
    if wants_a_device and not any(cell.used_xla for cell in ours.cells):
        return ["the port ran nothing on XLA"]
    if ours.untrained:
        return ["the loops were cut before the optimizer's first step, so give more steps"]
    if ours.losses and not any(cell.steps_on_xla for cell in ours.cells):
        return ["the port trains on the CPU"]
    if not any(cell.tensors or cell.results for cell in ours.cells):
        return ["nothing that the port computes could be compared"]
    return []


def brief(error: str) -> str:
    return error.strip().partition("\n")[0][:160]
