"""Which tensors and arrays were in one memory, before a fix added a move or a copy?"""

from __future__ import annotations

import ast
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from portnb.facts import values as known
from portnb.facts.evidence import Evidence
from portnb.facts.interpreter import Effect
from portnb.live import holders, objects
from portnb.live.transfers import Transfers, elements
from portnb.source import tree

Layout = tuple[int, tuple[int, ...], tuple[int, ...]]  # address, shape, and strides in bytes
_GRAD = ".grad"
_VIEWS, _MOVES = ("data", "T", "mT"), ("to", "cpu", "numpy", "type", "type_as")
_UNKNOWN: Layout = 0, (1 << 62,), (1,)  # of a tensor on the device of which only a part was copied


class Copy:
    """A tensor or an array, which may be in a layer's slot. It keeps neither alive."""

    def __init__(self, item: Any, layer: Any = None, slot: str = "", place: Layout | None = None):
        self.layout, self.identity, self.slot = place or layout(item), id(item), slot
        self._item, self._layer = weakref.ref(item), weakref.ref(layer) if slot else lambda: None
        self._dtype, self._has_moved = item.dtype, False
        self.storage = storage_of(item)  # which it has got first, on the side where it is now
        self.missed = ""  # what is said of a change that it has missed
        self.checksum: int | None = None  # of its values, when they were last compared

    @property
    def layer(self) -> Any:
        return self._layer()

    @property
    def value(self) -> Any:
        """None once it is gone. A slot that has been assigned or cast would share nothing on the CPU either."""
        tensor = self._item()
        if self.slot:
            tensor = dict(_slots(self.layer)).get(self.slot) if self.layer is not None else None
        if getattr(tensor, "is_xla", False) and not self._has_moved:
            self._item, self._has_moved, self.storage = weakref.ref(tensor), True, storage_of(tensor)
        return tensor if tensor is self._item() and getattr(tensor, "dtype", None) == self._dtype else None

    @property
    def memory(self) -> known.Memory:
        return frozenset([*known.memory_of(self.value), *[known.GRADIENTS] * self.slot.endswith(_GRAD)])

    @property
    def learns(self) -> bool:
        return getattr(self.value, "requires_grad", False)

    def is_changed_by(self, effect: Effect) -> bool:
        if effect.kind == "statistics":
            return (
                effect.layer is not None and effect.layer is self.layer and self.slot in self.layer._buffers
            )
        is_step = tree.last_name(effect.node) in ("step", "optimizer_step")
        return (self.learns or not is_step) and bool(known.overlap(effect.memory, self.memory))


class Change(NamedTuple):
    """Some writes reach the copies in one memory, and not those in another."""

    changed: list[Copy]
    stale: list[Copy]
    writes: list[Effect]

    @property
    def is_unlikely(self) -> bool:
        """A write to all of a model, as by `load_state_dict`, seldom changes a tensor that does not learn."""
        first = self.changed[0]
        return not first.learns and all(
            e.kind == "write" and id(first.layer) in e.memory for e in self.writes
        )


_groups: list[list[Copy]] = []


def note(evidence: Evidence, module: Any) -> None:
    """Call it before the move."""
    if not objects.is_module(module):
        return
    found = [Copy(*entry) for entry in _within_reach(evidence, module) if is_on_host(entry[0])]
    own = set(map(id, module.modules()))
    for group in _overlapping(found):
        is_one_parameter = len({copy.identity for copy in group}) == 1 and _is_parameter(group[0].value)
        if len(group) > 1 and not is_one_parameter and any(id(copy.layer) in own for copy in group):
            _join(group)


