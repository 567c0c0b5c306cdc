"""Questions about the whole notebook, with cells that this one does not depend on and earlier versions."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from portnb.source import scopes, tree
from portnb.source.program import Program


def nodes_near(program: Program, pattern: str, kind: type[tree.T]) -> Iterator[tree.T]:
    """The nodes of a type in the cells whose text holds a pattern, in the order of the notebook."""
    for cell in program.mentioning(pattern):
        if re.search(pattern, cell.text):
            for statement in cell.tree.body:
                yield from (node for node in tree.all_nodes(statement) if isinstance(node, kind))


def once_imported(program: Program, name: ast.Name) -> str:
    """What an unbound name stood for, by an import that a fix has taken out or by a `*` import."""
    if program.bindings(name.id, name):
        return ""
    for cell in (tree.cell_of(name), *reversed(program.mentioning("torch_xla"))):
        if "torch_xla" in cell.original.text:
            bound = scopes.bound_in(cell.original.tree)
            for binding in bound.get(name.id) or bound.get("*", []):
                if isinstance(binding, ast.alias) and scopes.imported(binding).startswith("torch_xla"):
                    return scopes.imported(binding).replace("*", name.id)
    return ""


def import_line(dotted: str, name: str | None) -> str:
    """An import that binds `name` to a dotted name. With no name, a plain `import a.b.c`."""
    if name is None or name == dotted:
        return f"import {dotted}"
    module, _, last = dotted.rpartition(".")
    return f"from {module} import {last}" + ("" if name == last else f" as {name}")
