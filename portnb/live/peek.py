"""The value of an expression, where it can be had without running any of the user's code."""

from __future__ import annotations

import ast
import builtins
import inspect
import types
from collections.abc import Callable
from typing import Any

from portnb.live.objects import is_instance, is_tensor
from portnb.source import tree


class _Missing:
    def __repr__(self) -> str:
        return "MISSING"

    def __bool__(self) -> bool:
        return False


MISSING: Any = _Missing()
_TENSOR_FACTS = ("shape", "dtype", "device", "layout", "requires_grad", "ndim", "grad_fn")


def peek(node: ast.AST | None, known: Callable[[ast.AST], Any]) -> Any:
    """Follow names, attributes and subscripts from what `known` gives. MISSING where that takes a call."""
    if node is None:
        return MISSING
    if (value := known(node)) is not MISSING:
        return value
    if isinstance(node, ast.Attribute):
        return attribute(peek(node.value, known), node.attr)
    if isinstance(node, ast.Subscript):
        return item(peek(node.value, known), peek(node.slice, known))
    if isinstance(node, (ast.Tuple, ast.List)):
        parts = [peek(part, known) for part in node.elts]
        if any(part is MISSING for part in parts):
            return MISSING
        return tuple(parts) if isinstance(node, ast.Tuple) else parts
    return tree.constant(node, MISSING)


def builtin(name: str) -> Any:
    return getattr(builtins, name, MISSING)


def attribute(owner: Any, name: str) -> Any:
    """An attribute that is stored, not computed. A method comes back bound."""
    if owner is MISSING:
        return MISSING
    if is_tensor(owner) and (name in _TENSOR_FACTS or (name == "grad" and owner.is_leaf)):
        return getattr(owner, name)
    if is_instance(owner, "torch.nn.Module"):
        for store in ("_parameters", "_buffers", "_modules"):
            if name in vars(owner).get(store, ()):
                return vars(owner)[store][name]
    if is_instance(owner, "torch_geometric.data.Data") and name in vars(owner).get("_store", ()):
        return vars(owner)["_store"][name]
    value = inspect.getattr_static(owner, name, MISSING)
    if value is not inspect.getattr_static(type(owner), name, None):
        is_of_class = isinstance(owner, type) and isinstance(value, (staticmethod, classmethod))
        return value.__get__(None, owner) if is_of_class else value
    binds = (
        types.FunctionType,
        types.MethodDescriptorType,
        types.MemberDescriptorType,
        staticmethod,
        classmethod,
    )
    if isinstance(value, binds) or type(value).__name__ == "_tuplegetter":
        try:
            return value.__get__(owner, type(owner))
        except AttributeError:
            return MISSING
    return MISSING if hasattr(type(value), "__get__") else value


def item(owner: Any, key: Any) -> Any:
    if not isinstance(key, (int, str)):
        return MISSING
    if is_instance(owner, "torch.nn.ModuleDict"):
        owner = dict(owner._modules)
    elif is_instance(owner, "torch.nn.Sequential", "torch.nn.ModuleList"):
        owner = list(owner._modules.values())
    elif is_instance(owner, "collections.UserDict"):  # such as a tokenizer's result
        owner = owner.data
    if isinstance(owner, dict):
        return dict.get(owner, key, MISSING)
    if isinstance(owner, (list, tuple)) and isinstance(key, int) and -len(owner) <= key < len(owner):
        return owner[key]
    return MISSING
