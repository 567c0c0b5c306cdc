"""When a sync or its step fails, every tensor that was pending is gone. This brings back what it can.

Each later sync fails for as long as a destroyed tensor is alive, and reading one can abort the process.
"""

from __future__ import annotations

import gc
from contextlib import suppress
from typing import Any

from portnb.facts.evidence import Evidence, message_of
from portnb.live import device_memory, objects
from portnb.live.device_memory import FailedStep
from portnb.live.learning import WeightCopies
from portnb.observers.base import Observer
from portnb.targets import xla

_NAMED = 6


class FailedSyncRecovery(Observer):
    def ended_by(self, evidence: Evidence) -> None:
        if not xla.started():
            return
        with suppress(RuntimeError):  # another error may have ended the cell while the failing step ran
            xla.wait()
        messages = "\n".join([evidence.message, *map(message_of, xla.received)])
        triggers = [trigger for trigger in self.run.triggers("failed step") if trigger.matches(messages)]
        held = device_memory.tensors(evidence.variables)
        failure = FailedStep([holding for holding, _ in held], [], [])
        if triggers or xla.received or any(xla.is_destroyed(tensor) for _, tensor in held):
            self._revive(held, failure)
        for trigger in triggers:
            self.run.ask(trigger, failure)

    def _revive(self, held: list[tuple[device_memory.Holding, Any]], failure: FailedStep) -> None:
        copies, known = self.run.observations.of(WeightCopies), {id(t): holding for holding, t in held}
        alive = {id(t): t for t in (*(t for _, t in held), *filter(objects.is_tensor, gc.get_objects()))}
        plain = (t for t in alive.values() if type(t).__name__ in ("Tensor", "Parameter"))
        destroyed = {id(t): t for t in plain if xla.needs_destroyed(t)}
        for key, tensor in destroyed.items():
            holding, copy = known.get(key), copies.of(tensor)
            _refill(tensor, copy, keep_shape=holding is not None and holding.role == "weights")
            if holding and holding.role != "gradients":
                (failure.lost if copy is None else failure.restored).append(holding.path)
        for _, tensor in held:
            if tensor.is_leaf and id(tensor.grad) in destroyed:
                tensor.grad = None
        if failure.restored:
            self.run.note(
                f"The failed step destroyed {_listed(failure.restored)}. "
                "They are back as they were before this cell's training."
            )
        if failure.lost:
            self.run.note(
                f"The failed step destroyed {_listed(failure.lost)}, and there was no copy. "
                "They now hold NaN (0 for integers), so that the device works again."
            )


def _refill(tensor: Any, copy: Any, keep_shape: bool) -> None:
    """Only new `.data` revives a tensor. A weight that still has a shape keeps it, so that a checkpoint loads."""
    if copy is None:
        shape = (1,)
        with suppress(RuntimeError):
            shape = tensor.shape if keep_shape else shape
        filling = float("nan") if tensor.is_floating_point() else 0
        copy = objects.lookup("torch.full")(shape, filling, dtype=tensor.dtype, device="cpu")
    if tensor.grad_fn is not None and tensor._base is None:
        tensor.detach_()  # its graph holds more of them
    torch, new = objects.lookup("torch"), copy.to(tensor.device)
    is_inner = torch._is_functional_tensor(new) and not torch._is_functional_tensor(tensor)
    tensor.data = torch._from_functional_tensor(new) if is_inner else new  # as a kernel in Python is given


def _listed(paths: list[str]) -> str:
    paths = list(dict.fromkeys(paths))
    more = f" and {len(paths) - _NAMED} more" if len(paths) > _NAMED else ""
    return ", ".join(f"`{path}`" for path in paths[:_NAMED]) + more