def note_copies(evidence: Evidence, is_added: Callable[[ast.Call], bool]) -> None:
    """Of the tensors that the cell has copied since the last time, by the calls that made no copy on the CPU."""
    transfers = evidence.observations.of(Transfers)
    made = transfers.alive(is_added)
    found = _within_reach(evidence) if made else []
    on_host, on_device = [Copy(*entry) for entry in found if is_on_host(entry[0])], defaultdict(list)
    for entry in (entry for entry in found if objects.is_tensor(entry[0]) and entry[0].is_xla):
        on_device[known.memory_of(entry[0])[-1]].append(entry)
    for transfer in made:
        host, (offset, shape, strides, dtype) = transfer.host(), transfer.on_host
        if host is None or not (sharers := on_device[getattr(transfer.device(), "_cdata", 0)]):
            continue
        place = host.data_ptr() + offset * dtype.itemsize, shape, tuple(n * dtype.itemsize for n in strides)
        here = [copy for copy in on_host if copy.layout == place]
        here = here or [copy for copy in on_host if _meet(copy.layout, place)]
        there = [Copy(*entry, place) for entry in sharers if elements(entry[0]) == transfer.on_device]
        if here:
            _join(here + (there or [Copy(*entry, _UNKNOWN) for entry in sharers]))
    transfers.clear()


def storage_of(item: Any) -> int | range:
    """Equal for two with the same `layout` if they are still one memory."""
    return known.memory_of(item)[-1] if getattr(item, "is_xla", False) else layout(item)[0]


def _meet(first: Layout, second: Layout) -> bool:
    return bool(known.overlap(frozenset([_span(first)]), frozenset([_span(second)])))


def _within_reach(evidence: Evidence, module: Any = None) -> list[tuple[Any, Any, str]]:
    """The tensors and arrays that the variables or a module hold, each with its layer and slot if it has them."""
    own = () if module is None else module.modules()
    layers = {id(layer): layer for layer in (*own, *evidence.layers())}.values()
    held = (*holders.held(module), *(item for _, item in holders.by_variable(evidence.variables)))
    found = [(tensor, layer, slot) for layer in layers for slot, tensor in _slots(layer)]
    return found + [(item, None, "") for item in {id(item): item for item in held}.values()]


def _slots(layer: Any) -> Iterator[tuple[str, Any]]:
    yield from layer._parameters.items()
    yield from layer._buffers.items()
    yield from (
        (name + _GRAD, p.grad) for name, p in layer._parameters.items() if p is not None and p.is_leaf
    )


def _is_parameter(item: Any) -> bool:
    """A move keeps such a tensor one object for all that hold it, or `lost-in-move` does."""
    return objects.is_instance(item, "torch.nn.Parameter")


def _overlapping(copies: list[Copy]) -> Iterator[list[Copy]]:
    group: list[Copy] = []
    end = 0
    for copy in sorted(copies, key=lambda copy: _span(copy.layout).start):
        if (span := _span(copy.layout)).start >= end:
            yield group
            group = []
        group, end = [*group, copy], max(end, span.stop)
    yield group


def _span(place: Layout) -> range:
    start, shape, strides = place
    reach = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return range(start + sum(min(step, 0) for step in reach), start + sum(max(step, 0) for step in reach) + 1)


def covers(whole: Copy, part: Copy) -> bool:
    outer, inner = _span(whole.layout), _span(part.layout)
    return outer.start <= inner.start and inner.stop <= outer.stop


def _join(group: list[Copy]) -> None:
    """A second model may be made from the same variable."""
    new = {(id(copy.value), id(copy.layer), copy.slot) for copy in group}
    for earlier in groups():
        if others := [copy for copy in earlier if (id(copy.value), id(copy.layer), copy.slot) not in new]:
            if len(others) == len(earlier):
                continue
            group += others
        _groups.remove(earlier)
    _groups.append(group)


def has_groups() -> bool:
    """A quick test, which may count some that are gone."""
    return bool(_groups)


def groups() -> list[list[Copy]]:
    for group in _groups:
        group[:] = [copy for copy in group if copy.value is not None]
    _groups[:] = [group for group in _groups if len(group) > 1]
    return list(_groups)


