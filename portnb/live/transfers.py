"""The copies between the host and the device that a running cell has made, for as long as both ends are there."""

from __future__ import annotations

import ast
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import ref

from portnb.live import objects

_MOST_PER_CALL, _MOST_HELD = 1024, 16 << 20  # copies; bytes, besides the latest


class Transfer(NamedTuple):
    """By storage, which outlives the tensor of `w.data` and the one that `numpy()` is called on."""

    host: ref[Any]
    device: ref[Any]
    on_host: tuple[Any, ...]  # the `elements` of each end
    on_device: tuple[Any, ...]

    @property
    def is_alive(self) -> bool:
        return self.host() is not None and self.device() is not None


def elements(tensor: Any) -> tuple[Any, ...]:
    return tensor.storage_offset(), tuple(tensor.shape), tensor.stride(), tensor.dtype


class Transfers:
    def __init__(self) -> None:
        self._by_call: dict[ast.Call, deque[Transfer]] = defaultdict(lambda: deque(maxlen=_MOST_PER_CALL))
        self._held: deque[Any] = deque()
        self._bytes = 0

    def note(self, call: ast.Call, source: Any, result: Any) -> None:
        if not (_is_plain(source) and _is_plain(result) and source.dtype == result.dtype):
            return
        host, device = (result, source) if source.is_xla else (source, result)
        if host.is_cpu and device.is_xla:
            here, there = host.untyped_storage(), device.untyped_storage()
            self._by_call[call].append(Transfer(ref(here), ref(there), elements(host), elements(device)))
            if not here.resizable():
                self._hold(here)

    def _hold(self, storage: Any) -> None:
        """The storage of `from_numpy(w)` ends before `w` does, and nothing leads from it to the array."""
        while self._bytes > _MOST_HELD:
            self._bytes -= self._held.popleft().nbytes()
        self._held.append(storage)
        self._bytes += storage.nbytes()

    def alive(self, counts: Callable[[ast.Call], bool]) -> list[Transfer]:
        found = ((call, [t for t in made if t.is_alive]) for call, made in self._by_call.items())
        return [transfer for call, made in found if made and counts(call) for transfer in made]

    def clear(self) -> None:
        self._by_call.clear()
        self._held.clear()
        self._bytes = 0


def _is_plain(value: Any) -> bool:
    kinds = objects.lookup("torch.Tensor"), objects.lookup("torch.nn.Parameter")
    return type(value) in kinds and not value.is_nested and objects.lookup("torch._C._has_storage")(value)
