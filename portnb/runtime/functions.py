"""Swap the code of the user's live functions. Instances, bound methods and `super()` all follow."""

from __future__ import annotations

import ast
import gc
import inspect
import sys
import weakref
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

from portnb.runtime.compiler import Compiler, code_of
from portnb.runtime.definitions import Definition, counterpart, definitions, path_of
from portnb.runtime.instrument import Instrumenter
from portnb.source import tree
from portnb.source.cell import Cell
from portnb.source.program import Program


def module_of(cell: Cell, namespace: dict[str, Any]) -> dict[str, Any] | None:
    """The globals of a cell's code. A helper file has none until it is imported."""
    return getattr(sys.modules.get(cell.module), "__dict__", None) if cell.path else namespace


class Functions:
    def __init__(self, compiler: Compiler):
        self.compiler = compiler
        self._plain: dict[ast.stmt, CodeType] = {}
        self._watched_code: dict[ast.stmt, CodeType] = {}
        # The functions that run instrumented code now, each with the plain code that it had.
        self._watched: weakref.WeakKeyDictionary[FunctionType, CodeType | None] = weakref.WeakKeyDictionary()
        # Those of them that run plain code for a while, each with its instrumented and its plain code.
        self._suspended: weakref.WeakKeyDictionary[FunctionType, tuple[CodeType, CodeType]]
        self._suspended = weakref.WeakKeyDictionary()

    def definition(self, code: CodeType, module: dict[str, Any]) -> Definition | None:
        """The node that code was compiled from."""
        source = self.compiler.source(code, module)
        if source is None:
            return None
        cell, shift = source
        named = [
            node for path, nodes in definitions(cell).items() if path[-1] == code.co_name for node in nodes
        ]
        named.sort(key=lambda node: abs(tree.first_line(node) - shift - code.co_firstlineno))
        ambiguous = len(named) > 1 and tree.first_line(named[0]) == tree.first_line(named[1])
        return named[0] if named and not ambiguous else None

    def source_of(self, live: Any) -> ast.AST | None:
        """The definition of a live function or class, in the latest version of its cell."""
        if isinstance(live, type):
            methods = filter(None, map(self.source_of, _functions_in(live, depth=2)))
            owners = (tree.parent(method) for method in methods)
            return next((o for o in owners if isinstance(o, ast.ClassDef) and o.name == live.__name__), None)
        known = self.definition(live.__code__, live.__globals__) if type(live) is FunctionType else None
        return known and counterpart(known, self.compiler.ledger[tree.cell_of(known).key])

    def watch(self, program: Program, instrumenter: Callable[[], Instrumenter], runtime: object) -> None:
        """Give instrumented code to the live functions that a cell can reach."""
        wanted: set[Any] = {node for node in program.nodes(*tree.FUNCTIONS) if self._module(node) is not None}
        for statement in program.statements:
            if isinstance(statement, (*tree.FUNCTIONS, ast.ClassDef)) and (module := self._module(statement)):
                for function in _functions_in(module.get(statement.name)):
                    self._watch(function, wanted, instrumenter, runtime)
        # A search of the heap is slow, so it is made only for what no name leads to, such as a redefined class.
        found = {self._latest(function.__code__, function) for function in self._watched}
        lost = [n for n in wanted - found if tree.cell_of(n).key != program.cell.key and _may_be_held(n)]
        names, modules = {node.name for node in lost}, {id(m): m for m in map(self._module, lost)}
        for function in gc.get_referrers(*modules.values()) if lost else ():
            if type(function) is FunctionType and function.__code__.co_name in names:
                self._watch(function, wanted, instrumenter, runtime)

    def _watch(
        self,
        function: FunctionType,
        wanted: Container[ast.AST],
        instrumenter: Callable[[], Instrumenter],
        runtime: object,
    ) -> None:
        node = None if function in self._watched else self._latest(function.__code__, function)
        if node is None or node not in wanted:
            return
        outermost = _outermost(node)
        if outermost not in self._watched_code:
            body = [instrumenter().node(outermost)]
            self._watched_code[outermost] = self.compiler.compile(body, tree.cell_of(node), runtime)
        self._watched[function] = function.__code__
        _swap(function, code_of(node, self._watched_code[outermost]))

    def _module(self, node: ast.AST) -> dict[str, Any] | None:
        return module_of(tree.cell_of(node), self.compiler.host.namespace)

    def _latest(self, code: CodeType, function: FunctionType) -> Definition | None:
        """The definition behind a function's code, in the latest version of its cell."""
        known = self.definition(code, function.__globals__)
        return known and counterpart(known, self.compiler.ledger[tree.cell_of(known).key])

    def suspend(self, code: CodeType | None = None) -> None:
        """Until `resume`, give plain code to the watched functions that have this code, or to all."""
        for function in list(self._watched):
            watched = function.__code__
            chosen = (watched is code or code is None) and _is_instrumented(watched)
            if (
                chosen
                and (node := self._latest(watched, function))
                and _swap(function, self._plain_code(node))
            ):
                self._suspended[function] = watched, function.__code__

    def resume(self) -> None:
        """A function that a fix has given other code meanwhile keeps that."""
        while self._suspended:
            function, (watched, plain) = self._suspended.popitem()
            if function.__code__ is plain:
                function.__code__ = watched

    def defined(self, function: FunctionType) -> None:
        """Note a function that instrumented code has just made."""
        self._watched[function] = None

    def release(self) -> None:
        """Give every function plain code again, in the latest version of its cell."""
        self._suspended.clear()
        for function, original in list(self._watched.items()):
            known = self.definition(original or function.__code__, function.__globals__)
            node = known and counterpart(known, self.compiler.ledger[tree.cell_of(known).key])
            if original and (node is None or known is None or ast.dump(node) == ast.dump(known)):
                function.__code__ = original
            elif known and not (node and _swap(function, self._plain_code(node))):
                _swap(function, self._plain_code(known))
            del self._watched[function]
        self._plain.clear()
        self._watched_code.clear()

    def update(self, old: Cell, new: Cell) -> list[str]:
        """Bring a cell's live functions to another version. Returns the names of those that could not follow."""
        module = module_of(new, self.compiler.host.namespace)
        pairs = [(node, counterpart(node, new)) for nodes in definitions(old).values() for node in nodes]
        changed = {path_of(node) for node, other in pairs if other and ast.dump(node) != ast.dump(other)}
        names = {path[-1] for path in changed}
        stuck = []
        for function in gc.get_referrers(module) if module and changed else ():
            if type(function) is not FunctionType or function.__code__.co_name not in names:
                continue
            known = self.definition(function.__code__, function.__globals__)
            if known is None or tree.cell_of(known).key != new.key or path_of(known) not in changed:
                continue
            before, after = counterpart(known, old), counterpart(known, new)
            if before is None or after is None:
                continue
            # Instrumented code follows edits by itself, and is made plain when the cell ends.
            follows = _is_instrumented(function.__code__) and not _has_new_late_lambda(before, after)
            if not follows and not _swap(function, self._plain_code(after)):
                stuck.append(function.__qualname__)
            self._update_head(function, before, after)
        return stuck

    def _update_head(self, function: FunctionType, before: Definition, after: Definition) -> None:
        """Defaults and decorators ran when the function was defined, so new code does not change them."""

        def evaluate(node: ast.expr) -> Any:
            return eval(ast.unparse(node), function.__globals__)

        if function.__defaults__ and len(before.args.defaults) == len(after.args.defaults):
            rows = zip(function.__defaults__, before.args.defaults, after.args.defaults, strict=True)
            function.__defaults__ = tuple(value if tree.same(a, b) else evaluate(b) for value, a, b in rows)
        for parameter, a, b in zip(
            after.args.kwonlyargs, before.args.kw_defaults, after.args.kw_defaults, strict=False
        ):
            if function.__kwdefaults__ and a and b and not tree.same(a, b):
                function.__kwdefaults__[parameter.arg] = evaluate(b)
        if isinstance(before, ast.Lambda) or isinstance(after, ast.Lambda) or tree.function_of(after):
            return
        if [*map(ast.dump, before.decorator_list)] != [*map(ast.dump, after.decorator_list)]:
            decorated: Any = function
            for decorator in reversed(after.decorator_list):
                decorated = evaluate(decorator)(decorated)
            *owners, name = path_of(after)
            if owners:
                setattr(eval(".".join(owners), function.__globals__), name, decorated)
            else:
                function.__globals__[name] = decorated

    def _plain_code(self, node: Definition) -> CodeType | None:
        statement = tree.top_statement(node)
        if statement not in self._plain:
            self._plain[statement] = self.compiler.plain([statement], tree.cell_of(statement))
        return code_of(node, self._plain[statement])


