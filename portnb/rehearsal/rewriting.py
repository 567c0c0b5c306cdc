"""Rewrites code so that its loops can be cut and its statements skipped.

    for x in loader: ...      for x in RT.items(loader): ...
    while going: ...          chances = RT.chances()
                              while next(chances, False) and going: ...
    if i % 500 == 0: ...      if RT.takes(RT.is_due(i % 500 == 0, LINE), LINE): ...
    upload(model)             try: upload(model)
                              except RT.refusal(): pass

`RT` is a builtin that the rehearsal's kernel has. Every node keeps its position.
"""

from __future__ import annotations

import ast
from typing import Any

from portnb.live.objects import HIDDEN

RUNTIME = "__portnb_rehearsal__"
_COLLECTORS = ("append", "extend", "cat", "concatenate", "vstack")
_SIZES = ("len", "shape", "size", "numel", "hash")
_CONSUMERS = ("sum", "list", "tuple", "min", "max")


def _at(code: str, place: Any) -> Any:
    statement = ast.parse(code).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, place)
    return statement


def _through(method: str, node: ast.expr, constant: int) -> ast.expr:
    call = _at(f"{RUNTIME}.{method}(0, {constant})", node).value
    call.args[0] = node
    return call


def _cut(iterable: ast.expr, collects: bool = False) -> ast.expr:
    return _through("items", iterable, collects)


class _Periods(ast.NodeTransformer):
    """Finds `(step + 1) % every == 0` and `not self.step % every` in a test, but no test of a size.

    The test may have been instrumented, so an operand is searched, and not matched.
    """

    def __init__(self, branch: ast.If):
        self.branch, self.found = branch.lineno, False

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        return self._due(node, node.left) if [type(op) for op in node.ops] == [ast.Eq] else node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        compares = any(isinstance(part, ast.Compare) for part in ast.walk(node))
        return self._due(node, node.operand) if isinstance(node.op, ast.Not) and not compares else node

    def _due(self, test: ast.expr, operand: ast.expr) -> ast.expr:
        counts = [n.left for n in ast.walk(operand) if isinstance(n, ast.BinOp) and isinstance(n.op, ast.Mod)]
        if not counts or any(_name(part) in _SIZES for part in ast.walk(counts[0])):
            return test
        self.found = True
        return _through("is_due", test, self.branch)


def _name(node: ast.AST) -> str:
    return getattr(node, "attr", getattr(node, "id", ""))


def _collects(loop: ast.For) -> bool:
    return any(
        _name(node) in _COLLECTORS
        or (isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store))
        or (isinstance(node, ast.AugAssign) and "list" in ast.dump(node.value).lower())
        for node in ast.walk(loop)
    )


def _yields(loop: ast.AST) -> bool:
    """What happens while a generator waits is its consumer's work, and the consumer's loop is the one to cut."""
    return any(isinstance(node, (ast.Yield, ast.YieldFrom)) for node in ast.walk(loop))


class Rewriter(ast.NodeTransformer):
    """Without `skips`, as in a library's code, only loops are changed."""

    def __init__(self, skips: bool = True):
        self._skips, self._in_function, self._in_loop = skips, False, False

    def _visit_loop(self, node: ast.stmt) -> None:
        was, self._in_loop = self._in_loop, not _yields(node)
        self.generic_visit(node)
        self._in_loop = was

    def visit_If(self, node: ast.If) -> ast.stmt:
        self.generic_visit(node)
        if self._skips and self._in_loop:
            test = (periods := _Periods(node)).visit(node.test)
            node.test = _through("takes", test, periods.branch) if periods.found else test
        return node

    def visit_For(self, node: ast.For) -> ast.stmt:
        self._visit_loop(node)
        if not _yields(node):
            node.iter = _cut(node.iter, self._skips and _collects(node))
        return node

    def visit_While(self, node: ast.While) -> Any:
        self._visit_loop(node)
        if _yields(node):
            return node
        name = f"{HIDDEN}chances_{node.lineno}"
        test = _at(f"{RUNTIME}.next({name}, False) and 0", node.test).value
        test.values[1], node.test = node.test, test
        return [_at(f"{name} = {RUNTIME}.chances()", test), node]

    def visit_ListComp(self, node: Any) -> ast.expr:
        self.generic_visit(node)
        for clause in node.generators:
            clause.iter = clause.iter if clause.is_async else _cut(clause.iter, self._skips)
        return node

    visit_DictComp = visit_SetComp = visit_ListComp

    def visit_Call(self, node: ast.Call) -> ast.expr:
        consumed = getattr(node.func, "id", "") in _CONSUMERS and node.args
        self.generic_visit(node)
        if (
            consumed
            and isinstance(node.args[0], ast.GeneratorExp)
            and not node.args[0].generators[0].is_async
        ):
            node.args[0].generators[0].iter = _cut(node.args[0].generators[0].iter)
        return node

    def visit_FunctionDef(self, node: Any) -> ast.stmt:
        was, self._in_function = self._in_function, True
        self.generic_visit(node)
        self._in_function = was
        return node

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Expr(self, node: Any) -> ast.stmt:
        self.generic_visit(node)
        if not (self._skips and any(isinstance(part, ast.Call) for part in ast.walk(node))):
            return node
        guarded = _at(f"try: pass\nexcept {RUNTIME}.refusal(): pass", node)
        guarded.body = [node]
        return guarded

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        """A function cannot go on without its variable, so there the call of the function is what is skipped."""
        return self.generic_visit(node) if self._in_function else self.visit_Expr(node)
