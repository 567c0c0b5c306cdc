"""What an optimizer's steps have shown: which parameters got a gradient, and which changed."""

from __future__ import annotations

import weakref
from typing import Any

from portnb.live import objects
from portnb.targets import xla

_LARGEST = 8 * 2**10  # elements of a parameter whose values are compared
_MOST = 8  # such parameters for each optimizer
_EVERY_STEP_UNTIL, _THEN_EVERY = 8, 32


class Learning:
    """Reads no value that is still to be computed, so it adds no compile and waits for no step."""

    def __init__(self, optimizer: Any):
        self.optimizer = weakref.ref(optimizer)
        self.steps = 0
        self.had_rate = False
        lazy = "torch.nn.parameter.UninitializedTensorMixin"
        wanted = [
            p for p in objects.tensors_in(optimizer) if p.requires_grad and not objects.is_instance(p, lazy)
        ]
        self.count = len(wanted)
        self._without_gradient = [weakref.ref(parameter) for parameter in wanted]
        small = [
            p for p in wanted if p.numel() <= _LARGEST and p.device.type != "meta" and not xla.is_pending(p)
        ]
        spread = small[:: max(1, -(-len(small) // _MOST))]
        self._start = [(weakref.ref(parameter), objects.copy_to(parameter)) for parameter in spread]

    def stepped(self, optimizer: Any) -> None:
        self.steps += 1
        if self.steps <= _EVERY_STEP_UNTIL or self.steps % _THEN_EVERY == 0:
            self._without_gradient = [
                r for r in self._without_gradient if (p := r()) is not None and p.grad is None
            ]
            rates = (group.get("lr", 1) for group in optimizer.param_groups)
            self.had_rate = self.had_rate or any(objects.is_tensor(rate) or rate != 0 for rate in rates)

    def without_gradient(self) -> list[Any]:
        alive = (reference() for reference in self._without_gradient)
        return [p for p in alive if p is not None and p.requires_grad and p.grad is None]

    def compare(self) -> tuple[int, int]:
        """How many parameters could be compared with their values before the first step, and how many changed."""
        pairs = [(p, start) for reference, start in self._start if (p := reference()) is not None]
        pairs = [(p, start) for p, start in pairs if not xla.is_pending(p)]
        return len(pairs), sum(not objects.copy_to(p).equal(start) for p, start in pairs)


class Learners(list[Learning]):
    """A record for each optimizer that has stepped in a run."""
