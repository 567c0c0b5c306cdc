"""What is worked out once for a tree, and shared by every `Program` that holds it."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from portnb.source import scopes, tree
from portnb.source.cell import Cell

# These change a module even where their result is used, as in `_ = model.to(device)`.
_IN_PLACE = ("to", "cuda", "cpu", "half", "bfloat16", "train", "eval", "requires_grad_", "load_state_dict")


@tree.remembered
def by_kind(statement: ast.stmt) -> dict[Any, list[Any]]:
    """A statement's nodes by type, and its method calls and assigned attributes by name."""
    index: dict[Any, list[Any]] = defaultdict(list)
    for node in tree.all_nodes(statement):
        index[type(node)].append(node)
    for call in index[ast.Call]:
        index["method", tree.method_name(call)].append(call)
    for attribute in index[ast.Attribute]:
        if isinstance(attribute.ctx, ast.Store):
            index["store", attribute.attr].append(attribute)
    return index


@tree.remembered
def aliases(module: ast.Module) -> set[tuple[str, str]]:
    """Each name that is assigned from a dotted name, with that one's first part. It is "" for an import."""
    found = set()
    for index in map(by_kind, module.body):
        found |= {(scopes.bound_name(alias), "") for alias in index.get(ast.alias, ())}
        for name in index.get(ast.Name, ()):
            value = scopes.assigned(name) if isinstance(name.ctx, ast.Store) else None
            while isinstance(value, ast.Attribute):
                value = value.value
            if isinstance(value, ast.Name):
                found.add((name.id, value.id))
    return found


@tree.remembered
def _meanings(module: ast.Module) -> set[tuple[str, str]]:
    """Each name that is bound in any scope, with what a top-level import makes it. It is "" for the rest."""
    found = set()
    for index in map(by_kind, module.body):
        for alias in index.get(ast.alias, ()):
            meaning = scopes.imported(alias) if tree.scope_of(alias) is module else ""
            found.add((scopes.bound_name(alias), meaning))
        found |= {(name.id, "") for name in index.get(ast.Name, ()) if not isinstance(name.ctx, ast.Load)}
        found |= {(parameter.arg, "") for parameter in index.get(ast.arg, ())}
        named = (*tree.FUNCTIONS, ast.ClassDef, ast.ExceptHandler)
        found |= {(node.name, "") for kind in named for node in index.get(kind, ())}
    return found


def is_aliased(node: ast.AST) -> bool:
    """As `model` is in `net = model`."""
    around = tree.parent(node)
    return isinstance(node, ast.Name) and isinstance(around, ast.Assign) and around.value is node


def _is_shared(node: ast.AST) -> bool:
    """As `model.embedding.weight` is in `head.weight = model.embedding.weight`."""
    around = tree.parent(node)
    if not (isinstance(around, ast.Assign) and around.value is node):
        return False
    return isinstance(node, ast.Attribute) and isinstance(around.targets[0], ast.Attribute)


@tree.remembered
def changed(module: ast.Module) -> dict[str, list[tuple[ast.Name, str]]]:
    """The names whose objects a cell's top-level code calls a method of, assigns into, or gives another holder.

    Each comes with the text of its top-level statement.
    """
    texts = {statement: tree.text(statement) for statement in module.body}
    found: dict[str, list[tuple[ast.Name, str]]] = {}
    for node in tree.walk(module):
        stored = isinstance(node, (ast.Attribute, ast.Subscript)) and isinstance(node.ctx, ast.Store)
        name = tree.method_name(node)
        called = name and (name in _IN_PLACE or isinstance(tree.parent(node), ast.Expr))
        if (stored or called or is_aliased(node) or _is_shared(node)) and (root := tree.root_name(node)):
            found.setdefault(root.id, []).append((root, texts[tree.top_statement(root)]))
    return found


class CellIndex:
    """The keys of the cells that bind a name, change its object, or match a pattern, in any of their versions.

    It lasts for a session and reads each version once, so that a lookup does not go through every cell.
    """

    def __init__(self) -> None:
        self.binding: dict[str, set[int]] = defaultdict(set)
        self.declaring: dict[str, set[int]] = defaultdict(set)  # in a function, as `global`
        self.changing: dict[str, set[int]] = defaultdict(set)
        self._versions: set[Cell] = set()
        self._texts: list[tuple[int, str]] = []
        self._matches: dict[str, tuple[int, set[int]]] = {}  # by pattern, with how many texts were searched

    def update(self, cells: Sequence[Cell]) -> None:
        for cell in set(cells) - self._versions:
            for name in scopes.bound_in(cell.tree):
                self.binding[name].add(cell.key)
            for name in scopes.bound_from_inside(cell.tree) if "global" in cell.text else ():
                self.declaring[name].add(cell.key)
            for name in changed(cell.tree):
                self.changing[name].add(cell.key)
            self._texts += [(cell.key, text) for text in {cell.text, cell.original.text}]
            self._versions.add(cell)

    def matching(self, pattern: str) -> set[int]:
        searched, keys = self._matches.get(pattern, (0, set()))
        keys |= {key for key, text in self._texts[searched:] if re.search(pattern, text)}
        self._matches[pattern] = len(self._texts), keys
        return keys


def settled(cells: Sequence[Cell]) -> dict[str, tuple[int, str]]:
    """For each bound name, the first cell that binds it, and its meaning if only one import does."""
    found: dict[str, tuple[int, str]] = {}
    for place, cell in enumerate(cells):
        for name, meaning in _meanings(cell.tree):
            first, known = found.setdefault(name, (place, meaning))
            if known != meaning:
                found[name] = first, ""
    return found
