"""Puts a recipe in place of a call in the user's source."""

from __future__ import annotations

import ast

from portnb.rules import Editor
from portnb.rules.accelerators._rehearsal import NUMPY_WORDS
from portnb.source import tree
from portnb.source.program import Program


def calls_op(program: Program, node: ast.AST, op: str) -> bool:
    """Whether a node is itself a call of a torch function or a tensor's method, and not of what uses one."""
    if dotted := program.called(node):
        return dotted in spellings(op) or dotted == f"torch.Tensor.{op}"
    return tree.method_name(node) == op


def spellings(op: str) -> tuple[str, str]:
    return f"torch.{op}", f"torch.nn.functional.{op}"


def swap_call(edit: Editor, call: ast.Call, recipe: str) -> None:
    """`torch.median(x, 1)` and `x.median(1)` both become `median_by_sort(x, 1)`."""
    name = edit.recipe(recipe, call)
    for word in call.keywords:
        if word.arg in NUMPY_WORDS:
            start = tree.span(word)[0]
            edit.splice(call, start, start + len(word.arg), NUMPY_WORDS[word.arg])
    if edit.program.called(call):
        edit.replace(call.func, name)
        return
    first, last = tree.span(tree.receiver(call))
    opened = tree.cell_of(call).text.index("(", tree.span(call.func)[1]) + 1
    edit.splice(call, tree.span(call)[0], first, f"{name}(")
    edit.splice(call, last, opened, ", " if call.args or call.keywords else "")


def selection(program: Program, node: ast.AST) -> tuple[ast.expr, ast.expr] | None:
    """The tensor and the mask in `x[mask]`, `x.masked_select(mask)` or `torch.masked_select(x, mask)`."""
    if isinstance(node, ast.Subscript):
        return None if isinstance(node.slice, ast.Tuple) else (node.value, node.slice)
    if not (isinstance(node, ast.Call) and calls_op(program, node, "masked_select")) or node.keywords:
        return None
    parts = node.args if program.called(node) else [tree.receiver(node), *node.args]
    return (parts[0], parts[1]) if len(parts) == 2 else None


def reduced_by(program: Program, node: ast.AST) -> tuple[str, ast.AST]:
    """`mean` and the whole call, for the `x` in `x.mean()` or `torch.mean(x)`. Otherwise "" and the node."""
    around = tree.parent(node)
    call = tree.parent(around) if isinstance(around, ast.Attribute) else around
    if not isinstance(call, ast.Call) or call.keywords:
        return "", node
    if call.func is around and not call.args:
        return tree.method_name(call), call
    package, _, name = program.called(call).rpartition(".")
    return (name, call) if package == "torch" and call.args == [node] else ("", node)


def swap_reduction(edit: Editor, whole: ast.AST, tensor: ast.expr, mask: ast.expr, recipe: str) -> None:
    """`x[mask].mean()` becomes `mean_where(x, mask)`."""
    edit.splice(whole, tree.span(whole)[0], tree.span(tensor)[0], f"{edit.recipe(recipe, whole)}(")
    edit.splice(whole, tree.span(tensor)[1], tree.span(mask)[0], ", ")
    edit.splice(whole, tree.span(mask)[1], tree.span(whole)[1], ")")
