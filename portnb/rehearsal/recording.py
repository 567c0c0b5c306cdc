"""In a rehearsal's kernel: keeps each step and each cell's variables, and compares them with the leader's."""

from __future__ import annotations

import contextlib
import math
import random
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any
from unittest.mock import patch

import numpy
import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from portnb.rehearsal import plan, variables
from portnb.rehearsal.imports import is_users_file
from portnb.rehearsal.plan import Difference, Outcome, Plan
from portnb.targets import xla
from portnb.verify import comparison
from portnb.verify.comparable import Comparable
from portnb.verify.record import Record, Tensors
from portnb.verify.recorder import Recorder

VARIABLES = "variables"


class Recording:
    def __init__(
        self, given: Plan, outcome: Outcome, namespace: dict[str, Any], by_hand: Callable[..., bool]
    ):
        self._plan, self._outcome, self._namespace = given, outcome, namespace
        self._leaders: dict[int, Record | None] = {}
        self._count = 0
        self._earlier: Tensors = {}  # the variables when they were last compared
        self._since = 0  # and the cell after that
        self._left_over: set[str] = set()
        self._dtypes = {"torch.float32"}
        self._mode = Comparable(given.on_cpu)
        self.recorder = Recorder(self._variables, by_hand, self._finished, self._leader)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        random.seed(0)
        numpy.random.seed(0)
        torch.manual_seed(0)
        with self.recorder.watching(), self._mode.applied(), self._loaders_alike():
            yield

    def _loaders_alike(self) -> contextlib.AbstractContextManager[Any]:
        """A library may draw more on one device, before a loader begins or for its order of samples.

        The first batches are made before the step that would take the leader's random state.
        """
        begin, choose = _BaseDataLoaderIter.__init__, _BaseDataLoaderIter._next_index

        def begin_alike(iterator: Any, loader: Any) -> None:
            torch.default_generator.manual_seed(self._count)
            begin(iterator, loader)

        def choose_alike(iterator: Any) -> Any:
            chosen = choose(iterator)
            if not iterator._num_yielded:
                torch.default_generator.manual_seed(self._count + 1)
            return chosen

        return patch.multiple(_BaseDataLoaderIter, __init__=begin_alike, _next_index=choose_alike)

    def _variables(self) -> dict[str, Any]:
        """The notebook's, and those of the user's functions that are running."""
        found: dict[str, Any] = {}
        frame: FrameType | None = sys._getframe()
        while frame := frame and frame.f_back:
            name = str(frame.f_globals.get("__name__"))
            if frame.f_globals is self._namespace or (
                name != "__main__" and is_users_file(name, frame.f_globals.get("__file__") or "-packages")
            ):
                found |= frame.f_locals
        return found | self._namespace

    def _leader(self, index: int) -> Record | None:
        self._leaders[index] = plan.load(self._plan.leader / f"step-{index}") if self._plan.leader else None
        return self._leaders[index]

    def _finished(self, record: Record) -> None:
        index, self._count = self._count, self._count + 1
        self._dtypes |= record.dtypes
        if record.after:
            cell = self._outcome.cells[record.cell]
            cell.steps += 1
            cell.steps_on_xla += "xla" in record.devices
            last = list(record.losses.values())[-1:]
            shared = self._outcome.losses[-1:] or [math.nan]  # as by a second optimizer
            self._outcome.losses += [float(last[0].real.double().mean())] if last else shared
        if self._plan.leads:
            plan.save(self._plan.folder / f"step-{index}", record)
        if theirs := self._leaders.pop(index, None):
            self._compare(index, record, theirs)

    def _compare(self, index: int, ours: Record, theirs: Record) -> None:
        allowed = comparison.tolerance(ours.dtypes | theirs.dtypes)
        gaps, unlike = comparison.gaps(ours, theirs, allowed), comparison.unlike_outputs(ours, theirs)
        decisive = [gap for item in comparison.ITEMS[1:] for gap in gaps[item].values()]
        if gaps[comparison.GRADIENTS] and max(decisive) <= allowed:  # what the loss masks out may differ
            unlike |= {name for name in ours.learning if gaps[comparison.OUTPUTS].get(name, 0) > allowed}
        gaps[comparison.OUTPUTS] = {n: gap for n, gap in gaps[comparison.OUTPUTS].items() if n not in unlike}
        for item, named in gaps.items():
            for name, gap in named.items():
                place = ours.cells.get(name, ours.cell)
                self._outcome.cells[place].tensors += 1
                self._note(
                    Difference(place, item, name, gap, index, theirs.cells.get(name, theirs.cell)), allowed
                )

    def _note(self, difference: Difference, allowed: float) -> None:
        # The original's second run has the same arithmetic, so far less than the tolerance shows chance there.
        if difference.gap > (allowed / 100 if self._plan.on_cpu and not self._plan.leads else allowed):
            self._outcome.differences.append(difference)
        else:
            cell = self._outcome.cells[difference.cell]
            cell.worst = max(cell.worst, difference.gap)

    def cell_ended(self, index: int, text: str) -> None:
        given = self._plan
        self._left_over |= variables.over_parameters(text)
        if index == given.cells - 1:
            self.recorder.close()
        else:
            self.recorder.settle()
        if self._mode.silenced:
            self._outcome.notes.append("Dropout inside attention and recurrent layers was switched off.")
        if not (given.leads or index in given.same_cells):
            return
        ours = variables.read(self._namespace, self._left_over)
        if given.leads:
            plan.save(given.folder / f"cell-{index}", ours)
        if given.leader and index in given.same_cells:
            theirs = plan.load(given.leader / f"cell-{given.same_cells[index]}") or {}
            cell, used_xla = (
                self._outcome.cells[index],
                any(c.used_xla for c in self._outcome.cells[self._since :]),
            )
            for name, gap in variables.gaps(ours, theirs).items():
                allowed = comparison.tolerance(
                    {*self._dtypes, str(ours[name].dtype), str(theirs[name].dtype)}
                )
                cell.variables += 1
                cell.results += (used_xla or not xla.started()) and variables.is_result(
                    ours[name], self._earlier.get(name), text
                )
                self._note(Difference(index, VARIABLES, name, gap, None, given.same_cells[index]), allowed)
            self._earlier, self._since = ours, index + 1
