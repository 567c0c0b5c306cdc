"""Ends a loop after a few iterations of a model's work. What a loop does decides, not how it is written.

A loop that builds a model or its data runs no model, and a loop over layers runs another in each iteration.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Callable, ItemsView, Iterator, KeysView, ValuesView
from typing import Any
from unittest.mock import patch
from weakref import WeakSet

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from portnb.rehearsal import fast_forward
from portnb.verify import backward

_EPOCHS = 2  # iterations of a loop around one that was cut
_WITHIN_A_STEP = 256  # iterations that lead up to one update, as time steps and accumulated batches do
_COLLECTIONS = (list, tuple, dict, KeysView, ValuesView, ItemsView)
_FEW = 16  # items in a list of models, phases or settings
_FEW_SEEDS = 5  # whole numbers in such a list, which are more often seeds or folds than settings
_UPDATE, _PART, _CUT = "update", "part of a step", "cut"


def _branch_at(line: int) -> tuple[str, int]:
    """The place of a test in the code that has called the cutter."""
    return sys._getframe(2).f_code.co_filename, line


class Cutter:
    def __init__(self, steps: int, on_cut: Callable[[], None]):
        self.steps, self._on_cut = steps, on_cut
        self.depth = 0  # of module calls
        # A number is the id of a module that was called for its result alone.
        self._events: list[str | int] = []
        self._optimizers: WeakSet[Any] = WeakSet()
        self._ending: set[int] = set()  # the loops that are in their last iteration
        self._taken: set[tuple[str, int]] = set()  # the periodic branches that have run

    def reset(self) -> None:
        """A cell begins, and an error may have left the last one's calls and loops open."""
        self.depth, self._ending = 0, set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        add = torch.optim.Optimizer.add_param_group

        def add_group(optimizer: Any, param_group: Any) -> None:
            self._optimizers.add(optimizer)
            add(optimizer, param_group)

        with (
            patch.object(torch.optim.Optimizer, "add_param_group", add_group),
            register_module_forward_pre_hook(self._calling),
            register_module_forward_hook(self._called, always_call=True),
            register_optimizer_step_post_hook(lambda *ignored: self._events.append(_UPDATE)),
            backward.watched(self._differentiated),
        ):
            yield

    @property
    def untrained(self) -> bool:
        """As where an agent fills its replay buffer for longer than a rehearsal lets it."""
        return bool(self._optimizers) and _CUT in self._events and _UPDATE not in self._events

    def by_hand(self, weights: list[Any]) -> bool:
        """Whether no optimizer holds any of these."""
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        return {id(weight) for group in groups for weight in group["params"]}.isdisjoint(map(id, weights))

    def _calling(self, module: Any, inputs: Any) -> None:
        if not self.depth and next(module.parameters(), None) is not None:
            learns = torch.is_grad_enabled() and getattr(module, "training", False)
            self._events.append(_PART if learns else id(module))
        self.depth += 1

    def _called(self, *ignored: Any) -> None:
        self.depth = max(0, self.depth - 1)

    def _differentiated(self, roots: list[Any], given: Any, builds_graph: bool) -> None:
        ends_a_step = not builds_graph and self.by_hand(list(given) or backward.leaves(roots))
        self._events.append(_UPDATE if ends_a_step else _PART)

    def items(self, iterable: Any, collects: bool = False) -> Any:
        """Stands for the iterable of a `for`. `collects` says that the loop keeps something of each iteration."""
        if self.depth or backward.is_running() or torch.jit.is_tracing():
            return iterable
        is_few = isinstance(iterable, _COLLECTIONS) and len(iterable) <= (
            _FEW_SEEDS if all(type(item) is int for item in itertools.islice(iterable, _FEW)) else _FEW
        )
        return self._limited(iter(iterable), sys.maxsize if is_few else min(_EPOCHS, self.steps), collects)

    def chances(self) -> Iterator[bool]:
        """Gives True for as long as a `while` may go on."""
        return iter(self.items(itertools.repeat(True)))

    def is_due(self, is_true: Any, line: int) -> Any:
        """Stands for a test like `step % 500 == 0`, whose branch must run once before its loop is cut."""
        if is_true is False and self._ending and not self.depth and _branch_at(line) not in self._taken:
            self._on_cut()
            return True
        return is_true

    def takes(self, condition: Any, line: int) -> bool:
        if is_true := bool(condition):
            self._taken.add(_branch_at(line))
        return is_true

    def _limited(self, iterator: Iterator[Any], most_epochs: int, collects: bool) -> Iterator[Any]:
        events, seen = self._events, set[str | int]()
        mark, steps, parts, epochs = len(events), 0, 0, 0
        for item in iterator:
            is_last = 0 < steps == self.steps - 1 or 0 < epochs == most_epochs - 1
            self._ending |= {id(iterator)} if is_last else set()
            try:
                yield item
            finally:
                self._ending.discard(id(iterator))
            if len(events) == mark:
                continue
            new, mark = set(events[mark:]), len(events)
            if _CUT in new:
                epochs += 1
            elif _UPDATE in new or (_PART not in new and (not seen or new <= seen)):
                steps += 1
            elif _PART in new:
                parts += 1
            seen |= new
            if steps >= self.steps or epochs >= most_epochs or parts >= _WITHIN_A_STEP:
                if collects and all(type(event) is int for event in seen):  # it only evaluates
                    yield from fast_forward.rest(iterator)
                events.append(_CUT)
                self._on_cut()
                return
