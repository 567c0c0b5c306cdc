"""Picks a turn of a step to compare, and keeps the state at its start and what the outside gave to it."""

from __future__ import annotations

import ast
from contextlib import suppress
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from portnb.live import frames, objects
from portnb.source import tree
from portnb.verify.errors import Unverifiable
from portnb.verify.region import Line, Region, in_version, line_of
from portnb.verify.shadow import Shadow
from portnb.verify.tape import Tape

_FIRST_TURNS = 8  # are captured until one has run every step. After them, only those that are likely to
_MOST_CAPTURES = 24
_MOST_TURNS = 5000
_PATIENCE = 6  # captures, for a step in a branch that may never be taken
_MOST_WATCHED = 256  # tensors with a history


class Capture:
    def __init__(self, region: Region, frame: FrameType):
        self.region, self.module = region, frame.f_globals
        self.in_function = frames.is_function(frame)
        self.ran: set[Line] = set()  # the steps and backward passes of this turn
        self.carried = False  # a backward pass went through work that was done before the region
        self.fixed = False  # a fix was applied during the turn, so its start may not suit the code
        self.spare: Capture | None = None  # the state at its end, for that case
        code = list(region.block)
        with suppress(Unverifiable):  # the original may read what the ported code no longer does
            code += in_version(region, tree.cell_of(code[0]).original)
        names = {n.id for s in code for n in tree.all_nodes(s) if isinstance(n, ast.Name)}
        own = frames.locals_of(frame) if self.in_function else {}
        # Models and optimizers are copied whether or not the step is seen to name them.
        names |= {
            name
            for name, value in objects.user_variables(frames.variables(frame))
            if objects.is_module(value) or objects.is_optimizer(value)
        }
        self.own_names = set(own)
        own = {name: value for name, value in own.items() if not name.startswith(objects.HIDDEN)}
        self.shadow = Shadow(self.module, sorted(names - own.keys()), own)
        self.tape = Tape(self.shadow.shared)
        attached, self.shadow.attached = self.shadow.attached, []
        self._hooks = [node.register_prehook(self._reached) for node in attached[-_MOST_WATCHED:]]

    def keep_spare(self, frame: FrameType) -> None:
        self.spare = spare = Capture(self.region, frame)
        spare.close()
        self.tape.share(spare.shadow.shared)
        spare.tape, spare.ran, spare.carried = self.tape, self.ran, self.carried

    def _reached(self, gradients: Any) -> None:
        self.carried = True

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    @property
    def worth(self) -> tuple[bool, bool, int]:
        return bool(self.ran), not self.carried, len(self.ran)


@dataclass
class Search:
    """The best turn of one step so far: with accumulation, or a buffer to fill, not every turn updates."""

    best: Capture | None = None
    failure: str = ""  # why a turn could not be captured
    width: int = 0  # the index of the region in use
    ran: set[Line] = field(default_factory=set)  # in any turn
    _turn: int = 0
    _captures: int = 0
    _enough: bool = False
    _due: tuple[int, ...] = ()
    _stepped_in: int = 0
    _needed: int = (
        2  # the second turn's state is the one that fixes made in the first have had their effect on
    )

    @property
    def is_over(self) -> bool:
        return self._enough or self._captures >= _MOST_CAPTURES or self._turn >= _MOST_TURNS

    def wants_turn(self) -> bool:
        self._turn += 1
        return not self.is_over and (self._turn <= _FIRST_TURNS or self._turn in self._due)

    def saw(self, statement: ast.stmt, region: Region) -> None:
        self.ran.add(line_of(statement))
        if statement in (region.steps or region.passes) and self._turn > self._stepped_in:
            self._due = self._turn + 1, 2 * self._turn - self._stepped_in
            self._stepped_in = self._turn

    def keep(self, capture: Capture, can_widen: bool) -> None:
        capture.close()
        self._captures += 1
        if self.best is None or capture.worth >= self.best.worth:
            self.best = capture
        if capture.carried and can_widen:
            self.width, self._turn, self._stepped_in, self._needed = self.width + 1, 0, 0, 0
            return
        region = capture.region
        complete = capture.ran >= set(map(line_of, region.steps | region.passes))
        stepped = not capture.ran.isdisjoint(map(line_of, region.steps or region.passes))
        patient = self._captures < _PATIENCE or not capture.ran >= self.ran
        self._enough = self._captures >= self._needed and (complete or (stepped and not patient))

    def again(self) -> None:
        """A fix has changed the code or the state, so a later turn is the one to compare."""
        self._enough, self._due = False, (*self._due, self._turn + 1)
        self._needed = self._captures + 2 * (self._turn < _FIRST_TURNS)

    def give_up(self, reason: str) -> None:
        self.failure, self._enough = reason, True
