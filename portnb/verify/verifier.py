"""Captures a turn of each training step, and compares the two versions of it once the cell has ended."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any

from portnb.model import Check, Fix, Report
from portnb.observers.base import Observer, RunView
from portnb.runtime import instrumentable
from portnb.runtime.taps import Tap
from portnb.source import tree
from portnb.targets import xla
from portnb.verify import checks, comparison, region
from portnb.verify.capture import Capture, Search
from portnb.verify.errors import Unverifiable, reason_of
from portnb.verify.region import Line, Region
from portnb.verify.tape import Recorder

if TYPE_CHECKING:
    from portnb.verify.trial import Trial

_CALL: Line = (0, 0)  # stands for the first call of a model, in a cell that does not train
_MOST_NAMED = 6
_NUDGE = 1e-3  # of the tolerance: about the rounding of one layer
_COARSE_NUDGE = 0.15  # the same, where products are rounded to 16 bits
_MOST_NUDGES = 8


class Verifier(Observer):
    def __init__(self, run: RunView):
        super().__init__(run)
        self._searches: dict[Line, Search] = {}
        self._open: tuple[Line, Capture] | None = None
        self._recorder: Recorder | None = None

    def starting(self) -> None:
        self.finish()
        self._searches = {}

    def _steps(self) -> dict[Line, list[Region]]:
        cache = self.run.program.cache
        if "step regions" not in cache:
            cache["step regions"] = region.step_regions(self.run.evidence(), self.run.watches)
        return cache["step regions"]

    def _sought(self) -> Iterator[tuple[Line, Search, Region]]:
        for line, regions in self._steps().items():
            if not (search := self._searches.setdefault(line, Search())).is_over:
                yield line, search, regions[: search.width + 1][-1]

    def entering(self, statement: ast.stmt, frame: FrameType) -> bool:
        if not self.run.options.verify:
            return False
        if not self._steps():
            return self._entering_a_call(statement, frame)
        if self._open and any(statement is r.block[0] for *_, r in self._sought()):
            self._end()
        wanted = False
        for line, search, chosen in self._sought():
            if statement is chosen.block[0] and search.wants_turn():
                self._begin(line, chosen, frame)
            if statement in chosen.steps | chosen.passes:
                search.saw(statement, chosen)
                if self._open and self._open[0] == line:
                    self._open[1].ran.add(region.line_of(statement))
            wanted |= statement in _marks(chosen)
        return wanted

    def _entering_a_call(self, statement: ast.stmt, frame: FrameType) -> bool:
        """The first call of a model is captured, and captured anew if it is tried again after a fix."""
        if self._open and self._open[1].fixed:
            wanted = region.line_of(statement) == region.line_of(self._open[1].region.block[0])
        else:
            wanted = not self._searches
        if wanted := wanted and region.calls_a_model(self.run.evidence(), statement):
            self._searches.setdefault(_CALL, Search())
            self._begin(_CALL, Region([statement]), frame)
        return wanted

    def leaving(self, statement: ast.stmt, frame: FrameType) -> None:
        if self._open is None:
            return
        line, capture = self._open
        regions = self._steps().get(line, [capture.region])  # a fix may have made new statements since
        if statement is regions[: self._searches[line].width + 1][-1].block[-1] or (
            line == _CALL and region.line_of(statement) == region.line_of(capture.region.block[0])
        ):
            self._end()
            if capture.fixed:
                with suppress(Exception), instrumentable.unrecorded():
                    capture.keep_spare(frame)

    def applied(self, fix: Fix) -> None:
        if self._open:
            self._open[1].fixed = True
        if self._searches and _CALL not in self._searches and self.run.runtime.listener:
            for search in self._searches.values():
                search.again()
            self._arm()

    def finish(self) -> None:
        self._end()
        if self._recorder:
            self._recorder.stop()
        self._recorder, self.run.runtime.tap = None, Tap()

    def _arm(self) -> None:
        self.run.arm({statement for *_, chosen in self._sought() for statement in _marks(chosen)})

    def _begin(self, line: Line, chosen: Region, frame: FrameType) -> None:
        self.finish()
        try:
            with instrumentable.unrecorded():
                capture = Capture(chosen, frame)
        except Exception as error:
            self._searches[line].give_up(f"the step's variables cannot be copied ({reason_of(error)})")
            return
        self.run.runtime.tap = self._recorder = Recorder(capture.tape, self.run.runtime.is_heard)
        self._open = line, capture

    def _end(self) -> None:
        if self._open is None:
            return
        (line, capture), self._open = self._open, None
        if self._recorder:
            self._recorder.wind_down()
        search = self._searches[line]
        search.keep(capture, can_widen=search.width + 1 < len(self._steps().get(line, ())))
        if capture.carried:
            self._arm()

    def amend(self, report: Report) -> Report:
        if not self.run.options.verify:
            return report
        searches = {line: s for line, s in self._searches.items() if s.best or s.failure}
        if any(search.ran for search in searches.values()):  # the others never came to their step
            searches = {line: search for line, search in searches.items() if search.ran or search.failure}
        if report.error or not searches:
            reason = "did not finish" if report.error else "ran no training step and called no model"
            return replace(report, checks=(*report.checks, *checks.unchecked(f"the cell {reason}")))
        steps, findings = {}, list(report.findings)
        for (_, line), search in searches.items():
            try:
                if search.best is None:
                    raise Unverifiable(search.failure)
                steps[line] = self._compare(search.best, search.ran)
            except Unverifiable as reason:
                steps[line] = checks.unchecked(str(reason))
            if search.best and (wrong := [check for check in steps[line] if check.outcome == "differed"]):
                title, cause = (
                    "The ported step differs from the original",
                    f"In {wrong[0].item}: {wrong[0].detail}",
                )
                found = self.run.evidence().finding(search.best.region.block[0], title, cause)
                findings.append(replace(found, rule="verify"))
        return replace(report, checks=(*report.checks, *checks.combine(steps)), findings=tuple(findings))

    def _compare(self, capture: Capture, ever_ran: set[Line]) -> list[Check]:
        from portnb.verify import trial  # these import torch
        from portnb.verify.replay import Replay

        chosen, play = capture.region, Replay(self.run, capture).play
        cell = self.run.latest(tree.cell_of(chosen.block[0]))
        ported_code = region.in_version(chosen, cell)
        try:  # on XLA first: a backward pass on the CPU before any there would break the device's
            ported = play(ported_code, on_cpu=False)
        except Unverifiable:
            raise
        except Exception as error:
            if capture.spare:
                return self._compare(capture.spare, ever_ran)
            early = "the forward pass began before the step, and " if capture.carried else ""
            raise Unverifiable(
                f"{early}the step cannot run apart from the cell ({reason_of(error)})"
            ) from None

        def as_written(leader: Any, nudge: Any = None) -> Trial:
            with self._original_functions():
                return play(region.in_version(chosen, cell.original), True, leader, nudge)

        against = "Compared with the original code on the CPU."
        reference: Callable[..., Trial] = as_written
        try:
            original = reference(ported.records)
        except Exception as error:
            against = f"The original cannot run on the CPU ({reason_of(error)}), "
            against += "so this was compared with the ported code there."
            reference = partial(play, ported_code, True)
            try:
                if not ported.on_xla:
                    raise error
                original = reference(ported.records)
            except Exception:
                raise Unverifiable(
                    f"there is nothing to compare with: the original fails on the CPU ({reason_of(error)})"
                ) from None
        on_tpu = ported.on_xla and "CPU backend" not in xla.describe()[1]
        allowed = comparison.tolerance(ported.dtypes | original.dtypes, on_tpu)
        found = checks.compare(ported.records, original.records, allowed)
        # Outside a module, a ReLU that is just on or just off still changes gradients by far more than rounding.
        share, leader = (_NUDGE, []) if allowed <= _NUDGE else (_COARSE_NUDGE, ported.records)
        nudge, nudged = trial.nudger(allowed * share), list[Any]()
        with suppress(Exception):
            while len(nudged) < _MOST_NUDGES and any(check.outcome == "differed" for check in found[:-1]):
                nudged.append(reference(leader, nudge).records)
                found = checks.compare(ported.records, original.records, allowed, nudged)
        allowances = _allowances(ported, capture, sorted(line for _, line in ever_ran - capture.ran))
        self.run.note(" ".join([f"--verify ran one step on copies. {against}", *allowances]))
        return found

    @contextmanager
    def _original_functions(self) -> Iterator[None]:
        edited = {cell.key: cell for s in self.run.program.statements if (cell := tree.cell_of(s)).previous}
        try:
            for cell in edited.values():
                self.run.functions.update(cell, cell.original)
            yield
        finally:
            for cell in edited.values():
                self.run.functions.update(cell.original, cell)


def _marks(chosen: Region) -> set[ast.stmt]:
    """The statements that the verifier has to hear of."""
    return {chosen.block[0], chosen.block[-1], *chosen.steps, *chosen.passes}


def _allowances(ported: Trial, capture: Capture, missed: list[int]) -> list[str]:
    replayed = ", ".join(f"`{name}`" for name in ported.replayed[:_MOST_NAMED])
    replayed += " and others" * (len(ported.replayed) > _MOST_NAMED)
    sentences = [
        (replayed, f"Not called again, but answered as in the real step: {replayed}."),
        (missed, f"That step did not reach line {', '.join(map(str, missed))}, which is not checked."),
        (
            capture.carried,
            "Tensors from before the step were held constant, so no gradient through them is checked.",
        ),
        (ported.drew, "Both runs drew their random numbers, dropout's too, from one stream on the CPU."),
        (ported.unhooked, "Hooks that a library put on the layers were left out."),
        (ported.unscanned, "torch's own GRU stood in for torch-xla's, which is not itself checked."),
        (ported.silenced, "Dropout inside attention and recurrent layers was switched off."),
        (
            any(record.slack for record in ported.records),
            "BatchNorm's running variance may be off by one part in its batch's size: XLA's is biased.",
        ),
    ]
    return [sentence for applies, sentence in sentences if applies]
