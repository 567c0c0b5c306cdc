"""What an expression may stand for, and whose memory that may be. `evaluation` works these out."""

from __future__ import annotations

import ast
import functools
import gc
import itertools
import types
from collections import UserDict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from portnb.live import objects
from portnb.live.peek import MISSING

Kind = Literal[
    "constant",  # a number, a string, a device: what cannot change
    "tensor",
    "array",
    "container",
    "iterator",
    "module",
    "optimizer",
    "function",  # the user's, also a lambda, a method or a class
    "instance",  # of one of the user's classes, other than a module
    "library",  # an imported module, function or class
    "method",  # of something that is not the user's
    "object",  # of a library's class
    "unknown",
]
# A place in memory: the expression that allocates it, a live object's id, a range of addresses, an attribute of such
# a place as (place, name), or one of these.
Memory = frozenset[ast.AST | int | range | tuple[ast.AST | int, str] | str]
ANYWHERE, EARLIER, GRADIENTS, RANDOM_STATE = "anywhere", "earlier", "gradients", "random state"
_DEEPEST = 12
_MOST_ITEMS = 300  # looked at in a live container
_CONSTANTS = (type(None), int, float, complex, str, bytes, range, slice, frozenset, type(...))
_TORCH_CONSTANTS = ("torch.device", "torch.dtype", "torch.Size", "numpy.generic", "numpy.dtype")


@dataclass(frozen=True)
class Value:
    kind: Kind
    name: str = ""  # dotted, of a library's function or of an object's class; a method's own
    own: Memory = frozenset()  # what a change in place would write to
    parts: Values = ()  # what it was made from or holds; for a method, its object
    definition: Any = None  # the user's function, lambda or class
    scope: Any = None  # where that function was defined
    live: Any = field(default=MISSING, compare=False, repr=False)
    identity: int = 0  # the id of `live`
    slots: tuple[Values, ...] = ()  # the parts of a tuple, in order

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        """Kept, since parts are shared and nest deeply."""
        return hash((self.kind, self.name, self.own, self.parts, self.definition, self.scope, self.identity))

    def within(self, memory: Memory) -> Value:
        return self if self.kind == "constant" or memory <= self.own else replace(self, own=self.own | memory)


Values = tuple[Value, ...]  # the alternatives
CONSTANT: Values = (Value("constant"),)
UNKNOWN: Values = (Value("unknown", own=frozenset([ANYWHERE])),)


def merged(values: Iterable[Value]) -> Values:
    """The alternatives, with one for all tensors and one for all arrays."""
    found: dict[Any, Value] = {}
    for value in values:
        if value.kind in ("tensor", "array", "unknown") and value.kind in found:
            found[value.kind] = Value(value.kind, own=found[value.kind].own | value.own)
        else:
            found[value.kind if value.kind in ("tensor", "array", "unknown") else value] = value
    return tuple(found.values())


def fresh(kind: Kind, node: ast.AST, parts: Values = (), name: str = "") -> Values:
    """Something that an expression has just made."""
    return CONSTANT if kind == "constant" else (Value(kind, name, frozenset([node]), parts),)


def observed(live: Any) -> Value:
    kind = _kind_of(live)
    if kind == "constant":
        return CONSTANT[0]
    named = live if kind in ("library", "function") else type(live)
    name = f"{getattr(named, '__module__', '')}.{getattr(named, '__qualname__', '')}".removeprefix(
        "builtins."
    )
    if isinstance(live, types.ModuleType):
        name = live.__name__
    own = frozenset([EARLIER, *memory_of(live)])
    return Value(kind, name.replace("_VariableFunctionsClass.", ""), own, live=live, identity=id(live))


