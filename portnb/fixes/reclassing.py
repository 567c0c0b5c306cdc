"""Puts a recipe's class in the place of a layer, in the source and live. Weights, hooks and optimizers stay."""

from __future__ import annotations

import ast
import importlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from portnb.facts.evidence import Evidence
from portnb.fixes.editor import Editor
from portnb.live import objects
from portnb.live.moves import Variable, together
from portnb.model import Undo
from portnb.source import pasting, tree
from portnb.source.cell import Cell
from portnb.source.program import Program


def recipe_object(dotted: str, variables: Mapping[str, Any] | None = None) -> Any:
    """The recipe `module.name`: the copy that a fix has pasted among these variables, or else portnb's own."""
    module, _, name = dotted.partition(".")
    return pasting.among(variables or {}, name) or getattr(
        importlib.import_module(f"portnb.recipes.{module}"), name
    )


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


def layer_mentions(program: Program, layer: str) -> list[ast.expr]:
    """Where a layer's class is called or passed on to be called, as against tested for or subclassed."""
    mentions = program.references(layer)
    return [
        m
        for m in mentions
        if isinstance(tree.parent(m), (ast.Call, ast.keyword)) and not _is_test(program, m)
    ]


def _is_test(program: Program, node: ast.expr) -> bool:
    return program.called(tree.parent(node)) in ("isinstance", "issubclass")


def live_layers(evidence: Evidence, layer: str) -> list[Any]:
    return [one for one in evidence.layers() if type(one) is objects.lookup(layer)]


def live_action(
    evidence: Evidence,
    layer: str,
    recipe: str,
    wanted: Callable[[Any], bool] = lambda layer: True,
    home: Cell | None = None,
) -> Callable[[], Undo] | None:
    """The live action that gives the recipe's class to the layers that have been built.

    `home` is the cell or helper file into which the recipe is pasted.
    """
    layers = list(filter(wanted, live_layers(evidence, layer)))
    old, namespace = objects.lookup(layer), evidence.globals_of(home or evidence.program.cell)
    if not layers:
        return None
    return lambda: reclass(layers, old, recipe_object(recipe, namespace))


def reclass_in_source(
    evidence: Evidence, edit: Editor, layer: str, recipe: str, makers: Iterable[ast.stmt]
) -> None:
    """For layers that a library built: change their class above the first statement that runs them."""
    if (first := next(iter(makers), None)) is None:
        return
    top, kind = tree.top_statement(first), objects.lookup(layer)
    for path, model in objects.modules(evidence.namespace or {}).items():
        root = path.partition(".")[0].partition("[")[0]
        exists = root not in tree.names_written(top) and evidence.program.bindings(root, top)
        if exists and any(type(one) is kind for one in model.modules()):
            one = edit.fresh("layer", top)
            edit.before(
                top,
                f"for {one} in {path}.modules():\n    if type({one}) is {edit.name(layer, top)}:\n"
                f"        {one}.__class__ = {edit.recipe(recipe, top)}",
            )
