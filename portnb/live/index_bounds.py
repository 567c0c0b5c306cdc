"""Checks the indices of every lookup on XLA, where nothing else does.

The ops are heard at torch's dispatcher, so a library's lookups count too. Their indices are kept, and read
together once a step of the user's has computed them. Reading at once would make each step wait for the last.
"""

from __future__ import annotations

import re
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from portnb.targets import xla

_MOST_KEPT, _MOST_ELEMENTS = 4096, 1 << 23
_LAG = 32  # executions after which the device is done with a tensor. Each one that is kept slows every sync
_MOST_PENDING = 256  # each is one more output of the step's graph
_SMALL_GRAPH = 24  # nodes
_KEEPS_VALUES = re.compile(
    r"(aten|xla)::(device_data|view|select|generic_slice|slice|permute|expand|(un)?squeeze)"
)


@dataclass(frozen=True, eq=False)
class Lookup:
    indices: Any
    kind: str  # "label", "id" or "index"
    size: int
    lowest: int = 0
    ignored: int | None = None
    place: Any = None


def _labels(scores: Any, labels: Any, weight: Any, reduction: int, ignored: int) -> Iterator[Lookup]:
    yield Lookup(labels, "label", scores.shape[min(1, scores.dim() - 1)], ignored=ignored)


def _ids(table: Any, ids: Any, *rest: Any) -> Iterator[Lookup]:
    yield Lookup(ids, "id", len(table))


def _along_one_axis(source: Any, axis: int, indices: Any, *rest: Any) -> Iterator[Lookup]:
    if -source.dim() <= axis < source.dim():
        yield Lookup(indices, "index", source.shape[axis])


def _subscripts(source: Any, parts: list[Any], *rest: Any) -> Iterator[Lookup]:
    if not any(part is not None and part.element_size() == 1 for part in parts):  # masks take several axes
        pairs = zip(parts, source.shape, strict=False)
        yield from (Lookup(part, "index", size, -size) for part, size in pairs if part is not None)


_OPS: dict[str, Callable[..., Iterator[Lookup]]] = {
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), _labels),
    "embedding": _ids,
    **dict.fromkeys(
        ("gather", "index_select", "scatter.src", "scatter.value", "scatter_add"), _along_one_axis
    ),
    **dict.fromkeys(("index.Tensor", "index_put"), _subscripts),
}


def _source(indices: Any) -> Any:
    """`labels` for `labels.view(-1)`, or else None. It may hold more, so it can show only that all is well."""
    inputs = xla.graph_inputs(indices)
    return (
        inputs[0] if len(inputs) == 1 and all(map(_KEEPS_VALUES.fullmatch, xla.graph_ops(indices))) else None
    )


class IndexBounds:
    def __init__(self) -> None:
        self.checked = self.unread = 0
        self.outside: dict[Any, tuple[Lookup, int]] = {}  # by place, the first index that is out of range
        self._ready: list[Lookup] = []
        self._pending: list[Lookup] = []
        self._elements = self._executions = 0
        self._old, self._marked = 0, 0  # how many were ready at that count of executions
        self._computed: set[Any] = set()  # the places and shapes of the indices that a step has computed
        self._library: Any = None
        self._busy = False

    def start(self, place: Callable[[], Any], crashed: Callable[[Exception], None]) -> None:
        """`place` says where the user's code stands."""
        torch, thread = sys.modules["torch"], threading.get_ident()
        below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

        def kernel(op: Any, lookups: Any, keys: Any, *arguments: Any, **keywords: Any) -> Any:
            if self._busy or not arguments[0].is_xla or threading.get_ident() != thread:
                return op._handle.redispatch_boxed(keys & below, *arguments, **keywords)
            self._busy = True  # one op may be made of another
            try:
                result = op._handle.redispatch_boxed(keys & below, *arguments, **keywords)
                try:
                    for lookup in lookups(*arguments):
                        self._keep(replace(lookup, indices=lookup.indices.clone(), place=place()))
                except Exception as error:
                    crashed(error)
                return result
            finally:
                self._busy = False

        self._library = torch.library.Library("aten", "IMPL")
        for name, lookups in _OPS.items():
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            self._library.impl(op, partial(kernel, op, lookups), "BackendSelect", with_keyset=True)

    @property
    def is_watching(self) -> bool:
        return self._library is not None

    def _keep(self, lookup: Lookup) -> None:
        if not lookup.indices.numel():
            return
        if (executions := xla.executions()) != self._executions:
            self._executions = executions
            self.let_go()
        if executions >= self._marked + _LAG:
            self._read(self._old)
            self._old, self._marked = len(self._ready), executions
        if len(self._ready) >= _MOST_KEPT or self._elements >= _MOST_ELEMENTS:
            self._read()
        self._elements += lookup.indices.numel()
        if not (lookup.indices.is_xla and xla.needs_graph(lookup.indices)):
            self._ready.append(lookup)
        elif len(self._pending) < _MOST_PENDING:
            self._pending.append(lookup)
        else:
            self._stand_in(lookup)

    def let_go(self) -> None:
        """What no sync has computed must not be kept, or it would join the next graph."""
        pending, self._pending = self._pending, []
        for lookup in pending:
            if not xla.needs_graph(lookup.indices):
                self._ready.append(lookup)
                self._computed.add((lookup.place, lookup.indices.shape))
            elif not xla.is_destroyed(lookup.indices):
                self._stand_in(lookup)

    def _stand_in(self, lookup: Lookup) -> None:
        if (source := _source(lookup.indices)) is None:
            self.unread += 1
        else:
            self._ready.append(replace(lookup, indices=source, place=None))

    def finish(self, compute: bool) -> None:
        """With `compute`, the last indices at each place are computed if no step has, and that is little work."""
        if self._library:
            self._library._destroy()
        self._library = None
        waiting = [lookup for lookup in self._pending if xla.needs_graph(lookup.indices)] if compute else []
        for lookup in {lookup.place: lookup for lookup in waiting}.values():
            indices = lookup.indices
            is_new = (lookup.place, indices.shape) not in self._computed and not xla.needs_destroyed(indices)
            if is_new and len(xla.graph_ops(indices)) <= _SMALL_GRAPH and _source(indices) is None:
                self._pending.remove(lookup)
                self._ready.append(replace(lookup, indices=indices.cpu()))
        self.let_go()
        self._read()

    def _read(self, count: int | None = None) -> None:
        ready, self._old = self._ready[:count], 0
        del self._ready[:count]
        self._elements = sum(lookup.indices.numel() for lookup in (*self._ready, *self._pending))
        for lookup in ready:
            self._compare(lookup)

    def _compare(self, lookup: Lookup) -> None:
        if xla.is_pending(lookup.indices):  # a change in place has given its memory away
            self.unread += 1
            return
        values = lookup.indices.cpu().numpy()
        outside = values[(values != lookup.ignored) & ((values < lookup.lowest) | (values >= lookup.size))]
        if outside.size and lookup.place is None:
            self.unread += 1
            return
        self.checked += 1
        if outside.size:
            self.outside.setdefault(lookup.place, (replace(lookup, indices=None), int(outside[0])))
