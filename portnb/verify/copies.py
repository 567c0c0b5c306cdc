"""Deep copies of what a step can change, kept on the CPU. None of the user's code runs to make them."""

from __future__ import annotations

import copy
import io
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from types import BuiltinMethodType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

from portnb.live import objects
from portnb.targets import xla
from portnb.verify import kinds

_SHARED_FROM = (
    2**23
)  # elements of an array, or a CPU tensor that does not learn: a data set or a replay buffer
_ATOMS = frozenset({int, float, bool, str, bytes, complex, type(None)})
_BASES = (OrderedDict, defaultdict, dict, list, set, deque, SimpleNamespace, object)


OUTPUT = object()  # takes the place of a file that is written to, which must not be kept from closing


class Frozen:
    """Values as they were when they were added. `thaw` makes a fresh copy of them all."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self.shared: list[Any] = []  # met on the way, and not copied
        self.kinds: dict[type, None] = {}  # of the objects that were copied
        self.attached: list[Any] = []  # the autograd nodes that tensors were parted from
        self._homes: dict[int, Any] = {}
        self._pending: list[tuple[Any, Any]] = []
        self._copier: _Copier | None = _Copier(self._to_cpu, self._share, self.kinds)

    def add(self, value: Any) -> None:
        assert self._copier is not None
        self.values.append(self._copier.copy(value))

    def close(self) -> Frozen:
        """Read the tensors that XLA has still to compute, and let go of the real values."""
        for (kept, _), values in zip(self._pending, to_host([t for _, t in self._pending]), strict=True):
            kept.data.copy_(values)
        self._pending, self._copier = [], None
        return self

    def thaw(self, on_cpu: bool, stand_in: Callable[[Any], Any]) -> list[Any]:
        """`stand_in` gives what takes the place of an object that was not copied."""

        def place(tensor: Any) -> Any:
            return objects.copy_to(tensor, "cpu" if on_cpu else self._homes.get(id(tensor), "cpu"))

        return _Copier(lambda tensor: _like(tensor, place), stand_in, {}).copy(self.values)

    def _share(self, value: Any) -> Any:
        if issubclass(type(value), io.IOBase) and not value.closed and value.writable():
            return OUTPUT
        self.shared.append(value)
        return value

    def _to_cpu(self, tensor: Any) -> Any:
        def read(real: Any) -> Any:
            if not xla.is_pending(real):
                return objects.copy_to(real, "cpu")
            self._pending.append(
                (sys.modules["torch"].zeros(real.shape, dtype=real.dtype, device="cpu"), real)
            )
            return self._pending[-1][0]

        if tensor.grad_fn is not None:
            self.attached.append(tensor.grad_fn)
        kept = _like(tensor, read)
        self._homes[id(kept)] = tensor.device
        if kept.grad is not None:
            self._homes[id(kept.grad)] = tensor.device
        return kept


def to_host(tensors: Sequence[Any]) -> list[Any]:
    """CPU copies. Those still to be computed are read together, since each read compiles all that led to it."""
    torch, copies = sys.modules["torch"], {}
    groups: dict[Any, dict[int, Any]] = defaultdict(dict)
    for tensor in tensors:
        if xla.is_pending(tensor) and tensor.numel():
            groups[tensor.dtype, tensor.device][id(tensor)] = tensor
        else:
            copies[id(tensor)] = objects.copy_to(tensor, "cpu")
    for group in groups.values():
        joined = torch.cat([tensor.detach().reshape(-1) for tensor in group.values()]).cpu()
        parts = joined.split([tensor.numel() for tensor in group.values()])
        copies |= {key: part.view(group[key].shape) for key, part in zip(group, parts, strict=True)}
    return [copies[id(tensor)] for tensor in tensors]


def is_large(value: Any) -> bool:
    if objects.is_tensor(value):
        return value.device.type == "cpu" and not value.requires_grad and value.numel() > _SHARED_FROM
    return objects.is_instance(value, "numpy.ndarray") and value.size > _SHARED_FROM


def _like(tensor: Any, values_of: Callable[[Any], Any]) -> Any:
    values = values_of(tensor)
    if objects.is_instance(tensor, "torch.nn.Parameter"):
        values = objects.lookup("torch.nn.Parameter")(values, tensor.requires_grad)
    if tensor.is_leaf and tensor.requires_grad:
        values.requires_grad_().grad = None if tensor.grad is None else values_of(tensor.grad)
    return values


class _Copier:
    """Unlike `copy.deepcopy` it asks an object nothing, so a `__getattr__` or `__getstate__` cannot mislead it."""

    def __init__(self, tensor: Callable[[Any], Any], share: Callable[[Any], Any], met: dict[type, None]):
        self._tensor, self._share, self._met = tensor, share, met
        self._done: dict[int, Any] = {}
        self._alive: list[Any] = []  # so that no id is used twice

    def copy(self, value: Any) -> Any:
        if type(value) in _ATOMS:
            return value
        if id(value) not in self._done:
            self._alive.append(value)
            self._done[id(value)] = self._new(value)
        return self._done[id(value)]

    def _new(self, value: Any) -> Any:
        kind = type(value)
        if objects.is_instance(value, "torch.nn.parameter.UninitializedTensorMixin"):
            return copy.deepcopy(value)
        if is_large(value):
            return self._share(value)
        if objects.is_tensor(value):
            new = self._done[id(value)] = self._tensor(value)
            vars(new).update({name: self.copy(part) for name, part in vars(value).items()})
            return new
        if objects.is_instance(value, "numpy.generic"):
            return value
        if objects.is_instance(value, "numpy.ndarray"):
            return value.copy()
        if objects.is_instance(value, *kinds.GENERATORS, "torch.jit.ScriptModule"):
            return self._natively(value)
        if kind is MethodType:
            return MethodType(self.copy(value.__func__), self.copy(value.__self__))
        if kind is BuiltinMethodType and issubclass(type(value.__self__), kinds.CONTAINERS):
            return getattr(self.copy(value.__self__), value.__name__)
        if kind is partial:
            return partial(self.copy(value.func), *self.copy(value.args), **self.copy(value.keywords))
        if issubclass(kind, tuple):
            self._met[kind] = None
            items = [self.copy(item) for item in value]
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            return kind(items) if hasattr(kind, "n_fields") else tuple.__new__(kind, items)
        return self._object(value) if kind in _BASES[:-1] or kinds.is_copied(value) else self._share(value)

    def _natively(self, value: Any) -> Any:
        new = copy.deepcopy(value)
        if objects.is_module(
            value
        ):  # its tensors live in C++, and must be those that the optimizer's copy has
            for layer, real in zip(new.modules(), value.modules(), strict=True):
                for name, tensor in (
                    *real.named_parameters(recurse=False),
                    *real.named_buffers(recurse=False),
                ):
                    setattr(layer, name, self.copy(tensor))
        return new

    def _object(self, value: Any) -> Any:
        kind = type(value)
        self._met[kind] = None
        base: Any = next(base for base in _BASES if issubclass(kind, base))
        new = self._done[id(value)] = base.__new__(kind)
        if issubclass(base, dict):
            if base is defaultdict:
                new.default_factory = self.copy(value.default_factory)
            for key, item in list(base.items(value)):
                base.__setitem__(new, self.copy(key), self.copy(item))
        elif base in (list, set, deque):
            items = [self.copy(item) for item in base.__iter__(value)]
            base.__init__(new, items, *([value.maxlen] if base is deque else []))
        if kind in _BASES[:-2]:
            return new
        if (real := kinds.fields_of(value)) is value:  # `self.__dict__ = self`
            object.__setattr__(new, "__dict__", new)
            return new
        fields = kinds.fields_of(new)
        fields.update({name: self.copy(part) for name, part in list(real.items())})
        for owner in (owner for owner in kind.__mro__ if "__slots__" in vars(owner)):
            for slot in (slot for slot in vars(owner).values() if type(slot) is MemberDescriptorType):
                with suppress(AttributeError):
                    slot.__set__(new, self.copy(slot.__get__(value)))
        # A scheduler and `torch.compile` leave functions there that are tied to the real object.
        if objects.is_optimizer(value):
            fields.pop("step", None)
        elif objects.is_module(value):
            fields.pop("_compiled_call_impl", None)
            if "_orig_mod" in fields["_modules"]:
                fields["forward"] = fields["_modules"]["_orig_mod"].__call__
        return new
