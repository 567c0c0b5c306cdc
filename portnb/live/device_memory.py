"""The tensors that the user's variables hold on the XLA device, and what each is for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from portnb.live import objects

Role = Literal["weights", "gradients", "optimizer state", "other tensors"]


@dataclass(frozen=True)
class Holding:
    path: str  # an expression for it
    role: Role
    size: int  # bytes


@dataclass(frozen=True)
class FailedStep:
    """What the device held, or was to hold, when a step failed, and what that cost."""

    holdings: list[Holding]
    restored: list[str]
    lost: list[str]


def tensors(variables: Mapping[str, Any]) -> list[tuple[Holding, Any]]:
    """Each XLA tensor in reach, once. A destroyed tensor has no shape, but its storage still knows its size."""
    found: dict[int, tuple[Holding, Any]] = {}
    for path, role, tensor in sorted(_named(variables), key=lambda item: item[1] == "other tensors"):
        if tensor.is_xla and not objects.is_lazy(tensor) and id(tensor) not in found:
            has_own = tensor._base is None and objects.lookup("torch._C._has_storage")(tensor)
            size = tensor.untyped_storage().nbytes() if has_own else 0
            found[id(tensor)] = Holding(path, role, size), tensor
    return list(found.values())


def _named(variables: Mapping[str, Any]) -> Iterator[tuple[str, Role, Any]]:
    for path, value in objects.survey(variables):
        found: list[tuple[str, Role, Any]] = (
            [(path, "other tensors", value)] if objects.is_tensor(value) else []
        )
        if objects.is_module(value):
            parts = (*value.named_parameters(), *value.named_buffers())
            found = [(f"{path}.{name}", "weights", part) for name, part in parts]
        elif objects.is_optimizer(value):
            states = (part for state in value.state.values() for part in objects.tensors_in(state))
            found = [(f"{path}.state", "optimizer state", part) for part in states]
        for name, role, tensor in found:
            yield name, role, tensor
            if tensor.is_leaf and tensor.grad is not None:
                yield f"{name}.grad", "gradients", tensor.grad
