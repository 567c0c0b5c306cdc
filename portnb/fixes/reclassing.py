"""Giving layers that are already built the class of a recipe. Their weights, hooks and optimizers stay."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Mapping
from typing import Any

from portnb.live.moves import Variable, together
from portnb.model import Undo


def recipe_object(dotted: str, variables: Mapping[str, Any] | None = None) -> Any:
    """The recipe `module.name`: the copy that a fix has pasted among these variables, or else portnb's own."""
    module, _, name = dotted.partition(".")
    if variables and name in variables:
        return variables[name]
    return getattr(importlib.import_module(f"portnb.recipes.{module}"), name)


def heir(layer: Any, base: type) -> type:
    """Among a layer's classes, the one that names `base` as its own."""
    return next(kind for kind in type(layer).__mro__ if base in kind.__bases__)


def reclass(layers: Iterable[Any], old: type, new: type) -> Undo:
    """Put `new` in place of `old`: as each layer's class, or as the base of the user's subclass."""
    undos = []
    for layer in layers:
        if type(layer) is old:
            undos.append(Variable.attribute(layer, "__class__").set(new))
        elif isinstance(layer, old) and (issubclass(old, new) or not isinstance(layer, new)):
            subclass = heir(layer, old)
            bases = tuple(new if base is old else base for base in subclass.__bases__)
            undos.append(Variable.attribute(subclass, "__bases__").set(bases))
    return together(undos)
