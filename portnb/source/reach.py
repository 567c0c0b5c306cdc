"""Find the top-level statements, in earlier cells and helper files, that a cell depends on."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from typing import TYPE_CHECKING

from portnb.source import index, scopes, tree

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
                elif (
                    (value := scopes.assigned(node))
                    and index.is_aliased(value)
                    and not tree.function_of(node)
                ):
                    self._bound(node.id, node)
            elif escaped and isinstance(node, ast.Expr) and escaped.get(node.lineno, "").startswith("%"):
                for word in re.findall(r"[^\W\d]\w*", escaped[node.lineno]):  # as in `%time train()`
                    self._name(word, node)

    def _name(self, name: str, at: ast.AST) -> None:
        bindings = self.program.bindings(name, at)
        for binding in bindings:
            if isinstance(binding, ast.alias):
                self._helper(at)
            if not scopes.local_bindings(name, at):
                self._bound(name, binding)
        if not bindings:
            for binding in self.program.starred(name, at):
                self._add(tree.top_statement(binding))

    def _bound(self, name: str, binding: ast.AST) -> None:
        if (name, binding) not in self.asked:
            self.asked.add((name, binding))
            self._add(tree.top_statement(binding))
            if not isinstance(binding, ast.alias) and not self.program.whole:
                self._changes(name, binding)

    def _changes(self, name: str, binding: ast.AST) -> None:
        """Add the statements after a binding that call a method of its object or assign into it."""
        program, (place, start) = self.program, self.program.order(binding)
        places = program.places_of(program.cell_index.changing.get(name, ()))
        cells = [program.cells[i] for i in places if place <= i < len(program.cells) - 1]
        last_runs = {cell.original.text: cell for cell in cells}  # a cell that was run many times counts once
        last_runs.pop(program.cell.original.text, None)
        alike: dict[str, list[ast.Name]] = defaultdict(list)
        for cell in last_runs.values() if place >= 0 else [tree.cell_of(binding)]:
            for node, text in index.changed(cell.tree).get(name, ()):
                if cell is not tree.cell_of(binding) or tree.span(node)[0] > start:
                    alike[text].append(node)
        # Of a statement that many cells repeat, only the first and the last are added.
        for nodes in alike.values():
            nodes.sort(key=program.order)
            for ordered in (nodes, reversed(nodes)):
                if found := next((node for node in ordered if binding in program.bindings(name, node)), None):
                    self._add(tree.top_statement(found))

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
