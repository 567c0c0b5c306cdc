"""Whether running code may touch torch, judged by its source and the live values of the names in it."""

from __future__ import annotations

import ast
import gc
import inspect
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from portnb.live import frames, objects
from portnb.live.peek import MISSING, attribute, builtin
from portnb.source import scopes, tree

_TENSOR_METHODS = frozenset({"to", "cuda", "cpu", "numpy", "detach", "backward", "zero_grad", "state_dict"})
_ATOMS = frozenset({int, float, bool, complex, str, bytes, range, type(None), CodeType, FrameType})
_CONTAINERS = (list, tuple, set, frozenset, deque)
_DEPTH = 5  # references that are followed from a variable
_WIDTH = 32  # items that are looked at in one container
_MOST_OBJECTS = 2000

Definitions = Callable[[CodeType, dict[str, Any]], ast.AST | None]


def may_use_torch(region: ast.stmt, frame: FrameType, definition: Definitions) -> bool:
    """For a running loop or function, with the user's functions that it can reach. Large containers are sampled."""
    code: list[Any] = [*region.body, getattr(region, "test", None)]  # type: ignore[attr-defined]
    named = _named([node for node in code if node], frames.variables(frame))
    pending = deque((value, _DEPTH) for value in named)
    seen: dict[int, Any] = {}
    while pending and len(seen) < _MOST_OBJECTS:
        value, depth = pending.popleft()
        if type(value) in _ATOMS or id(value) in seen:
            continue
        if value is MISSING or _is_from_torch(value):
            return True
        seen[id(value)] = value
        if type(value) is FunctionType:
            inner = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
            inner += gc.get_referents(*value.__closure__ or ())
            if node := definition(value.__code__, value.__globals__):
                inner += _named([node], value.__globals__, only_globals=True)
            pending.extendleft((part, _DEPTH if node else 0) for part in inner if node or depth)
        elif depth:
            pending.extend((part, depth - 1) for part in _held_by(value))
    return False


def _named(
    code: Iterable[ast.AST], variables: Mapping[str, Any], only_globals: bool = False
) -> Iterator[Any]:
    """The values that code reads. MISSING stands for a sign of torch, and for a name that nothing binds."""
    nodes = [node for part in code for node in tree.all_nodes(part)]
    written = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    written |= {node.name or "" for node in nodes if isinstance(node, ast.ExceptHandler)}
    written |= {scopes.bound_name(node) for node in nodes if isinstance(node, ast.alias)}
    for node in nodes:
        if _suggests_torch(node):
            yield MISSING
        elif isinstance(node, ast.Name):
            local = scopes.local_bindings(node.id, node)
            if local and (only_globals or tree.enclosing(local[0], (ast.comprehension, ast.Lambda))):
                continue
            value = variables.get(node.id, builtin(node.id))
            if value is not MISSING or not (local or node.id in written):
                yield _narrowed(node, value)


def _suggests_torch(node: ast.AST) -> bool:
    if isinstance(node, ast.alias):
        return "torch" in scopes.loaded(node)
    if isinstance(node, ast.Attribute):
        return node.attr in _TENSOR_METHODS
    return isinstance(node, ast.Expr) and node.lineno in tree.cell_of(node).escaped


def _narrowed(node: ast.AST, value: Any) -> Any:
    """For `self` in `self.vocab`, the vocabulary: the rest of the object is not used."""
    while isinstance(around := tree.parent(node), ast.Attribute) and not objects.is_tensor(value):
        if (inner := _attribute(value, around.attr)) is MISSING or _is_torch_module(value):
            break
        node, value = around, inner
    return value


def _attribute(owner: Any, name: str) -> Any:
    """Where it can, it leaves `__dict__` alone: once that has been asked for, an object's attributes are slower."""
    declared = inspect.getattr_static(type(owner), name, MISSING)
    if (declared is MISSING or type(declared) is FunctionType) and not issubclass(type(owner), type):
        with suppress(AttributeError):
            return object.__getattribute__(owner, name)
    return attribute(owner, name)


def _is_torch_module(value: Any) -> bool:
    return type(value) is ModuleType and _is_from_torch(value)


def _is_from_torch(value: Any) -> bool:
    """torchvision, torch_xla and pytorch_lightning count too."""
    kind = type(value)
    if issubclass(kind, ModuleType):
        homes = [vars(value).get("__name__")]
    elif kind in (FunctionType, type(len)):
        homes = [value.__module__]
    else:
        homes = [base.__module__ for base in (value if issubclass(kind, type) else kind).__mro__]
    return any("torch" in str(home).partition(".")[0] for home in homes)


def _held_by(value: Any) -> Iterable[Any]:
    kind = type(value)
    if issubclass(kind, ModuleType):
        return ()
    if issubclass(kind, type):
        own = (base for base in value.__mro__ if objects.is_users(base))
        return [part for base in own for part in vars(base).values()]
    if issubclass(kind, dict):
        return list(itertools.islice(dict.values(value), _WIDTH))
    if base := next((base for base in _CONTAINERS if issubclass(kind, base)), None):
        return list(itertools.islice(base.__iter__(value), _WIDTH))
    return gc.get_referents(value)[: 4 * _WIDTH]
