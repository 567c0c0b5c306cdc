"""Which variables hold a live tensor, or another tensor or array in the same memory."""

from __future__ import annotations

import gc
import itertools
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from portnb.live import objects

_WIDTH, _MOST = 1000, 20_000  # items of one container; objects at one depth
_ENDS = (type, types.ModuleType, types.FrameType, types.TracebackType, types.CodeType, str, int, float)
_OWN_SLOTS = (
    "_parameters",
    "_buffers",
    "_flat_weights",
    "_flat_weight_refs",
)  # which `module.to` fills again


def held(value: Any) -> Iterator[Any]:
    """The tensors and arrays that a value holds, also through closures, classes, hooks and libraries' objects.

    Those in a module's own slots or in an optimizer are left out.
    """
    return filter(is_data, _within(value))


def refers_to(value: Any, tensors: Iterable[Any]) -> bool:
    """Whether a value holds one of these tensors, or its `id`."""
    own = set(map(id, tensors))
    return any((item if type(item) is int else id(item)) in own for item in _within(value))


def every_optimizer() -> list[Any]:
    """Whatever holds them. The search takes some 50 ms, once there has been one."""
    kinds = [objects.lookup("torch.optim.Optimizer")]
    for kind in kinds:  # it grows
        kinds += kind.__subclasses__()
    made = {kind for kind in kinds if hasattr(kind.step, "hooked")}  # by `Optimizer.__init__`
    return [value for value in gc.get_referrers(*made) if type(value) in made] if made else []


def _within(value: Any, depth: int = 6) -> Iterator[Any]:
    level, seen = [value], set[int]()
    for _ in range(depth + 1):
        level = [item for key, item in {id(item): item for item in level}.items() if key not in seen]
        seen.update(map(id, level))
        yield from level
        level = list(itertools.islice((part for item in level for part in _referents(item)), _MOST))


def is_data(value: Any) -> bool:
    return objects.is_instance(value, "torch.Tensor", "numpy.ndarray")


def _referents(value: Any) -> list[Any]:
    kind = type(value)
    if issubclass(kind, type) and objects.is_users(value):
        return list(vars(value).values())
    if issubclass(kind, weakref.ref):
        return [weakref.ref.__call__(value)]
    if issubclass(kind, _ENDS) or is_data(value) or objects.is_optimizer(value):
        return []
    if kind is types.FunctionType:
        return [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__, vars(value)]
    if objects.is_module(value):
        # `spectral_norm` computes `weight` from `weight_orig` again at each call.
        computed = [name.removesuffix("_orig") for name, _ in value._parameters.items()]
        return [part for name, part in vars(value).items() if name not in (*_OWN_SLOTS, *computed)]
    if str(kind.__module__).startswith(("portnb", "IPython", "ipykernel", "matplotlib", "logging")):
        return []
    return value[:_WIDTH] if kind in (list, tuple) else gc.get_referents(value)[:_WIDTH]


def overlapping(tensors: Iterable[Any]) -> list[Any]:
    """Two of these CPU tensors that have an element in common, as after `Parameter(weight.t())`, if any have."""
    torch = objects.lookup("torch")
    dense = (t for t in tensors if t.is_cpu and t.layout == torch.strided and not objects.is_lazy(t))
    ordered = sorted({id(t): t for t in dense if t.numel()}.values(), key=lambda tensor: tensor.data_ptr())
    for first, second in itertools.pairwise(ordered):
        start = (second.data_ptr() - first.data_ptr()) // first.element_size()
        if start < _span(first):
            marks = torch.zeros(max(_span(first), start + _span(second)), dtype=torch.bool, device="cpu")
            marks.as_strided(first.shape, first.stride()).fill_(True)
            if marks.as_strided(second.shape, second.stride(), start).any():
                return [first, second]
    return []


def _span(tensor: Any) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def by_variable(variables: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    return ((name, item) for name, value in objects.user_variables(variables) for item in held(value))