def target_of(evidence: Evidence, write: Effect) -> ast.AST:
    """`w` of `w *= 2`, `w[0] = 1` and `w.data.view(-1).zero_()`: the nearest live tensor on the same device."""
    node = getattr(write.node, "target", write.node)
    if isinstance(node, ast.Call) and (tree.keyword(node, "out") or evidence.program.called(node)):
        node = tree.argument(node, None, "out") or tree.argument(node, 0, "tensor") or node
    while not holders.is_data(evidence.value(node)):
        if isinstance(node, ast.Subscript) or (isinstance(node, ast.Attribute) and node.attr in _VIEWS):
            node = node.value
        elif tree.method_name(node) not in ("", *_MOVES) and not evidence.program.called(node):
            node = tree.receiver(node)
        else:
            break
    return node


def _data_in(evidence: Evidence, target: ast.AST) -> list[Any]:
    """A `_foreach` op takes a list."""
    value = [*map(evidence.value, target.elts)] if isinstance(target, ast.List) else evidence.value(target)
    return [*filter(holders.is_data, value if type(value) in (list, tuple) else [value])]


def _candidates(group: list[Copy], items: list[Any]) -> list[Copy]:
    """By the source, `w.cpu()` may be `w`. A live target says which of the two it is, or on which side."""
    if not items:
        return group
    memory = frozenset(place for item in items for place in known.memory_of(item))
    sides = {getattr(item, "is_xla", False) for item in items}
    same = [copy for copy in group if known.overlap(memory, copy.memory)]
    return same or [copy for copy in group if getattr(copy.value, "is_xla", False) in sides]


def rebound_in(statement: ast.stmt) -> set[str]:
    stores = (n for n in tree.walk(statement) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
    return {name.id for name in stores if not isinstance(tree.parent(name), ast.AugAssign)}


def changes(evidence: Evidence, statement: ast.stmt, writes: list[Effect]) -> Iterator[Change]:
    targets = {
        w: _data_in(evidence, target_of(evidence, w)) for w in writes if tree.contains(statement, w.node)
    }
    for group in groups():
        reaching: dict[Copy, list[Effect]] = {copy: [] for copy in group}
        for write in writes:
            for copy in (c for c in _candidates(group, targets.get(write, [])) if c.is_changed_by(write)):
                reaching[copy].append(write)
        if not (first := next((copy for copy in group if reaching[copy]), None)):
            continue
        changed = [copy for copy in group if known.overlap(copy.memory, first.memory)]
        others = [copy for copy in group if not reaching[copy] and copy not in changed]
        # On the CPU a new `.data` reaches only the same object, and parts that from the rest.
        stores = (effect.node for effect in reaching[first] if effect.name == ".data")
        if rebinding := [node for node in stores if not isinstance(tree.parent(node), ast.AugAssign)]:
            others = [copy for copy in others if copy.identity == first.identity]
            if any(tree.contains(statement, node) for node in rebinding):
                group[:] = [copy for copy in group if copy.identity == first.identity]
        while others:
            stale = [copy for copy in others if known.overlap(copy.memory, others[0].memory)]
            others = [copy for copy in others if copy not in stale]
            yield Change(changed, stale, reaching[first])


def wholes(variables: Mapping[str, Any], tensors: list[Any]) -> list[Any]:
    """The tensors and arrays with an expression that have just the elements of one of these."""
    layouts = {layout(tensor) for tensor in tensors if is_on_host(tensor)}
    found = (value for _, value in objects.survey(variables)) if layouts else ()
    return [value for value in found if is_on_host(value) and layout(value) in layouts]


def is_on_host(item: Any) -> bool:
    """An array, or a dense tensor on the CPU, with elements, and outside any graph."""
    if not objects.is_tensor(item):
        return objects.is_instance(item, "numpy.ndarray") and item.size > 0
    if objects.is_lazy(item) or item.is_nested or not (item.is_cpu and item.is_leaf):
        return False
    return objects.lookup("torch._C._has_storage")(item) and item.numel() > 0 and item.data_ptr() > 0


def layout(item: Any) -> Layout:
    """Equal for a tensor and an array that have the same elements in the same places."""
    if objects.is_tensor(item):
        return item.data_ptr(), tuple(item.shape), tuple(step * item.element_size() for step in item.stride())
    return item.ctypes.data, item.shape, item.strides
