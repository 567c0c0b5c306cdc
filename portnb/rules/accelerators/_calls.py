"""Puts a recipe in place of a call in the user's source."""

from __future__ import annotations

import ast

from portnb.rules import Editor
from portnb.rules.accelerators._recipe_check import NUMPY_WORDS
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
    edit.replace_callee(call, name)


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
    call = tree.method_call_on(node)
    if call and not tree.arguments(call):
        return tree.method_name(call), call
    around = tree.parent(node)
    package, _, name = program.called(around).rpartition(".")
    is_alone = isinstance(around, ast.Call) and tree.arguments(around) == around.args == [node]
    return (name, around) if around and is_alone and package == "torch" else ("", node)


def swap_reduction(edit: Editor, whole: ast.AST, tensor: ast.expr, mask: ast.expr, recipe: str) -> None:
    """`x[mask].mean()` becomes `mean_where(x, mask)`."""
    edit.splice(whole, tree.span(whole)[0], tree.span(tensor)[0], f"{edit.recipe(recipe, whole)}(")
    edit.splice(whole, tree.span(tensor)[1], tree.span(mask)[0], ", ")
    edit.splice(whole, tree.span(mask)[1], tree.span(whole)[1], ")")
