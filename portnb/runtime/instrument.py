"""Rewrite a tree so that each statement can be watched, replaced or tried again in its running frame.

Each statement becomes a *slot*. With `RT` the `Runtime`, which is a constant of the compiled code:

    if RT.flags[7] and RT.enter(7):     # the statement was replaced, and its replacement has run
        pass
    else:
        try:
            loss = (_portnb_1 := criterion((_portnb_0 := model(x)), y))
        except:
            if not RT.failed(7):
                raise
        if RT.flags[7] and RT.leave(7):  # tries the statement again after a fix
            pass
        _portnb_0 = _portnb_1 = RT

The hidden variables give rules the operands of a failure, and let a retry reuse what has already run (`parts`).
A loop also holds a plain copy of its body, for when it turns out to have nothing to do with torch (`hot_code`).
Every node keeps its position, so tracebacks point to the user's own lines and columns.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from portnb.live.objects import HIDDEN
from portnb.runtime import parts
from portnb.runtime.definitions import Definition, no_longer_read
from portnb.runtime.taps import RUNTIME, tap_reads
from portnb.source import tree

BREAK, CONTINUE, RETURN = 1, 2, 3
RESULT = f"{HIDDEN}result"
_DEEPEST = 6  # compound statements around one that still has a handler
_LOAD, _STORE = ast.Load(), ast.Store()


def is_yield(statement: ast.stmt) -> bool:
    return (
        isinstance(statement, ast.Expr)
        and isinstance(statement.value, ast.Yield)
        and bool(statement.value.value)
    )


def begun_name(statement: ast.stmt) -> str:
    """The hidden variable that says whether the body of a loop or of a `with` has begun."""
    if isinstance(statement, ast.With):
        return f"{HIDDEN}within_{sum(isinstance(a, ast.With) for a in tree.ancestors(statement))}"
    return f"{HIDDEN}begun_{len(tree.loops_around(statement))}"


def plain_name(loop: ast.stmt) -> str:
    """The hidden variable that says whether a loop has gone on to its plain copy."""
    return f"{HIDDEN}plain_{len(tree.loops_around(loop))}"


def _can_be_copied(loop: ast.stmt) -> bool:
    """A name is declared only once, and a live function is traced to its definition by name and line."""
    once = (ast.Global, ast.Nonlocal, ast.ClassDef, *tree.FUNCTIONS)
    has_else = isinstance(loop, ast.While) and loop.orelse
    return not (has_else or any(isinstance(node, once) for node in tree.walk(loop)))


def has_handler(statement: ast.stmt) -> bool:
    """Python nests at most 20 blocks, and each handler takes one, as does each `elif` before it."""
    around = itertools.takewhile(lambda node: not isinstance(node, tree.SCOPES), tree.ancestors(statement))
    return not tree.blocks(statement) or sum(isinstance(node, ast.stmt) for node in around) < _DEEPEST


def exits(statements: Sequence[ast.stmt]) -> set[int]:
    """The ways, other than by their end, in which statements may hand control to the code around them."""
    found = set()
    for statement in statements:
        for node in [] if isinstance(statement, tree.SCOPES) else tree.walk(statement):
            if isinstance(node, ast.Return):
                found.add(RETURN)
            jumps = isinstance(node, (ast.Break, ast.Continue))
            if jumps and not tree.contains(statement, tree.loops_around(node)[0]):
                found.add(BREAK if isinstance(node, ast.Break) else CONTINUE)
    return found


def _also_capturing(body: Any, names: set[str], at: ast.AST) -> Any:
    """A live closure takes only code with the same free variables. Code that never runs still counts for those."""
    make = _Maker(at)
    reads = make(ast.Tuple, [make(ast.Name, name, _LOAD) for name in sorted(names)], _LOAD)
    never = make(ast.IfExp, make(ast.Constant, False), reads, make(ast.Constant, None))
    if isinstance(body, list):
        return [*body, make(ast.Expr, never)]
    never.orelse = body
    return never


class Copier:
    """Copies a cell's nodes for compiling, with each IPython line as the Python that it stands for."""

    def __init__(self, translate: Callable[[str], str]):
        self.translate = translate

    def block(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        return [self.node(statement) for statement in statements]

    def node(self, node: Any) -> Any:
        if "cell" not in getattr(node, "__dict__", ()):
            return [self.node(item) for item in node] if isinstance(node, list) else node
        if isinstance(node, ast.Expr) and (line := tree.cell_of(node).escaped.get(node.lineno)):
            translated = ast.parse(self.translate(line)).body[0]
            if any(first == node.lineno for first, _ in tree.cell_of(node).too_deep):
                return ast.increment_lineno(translated, node.lineno - 1)
            for part in ast.walk(translated):
                ast.copy_location(part, node)
            return translated
        if isinstance(node, ast.Global) and isinstance(tree.scope_of(node), ast.Module):
            return ast.copy_location(ast.Pass(), node)  # IPython allows it after the name's use
        fields = {name: self.field(node, name, value) for name, value in ast.iter_fields(node)}
        if isinstance(node, Definition) and (names := no_longer_read(node)):
            fields["body"] = _also_capturing(fields["body"], names, node)
        if isinstance(node, ast.Assign) and "annotation" in fields:
            (target,), simple = fields.pop("targets"), node.__dict__["simple"]
            return ast.copy_location(ast.AnnAssign(target, simple=simple, **fields), node)
        return ast.copy_location(type(node)(**fields), node)

    def field(self, node: ast.AST, name: str, value: Any) -> Any:
        return self.node(value)


class Instrumenter(Copier):
    """`new_slot` numbers each statement, and `new_region` each loop and function.

    `watches` says which functions get slots too. With `tapped`, calls and loops go through the runtime's `Tap`.
    """

    def __init__(
        self,
        translate: Callable[[str], str],
        new_slot: Callable[[ast.stmt], int],
        new_region: Callable[[ast.stmt], int],
        watches: Callable[[tree.Function], bool],
        substitutes: Mapping[ast.AST, ast.expr] | None = None,
        tapped: bool = False,
    ):
        super().__init__(translate)
        self.new_slot, self.new_region, self.watches, self.tapped = new_slot, new_region, watches, tapped
        self.substitutes = substitutes or {}
        self._kept: dict[ast.expr, str] = {}
        self._consumed: dict[ast.AST, list[ast.expr]] = {}
        self._tail: Sequence[ast.stmt] = ()
        self._moves: dict[ast.AST, tuple[int, ast.expr]] = {}

    def block(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        body = [part for statement in statements for part in self._guarded(statement)]
        if statements and isinstance(tree.parent(statements[0]), ast.Module):
            loops = (node for s in statements for node in tree.walk(s) if isinstance(node, tree.LOOPS))
            if names := sorted(set(map(plain_name, loops))):  # Python reads a declared global faster
                body.insert(0, _Maker(statements[0])(ast.Global, names))
        return body

    def fragment(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        """Statements that will run apart from the frame that they belong to."""
        self._tail = statements[-1:]
        return self.block(statements)

    def node(self, node: Any) -> Any:
        if not isinstance(node, ast.AST):
            return super().node(node)
        if isinstance(node, tree.FUNCTIONS) and not self.watches(node):
            return Copier(self.translate).node(node)
        copy: Any = self.substitutes.get(node) or super().node(node)
        if isinstance(node, tree.FUNCTIONS):
            line = copy.decorator_list[-1] if copy.decorator_list else node
            copy.decorator_list.append(_Maker(line).runtime("defined"))
        if isinstance(node, (*tree.FUNCTIONS, *tree.LOOPS)) and not (self.tapped or self.substitutes):
            self._count_visits(node, copy)
        if isinstance(node, ast.Try) and any(map(_catches_all, node.handlers)):
            make = _Maker(node)
            copy.handlers.insert(
                0, make(ast.ExceptHandler, make.runtime("uncatchable"), None, [make(ast.Raise)])
            )
        if move := node not in self.substitutes and self._moves.get(node):
            copy.func.value = _Maker(node).call("moving", *move, copy.func.value)
        if self.tapped and node not in self.substitutes and copy is not node:
            tap_reads(copy)
        copy = _Maker(node).call("moved", *move, copy) if move else copy
        return self._keeping(node, copy) if isinstance(node, ast.expr) and node in self._kept else copy

    def _keeping(self, node: ast.expr, copy: Any) -> ast.expr:
        """Assign a part to its hidden variable, and let go of the large values that it has consumed."""
        make, kept = _Maker(node), self._kept
        if node in self.substitutes:
            return make.named(kept[node], copy)
        if isinstance(node, ast.BinOp) and node.left in kept:
            right = make.load(kept[node.right]) if node.right in kept else copy.right
            if isinstance(right, (ast.Name, ast.Constant)):
                copy.right = make.then(copy.right, [make.update(kept[node.left], "unless_reusable", right)])
        releases = [make.update(kept[part], "unless_large") for part in self._consumed.get(node, ())]
        return make.then(make.named(kept[node], copy), releases)

    def _count_visits(self, node: Any, copy: Any) -> None:
        """Have a function or loop count its visits, and give a loop the plain copy that it may go on with."""
        if isinstance(node, tree.LOOPS) and not _can_be_copied(node):
            return
        make, number, plain = _Maker(node), self.new_region(node), Copier(self.translate)
        is_hot = make(ast.BoolOp, ast.And(), [make.flag(number, "counting"), make.call("count", number)])
        if isinstance(node, tree.FUNCTIONS):
            copy.body.insert(ast.get_docstring(node) is not None, make(ast.Expr, is_hot))
            return
        is_plain, is_hot = make.load(plain_name(node)), make.named(plain_name(node), is_hot)
        if isinstance(node, ast.While):
            copy.test = make(ast.BoolOp, ast.And(), [make(ast.UnaryOp, ast.Not(), is_hot), copy.test])
            copy.orelse = [make(ast.If, is_plain, [plain.node(node)], [])]
        else:
            test = make(ast.BoolOp, ast.Or(), [is_plain, is_hot])
            copy.body = [make(ast.If, test, plain.block(node.body), copy.body)]

    def field(self, node: ast.AST, name: str, value: Any) -> Any:
        if not (isinstance(value, list) and value and isinstance(value[0], ast.stmt)):
            return self.node(value)
        if isinstance(node, ast.ClassDef):
            return [
                self.node(s) if isinstance(s, tree.SCOPES) else Copier(self.translate).node(s) for s in value
            ]
        make = _Maker(value[0])
        start = [] if not isinstance(node, ast.stmt) else make.clear(node)
        if isinstance(node, (*tree.LOOPS, ast.With)) and name == "body":
            make = _Maker(node)
            start.append(make.assign(begun_name(node), make(ast.Constant, True)))
        if isinstance(node, tree.LOOPS) and name == "body":
            number = node.__dict__.pop("slot")
            report = make(ast.Expr, make.call("iteration", number))
            start.append(make(ast.If, make.flag(number, "iterating"), [report], []))
        return start + self.block(value)

    def _guarded(self, statement: ast.stmt) -> list[ast.stmt]:
        if _is_declaration(statement):
            return [Copier(self.translate).node(statement)]
        make, number = _Maker(statement), self.new_slot(statement)
        self._kept.update(parts.variables(statement))
        self._consumed.update(parts.consumed(statement))
        for index, node in enumerate(parts.moves(statement)):
            self._moves[node] = number, make(ast.Constant, index)
        clear, end = make.clear(statement), []
        body = [*clear] if parts.consumed(statement) else []  # a part that is skipped is let go too
        if isinstance(statement, tree.LOOPS):
            statement.__dict__["slot"] = number
            body.append(make.assign(plain_name(statement), make(ast.Constant, False)))
        if isinstance(statement, (*tree.LOOPS, ast.With)):
            body.append(make.assign(begun_name(statement), make(ast.Constant, False)))
        copy, bare = self.node(statement), _in_async_generator(statement)
        if (
            isinstance(copy, ast.Return) and not bare
        ):  # so that `leave` comes between the value and the return
            copy = make.assign(RESULT, copy.value or make(ast.Constant, None))
            end.append(make(ast.Return, make(ast.Name, RESULT, _LOAD)))
        elif is_yield(statement):  # likewise; a fragment hands its value to the generator's own frame
            copy, result = make.assign(RESULT, copy.value.value), make(ast.Name, RESULT, _LOAD)
            end.append(make(ast.Return, result) if statement in self._tail else make.yielding(result))
        elif isinstance(copy, ast.Expr) and isinstance(tree.parent(statement), ast.Module):
            copy.value = make.call("evaluated", number, copy.value)
        unfixed = make(ast.UnaryOp, ast.Not(), make.call("failed", number))
        handler = make(ast.ExceptHandler, None, None, [make(ast.If, unfixed, [*clear, make(ast.Raise)], [])])
        body.append(make(ast.Try, [copy], [handler], [], []) if has_handler(statement) else copy)
        onward = make.dispatch(exits([statement]), bare)
        if is_yield(statement):
            result = make(ast.Call, make.runtime("returned"), [], [])
            onward = [make(ast.Return, result) if statement in self._tail else make.yielding(result)]
        body.append(make(ast.If, make.asks("leave", number), [*clear, *onward], [*clear, *end]))
        return [make(ast.If, make.asks("enter", number), onward, body)]


def _catches_all(handler: ast.ExceptHandler) -> bool:
    return handler.type is None or "BaseException" in tree.names_read(handler.type)


def _in_async_generator(statement: ast.stmt) -> bool:
    """There a `return` cannot have a value."""
    function = tree.function_of(statement)
    return isinstance(function, ast.AsyncFunctionDef) and any(
        isinstance(node, ast.Yield) for node in tree.walk(function)
    )


def is_future(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.ImportFrom) and statement.module == "__future__"


def _is_declaration(statement: ast.stmt) -> bool:
    """Docstrings, `global` and `__future__` imports mean something by where they stand."""
    if isinstance(statement, ast.Expr) and isinstance(around := tree.parent(statement), tree.FUNCTIONS):
        return statement is around.body[0] and ast.get_docstring(around) is not None
    return is_future(statement) or isinstance(statement, (ast.Global, ast.Nonlocal))


class _Maker:
    """Makes nodes at the start of the user's node."""

    def __init__(self, at: Any):
        line, column = at.lineno, at.col_offset
        self.position = {"lineno": line, "end_lineno": line, "col_offset": column, "end_col_offset": column}

    def __call__(self, kind: Any, *fields: Any) -> Any:
        return kind(*fields, **self.position)

    def runtime(self, attribute: str) -> ast.expr:
        return self(ast.Attribute, self(ast.Constant, RUNTIME), attribute, _LOAD)

    def call(self, method: str, number: int, *more: ast.expr) -> ast.expr:
        return self(ast.Call, self.runtime(method), [self(ast.Constant, number), *more], [])

    def flag(self, number: int, flags: str = "flags") -> ast.expr:
        return self(ast.Subscript, self.runtime(flags), self(ast.Constant, number), _LOAD)

    def asks(self, method: str, number: int) -> ast.expr:
        return self(ast.BoolOp, ast.And(), [self.flag(number), self.call(method, number)])

    def assign(self, name: str, value: ast.expr) -> ast.stmt:
        return self(ast.Assign, [self(ast.Name, name, _STORE)], value)

    def yielding(self, value: ast.expr) -> ast.stmt:
        return self(ast.Expr, self(ast.Yield, value))

    def load(self, name: str) -> ast.expr:
        return self(ast.Name, name, _LOAD)

    def named(self, name: str, value: ast.expr) -> ast.expr:
        return self(ast.NamedExpr, self(ast.Name, name, _STORE), value)

    def update(self, name: str, method: str, *more: ast.expr) -> ast.expr:
        return self.named(name, self(ast.Call, self.runtime(method), [self.load(name), *more], []))

    def then(self, value: ast.expr, after: list[ast.expr]) -> ast.expr:
        """An expression with the value of the first, which evaluates the others after it."""
        every = self(ast.Tuple, [value, *after], _LOAD)
        return self(ast.Subscript, every, self(ast.Constant, 0), _LOAD) if after else value

    def clear(self, statement: ast.stmt) -> list[ast.stmt]:
        names = [self(ast.Name, name, _STORE) for name in parts.variables(statement).values()]
        return [self(ast.Assign, names, self(ast.Constant, RUNTIME))] if names else []

    def dispatch(self, ways: set[int], bare: bool) -> list[ast.stmt]:
        """Break, continue or return, as the replacement that has just run did."""
        onward = []
        for way in sorted(ways):
            if way == RETURN:
                action = self(ast.Return, None if bare else self(ast.Call, self.runtime("returned"), [], []))
            else:
                action = self(ast.Break if way == BREAK else ast.Continue)
            onward.append(self(ast.If, self.call("left_by", way), [action], []))
        return onward or [self(ast.Pass)]
