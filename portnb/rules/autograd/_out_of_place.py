"""Rewriting a change in place so that it makes a new tensor, and leaves the old one as it was."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

from portnb.live import moves, objects
from portnb.live.autograd_trail import changed_by
from portnb.model import Undo
from portnb.rules import Editor, Evidence
from portnb.rules.autograd import _substitutes
from portnb.source import tree

SUMMARY = "Make a new tensor instead of changing this one."
_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**", ast.Mod: "%"}
_OPERATORS |= {ast.MatMult: "@", ast.FloorDiv: "//", ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^"}


def rewrite(edit: Editor, node: ast.expr) -> None:
    """`node` is an in-place call or an assignment's target. Nothing is edited where no plain form exists."""
    target, statement = changed_by(node), tree.statement_of(node)
    if target is None:
        return
    if isinstance(node, ast.Call):
        _call(edit, node, target)
    elif isinstance(statement, ast.AugAssign) and target is node and type(statement.op) in _OPERATORS:
        name, value = tree.text(node), statement.value
        right = tree.text(value) if isinstance(value, ast.Constant) else tree.operand(value)
        edit.replace(statement, f"{name} = {name} {_OPERATORS[type(statement.op)]} {right}")
    elif reads := _uncloned_reads(statement, target):
        for read in reads:
            edit.append(read, ".clone()")
    else:
        _clone_first(edit, target)


def _uncloned_reads(statement: Any, target: ast.expr) -> list[ast.expr]:
    """`h[t - 1]` in `h[t] = f(h[t - 1])`: a view of the tensor that the statement is about to change."""
    views = [
        n for n in ast.walk(statement.value) if isinstance(n, ast.Subscript) and tree.same(n.value, target)
    ]
    return [view for view in views if getattr(tree.parent(view), "attr", "") not in ("clone", "detach")]


def _clone_first(edit: Editor, target: ast.expr) -> None:
    statement = tree.statement_of(target)
    while isinstance(target, ast.Subscript):
        target = target.value
    block, line = tree.block_of(statement), f"{tree.text(target)} = {tree.text(target)}.clone()"
    done = block.index(statement) and tree.text(block[block.index(statement) - 1]) == line
    if isinstance(target, (ast.Name, ast.Attribute)) and not done:
        edit.before(statement, line)


def _call(edit: Editor, call: ast.Call, target: ast.expr) -> None:
    statement, plain = tree.statement_of(call), tree.method_name(call).removesuffix("_")
    variable = isinstance(target, (ast.Name, ast.Attribute))
    discarded = isinstance(statement, ast.Expr) and statement.value is call
    last_use = isinstance(statement, ast.Return) or (
        isinstance(statement, ast.Assign) and tree.same(statement.targets[0], target)
    )
    temporary = isinstance(target, (ast.Call, ast.BinOp))
    has_twin = tree.keyword(call, "inplace") or hasattr(objects.lookup("torch.Tensor"), plain)
    if tree.keyword(call, "out") or not has_twin or not (temporary or last_use or (variable and discarded)):
        _clone_first(edit, target)
        return
    if word := tree.keyword(call, "inplace"):
        edit.drop_arguments(call, word)
    else:
        edit.rename_method(call, plain)
    if discarded and variable:
        edit.splice(call, tree.span(call)[0], tree.span(call)[0], f"{tree.text(target)} = ")


def in_place_layers(evidence: Evidence, kinds: Callable[[str], bool]) -> dict[str, list[Any]]:
    """The live layers with `inplace=True`, by dotted class name, if `kinds` accepts that class."""
    found: dict[str, list[Any]] = {}
    for layer in evidence.layers():
        if vars(layer).get("inplace") is True and kinds(name := type(layer).__name__):
            found.setdefault(f"torch.nn.{name}", []).append(layer)
    return found


def rewrite_layers(edit: Editor, layers: dict[str, list[Any]]) -> tuple[list[ast.Call], Callable[[], Undo]]:
    """Turn `inplace` off in these layers' constructors. Returns those, and the action for the live layers."""
    calls = []
    for layer in layers:
        for mention in _substitutes.layer_mentions(edit.program, layer):
            if call := tree.call_of(mention):
                given = tree.argument(call, None, "inplace") or next(iter(call.args[-1:]), None)
                if given is not None and (tree.constant(given) is True or tree.keyword(call, "inplace")):
                    edit.replace(given, "False")
                    calls.append(call)
    places = [moves.Variable.attribute(one, "inplace") for group in layers.values() for one in group]
    return calls, lambda: moves.together([place.set(False) for place in places])
