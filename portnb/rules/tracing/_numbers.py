"""Rewriting `.item()` so that a graph keeps it as a tensor, where the number is only used in arithmetic."""

from __future__ import annotations

import ast

from portnb.rules import Editor
from portnb.rules.tracing._reads import Read
from portnb.source import tree

_RECIPE = "tracing.traceable_item"
_TAKES_EITHER = {
    "clamp",
    "clip",
    "clamp_min",
    "clamp_max",
    "masked_fill",
    "where",
    "mul",
    "div",
    "add",
    "sub",
}


def rewrite(edit: Editor, read: Read) -> bool:
    """Returns False if the read is of another form, or if its number is needed as a number."""
    call = read.node
    if not isinstance(call, ast.Call) or not _only_computed_with(call):
        return False
    if tree.method_name(call) == "item":
        edit.replace_callee(call, edit.recipe(_RECIPE, call))
        return True
    converter = edit.program.called(call)
    if converter not in ("float", "int") or len(call.args) != 1:
        return False
    edit.replace(call.func, edit.recipe(_RECIPE, call))
    edit.add_argument(call, converter)
    return True


def _only_computed_with(node: ast.AST, seen: frozenset[str] = frozenset()) -> bool:
    """Follows a number through arithmetic and variables, until it meets something that takes a tensor too."""
    around = tree.parent(node)
    around = tree.parent(around) if isinstance(around, ast.keyword) else around
    if isinstance(around, (ast.BinOp, ast.UnaryOp)):
        return not _needs_number(around)
    if isinstance(around, ast.Assign) and [type(target) for target in around.targets] == [ast.Name]:
        name = tree.text(around.targets[0])
        uses = [n for n in ast.walk(tree.scope_of(node)) if isinstance(n, ast.Name) and n.id == name]
        if any(isinstance(use := tree.parent(n), ast.AugAssign) and use.target is n for n in uses):
            return False  # a tensor would change in place, under its other names too
        reads = [n for n in uses if isinstance(n.ctx, ast.Load)]
        return name in seen or all(_only_computed_with(n, seen | {name}) for n in reads)
    tests = isinstance(around, (ast.If, ast.IfExp)) and around.test is node
    return (
        tests or isinstance(around, (ast.Compare, ast.AugAssign)) or tree.method_name(around) in _TAKES_EITHER
    )


def _needs_number(operation: ast.AST) -> bool:
    """Whether arithmetic ends up as a size, an index or text."""
    top = operation
    while isinstance(around := tree.parent(top), (ast.BinOp, ast.UnaryOp)):
        top = around
    return isinstance(around, (ast.Slice, ast.FormattedValue)) or (
        isinstance(around, ast.Call) and tree.text(around.func) in ("range", "print", "str")
    )
