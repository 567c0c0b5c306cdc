"""Putting a recipe in the place of an op, whether it is called as a function, a method or a layer."""

from __future__ import annotations

import ast
import importlib
from collections.abc import Callable, Iterable
from typing import Any

from portnb.live import moves, objects
from portnb.model import Undo
from portnb.rules import Editor, Evidence
from portnb.source import tree
from portnb.source.program import Program


def swap_call(edit: Editor, call: ast.Call, recipe: str) -> None:
    name = edit.recipe(recipe, call)
    if edit.program.called(call) or not tree.method_name(call):
        edit.replace(call.func, name)
    else:
        arguments = [tree.receiver(call), *call.args, *call.keywords]
        edit.replace(call, f"{name}({', '.join(map(tree.text, arguments))})")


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
    models = objects.modules(evidence.variables).values()
    return list({one: None for m in models for one in m.modules() if type(one) is objects.lookup(layer)})


def reclass(evidence: Evidence, layer: str, recipe: str) -> Callable[[], Undo] | None:
    """The live action that gives the recipe's class to the layers that have been built."""
    layers, namespace = live_layers(evidence, layer), evidence.namespace or {}
    module, _, name = recipe.partition(".")

    def action() -> Undo:
        kind = namespace.get(name) or getattr(importlib.import_module(f"portnb.recipes.{module}"), name)
        return moves.together([moves.Variable.attribute(one, "__class__").set(kind) for one in layers])

    return action if layers else None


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
