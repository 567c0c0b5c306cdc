"""Gives the layers of a model a pasted forward hook, wherever they were made."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

from portnb.fixes.editor import Editor
from portnb.fixes.reclassing import recipe_object
from portnb.live import objects
from portnb.model import Undo
from portnb.source import tree
from portnb.source.program import Program

RECIPE = "hook_layers"


def _has(layer: Any, hook: str) -> bool:
    return any(getattr(other, "__name__", "") == hook for other in layer._forward_hooks.values())


def is_added(program: Program, layer: Any, recipe: str) -> bool:
    """A hook from an earlier run counts only if the cell, or a function within its reach, still adds it."""
    if RECIPE not in program.cache:
        calls = (c for c in program.nodes(ast.Call) if tree.last_name(c) == RECIPE and not program.has_run(c))
        program.cache[RECIPE] = {tree.text(given) for call in calls for given in call.args}
    return (hook := recipe.partition(".")[2]) in program.cache[RECIPE] and _has(layer, hook)


def add(
    edit: Editor, use: ast.AST, text: str, model: Any, classes: list[str], hook: str
) -> Callable[[], Undo]:
    """Add the line above a use of the model `text`. Returns the action for a line that will not run this time."""
    at = _outermost(tree.statement_of(use), ast.parse(f"({text})"))
    names = [edit.name(name, at) for name in classes]
    kinds = f"({', '.join(names)})" if names[1:] else names[0]
    edit.before(at, f"{edit.recipe('cpu_values.' + RECIPE, at)}({text}, {kinds}, {edit.recipe(hook, at)})")
    variables = edit.evidence.globals_of(tree.cell_of(at))

    def live() -> Undo:
        vars(function := recipe_object(hook, variables))["only_for_xla"] = True
        layers = [
            m for m in model.modules() if objects.is_instance(m, *classes) and not _has(m, function.__name__)
        ]
        handles = [layer.register_forward_hook(function, prepend=True) for layer in layers]

        def undo() -> None:
            for handle in handles:
                handle.remove()

        return undo

    return live


def _outermost(statement: ast.stmt, model: ast.AST) -> ast.stmt:
    """Out of the loops in which the expression stays the same model, with the same layers."""
    names, found = tree.names_read(model), statement
    for around in tree.ancestors(statement):
        if not isinstance(around, (*tree.LOOPS, ast.With)):
            break
        stores = (n for n in tree.walk(around) if isinstance(getattr(n, "ctx", None), ast.Store))
        if any((root := tree.root_name(target)) and root.id in names for target in stores):
            break
        found = around
    return found
