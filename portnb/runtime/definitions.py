"""Finds a function again in another version of its cell."""

from __future__ import annotations

import ast

from portnb.source import tree
from portnb.source.cell import Cell

Definition = tree.Function | ast.Lambda


def definitions(cell: Cell) -> dict[tuple[str, ...], list[Definition]]:
    """A cell's functions by the names around them, which an edit leaves as they are."""
    if "definitions" not in cell.tree.__dict__:
        found: dict[tuple[str, ...], list[Definition]] = {}
        for statement in cell.tree.body:
            for node in tree.all_nodes(statement):
                if isinstance(node, (*tree.FUNCTIONS, ast.Lambda)):
                    found.setdefault(path_of(node), []).append(node)
        cell.tree.__dict__["definitions"] = found
        return found
    return cell.tree.__dict__["definitions"]


def path_of(node: ast.AST) -> tuple[str, ...]:
    around = [item for item in (node, *tree.ancestors(node)) if isinstance(item, tree.SCOPES)]
    return tuple(getattr(item, "name", "<lambda>") for item in reversed(around))


def counterpart(definition: Definition, cell: Cell) -> Definition | None:
    """The same function in another version of its cell."""
    path = path_of(definition)
    old, new = definitions(tree.cell_of(definition))[path], definitions(cell).get(path, [])
    return new[old.index(definition)] if len(old) == len(new) else None


def no_longer_read(definition: Definition) -> set[str]:
    """The names that edits have taken out of a function inside another."""
    cell = tree.cell_of(definition)
    first = cell.previous and tree.function_of(definition) and counterpart(definition, cell.original)
    return tree.names_read(first) - tree.names_read(definition) if first else set()
