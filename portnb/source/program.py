"""A cell together with the earlier cells and helper files that it depends on."""

from __future__ import annotations

import ast
import bisect
import builtins
import inspect
import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from portnb.source import index as index_of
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
        index: index_of.CellIndex | None = None,
    ):
        self._cell_index = index or index_of.CellIndex()
        self.whole = whole
        self.cells = cells
        self.cell = cells[-1]
        self.helper = helper
        self._namespace = namespace or {}
        self._qualified: dict[ast.AST, str] = {}
        self._bindings: dict[tuple[str, ast.AST], list[ast.AST]] = {}
        self._binders: dict[str, list[int]] = {}
        self.cache: dict[Any, Any] = {}  # for what rules work out from this program and share

    @cached_property
    def original(self) -> Program:
        """The same cells and helper files as the user wrote them, before any fix."""

        def helper(module: str) -> Cell | None:
            return (cell := self.helper(module)) and cell.original

        return Program([cell.original for cell in self.cells], helper, self._namespace, self.whole)

    def constant_now(self, node: ast.expr) -> bool | None:
        """The live value of `args.flag`, where an earlier cell has read it."""
        if not (isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and self.has_run(node)):
            return None
        value = inspect.getattr_static(self._namespace.get(node.value.id), node.attr, None)
        return value if isinstance(value, bool) else None

    # What is in reach

    @cached_property
    def statements(self) -> list[ast.stmt]:
        """The top-level statements of this cell and those that it depends on, in the order they run."""
        return Reach(self).statements()

    @cached_property
    def _index(self) -> dict[Any, list[Any]]:
        """The nodes by type, and the method calls and assigned attributes by name."""
        index: dict[Any, list[Any]] = defaultdict(list)
        for statement in self.statements:
            for key, nodes in index_of.by_kind(statement).items():
                index[key] += nodes
        return dict(index)

    @cached_property
    def _by_meaning(self) -> dict[Any, list[Any]]:
        """The references and calls by dotted name. Most variables cannot have one, and are not looked up."""
        index: dict[Any, list[Any]] = defaultdict(list)
        for name in self.nodes(ast.Name):
            node: Any = name
            dotted = self.qualified(name) if isinstance(name.ctx, ast.Load) else ""
            while dotted and isinstance(node.ctx, ast.Load):
                index["reference", dotted].append(node)
                if call := tree.call_of(node):
                    index["call", dotted].append(call)
                if not isinstance(around := tree.parent(node), ast.Attribute):
                    break
                node, dotted = around, f"{dotted}.{around.attr}"
        return dict(index)

    def nodes(self, *kinds: type[tree.T]) -> list[tree.T]:
        """The nodes of these types that are in reach."""
        return _lookup(self._index, kinds)

    def calls(self, *names: str) -> list[ast.Call]:
        """The calls of these dotted names, under whatever alias."""
        return _lookup(self._by_meaning, [("call", name) for name in names])

    def methods(self, *names: str) -> list[ast.Call]:
        """The calls `anything.name(...)`."""
        return _lookup(self._index, [("method", name) for name in names])

    def stores(self, name: str) -> list[ast.Attribute]:
        """The targets `anything.name` of assignments."""
        return _lookup(self._index, [("store", name)])

    def references(self, *names: str) -> list[ast.expr]:
        """Every mention of these dotted names: called, used as a decorator, or passed on."""
        return _lookup(self._by_meaning, [("reference", name) for name in names])

    def has_run(self, node: ast.AST) -> bool:
        """Whether a node is top-level code of an earlier cell. An edit there changes no live object."""
        return not self.whole and tree.cell_of(node).key != self.cell.key and not tree.function_of(node)

    def order(self, node: ast.AST) -> tuple[int, int]:
        """A key that sorts nodes by cell and position. Helper files come first."""
        return self.places.get(tree.cell_of(node).key, -1), tree.span(node)[0]

    @cached_property
    def places(self) -> dict[int, int]:
        """Each cell's index, by its key."""
        return {cell.key: index for index, cell in enumerate(self.cells)}

    @cached_property
    def cell_index(self) -> index_of.CellIndex:
        self._cell_index.update(self.cells)
        return self._cell_index

    def places_of(self, keys: Iterable[int]) -> list[int]:
        """The indices, in order, of those of these cells that are in this program."""
        return sorted(self.places[key] for key in keys if key in self.places)

    def mentioning(self, pattern: str) -> list[Cell]:
        """The cells whose code holds a regular expression, or did before a fix."""
        return [c for c in self._matching(pattern) if c.has_code(pattern) or c.original.has_code(pattern)]

    def _matching(self, pattern: str) -> list[Cell]:
        return [self.cells[place] for place in self.places_of(self.cell_index.matching(pattern))]

    def mentions(self, pattern: str) -> bool:
        """Whether the user wrote it in any cell, or a helper file in reach. Comments count, and fixes do not."""
        if (key := ("mentions", pattern)) not in self.cache:
            helpers = {cell for cell in map(tree.cell_of, self.statements) if cell.path}
            cells = (*self._matching(pattern), *helpers)
            self.cache[key] = any(re.search(pattern, cell.original.text) for cell in cells)
        return self.cache[key]

    # Names

    def bindings(self, name: str, at: ast.AST) -> list[ast.AST]:
        """The bindings that a name may have when `at` runs, latest first."""
        if (name, at) not in self._bindings:
            self._bindings[name, at] = self._find_bindings(name, at)
        return self._bindings[name, at].copy()

    def every_binding(self, name: str, at: ast.AST) -> Iterator[ast.AST]:
        """The bindings of a name around `at` and at the top level of any cell, whenever they run."""
        yield from scopes.local_bindings(name, at) or ()
        yield from self._declared(name, at)
        for cell in itertools.chain([tree.cell_of(at)], self._binding_cells(name, None, self.cell)):
            yield from scopes.bound_in(cell.tree).get(name, ())

    def means_the_same(self, node: ast.AST, at: ast.AST) -> bool:
        """Whether each name that a node reads would have the same bindings at another place."""
        names = (n for n in ast.walk(node) if isinstance(n, ast.Name))
        return all(self.bindings(name.id, name) == self.bindings(name.id, at) for name in names)

    def _find_bindings(self, name: str, at: ast.AST) -> list[ast.AST]:
        local = scopes.local_bindings(name, at)
        if local and tree.enclosing(local[0], ast.comprehension):
            return local
        declared = self._declared(name, at)
        if not declared:
            return local if local and len(local) == 1 else self._latest(self._candidates(name, at, local), at)
        own = [binding for binding in declared if tree.scope_of(binding) is tree.scope_of(at)]
        found = self._latest(self._candidates(name, at, own), at)
        if any(scopes.is_certain(b, at) and scopes.takes_effect(b) <= tree.span(at)[0] for b in found):
            return found
        # A function may have been called at any time since it was defined.
        outer = self._latest(self._candidates(name, at, local), at)
        return sorted([*declared, *outer], key=self.order, reverse=True)

    def _declared(self, name: str, at: ast.AST) -> list[ast.AST]:
        """The bindings of a variable in the functions that declare it `global` or `nonlocal`."""
        scope, home = scopes.owner_of(name, at), tree.cell_of(at)
        if not isinstance(scope, ast.Module) or home.key not in self.places:
            return scopes.bound_from_inside(scope).get(name, [])
        cells = (self.cells[place] for place in self.places_of(self.cell_index.declaring.get(name, ())))
        once = {cell.text: home if cell.key == home.key else cell for cell in cells}.values()
        found = [binding for cell in once for binding in scopes.bound_from_inside(cell.tree).get(name, ())]
        runs_later = isinstance(at, ast.Module) or not isinstance(tree.scope_of(at), ast.Module)
        return [binding for binding in found if runs_later or self.order(binding) < self.order(at)]

    def _latest(self, candidates: Iterable[tuple[ast.AST, bool]], at: ast.AST) -> list[ast.AST]:
        found: list[ast.AST] = []
        for binding, ahead in candidates:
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
        """Bindings from the latest back, each with whether it stands after `at` in the same running code."""
        home, scope = tree.cell_of(at), tree.scope_of(at)
        position = tree.span(at)[0]
        if local is not None:
            for binding in reversed(local):
                direct = not isinstance(binding, ast.arg) and tree.scope_of(binding) is scope
                yield binding, direct and scopes.takes_effect(binding) > position
            return
        deferred = tree.function_of(at) is not None or isinstance(scope, ast.Lambda)
        place = self.places.get(home.key)
        cells = [home] if place is None else self._binding_cells(name, None if deferred else place, home)
        earlier: set[str] = set()
        for cell in cells:
            if cell.text in earlier:  # a cell that was run many times counts once
                continue
            earlier.update(() if cell is home or self.whole else [cell.text])
            bound = scopes.bound_in(cell.tree).get(name, ())
            in_order = cell is home and not deferred
            count = len(bound)
            if in_order and count > 1 and not isinstance(at, ast.Module):  # no later statement comes round
                end = tree.span(tree.top_statement(at))[1]
                count = bisect.bisect_right(bound, end, key=lambda b: tree.span(tree.top_statement(b))[0])
            for index in range(count - 1, -1, -1):
                yield bound[index], in_order and scopes.takes_effect(bound[index]) > position

    def _binding_cells(self, name: str, last: int | None, home: Cell) -> Iterator[Cell]:
        """The cells that may bind a name, from the one at index `last` back."""
        if name not in self._binders:
            self._binders[name] = self.places_of(self.cell_index.binding.get(name, ()))
        places = self._binders[name]
        count = len(places) if last is None else bisect.bisect_right(places, last)
        for index in range(count - 1, -1, -1):
            cell = self.cells[places[index]]
            yield home if cell.key == home.key else cell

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
        owner = tree.class_of_self(node.value)
        return (self._stores.get((owner, node.attr)) or self._stores.get((None, node.attr), []))[::-1]

    @cached_property
    def _stores(self) -> dict[tuple[ast.AST | None, str], list[ast.AST]]:
        """The bindings of each attribute: in each class around them, and under None in the whole program."""
        found: list[tuple[str, ast.AST]] = [
            (target.attr, target) for target in self.nodes(ast.Attribute) if isinstance(target.ctx, ast.Store)
        ]
        for owner in self.nodes(ast.ClassDef):
            found += [(name, binding) for name, bound in scopes.bound_in(owner).items() for binding in bound]
        stores: dict[tuple[ast.AST | None, str], list[ast.AST]] = defaultdict(list)
        for name, target in found:
            for around in (None, *(a for a in tree.ancestors(target) if isinstance(a, ast.ClassDef))):
                stores[around, name].append(target)
        return dict(stores)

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
        if node in self._qualified:
            return self._qualified[node]
        if not isinstance(node, (ast.Name, ast.Attribute)):
            return ""
        self._qualified[node] = ""  # ends a cycle of aliases
        if isinstance(node, ast.Attribute):
            base = self.qualified(node.value)
            self._qualified[node] = base and f"{base}.{node.attr}"
        else:
            self._qualified[node] = self._whole_meaning(node) if self.whole else self.meaning(node.id, node)
        return self._qualified[node]

    def _whole_meaning(self, name: ast.Name) -> str:
        """With every cell parsed, most names need no search for their bindings."""
        place = self.places.get(tree.cell_of(name).key)
        if place is not None:
            if name.id not in self._importable:
                return ""
            if name.id not in self._settled:
                return self._unbound(name.id)
            first, meaning = self._settled[name.id]
            if meaning and first < place:
                return meaning
        return self.meaning(name.id, name)

    @cached_property
    def _settled(self) -> dict[str, tuple[int, str]]:
        return index_of.settled(self.cells)

    @cached_property
    def _importable(self) -> set[str]:
        """The names that are imported or built in, and those that are assigned from one of these."""
        pairs = [pair for cell in self.cells for pair in index_of.aliases(cell.tree)]
        names = {"", *vars(builtins), *_CUSTOM, *self._namespace}
        while more := {name for name, origin in pairs if origin in names} - names:
            names |= more
        return names

    def member(self, dotted: str, depth: int = 6) -> list[ast.AST]:
        """The bindings of `module.name` in a helper file, and those behind it where that file imports it."""
        module, _, name = dotted.rpartition(".")
        if not (module and depth and (cell := self.helper(module))):
            return []
        bound = scopes.bound_in(cell.tree)
        found = list(bound.get(name, ()))
        for alias in [b for b in found or bound.get("*", []) if isinstance(b, ast.alias)]:
            source = scopes.imported(alias)
            found += self.member(source.removesuffix("*") + name * source.endswith("*"), depth - 1)
        return found

    def starred(self, name: str, at: ast.AST) -> list[ast.AST]:
        """The bindings that `from helper import *` gives to a name that nothing else binds."""
        if self.bindings(name, at) or scopes.local_bindings(name, at):
            return []
        return next(filter(None, (self.member(f"{module}.{name}") for module in self._stars(at))), [])

    def _stars(self, at: ast.AST) -> list[str]:
        """The modules of the `*` imports that have run by then, latest first."""
        aliases = (binding for binding in self.bindings("*", at) if isinstance(binding, ast.alias))
        return [scopes.imported(alias).rpartition(".")[0] for alias in aliases]

    def meaning(self, name: str, at: ast.AST) -> str:
        """The dotted name that a plain name stands for at a place."""
        found = self.bindings(name, at)
        if not found:
            if scopes.local_bindings(name, at):
                return ""
            exported = (_exported(module, name) for module in self._stars(at))
            return next(filter(None, exported), "") or self._unbound(name)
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

    def callee(self, node: ast.AST | None) -> str:
        """`abs` for `abs(x)`, `x.abs()` and `torch.abs(x)` under any alias. "" for the user's own function."""
        return self.called(node).rpartition(".")[2] or tree.method_name(node)


def _exported(module: str, name: str) -> str:
    """The usual dotted name of the torch or NumPy object that `from module import *` binds, if that is loaded."""
    members = getattr(sys.modules.get(module), "__dict__", {})
    if name not in members or name not in members.get("__all__", members):
        return ""
    if not issubclass(type(value := members[name]), (type, FunctionType, BuiltinFunctionType)):
        return value.__name__ if issubclass(type(value), ModuleType) else ""
    homes = (module, *itertools.accumulate(str(value.__module__).split("."), "{}.{}".format))
    known = (home for home in homes if home.partition(".")[0] in ("torch", "numpy"))
    return next(
        (f"{h}.{name}" for h in known if getattr(sys.modules.get(h), "__dict__", {}).get(name) is value), ""
    )


def _lookup(index: Mapping[Any, list[Any]], keys: Sequence[Any]) -> list[Any]:
    return [node for key in keys for node in index.get(key, ())]
