"""Copies of the user's variables, and a way to run the user's functions on them in place of the real ones."""

from __future__ import annotations

import copy
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import CellType, FunctionType
from typing import Any

from portnb.live import objects
from portnb.targets import xla

_SHARED_FROM = 2**23  # elements of a CPU tensor that does not learn: a data set, which a step only reads
_STATEFUL = (
    "torch.nn.Module",
    "torch.optim.Optimizer",
    "torch.optim.lr_scheduler.LRScheduler",
    "torch.amp.GradScaler",
)


class Shadow:
    """Holds its tensors on the CPU, and remembers which device each came from."""

    def __init__(self, variables: Mapping[str, Any]):
        self._cells = _closure_cells(dict(variables))
        self._homes: dict[int, Any] = {}
        self._random = random_state()

        def to_cpu(tensor: Any) -> Any:
            kept = _copy(tensor, "cpu")
            self._homes[id(kept)] = tensor.device
            return kept

        self._kept = _duplicate((dict(variables), [cell.cell_contents for cell in self._cells]), to_cpu)

    @contextmanager
    def standing_in(
        self, namespace: dict[str, Any], local_names: set[str], on_cpu: bool
    ) -> Iterator[dict[str, Any]]:
        """Yields fresh copies as a namespace. Meanwhile the real one, and closures, hold the copies too."""
        variables, contents = _duplicate(
            self._kept, lambda t: _copy(t, "cpu" if on_cpu else self._homes.get(id(t), "cpu"))
        )
        real, real_contents, real_random = (
            dict(namespace),
            [cell.cell_contents for cell in self._cells],
            random_state(),
        )
        try:
            namespace.update({name: value for name, value in variables.items() if name not in local_names})
            for cell, value in zip(self._cells, contents, strict=True):
                cell.cell_contents = value
            self._random()
            yield {**namespace, **variables} if local_names else namespace
        finally:
            for name in namespace.keys() - real.keys():
                del namespace[name]
            namespace.update(real)
            for cell, value in zip(self._cells, real_contents, strict=True):
                cell.cell_contents = value
            real_random()


def random_state() -> Callable[[], None]:
    """Returns a function that puts every global generator back to where it is now."""
    torch, numpy = sys.modules["torch"], sys.modules.get("numpy.random")
    states = random.getstate(), torch.get_rng_state(), numpy and numpy.get_state(), xla.random_state()

    def restore() -> None:
        random.setstate(states[0])
        torch.set_rng_state(states[1])
        if numpy:
            numpy.set_state(states[2])
        xla.set_random_state(states[3])

    return restore


def _is_filled(cell: CellType) -> bool:
    try:
        return not isinstance(cell.cell_contents, type)
    except ValueError:
        return False


def _copy(tensor: Any, device: Any) -> Any:
    if tensor.device.type == "cpu" and not tensor.requires_grad and tensor.numel() > _SHARED_FROM:
        return tensor
    values = objects.copy_to(tensor, device)
    if objects.is_instance(tensor, "torch.nn.Parameter"):
        values = objects.lookup("torch.nn.Parameter")(values, tensor.requires_grad)
    if tensor.is_leaf and tensor.requires_grad:
        values.requires_grad_().grad = None if tensor.grad is None else objects.copy_to(tensor.grad, device)
    return values


def _parts(value: Any) -> Iterable[Any] | None:
    """What a value that is copied holds. None for one that is shared."""
    if isinstance(value, dict):
        return [*value.keys(), *value.values()]
    if isinstance(value, (list, tuple, set, deque)):
        return value
    return getattr(value, "__dict__", {}).values() if _is_copied(value) else None


def _reach(root: Any, parts: Callable[[Any], Iterable[Any] | None]) -> Iterator[Any]:
    seen, pending = set(), [root]
    while pending:
        if id(value := pending.pop()) not in seen:
            seen.add(id(value))
            yield value
            pending += () if objects.is_tensor(value) else parts(value) or ()


def _closure_cells(root: Any) -> list[CellType]:
    """The variables of the notebook's inner functions, wherever those are kept: in a layer, or as a hook."""

    def cells(value: Any) -> list[CellType]:
        own = (
            type(value) is FunctionType
            and value.__module__ == "__main__"
            and not hasattr(value, "__wrapped__")
        )
        return list(filter(_is_filled, value.__closure__ or ())) if own else []

    reached = _reach(root, lambda value: [cell.cell_contents for cell in cells(value)] or _parts(value))
    return [cell for value in reached for cell in cells(value)]


def _duplicate(root: Any, copy_tensor: Callable[[Any], Any]) -> Any:
    """A deep copy of what a step can change. Loaders, files and other libraries' objects are shared."""
    values = list(_reach(root, _parts))
    memo = {id(value): value for value in values if _parts(value) is None}
    memo |= {id(value): copy_tensor(value) for value in values if objects.is_tensor(value)}
    duplicate = copy.deepcopy(root, memo)
    for optimizer in filter(objects.is_optimizer, values):  # a copy of one has only its groups and state
        fields = vars(copy.deepcopy(optimizer, memo))
        # A scheduler puts a `step` there that is tied to the real optimizer.
        for name in vars(optimizer).keys() - fields.keys() - {"step"}:
            fields[name] = copy.deepcopy(vars(optimizer)[name], memo)
    return duplicate


def _is_copied(value: Any) -> bool:
    if (
        isinstance(value, type)
        or objects.is_instance(value, "torch.utils.data.Dataset")
        or hasattr(value, "__next__")
    ):
        return False
    generators = ("torch.Generator", "numpy.random.Generator", "numpy.random.RandomState", "random.Random")
    small_array = objects.is_instance(value, "numpy.ndarray") and value.size <= _SHARED_FROM
    plain = type(value).__name__ in ("SimpleNamespace", "Namespace", "method") or objects.is_users(
        type(value)
    )
    return plain or small_array or objects.is_instance(value, *_STATEFUL, *generators)
