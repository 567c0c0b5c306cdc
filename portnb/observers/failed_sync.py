"""After an error inside `sync()`, every tensor that was pending is gone. This brings back what it can."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from portnb.facts.evidence import Evidence
from portnb.live import objects
from portnb.live.learning import WeightCopies
from portnb.observers.base import Observer
from portnb.targets import xla

_NAMED = 6


class FailedSyncRecovery(Observer):
    def ended_by(self, evidence: Evidence) -> None:
        if not xla.started():
            return
        revived, lost = [], []
        for path, tensor in dict(_tensors(evidence)).items():
            if not xla.is_destroyed(tensor):
                continue
            copy = self.run.observations.of(WeightCopies).of(tensor)
            if path.endswith(".grad") or copy is not None:
                revived += [] if path.endswith(".grad") else [path]
            else:
                lost.append(path)
            _refill(tensor, copy, 0 if path.endswith(".grad") else float("nan"))
        if revived:
            self.run.note(
                f"The failed sync destroyed {_listed(revived)}. They are back as they were before this cell's training."
            )
        if lost:
            self.run.note(
                f"The failed sync destroyed {_listed(lost)}, and there was no copy. "
                "Each now holds a single NaN (0 for integers), so that the device works again."
            )


def _tensors(evidence: Evidence) -> Iterator[tuple[str, Any]]:
    for path, value in objects.survey(evidence.variables):
        found: list[tuple[str, Any]] = [(path, value)] if objects.is_tensor(value) else []
        if objects.is_module(value):
            found = [
                (f"{path}.{name}", part) for name, part in (*value.named_parameters(), *value.named_buffers())
            ]
        elif objects.is_optimizer(value):
            states = [part for state in value.state.values() for part in objects.tensors_in(state)]
            found = [(f"{path}.state[{index}]", part) for index, part in enumerate(states)]
        for name, tensor in found:
            yield name, tensor
            if objects.is_tensor(tensor) and tensor.is_leaf and tensor.grad is not None:
                yield f"{name}.grad", tensor.grad


def _refill(tensor: Any, copy: Any, filling: float) -> None:
    """Each later sync fails for as long as a destroyed tensor is alive, and only new `.data` revives one."""
    if copy is None:
        # Even its shape is gone, so one number stands in for it.
        copy = objects.lookup("torch.tensor")(
            [filling if tensor.is_floating_point() else 0], dtype=tensor.dtype
        )
    if tensor.grad_fn is not None and tensor._base is None:
        tensor.detach_()  # its graph holds more of them
    tensor.data = copy.to(tensor.device)


def _listed(paths: list[str]) -> str:
    more = f" and {len(paths) - _NAMED} more" if len(paths) > _NAMED else ""
    return ", ".join(f"`{path}`" for path in paths[:_NAMED]) + more
