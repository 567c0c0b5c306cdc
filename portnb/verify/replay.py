"""Runs one version of a captured step on its copies, with every call of the user's code going through a tap."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType, MethodType
from typing import Any

from portnb.facts import training
from portnb.observers.base import RunView
from portnb.runtime import taps
from portnb.runtime.compiler import code_of
from portnb.runtime.instrument import Copier
from portnb.source import tree
from portnb.verify import kinds, trial
from portnb.verify.capture import Capture
from portnb.verify.errors import Unverifiable
from portnb.verify.record import Record
from portnb.verify.shadow import Shadow
from portnb.verify.tape import Player


class Replay:
    """It is the runtime of the code that it compiles."""

    def __init__(self, run: RunView, capture: Capture):
        self.run, self.capture, self.tap = run, capture, taps.Tap()
        self._compiled: dict[ast.stmt, CodeType] = {}
        self._swapped: dict[FunctionType, CodeType] = {}

    def play(
        self,
        statements: list[ast.stmt],
        on_cpu: bool,
        leader: Sequence[Record] = (),
        nudge: Callable[[Any], Any] | None = None,
    ) -> trial.Trial:
        capture, module = self.capture, self.capture.module
        # A later fix, or the original, may name what the captured code did not. That is copied as it is now.
        edited = [s for s in self.run.program.statements if tree.cell_of(s).previous]
        code = [*statements, *(s for s in edited if isinstance(s, tree.SCOPES))]
        names = {n.id for s in code for n in tree.all_nodes(s) if isinstance(n, ast.Name)}
        late = Shadow(module, sorted(names - capture.own_names), {}, known=capture.shadow.places)
        capture.tape.share(late.shared)
        player, real = Player(capture.tape, on_cpu, self._prepare), dict(module)
        with contextlib.ExitStack() as stack:
            stack.callback(_refill, module, real)
            stack.enter_context(late.standing_in(on_cpu, player.stand_in))
            own = stack.enter_context(capture.shadow.standing_in(on_cpu, player.stand_in))
            stack.enter_context(self._tapping(player))
            for function in (*capture.shadow.functions, *late.functions):
                self._tap_function(function)
            scope = {**module, **own} if capture.in_function else module
            places = capture.shadow.places.values()
            helpers = [(owner, name) for owner, name in places if type(owner) is dict and owner is not module]

            def variables() -> dict[str, Any]:
                mine = {name: value for name, value in scope.items() if real.get(name) is not value}
                return {name: owner[name] for owner, name in helpers if name in owner} | mine

            try:
                result = trial.run(
                    self._step(statements, on_cpu), scope, variables, player, capture.region, leader, nudge
                )
            except Exception as error:
                raise player.failure or error from None
        if player.failure:
            raise player.failure
        return result

    @contextlib.contextmanager
    def _tapping(self, player: Player) -> Iterator[None]:
        self.tap = player
        try:
            yield
        finally:
            self.tap = taps.Tap()
            self._compiled.clear()  # the collector cannot see a cycle that runs through code
            while self._swapped:
                function, code = self._swapped.popitem()
                function.__code__ = code

    def _prepare(self, callee: Any) -> None:
        function = callee.__func__ if type(callee) is MethodType else callee
        if type(function) is FunctionType and kinds.is_users(function) and not self._tap_function(function):
            code = function.__code__
            made = code.co_name == "<lambda>" or code.co_filename == "<string>"  # a dataclass's, say
            if not made and function.__globals__.get("__name__") == function.__module__:
                raise Unverifiable(f"the source of `{function.__qualname__}` is not known")

    def _tap_function(self, function: FunctionType) -> bool:
        if function in self._swapped or any(item is self for item in function.__code__.co_consts):
            return True
        node = self.run.functions.definition(function.__code__, function.__globals__)
        if node is None:
            return False
        if (top := tree.top_statement(node)) not in self._compiled:
            self._compiled[top] = self._compile(self._copier().block([top]), top)
        code = code_of(node, self._compiled[top])
        if code is None or code.co_freevars != function.__code__.co_freevars:
            return False
        self._swapped[function], function.__code__ = function.__code__, code
        return True

    def _copier(self) -> Copier:
        return Copier(self.run.functions.compiler.host.translate)

    def _step(self, statements: list[ast.stmt], on_cpu: bool) -> CodeType:
        program = self.run.program
        syncs = [s for s in statements if isinstance(s, ast.Expr) and training.is_sync(program, s.value)]
        syncs = [s for s in syncs if on_cpu and program.called(s.value) != training.OPTIMIZER_STEP]
        once: Any = ast.parse("for _portnb_once in (0,): pass").body[0]  # `continue` and `break` end the step
        apart = _Apart(tree.function_of(statements[0]))
        once.body += [apart.visit(s) for s in self._copier().block([s for s in statements if s not in syncs])]
        return self._compile([once], statements[0])

    def _compile(self, body: list[ast.stmt], at: ast.stmt) -> CodeType:
        for node in [node for s in body for node in ast.walk(ast.fix_missing_locations(s))]:
            taps.tap_reads(node)
            taps.tap_writes(node)
        return self.run.functions.compiler.compile(body, tree.cell_of(at), self)


def _refill(module: dict[str, Any], real: dict[str, Any]) -> None:
    for name in module.keys() - real.keys():
        del module[name]
    module.update(real)


class _Apart(ast.NodeTransformer):
    """The step may stand in a function, and here it does not."""

    def __init__(self, function: tree.Function | None):
        self._parameters = [*function.args.posonlyargs, *function.args.args] if function else []
        self._owner = function and tree.enclosing(function, ast.ClassDef)

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        value = self.visit(node.value) if node.value else ast.Constant(None)
        end = ast.Call(ast.Name(trial.END, ast.Load()), [value], [])
        return ast.copy_location(ast.Expr(end), node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if self._owner and node.attr.startswith("__") and not node.attr.endswith("__"):
            node.attr = f"_{self._owner.name.lstrip('_')}{node.attr}"
        return self.generic_visit(node)

    def visit_Yield(self, node: ast.Yield) -> ast.expr:
        return self.visit(node.value) if node.value else ast.Constant(None)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if self._parameters and ast.unparse(node.func) == "super" and not node.args:
            node.args = [ast.Name(name, ast.Load()) for name in ("__class__", self._parameters[0].arg)]
        return self.generic_visit(node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.stmt:
        for inner in ast.walk(node):  # the variables around a closure are now global ones
            if isinstance(inner, ast.Nonlocal):
                inner.__class__ = ast.Global  # type: ignore[assignment]
        return node
