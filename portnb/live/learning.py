"""What an optimizer's steps have shown: which parameters got a gradient, and which changed."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from portnb.live import moves, objects
from portnb.targets import xla

_LARGEST = 8 * 2**10  # elements of a parameter whose values are compared
_MOST = 8  # such parameters for each optimizer
_MOST_BYTES = 32 * 2**20  # of all the copies of weights
_EVERY_STEP_UNTIL, _THEN_EVERY = 8, 32
_NARROW = {"bf16": "bfloat16", "f16": "float16"}


@dataclass(frozen=True)
class Movement:
    """How the sampled parameters compare with their values before the first step."""

    compared: int
    changed: int
    ruined: int  # of those, the ones that now hold a NaN, and did not
    narrow: str  # the 16-bit type in which some are stored, or ""
    still: float  # the share of the elements of those that has not changed


class Learning:
    """Reads no value that is still to be computed, so it adds no compile."""

    def __init__(self, optimizer: Any):
        self.optimizer = weakref.ref(optimizer)
        self.steps = 0
        self.had_rate = False
        wanted = [p for p in objects.tensors_in(optimizer) if p.requires_grad and not objects.is_lazy(p)]
        self.count = len(wanted)
        self._without_gradient = [weakref.ref(parameter) for parameter in wanted]
        small = [
            p for p in wanted if p.numel() <= _LARGEST and p.device.type != "meta" and not xla.is_pending(p)
        ]
        spread = small[:: max(1, -(-len(small) // _MOST))]
        self._start = [(weakref.ref(parameter), objects.copy_to(parameter)) for parameter in spread]
        self.orphaned_at = 0  # the first step after something gave the model other parameters
        self._slots = list(itertools.islice(_slots(set(wanted)), 1))

    def stepped(self, optimizer: Any) -> None:
        self.steps += 1
        for layer, name, old in () if self.orphaned_at else self._slots:
            new = objects.parameter_of(layer(), name)
            if new is not None and new is not old() and new not in set(objects.tensors_in(optimizer)):
                self.orphaned_at = self.steps
        if self.steps <= _EVERY_STEP_UNTIL or self.steps % _THEN_EVERY == 0:
            self._without_gradient = [
                r for r in self._without_gradient if (p := r()) is not None and p.grad is None
            ]
            rates = (group.get("lr", 1) for group in optimizer.param_groups)
            self.had_rate = self.had_rate or any(objects.is_tensor(rate) or rate != 0 for rate in rates)

    def without_gradient(self) -> list[Any]:
        alive = (reference() for reference in self._without_gradient)
        return [p for p in alive if p is not None and p.requires_grad and p.grad is None]

    def compare(self) -> Movement:
        pairs = [(p, start) for reference, start in self._start if (p := reference()) is not None]
        values = {p: (objects.copy_to(p), start) for p, start in pairs if not xla.is_pending(p)}
        same = {p: now == start for p, (now, start) in values.items()}
        ruined = sum(bool(now.isnan().any() and not start.isnan().any()) for now, start in values.values())
        idle = set(self.without_gradient())
        narrow = {
            p: kind for p in same if p.is_xla and p not in idle and (kind := _NARROW.get(xla.stored_type(p)))
        }
        still = sum(int(same[p].sum()) for p in narrow) / max(sum(p.numel() for p in narrow), 1)
        changed = sum(not elements.all() for elements in same.values())
        return Movement(len(same), changed, ruined, next(iter(narrow.values()), ""), still)


def _slots(parameters: set[Any]) -> Iterator[tuple[weakref.ref[Any], str, weakref.ref[Any]]]:
    """Each with its layer and its name there."""
    for layer in moves.watched:
        own = ((name, p) for name, p in layer._parameters.items() if p in parameters)
        yield from ((weakref.ref(layer), name, weakref.ref(p)) for name, p in own)


class Learners(list[Learning]):
    """A record for each optimizer that has stepped in a run."""


class WeightCopies:
    """Copies of the weights on XLA from before their first step in a run, for when a failed sync destroys them."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[weakref.ref[Any], Any]] = {}
        self._bytes = 0

    def take(self, optimizer: Any) -> None:
        """Reading a weight that is still to be computed would add a compile, so it goes without a copy."""
        weights = [p for p in objects.tensors_in(optimizer) if p.is_xla and not xla.is_pending(p)]
        if self._bytes + (size := sum(p.numel() * p.element_size() for p in weights)) <= _MOST_BYTES:
            self._bytes += size
            self._copies = {id(p): (weakref.ref(p), objects.copy_to(p)) for p in weights} | self._copies

    def of(self, tensor: Any) -> Any:
        reference, copy = self._copies.get(id(tensor), (None, None))
        return copy if reference and reference() is tensor else None
