"""Putting a recipe's class in the place of a layer, in the source and in the live model."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable
from typing import Any

from portnb.fixes import reclassing
from portnb.live import objects
from portnb.model import Undo
from portnb.rules import Editor, Evidence
from portnb.source import tree
from portnb.source.program import Program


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


def reclass(evidence: Evidence, layer: str, recipe: str) -> Callable[[], Undo] | None:
    """The live action that gives the recipe's class to the layers that have been built."""
    layers, old, namespace = live_layers(evidence, layer), objects.lookup(layer), evidence.namespace
    if not layers:
        return None
    return lambda: reclassing.reclass(layers, old, reclassing.recipe_object(recipe, namespace))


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
