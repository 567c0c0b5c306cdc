"""Which variables shared their memory with a model's buffers and frozen weights, before a fix moved it?"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from portnb.facts import values as known
from portnb.live import holders, objects

Layout = tuple[int, tuple[int, ...], tuple[int, ...]]  # address, shape, and strides in bytes


class Origin:
    """What a layer's slot held on the CPU."""

    def __init__(self, slot: str, tensor: Any, sharers: list[Any]):
        self.slot, self.dtype, self._layout = slot, tensor.dtype, layout(tensor)
        self._tensor, self._sharers = weakref.ref(tensor), list(map(weakref.ref, sharers))
        self.moved: Callable[[], Any] | None = None  # what the move has put in the slot

    @property
    def tensor(self) -> Any:
        """That very object, if a variable holds it. Then the two would share a new `.data` too."""
        return tensor if is_frozen(tensor := self._tensor()) else None

    @property
    def layout(self) -> Layout:
        return self._layout if self.tensor is None else layout(self.tensor)

    @property
    def memory(self) -> known.Memory:
        """Empty once nothing holds it."""
        start = self.layout[0]
        alive = (item for reference in self._sharers if (item := reference()) is not None)
        places = (place for item in alive for place in known.memory_of(item))
        return frozenset(place for place in places if isinstance(place, range) and start in place)


_origins: weakref.WeakKeyDictionary[Any, list[Origin]] = weakref.WeakKeyDictionary()  # by layer


def note(variables: Mapping[str, Any], module: Any) -> None:
    """Call it before the move."""
    if not objects.is_module(module) or not any(map(is_frozen, objects.tensors_in(module))):
        return
    held = [(item, frozenset(known.memory_of(item))) for _, item in holders.by_variable(variables)]
    for layer in module.modules():
        for slot, tensor in (*layer._parameters.items(), *layer._buffers.items()):
            own = frozenset(known.memory_of(tensor) if is_frozen(tensor) else ())
            if sharers := own and [item for item, memory in held if known.overlap(memory, own)]:
                others = [origin for origin in _origins.get(layer, ()) if origin.slot != slot]
                _origins[layer] = [*others, Origin(slot, tensor, sharers)]


def on_device() -> Iterator[tuple[Any, Origin]]:
    """Each with its layer. A slot that has been assigned or cast since would share nothing on the CPU either."""
    for layer, found in list(_origins.items()):
        for origin in found:
            tensor = layer._parameters.get(origin.slot, layer._buffers.get(origin.slot))
            if tensor is not None and tensor.is_xla and tensor.dtype == origin.dtype and origin.memory:
                origin.moved = origin.moved or weakref.ref(tensor)
                if origin.moved() is tensor:
                    yield layer, origin


def forget(layer: Any, origin: Origin) -> None:
    _origins[layer].remove(origin)


def wholes(variables: Mapping[str, Any], *layouts: Layout) -> dict[str, Any]:
    """The CPU tensors and arrays that have one of these layouts, by expression."""
    found = objects.survey(variables) if layouts else ()
    data = ((path, v) for path, v in found if is_frozen(v) or objects.is_instance(v, "numpy.ndarray"))
    return {path: value for path, value in data if layout(value) in layouts}


def is_frozen(tensor: Any) -> bool:
    if not objects.is_tensor(tensor) or objects.is_lazy(tensor) or tensor.is_nested:
        return False
    return tensor.is_cpu and not tensor.requires_grad and objects.lookup("torch._C._has_storage")(tensor)


def layout(item: Any) -> Layout:
    """Equal for a tensor and an array that have the same elements in the same places."""
    if objects.is_tensor(item):
        return item.data_ptr(), tuple(item.shape), tuple(step * item.element_size() for step in item.stride())
    return item.ctypes.data, item.shape, item.strides
