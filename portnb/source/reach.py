"""Find the top-level statements, in earlier cells and helper files, that a cell depends on."""

from __future__ import annotations

import ast
import re
from functools import cached_property
from typing import TYPE_CHECKING

from portnb.source import scopes, tree

if TYPE_CHECKING:
    from portnb.source.program import Program


class Reach:
    """A statement is needed if it binds a name that needed code reads, or changes that name's object."""

    def __init__(self, program: Program):
        self.program = program
        self.found: dict[ast.stmt, None] = {}
        self.pending: list[ast.stmt] = []
        self.asked: set[tuple[str, ast.AST]] = set()

    def statements(self) -> list[ast.stmt]:
        for cell in self.program.cells if self.program.whole else [self.program.cell]:
            for statement in cell.tree.body:
                self._add(statement)
        if self.program.whole and not any(map(self._imports_helper, self.found)):
            return list(self.found)
        while self.pending:
            self._read(self.pending.pop())
        return sorted(self.found, key=self.program.order)

    def _imports_helper(self, statement: ast.stmt) -> bool:
        return "import" in tree.cell_of(statement).text and any(
            map(self.program.helper, scopes.modules_loaded(statement))
        )

    def _add(self, statement: ast.stmt) -> None:
        if statement not in self.found:
            self.found[statement] = None
            self.pending.append(statement)

    def _read(self, statement: ast.stmt) -> None:
        escaped = tree.cell_of(statement).escaped
        for node in tree.all_nodes(statement):
            if isinstance(node, ast.Name):
                if isinstance(node.ctx, ast.Load) or isinstance(tree.parent(node), ast.AugAssign):
                    self._name(node.id, node)
            elif escaped and isinstance(node, ast.Expr) and escaped.get(node.lineno, "").startswith("%"):
                for word in re.findall(r"[^\W\d]\w*", escaped[node.lineno]):  # as in `%time train()`
                    self._name(word, node)

    def _name(self, name: str, at: ast.AST) -> None:
        bindings = self.program.bindings(name, at)
        for binding in bindings:
            if isinstance(binding, ast.alias):
                self._helper(at)
            if (name, binding) not in self.asked and not scopes.local_bindings(name, at):
                self.asked.add((name, binding))
                self._add(tree.top_statement(binding))
                if not isinstance(binding, ast.alias) and not self.program.whole:
                    self._changes(name, binding)
        if not bindings:
            for binding in self.program.starred(name, at):
                self._add(tree.top_statement(binding))

    def _changes(self, name: str, binding: ast.AST) -> None:
        """Add the statements after a binding that call a method of its object or assign into it."""
        place, start = self.program.order(binding)
        for cell in self.program.cells[place:-1] if place >= 0 else [tree.cell_of(binding)]:
            if name not in cell.text or self._last_runs.get(cell.original.text, cell.key) != cell.key:
                continue
            for node in _changed(cell.tree).get(name, ()):
                later = cell is not tree.cell_of(binding) or tree.span(node)[0] > start
                if later and binding in self.program.bindings(name, node):
                    self._add(tree.top_statement(node))

    @cached_property
    def _last_runs(self) -> dict[str, int]:
        """A cell that was run many times counts once."""
        return {cell.original.text: cell.key for cell in self.program.cells}

    def _helper(self, node: ast.AST) -> None:
        while isinstance(around := tree.parent(node), ast.Attribute):
            node = around
        self._member(self.program.qualified(node))

    def _member(self, dotted: str) -> None:
        """Add the definition of `module.name`, if the module is a file of the user's."""
        parts = dotted.split(".")
        for cut in range(len(parts) - 1, 0, -1):
            if self.program.helper(".".join(parts[:cut])):
                for binding in self.program.member(".".join(parts[: cut + 1])):
                    self._add(tree.top_statement(binding))
                return


@tree.remembered
def _changed(module: ast.Module) -> dict[str, list[ast.Name]]:
    """The names whose objects a cell's top-level code calls a method of, or assigns into."""
    found: dict[str, list[ast.Name]] = {}
    for node in tree.walk(module):
        stored = isinstance(node, (ast.Attribute, ast.Subscript)) and isinstance(node.ctx, ast.Store)
        called = isinstance(node, ast.Expr) and tree.method_name(node.value)
        if (stored or called) and (root := tree.root_name(node.value)):  # type: ignore[attr-defined]
            found.setdefault(root.id, []).append(root)
    return found
