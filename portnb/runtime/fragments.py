"""Run new statements as if they stood in a frame that is already running."""

from __future__ import annotations

import ast
import itertools
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, FrameType, FunctionType
from typing import Any

from portnb.live import frames
from portnb.live.objects import HIDDEN
from portnb.runtime.compiler import Compiler, inner_code
from portnb.runtime.instrument import BREAK, CONTINUE, RETURN, RUNTIME, Instrumenter, exits, is_yield
from portnb.source import tree

_numbers = itertools.count()
# A loop of one iteration tells `break` and `continue` from reaching the end.
_ONCE = f"""
{{way}} = {BREAK}
for {HIDDEN}once in (0,):
    {{way}} = 0
else:
    {{way}} = {{way}} and {CONTINUE}
"""
_FUNCTION = f"""
class {{owner}}:
    def {{name}}({{parameters}}):
        try:
            return {RUNTIME!r}
        finally:
            {RUNTIME!r}.fragments.keep()
"""


def can_run(statements: Sequence[ast.stmt], original: ast.stmt) -> bool:
    """Whether statements can stand in for `original` in a frame that was compiled with it."""
    suspends = (ast.Yield, ast.YieldFrom, ast.Await, ast.AsyncFor, ast.AsyncWith)
    nodes = [node for s in statements if not isinstance(s, tree.SCOPES) for node in tree.walk(s)]
    if statements and is_yield(original) and is_yield(statements[-1]):
        nodes.remove(statements[-1].value)  # type: ignore[attr-defined]
    if any(isinstance(node, suspends) for node in nodes) or not exits(statements) <= exits([original]):
        return False
    function = tree.function_of(statements[0]) if statements else None
    if function is None or not any(map(tree.blocks, statements)):
        return True
    # Variables are copied back only at the end, so a closure made elsewhere would read old values meanwhile.
    closures = [n for n in tree.walk(function) if isinstance(n, tree.SCOPES) and n is not function]
    shared = {name for n in closures if not any(tree.contains(s, n) for s in statements) for name in _free(n)}
    return not any(shared & tree.names_written(statement) for statement in statements)


def _free(closure: ast.AST) -> set[str]:
    declared = {name for node in ast.walk(closure) if isinstance(node, ast.Nonlocal) for name in node.names}
    own = {node.arg for node in ast.walk(closure) if isinstance(node, ast.arg)} | tree.names_written(closure)
    return (tree.names_read(closure) - own) | declared


class Fragments:
    """In a function, statements run in a function of their own, and the variables are copied there and back."""

    def __init__(self, compiler: Compiler, runtime: object, instrumenter: Callable[..., Instrumenter]):
        self.compiler, self.runtime, self.instrumenter = compiler, runtime, instrumenter
        self._compiled: dict[Any, tuple[CodeType, str]] = {}
        self._kept = threading.local()

    def run(
        self, statements: Sequence[ast.stmt], frame: FrameType, reused: Mapping[ast.AST, Any] | None = None
    ) -> tuple[int, Any]:
        """Returns how the statements were left, and the value of a `return`. `reused` parts are not run."""
        names = {node: f"{HIDDEN}reused_{next(_numbers)}" for node in reused or {}}
        given = {names[node]: value for node, value in (reused or {}).items()}
        if not frames.is_function(frame):
            code, way = self._code(statements, None, names)
            frame.f_globals.update(given)
            try:
                exec(code, frame.f_globals)
                return frame.f_globals[way], None
            finally:
                for name in (*given, way):
                    frame.f_globals.pop(name, None)
        start = {
            name: value for name, value in frames.locals_of(frame).items() if not name.startswith(HIDDEN)
        }
        arguments = {**start, **given}
        code, way = self._code(statements, tuple(arguments), names)
        try:
            value = FunctionType(code, frame.f_globals)(*arguments.values())
            return (self._kept.variables[way], None) if value is self.runtime else (RETURN, value)
        finally:
            end = vars(self._kept).pop("variables", {})
            changed = {name: new for name, new in end.items() if name not in start or start[name] is not new}
            frames.write(frame, {name: new for name, new in changed.items() if not name.startswith(HIDDEN)})

    def forget(self) -> None:
        """The code holds the runtime, and the collector cannot see a cycle that runs through code."""
        self._compiled.clear()

    def keep(self) -> None:
        """Called by a fragment as it ends."""
        self._kept.variables = frames.locals_of(sys._getframe(1))

    def _code(
        self,
        statements: Sequence[ast.stmt],
        parameters: tuple[str, ...] | None,
        reused: Mapping[ast.AST, str],
    ) -> tuple[CodeType, str]:
        key = tuple(statements), parameters, tuple(reused.values())
        if key not in self._compiled:
            first, way = statements[0], f"{HIDDEN}way_{next(_numbers)}"
            substitutes = {node: _parsed(name, node)[0].value for node, name in reused.items()}
            function = None if parameters is None else tree.function_of(first)
            if function:
                substitutes |= _explicit_super(statements, function)
            body = _parsed(_ONCE.format(way=way), first)
            body[1].body[:0] = self.instrumenter(substitutes).fragment(statements)
            if function and parameters is not None:
                body = _as_function(body, function, parameters, first)
            code = self.compiler.compile(body, tree.cell_of(first), self.runtime)
            if function:
                code = next(inner for inner in inner_code(code) if way in inner.co_varnames)
            self._compiled[key] = code, way
        return self._compiled[key]


def _parsed(code: str, at: ast.AST) -> list[Any]:
    module = ast.parse(code)
    for node in ast.walk(module):
        ast.copy_location(node, at)
    return module.body


def _explicit_super(statements: Sequence[ast.stmt], function: tree.Function) -> dict[ast.AST, ast.expr]:
    """`super()` finds its object through the frame's first parameter, which a fragment does not keep."""
    own = [*function.args.posonlyargs, *function.args.args]
    calls = [
        n for s in statements for n in tree.walk(s) if isinstance(n, ast.Call) and ast.unparse(n) == "super()"
    ]
    return {call: _parsed(f"super(__class__, {own[0].arg})", call)[0].value for call in calls if own}


def _as_function(
    body: list[Any], function: tree.Function, parameters: Sequence[str], at: ast.AST
) -> list[Any]:
    owner = tree.enclosing(function, ast.ClassDef)  # its name is part of every `self.__private`
    template = _FUNCTION.format(
        owner=owner.name if owner else "_", name=function.name, parameters=",".join(parameters)
    )
    wrapped = _parsed(template, at)
    inner = wrapped[0].body[0].body
    inner[0].body[:0] = body
    if names := [name for node in tree.walk(function) if isinstance(node, ast.Global) for name in node.names]:
        inner[:0] = _parsed(f"global {', '.join(names)}", at)
    return wrapped
