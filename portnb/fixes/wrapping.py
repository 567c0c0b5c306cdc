"""Passing a library's object, where it is made, through a recipe that adapts it and returns it."""

from __future__ import annotations

import ast
from dataclasses import replace
from functools import partial
from typing import Any

from portnb.facts.evidence import MISSING, Evidence
from portnb.fixes.editor import Editor, Live
from portnb.fixes.reclassing import recipe_object
from portnb.source import pasting, tree


def _wrappers(node: ast.expr) -> list[ast.Call]:
    """The calls around a node that take it first, or move it, from the innermost."""
    around = tree.parent(node)
    is_first = isinstance(around, ast.Call) and around.args[:1] == [node]
    moved = tree.method_call_on(node)
    call = around if is_first else moved if tree.method_name(moved) == "to" else None
    return [call, *_wrappers(call)] if isinstance(call, ast.Call) else []


def is_wrapped(node: ast.expr, recipe: str) -> bool:
    return any(pasting.name_called(call) == recipe.partition(".")[2] for call in _wrappers(node))


def made(evidence: Evidence, node: ast.expr) -> Any:
    """The object that an earlier cell made here, or MISSING."""
    own = [c for c in _wrappers(node) if tree.method_name(c) == "to" or tree.text(c.func).startswith("with")]
    return replace(evidence, ran=True).made_by([node, *own][-1])


def apply(evidence: Evidence, recipe: str, *arguments: Any) -> None:
    """A live action: call a recipe, by the notebook's own copy if that has been pasted."""
    recipe_object(recipe, evidence.namespace)(*arguments)


def wrap(edit: Editor, node: ast.expr, recipe: str, argument: ast.expr | None = None) -> Live | None:
    """Write `recipe(node)`. Returns the live action, if an earlier cell has made the object."""
    evidence = edit.evidence
    edit.wrap(node, f"{edit.recipe(recipe, node)}(", f", {tree.text(argument)})" if argument else ")")
    if (value := made(evidence, node)) is MISSING:
        return None
    return partial(apply, evidence, recipe, value, *([evidence.known_value(argument)] if argument else []))
