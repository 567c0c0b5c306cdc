"""Under `--verify`, the user's code shows a `Tap` what it is about to call, iterate over, enter or change.

    state, reward = env.step(action)    becomes    state, reward = RT.tap.call(env.step)(action)

The tap gives back that very object, or one that records or replays it.
"""

from __future__ import annotations

import ast
from typing import Any

RUNTIME = "<the portnb runtime>"  # a constant that `Compiler` replaces


class Tap:
    """This one changes nothing."""

    def call(self, callee: Any) -> Any:
        return callee

    def items(self, iterable: Any) -> Any:
        return iterable

    def within(self, manager: Any) -> Any:
        return manager

    def target(self, owner: Any) -> Any:
        """`owner` is about to have an attribute or an item assigned or deleted."""
        return owner


def tap_reads(node: ast.AST) -> None:
    """Route what one node calls or iterates over through the tap. The node is changed, so it must be a copy."""
    if isinstance(node, ast.Call):
        node.func = _through("call", node.func)
    elif isinstance(node, (ast.For, ast.comprehension)):
        node.iter = _through("items", node.iter)


def tap_writes(node: ast.AST) -> None:
    """Likewise for what it enters or changes."""
    if isinstance(node, ast.withitem):
        node.context_expr = _through("within", node.context_expr)
    elif isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
        node.value = _through("target", node.value)


def _through(method: str, value: ast.expr) -> ast.expr:
    runtime = ast.Constant(RUNTIME)
    tap = ast.Attribute(runtime, "tap", ast.Load())
    bound = ast.Attribute(tap, method, ast.Load())
    call = ast.Call(bound, [value], [])
    for node in (runtime, tap, bound, call):
        node.lineno = node.end_lineno = value.lineno
        node.col_offset = node.end_col_offset = value.col_offset
    return call