def _kind_of(live: Any) -> Kind:
    kind = type(live)
    if issubclass(kind, _CONSTANTS) or objects.is_instance(live, *_TORCH_CONSTANTS):
        return "constant"
    if objects.is_tensor(live):
        return "tensor"
    if objects.is_instance(live, "numpy.ndarray"):
        return "array"
    if objects.is_module(live):
        return "module"
    if issubclass(kind, type):
        return "function" if objects.is_users(live) else "library"
    if kind is types.FunctionType:
        return "function" if objects.is_users(live) else "library"
    if kind in (types.ModuleType, types.BuiltinFunctionType) or objects.is_instance(live, "numpy.ufunc"):
        return "library"
    if hasattr(kind, "__next__"):
        return "iterator"
    if objects.is_optimizer(live):
        return "optimizer"
    if objects.is_users(kind) and not issubclass(kind, tuple):
        return "instance"
    return "container" if issubclass(kind, (list, tuple, dict, set, deque, UserDict)) else "object"


def memory_of(live: Any) -> list[int | range]:
    """A live object's id, and for a tensor or an array its storage."""
    if objects.is_instance(live, "numpy.ndarray"):
        while isinstance(live.base, type(live)):
            live = live.base
        start = live.__array_interface__["data"][0]
        return [id(live), range(start, start + live.nbytes)]
    if (
        objects.is_tensor(live)
        and not objects.is_lazy(live)
        and objects.lookup("torch._C._has_storage")(live)
    ):
        storage = live.untyped_storage()
        if not live.is_cpu or objects.lookup("torch._is_functional_tensor")(live):
            return [id(live), storage._cdata]
        return [id(live), range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())]
    return [id(live)]


def contents(value: Value) -> Values:
    """What a container, an object or a module holds."""
    live = value.live
    if live is MISSING or value.kind in ("tensor", "array", "library", "function"):
        return value.parts
    items: Iterable[Any]
    if value.kind in ("module", "optimizer"):
        items = [*objects.tensors_in(live), *(live.children() if value.kind == "module" else ())]
        items += [live.param_groups, live.state] if value.kind == "optimizer" else []
    elif isinstance(live, functools.partial):
        items = [*live.args, *live.keywords.values()]
    elif value.kind == "container":
        live = live.data if isinstance(live, UserDict) else live
        items = itertools.islice(dict.values(live) if isinstance(live, dict) else live, _MOST_ITEMS)
    elif hasattr(live, "__dict__"):
        items = live.__dict__.values()
    else:  # a view of a dict, an object with slots
        items = gc.get_referents(live)[:_MOST_ITEMS]
    return merged([*value.parts, *map(observed, items)])


def reach(values: Iterable[Value], depth: int = 4) -> Memory:
    """The memory of some values, and of all that they hold."""
    found: set[Any] = set()
    level = set(values)
    for passed in range(_DEEPEST):
        found.update(*(value.own for value in level))
        # Further down, only lists and dicts are entered: a library's objects lead everywhere.
        holders = (v for v in level if v.kind == "container" or (passed < depth and v.kind != "library"))
        level = {part for value in holders for part in contents(value)}
    return frozenset(found)


def own(values: Iterable[Value]) -> Memory:
    return frozenset().union(*(value.own for value in values))


def fields(memory: Memory, name: str) -> Memory:
    """The places of one attribute of some objects. They overlap the objects, and not their other attributes."""
    return frozenset((place, name) if isinstance(place, (ast.AST, int)) else place for place in memory)


def wholes(memory: Memory) -> Memory:
    """Each attribute replaced by its object."""
    return frozenset(place[0] if isinstance(place, tuple) else place for place in memory)


def overlap(first: Memory, second: Memory) -> bool | None:
    """Whether two sets of places may have one in common. None if one of them could be anywhere."""
    if (first & (second | wholes(second)) | second & wholes(first)) - {ANYWHERE, EARLIER}:
        return True
    ours, theirs = ([place for place in memory if isinstance(place, range)] for memory in (first, second))
    if any(a.start < b.stop and b.start < a.stop for a in ours for b in theirs):
        return True
    objects_of = [memory - {GRADIENTS, RANDOM_STATE} for memory in (first, second)]
    return None if all(objects_of) and ANYWHERE in first | second else False
