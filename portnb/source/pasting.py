"""The text of a recipe, read from its file so that torch need not be imported."""

from __future__ import annotations

import ast
import re
from functools import cache
from pathlib import Path
from types import FunctionType

from portnb.source import scopes, tree
from portnb.source.cell import Cell

_FOLDER = Path(__file__).parent.parent / "recipes"
SUFFIX = "_ported"  # for a recipe whose name is taken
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


def renamed(code: str, names: list[str]) -> str:
    return re.sub(rf"(?<![\w.])({'|'.join(names)})\b", rf"\1{SUFFIX}", code) if names else code


def as_written(text: str) -> str:
    return re.sub(rf"{SUFFIX}\b", "", text).replace("\r", "")


def signature(node: ast.AST) -> list[str] | None:
    """What the versions of a recipe have in common: a docstring, and its first parameter or its bases."""
    if not isinstance(node, (ast.FunctionDef, ast.ClassDef)) or ast.get_docstring(node) is None:
        return None
    return (
        list(map(ast.unparse, node.bases))
        if isinstance(node, ast.ClassDef)
        else [a.arg for a in node.args.args[:1]]
    )


def imports_of(definition: str) -> list[str]:
    """The imports that a pasted definition relies on."""
    definition = as_written(definition)
    name = ast.parse(definition).body[0].name  # type: ignore[attr-defined]
    module = next(path.stem for path in sorted(_FOLDER.glob("*.py")) if definition in _module(path.stem).text)
    return [code for code in recipe_code(f"{module}.{name}") if code.startswith("import ")]


@cache
def _all_text() -> str:
    return "".join(path.read_text(encoding="utf-8") for path in _FOLDER.glob("*.py"))


def is_pasted_function(live: object) -> bool:
    """Whether a live function is a recipe that a fix has pasted."""
    name, doc = getattr(live, "__name__", ""), getattr(live, "__doc__", None)
    return (
        type(live) is FunctionType
        and bool(doc)
        and f"\ndef {as_written(name)}(" in _all_text()
        and str(doc) in _all_text()
    )


def is_pasted(node: ast.AST) -> bool:
    """Whether a node stands in a recipe that a fix has pasted. That code is right as it is."""
    top = tree.top_statement(node)
    described = isinstance(top, (*tree.FUNCTIONS, ast.ClassDef)) and ast.get_docstring(top) is not None
    is_move = getattr(top, "name", "") in MOVES and "makes new parameters on XLA" in tree.text(top)
    return described and (is_move or "\n" + as_written(tree.text(top)) in _all_text())
