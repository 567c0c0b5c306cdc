"""Rewriting a change in place so that it makes a new tensor, and leaves the old one as it was."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable
from typing import Any

from portnb.facts import effects, layer_inputs
from portnb.facts.answer import Answer
from portnb.fixes import reclassing
from portnb.live import moves, objects
from portnb.live.autograd_trail import Seen, Trail, changed_by, expressions
from portnb.model import Undo
from portnb.rules import Editor, Evidence
from portnb.source import tree

SUMMARY = "Make a new tensor instead of changing this one."
_GIVES_BOOLEANS = re.compile(r"eq|ne|[gl][et]|(greater|less|not)(_equal)?|logical_\w+")  # but not in place
_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**", ast.Mod: "%"}
_OPERATORS |= {ast.MatMult: "@", ast.FloorDiv: "//", ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^"}


def rewrite(edit: Editor, node: ast.expr, is_sole_holder: Answer) -> None:
    """`node` is an in-place call or an assignment's target. Nothing is edited where no plain form exists."""
    target, statement = changed_by(node), tree.statement_of(node)
    if target is None:
        return
    is_update = isinstance(statement, ast.AugAssign) and target is node
    if not (is_update or isinstance(node, ast.Call)) and (reads := _uncloned_reads(statement, target)):
        for read in reads:
            edit.append(read, ".clone()")
        return
    edit.require(is_sole_holder)
    if isinstance(node, ast.Call) and _keeps_dtype(edit.evidence, target, tree.arguments(node)):
        _call(edit, node, target)
    elif (
        isinstance(statement, ast.AugAssign)
        and is_update
        and type(statement.op) in _OPERATORS
        and _keeps_dtype(edit.evidence, target, [statement.value])
    ):
        name, value = tree.text(node), statement.value
        right = tree.text(value) if isinstance(value, ast.Constant) else tree.operand(value)
        edit.require(effects.of(edit.evidence, *tree.operands(node)).only())  # it is now evaluated twice
        edit.replace(statement, f"{name} = {name} {_OPERATORS[type(statement.op)]} {right}")
    else:
        _clone_first(edit, target)


def _keeps_dtype(evidence: Evidence, target: ast.expr, operands: list[ast.expr]) -> bool:
    """In place the result has the target's dtype, and otherwise the widest of them all."""

    def seen(node: ast.expr) -> Seen:
        return evidence.observations.of(Trail).seen(node) or Seen.of(evidence.value(node))

    kept = ("torch.bool", seen(target).dtype or "unknown")
    return all(one.kind == "number" or one.dtype in kept for one in map(seen, operands))


def clone_what_was_saved(edit: Editor, saver: int, previous: int | None) -> bool:
    """Give the op that saved a tensor a copy of its own. Every variable then sees the change, as it did.

    `saver` is that op's number in the autograd graph, and `previous` that of the op which made the tensor.
    """
    for visit in reversed(edit.evidence.observations.of(Trail).visits):
        parts = {expressions(visit.statement)[position]: seen for position, seen in visit.seen.items()}
        for part in (
            p for p, seen in parts.items() if seen.number == saver and isinstance(p, (ast.Call, ast.BinOp))
        ):
            given = [o for o in tree.operands(part) if o in parts and parts[o].number == previous]
            if not changed_by(part) and (copied := [part] if saver == previous else given):
                for node in copied:
                    edit.append(node, ".clone()")
                return True
    return False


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
    if (
        isinstance(target, (ast.Call, ast.BinOp))
        and tree.method_call_on(target)
        and tree.method_name(target) != "clone"
    ):
        edit.append(target, ".clone()")
    elif isinstance(target, (ast.Name, ast.Attribute)) and not done:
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
    has_twin = has_twin and not _GIVES_BOOLEANS.fullmatch(plain)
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
        for mention in reclassing.layer_mentions(edit.program, layer):
            if call := tree.call_of(mention):
                given = tree.argument(call, None, "inplace") or next(iter(call.args[-1:]), None)
                if given is not None and (tree.constant(given) is True or tree.keyword(call, "inplace")):
                    edit.replace(given, "False")
                    calls.append(call)
    edit.require(layer_inputs.can_stay_unchanged(edit.evidence, calls))
    places = [moves.Variable.attribute(one, "inplace") for group in layers.values() for one in group]
    return calls, lambda: moves.together([place.set(False) for place in places])
