"""What is worked out once for a tree, and shared by every `Program` that holds it."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from portnb.source import scopes, tree
from portnb.source.cell import Cell


@tree.remembered
def by_kind(statement: ast.stmt) -> dict[Any, list[Any]]:
    """A statement's nodes by type, and its method calls by name."""
    index: dict[Any, list[Any]] = defaultdict(list)
    for node in tree.all_nodes(statement):
        index[type(node)].append(node)
    for call in index[ast.Call]:
        index["method", tree.method_name(call)].append(call)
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


def settled(cells: Sequence[Cell]) -> dict[str, tuple[int, str]]:
    """For each bound name, the first cell that binds it, and its meaning if only one import does."""
    found: dict[str, tuple[int, str]] = {}
    for place, cell in enumerate(cells):
        for name, meaning in _meanings(cell.tree):
            first, known = found.setdefault(name, (place, meaning))
            if known != meaning:
                found[name] = first, ""
    return found
