"""The text of a recipe, read from its file so that torch need not be imported."""

from __future__ import annotations

import ast
import inspect
import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

from portnb.source import scopes, tree
from portnb.source.cell import Cell

_FOLDER = Path(__file__).parent.parent / "recipes"
_SUFFIX = "_ported"  # for a recipe whose name is taken
MOVES = (
    "move_in_place",
    "to_keeping_parameters",
    "move_model",
    "move_model_intact",
)  # ported notebooks may hold the last two


@cache
def _module(name: str) -> Cell:
    path = _FOLDER / f"{name}.py"
    return Cell(path.read_text(encoding="utf-8"), path=str(path))


@cache
def recipe_code(dotted: str) -> tuple[str, ...]:
    """The imports and definitions that `module.name` takes, in the order of its file."""
    module, _, name = dotted.rpartition(".")
    by_name: dict[str, ast.stmt] = {}
    for statement in _module(module).tree.body:
        if isinstance(statement, (*tree.FUNCTIONS, ast.ClassDef)):
            by_name[statement.name] = statement
        elif isinstance(statement, ast.Import):
            by_name[scopes.bound_name(statement.names[0])] = statement
    wanted, pending = set(), [by_name[name]]
    while pending:
        wanted.add(statement := pending.pop())
        pending += {by_name[used] for used in tree.names_read(statement) & by_name.keys()} - wanted
    return tuple(tree.text(statement) for statement in _module(module).tree.body if statement in wanted)


def defined_in(code: str) -> list[str]:
    return re.findall(r"(?m)^(?:def|class) (\w+)", code)


def renamed(code: str, names: list[str]) -> str:
    return re.sub(rf"(?<![\w.])({'|'.join(names)})\b", rf"\1{_SUFFIX}", code) if names else code


def as_written(text: str) -> str:
    return re.sub(rf"{_SUFFIX}\b", "", text).replace("\r", "")


def among(variables: Mapping[str, Any], name: str) -> Any:
    """What a recipe's name stands for in a namespace, or None."""
    return variables.get(name + _SUFFIX, variables.get(name))


def name_called(node: ast.AST | None) -> str:
    """The name that a call calls, without what a paste has added to it."""
    return as_written(node.func.id) if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else ""


def imports_of(definition: str) -> list[str]:
    """The imports that a pasted definition relies on."""
    name = as_written(ast.parse(definition).body[0].name)  # type: ignore[attr-defined]
    codes = (code for module in _homes().get(name, ()) for code in recipe_code(f"{module}.{name}"))
    return [code for code in codes if code.startswith("import ")]


@cache
def _homes() -> dict[str, list[str]]:
    """The modules that define each name."""
    found = defaultdict(list)
    for path in sorted(_FOLDER.glob("*.py")):
        for name in defined_in(path.read_text(encoding="utf-8")):
            found[name].append(path.stem)
    return dict(found)


def recipe_named(name: str) -> str:
    """`module.name` for the recipe of this name, or ""."""
    return next((f"{module}.{name}" for module in _homes().get(name, ())), "")


def _originals(name: str) -> list[Any]:
    name = as_written(name)
    return [scopes.bound_in(_module(module).tree)[name][0] for module in _homes().get(name, ())]


def is_pasted_function(live: object) -> bool:
    """Whether a live function is a recipe that a fix has pasted."""
    if type(live) is not FunctionType or not live.__doc__:
        return False
    return any(ast.get_docstring(own) == inspect.getdoc(live) for own in _originals(live.__name__))


def stands_for(definition: ast.AST) -> str:
    """The dotted name of torch's own checkpoint, if this is the pasted one that does the same on XLA."""
    own = re.match(r"(checkpoint(_sequential)?)_on_xla", getattr(definition, "name", ""))
    return f"torch.utils.checkpoint.{own[1]}" if own and is_pasted(definition) else ""


def is_pasted(node: ast.AST) -> bool:
    """Whether a node stands in a recipe that a fix has pasted, however it is laid out. That code is right."""
    return _is_recipe(tree.top_statement(node))


@tree.remembered
def _is_recipe(top: ast.AST) -> bool:
    if not isinstance(top, (*tree.FUNCTIONS, ast.ClassDef)):
        return False
    if top.name in MOVES and "makes new parameters on XLA" in tree.text(top):
        return True
    return any(ast.unparse(own) == as_written(ast.unparse(top)) for own in _originals(top.name))
