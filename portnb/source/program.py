"""A cell together with the earlier cells and helper files that it depends on."""

from __future__ import annotations

import ast
import builtins
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from types import ModuleType
from typing import Any

from portnb.source import scopes, tree
from portnb.source.cell import Cell
from portnb.source.reach import Reach

# What a name means by custom, where no import is in sight (it came from a `*` import, say).
_CUSTOM = {
    "torch": "torch",
    "nn": "torch.nn",
    "F": "torch.nn.functional",
    "optim": "torch.optim",
    "np": "numpy",
}


class Program:
    """Answers questions about names. `cells` are in the order they ran, and the last is the one to port.

    `helper` gives the user's own `.py` file for a module name. `namespace` is the kernel's, if there is one.
    With `whole`, no cell has run yet and all of them are to be ported.
    """

    def __init__(
        self,
        cells: Sequence[Cell],
        helper: Callable[[str], Cell | None] = lambda module: None,
        namespace: Mapping[str, Any] | None = None,
        whole: bool = False,
    ):
        self.whole = whole
        self.cells = cells
        self.cell = cells[-1]
        self.helper = helper
        self._namespace = namespace or {}
        self._qualified: dict[ast.AST, str] = {}
        self.cache: dict[Any, Any] = {}  # for what rules work out from this program and share

    # What is in reach

    @cached_property
    def statements(self) -> list[ast.stmt]:
        """The top-level statements of this cell and those that it depends on, in the order they run."""
        return Reach(self).statements()

    @cached_property
    def _index(self) -> dict[Any, list[Any]]:
        index: dict[Any, list[Any]] = defaultdict(list)
        for statement in self.statements:
            for node in tree.all_nodes(statement):
                index[type(node)].append(node)
        for call in index[ast.Call]:
            index["call", self.qualified(call.func)].append(call)
            index["method", tree.method_name(call)].append(call)
        for node in (*index[ast.Name], *index[ast.Attribute]):
            if isinstance(node.ctx, ast.Load):
                index["reference", self.qualified(node)].append(node)
        return dict(index)

    def _lookup(self, keys: Sequence[Any]) -> list[Any]:
        return [node for key in keys for node in self._index.get(key, ())]

    def nodes(self, *kinds: type[tree.T]) -> list[tree.T]:
        """The nodes of these types that are in reach."""
        return self._lookup(kinds)

    def calls(self, *names: str) -> list[ast.Call]:
        """The calls of these dotted names, under whatever alias."""
        return self._lookup([("call", name) for name in names])

    def methods(self, *names: str) -> list[ast.Call]:
        """The calls `anything.name(...)`."""
        return self._lookup([("method", name) for name in names])

    def references(self, *names: str) -> list[ast.expr]:
        """Every mention of these dotted names: called, used as a decorator, or passed on."""
        return self._lookup([("reference", name) for name in names])

    def has_run(self, node: ast.AST) -> bool:
        """Whether a node is top-level code of an earlier cell. An edit there changes no live object."""
        return not self.whole and tree.cell_of(node).key != self.cell.key and not tree.function_of(node)

    def order(self, node: ast.AST) -> tuple[int, int]:
        """A key that sorts nodes by cell and position. Helper files come first."""
        return self._places.get(tree.cell_of(node).key, -1), tree.span(node)[0]

    @cached_property
    def _places(self) -> dict[int, int]:
        return {cell.key: index for index, cell in enumerate(self.cells)}

    # Names

    def bindings(self, name: str, at: ast.AST) -> list[ast.AST]:
        """The bindings that a name may have when `at` runs, latest first."""
        local = scopes.local_bindings(name, at)
        if local and (len(local) == 1 or tree.enclosing(local[0], ast.comprehension)):
            return local
        found: list[ast.AST] = []
        for binding, ahead in self._candidates(name, at, local):
            if ahead:  # it comes round again in a loop
                found += (
                    [binding] if any(tree.contains(loop, binding) for loop in tree.loops_around(at)) else []
                )
                continue
            found.append(binding)
            if scopes.is_certain(binding, at):
                break
        return found

    def _candidates(
        self, name: str, at: ast.AST, local: list[ast.AST] | None
    ) -> Iterator[tuple[ast.AST, bool]]:
        """Bindings from the latest back, each with whether it stands after `at` in the code that runs `at`."""
        home, scope = tree.cell_of(at), tree.scope_of(at)
        position = tree.span(at)[0]
        if local is not None:
            for binding in reversed(local):
                direct = not isinstance(binding, ast.arg) and tree.scope_of(binding) is scope
                yield binding, direct and scopes.takes_effect(binding) > position
            return
        deferred = tree.function_of(at) is not None or isinstance(scope, ast.Lambda)
        place = self._places.get(home.key)
        if place is None:
            cells: Iterator[Cell] = iter([home])
        else:
            cells = self._binders(name, len(self.cells) - 1 if deferred else place, home)
        for cell in cells:
            for binding in reversed(scopes.bound_in(cell.tree).get(name, ())):
                yield binding, cell is home and not deferred and scopes.takes_effect(binding) > position

    def _binders(self, name: str, last: int, home: Cell) -> Iterator[Cell]:
        for index in range(last, -1, -1):
            cell = home if self.cells[index].key == home.key else self.cells[index]
            if name in cell.text:  # spares parsing most cells
                yield cell

    def values(self, node: ast.AST) -> list[ast.expr]:
        """The expressions that were assigned to a name, or to an attribute of this name, latest first."""
        if isinstance(node, ast.Name):
            targets = self.bindings(node.id, node)
        elif isinstance(node, ast.Attribute):
            targets = self._attribute_targets(node)
        else:
            return []
        return [value for target in targets if (value := scopes.assigned(target)) is not None]

    def _attribute_targets(self, node: ast.Attribute) -> list[ast.AST]:
        if "stores" not in self.cache:
            self.cache["stores"] = stores = defaultdict(list)
            for target in self.nodes(ast.Attribute):
                if isinstance(target.ctx, ast.Store):
                    stores[target.attr].append(target)
            for owner in self.nodes(ast.ClassDef):
                for name, bindings in scopes.bound_in(owner).items():
                    stores[name] += bindings
        found = self.cache["stores"].get(node.attr, [])[::-1]
        owner = tree.enclosing(node, ast.ClassDef) if tree.text(node.value) == "self" else None
        return [target for target in found if owner and tree.contains(owner, target)] or found

    def value(self, node: ast.expr) -> ast.expr:
        """The one expression that a name or attribute stands for, or else the node itself."""
        for _ in range(8):
            found = self.values(node)
            if len(found) != 1 or (isinstance(node, ast.Name) and len(self.bindings(node.id, node)) != 1):
                break
            node = found[0]
        return node

    def qualified(self, node: ast.AST | None) -> str:
        """The dotted name behind an expression: `torch.nn.functional.relu` for `F.relu`, `len` for `len`.

        It is "" for anything that is not an imported or built-in name.
        """
        if not isinstance(node, (ast.Name, ast.Attribute)):
            return ""
        if node not in self._qualified:
            self._qualified[node] = ""  # ends a cycle of aliases
            if isinstance(node, ast.Attribute):
                base = self.qualified(node.value)
                self._qualified[node] = base and f"{base}.{node.attr}"
            else:
                self._qualified[node] = self.meaning(node.id, node)
        return self._qualified[node]

    def meaning(self, name: str, at: ast.AST) -> str:
        """The dotted name that a plain name stands for at a place."""
        found = self.bindings(name, at)
        if not found:
            return "" if scopes.local_bindings(name, at) else self._unbound(name)
        for binding in found:
            if isinstance(binding, ast.alias):
                return scopes.imported(binding)
        return self.qualified(scopes.assigned(found[0])) if len(found) == 1 else ""

    def _unbound(self, name: str) -> str:
        if name not in self._namespace:
            return name if hasattr(builtins, name) else _CUSTOM.get(name, "")
        value = self._namespace[name]
        return value.__name__ if issubclass(type(value), ModuleType) else ""

    def called(self, node: ast.AST | None) -> str:
        """The dotted name that a call calls, or ""."""
        return self.qualified(node.func) if isinstance(node, ast.Call) else ""
