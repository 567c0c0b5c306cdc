"""A record of the user's objects that can be put back: names, containers, tensors and random generators."""

from __future__ import annotations

import operator
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from portnb.live import objects
from portnb.live.peek import MISSING
from portnb.runtime import instrumentable
from portnb.targets import xla

SMALL_TENSOR = 64 * 2**10  # bytes; tensors up to this size are copied at once
SMALL_TOTAL = 2 * 2**20
MOST_BYTES = 32 * 2**20  # all copies together
_MOST_ITEMS = 20_000  # a longer container is recorded by its length alone
_MOST_OBJECTS = 10_000
_STATEFUL = ("torch.nn.Module", "torch.optim.Optimizer", "torch.optim.lr_scheduler.LRScheduler")


@dataclass
class _Tensor:
    tensor: Any
    path: str
    version: int
    grad: Any
    requires_grad: bool
    copy: Any = None

    @property
    def has_changed(self) -> bool:
        return self.tensor._version != self.version


class Snapshot:
    """Containers are copied one level deep. A large tensor is copied only when an optimizer is about to step it.

    `written` are the names that the code may assign, and `read` those whose objects it may change.
    """

    def __init__(self, namespace: dict[str, Any], written: Iterable[str], read: Iterable[str]):
        self.namespace = namespace
        self.bytes = 0
        self._names = {name: namespace.get(name, MISSING) for name in written}
        self._restorers: list[Callable[[], object]] = []
        self._long: list[tuple[str, Any, int]] = []
        self._tensors: dict[int, _Tensor] = {}
        self._seen: set[int] = set()
        self._pending = deque((name, namespace[name], 5) for name in read if name in namespace)
        while self._pending and len(self._seen) < _MOST_OBJECTS:
            self._record(*self._pending.popleft())
        self._pending.clear()
        self._record_generators()

    def _record(self, path: str, value: Any, depth: int) -> None:
        if id(value) in self._seen or type(value) in (int, float, bool, str, type(None)):
            return
        self._seen.add(id(value))
        parts: Iterable[tuple[str, Any]] = ()
        if objects.is_tensor(value):
            self._record_tensor(path, value)
        elif isinstance(value, (list, dict, set, deque)):
            self._record_container(path, value)
            if len(value) <= 500 and not isinstance(value, set):
                parts = ((path, part) for part in (value.values() if isinstance(value, dict) else value))
        elif isinstance(value, tuple):
            parts = ((path, part) for part in value[:100])
        elif objects.is_instance(value, "torch.Generator"):
            self._keep(value.set_state, value.get_state())
        elif objects.is_instance(value, "numpy.random.Generator"):
            self._keep(lambda state: setattr(value.bit_generator, "state", state), value.bit_generator.state)
        elif objects.is_instance(value, "numpy.random.RandomState"):
            self._keep(value.set_state, value.get_state())
        elif isinstance(value, random.Random):
            self._keep(value.setstate, value.getstate())
        elif objects.is_instance(value, "numpy.ndarray"):
            if value.flags.writeable and not is_left_out(value):
                self._keep(lambda copy: value.__setitem__(..., copy), value.copy())
        elif _holds_state(value):
            self._record_container(path, fields := vars(value))
            stores = ("_parameters", "_buffers", "_modules")
            depth += 2 if objects.is_module(value) else 0  # a module's tree is followed to its leaves
            own = (
                (k, v)
                for k, v in fields.items()
                if k in stores or k[0] != "_" or not objects.is_module(value)
            )
            parts = ((path, part) for _, part in own)
        if depth:
            self._pending += ((name, part, depth - 1) for name, part in parts)

    def _keep(self, setter: Callable[[Any], object], state: Any) -> None:
        self._restorers.append(lambda: setter(state))

    def _record_container(self, path: str, container: Any) -> None:
        if len(container) > _MOST_ITEMS:
            self._long.append((path, container, len(container)))
            return

        def refill(items: Any) -> None:
            if _are_the_same(container, items):  # some subclasses refuse to be changed
                return
            container.clear()
            (container.extend if isinstance(container, (list, deque)) else container.update)(items)

        self._keep(refill, dict(container) if isinstance(container, dict) else list(container))

    def _record_tensor(self, path: str, tensor: Any) -> None:
        if (
            objects.is_instance(tensor, "torch.nn.parameter.UninitializedTensorMixin")
            or tensor.is_inference()
        ):
            return
        grad = tensor.grad if tensor.is_leaf else None
        self._tensors[id(tensor)] = record = _Tensor(
            tensor, path, tensor._version, grad, tensor.requires_grad
        )
        if _size(tensor) <= SMALL_TENSOR and self.bytes < SMALL_TOTAL:
            self._copy(record)
        self._pending.append((path, grad, 0))

    def _copy(self, record: _Tensor) -> None:
        """Reading a tensor that is still to be computed would add a compile, so it goes without a copy."""
        tensor = record.tensor
        if record.copy is not None or record.has_changed or tensor.grad_fn is not None:
            return
        if xla.is_pending(tensor):
            record.copy = xla.constant(tensor)
        elif tensor.device.type != "meta" and tensor.layout == sys.modules["torch"].strided:
            with instrumentable.unrecorded():
                record.copy = objects.copy_to(tensor, "cpu")
            self.bytes += _size(tensor)

    def before_step(self, optimizer: Any) -> bool:
        """Copy what an optimizer is about to change. Returns False if that would pass the bound."""
        tensors = objects.tensors_in(optimizer) + [
            t for s in optimizer.state.values() for t in objects.tensors_in(s)
        ]
        records = [r for tensor in tensors if (r := self._tensors.get(id(tensor))) and r.copy is None]
        if self.bytes + sum(_size(record.tensor) for record in records) > MOST_BYTES:
            return False
        for record in records:
            self._copy(record)
        return True

    def _record_generators(self) -> None:
        self._keep(random.setstate, random.getstate())
        if numpy_random := sys.modules.get("numpy.random"):
            self._keep(numpy_random.set_state, numpy_random.get_state())
        if torch := sys.modules.get("torch"):
            self._keep(torch.set_rng_state, torch.get_rng_state())
        self._keep(xla.set_random_state, xla.random_state())

    def copy_of(self, tensor: Any) -> Any:
        return record.copy if (record := self._tensors.get(id(tensor))) else None

    def lost(self, through_data: bool = False) -> str:
        """A variable that has changed and cannot be put back, or "". A change through `.data` leaves no mark."""
        for record in self._tensors.values():
            if record.copy is None and (record.has_changed or (through_data and record.requires_grad)):
                return record.path
        return next((path for path, container, length in self._long if len(container) != length), "")

    def restore(self) -> None:
        for name, value in self._names.items():
            if value is MISSING:
                self.namespace.pop(name, None)
            else:
                self.namespace[name] = value
        for restorer in self._restorers:
            restorer()
        for record in self._tensors.values():
            tensor = record.tensor
            if record.copy is not None:
                if (
                    tensor.device.type == "xla"
                ):  # `copy_` would not revive a tensor that a failed sync destroyed
                    tensor.data = record.copy.to(tensor.device)
                elif tensor.shape == record.copy.shape and not tensor.equal(record.copy.to(tensor.device)):
                    tensor.data.copy_(record.copy)
                record.version = tensor._version
            if tensor.is_leaf:
                tensor.requires_grad_(record.requires_grad).grad = record.grad


def is_left_out(value: Any) -> bool:
    """Whether a value is data that a snapshot neither copies nor sees changing."""
    if objects.is_instance(value, "numpy.ndarray"):
        return value.nbytes > SMALL_TENSOR
    return objects.is_instance(value, "pandas.DataFrame", "pandas.Series")


def _are_the_same(container: Any, items: Any) -> bool:
    now, then = ([*c, *c.values()] if isinstance(c, dict) else c for c in (container, items))
    return len(now) == len(then) and all(map(operator.is_, now, then))


def _size(tensor: Any) -> int:
    return tensor.numel() * tensor.element_size()


def _holds_state(value: Any) -> bool:
    kind = type(value)
    plain = kind.__name__ in ("SimpleNamespace", "Namespace") or objects.is_users(kind)
    loader = objects.is_instance(value, "torch.utils.data.DataLoader", "torch.utils.data.Sampler")
    return (plain or loader or objects.is_instance(value, *_STATEFUL)) and isinstance(
        getattr(value, "__dict__", None), dict
    )