def _outermost(node: Definition) -> ast.stmt:
    """The outermost function or class around a definition, or else the definition itself."""
    kinds = (*tree.FUNCTIONS, ast.ClassDef)
    return [around for around in (node, *tree.ancestors(node)) if isinstance(around, kinds)][-1]


def _may_be_held(node: tree.Function) -> bool:
    """An inner function that is only ever called does not outlive the call that made it."""
    if not isinstance(outer := tree.scope_of(node), tree.FUNCTIONS):
        return True
    uses = (name for name in tree.all_nodes(outer) if isinstance(name, ast.Name) and name.id == node.name)
    return not all(map(tree.call_of, uses))


def _is_instrumented(code: CodeType) -> bool:
    return any(type(item).__name__ == "Runtime" for item in code.co_consts)


def _has_new_late_lambda(before: Definition, after: Definition) -> bool:
    """A lambda in a replaced statement gets copies of variables, and so misses what is assigned to them later."""
    lambdas = [node for node in tree.walk(after) if isinstance(node, ast.Lambda) and node is not after]
    old = {ast.dump(node) for node in tree.walk(before) if isinstance(node, ast.stmt)} if lambdas else set()
    stores = [n for n in tree.walk(after) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
    return any(
        store.id in tree.names_read(node) and tree.span(store) > tree.span(node)
        for node in lambdas
        if ast.dump(tree.statement_of(node)) not in old
        for store in stores
    )


def _swap(function: FunctionType, code: CodeType | None) -> bool:
    if code is None or code.co_freevars != function.__code__.co_freevars:
        return False
    function.__code__ = code
    return True


def _enclosed_functions(function: FunctionType) -> Iterator[FunctionType]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # an empty cell
            if type(cell.cell_contents) is FunctionType:
                yield cell.cell_contents


def _functions_in(value: Any, depth: int = 4) -> Iterator[FunctionType]:
    """The functions of a class, or the function inside decorators."""
    inner: list[Any] = []
    if isinstance(value, type):
        inner = list(vars(value).values())
    elif isinstance(value, property):
        inner = [value.fget, value.fset]
    elif isinstance(value, (staticmethod, classmethod)):
        inner = [value.__func__]
    elif callable(value):
        inner = [inspect.getattr_static(value, "__wrapped__", None)]
        if type(value) is FunctionType:
            yield value
            inner += _enclosed_functions(value)  # a decorator need not set `__wrapped__`
    for item in inner if depth else ():
        yield from _functions_in(item, depth - 1)
