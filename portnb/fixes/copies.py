"""Copies a tensor to or from the device. A copy is safe if nothing writes through it or its source afterwards.

A rule that has a choice asks `sharing.can_copy` first. Where that is not yes, it can copy the other operand.
"""

from __future__ import annotations

import ast
from collections import OrderedDict
from typing import Any

from portnb.facts import dataflow, effects, optional, placement, sharing
from portnb.facts.answer import yes
from portnb.facts.evidence import MISSING
from portnb.fixes.editor import Editor
from portnb.live import objects
from portnb.source import flow, tree

CONTAINERS = (list, tuple, dict, OrderedDict)  # a copy of a subclass would lose what that adds


def to_device(edit: Editor, node: ast.expr, device: str = "", value: Any = MISSING) -> bool:
    """Write `node.to(device)`, for each tensor of a list, tuple or dict. False if its value has no `.to`.

    `device` is code, by default for the XLA device. `value` is the live value, if the evidence lacks it.
    """
    written = _write(edit, node, f".to({device or edit.device(node)})", value)
    edit.require(sharing.can_copy(edit.evidence, node) if written else yes())
    return written


def to_host(edit: Editor, node: ast.expr, detach: bool = False, any_type: bool = False) -> None:
    """Write `node.cpu()`. With `detach` it is for a reader outside torch, and may be given anything.

    `any_type` says that the value need not be a tensor each time.
    """
    tracked = detach and any(t.requires_grad for t in objects.tensors_in(edit.evidence.value(node)))
    any_type = any_type or (detach and _may_be_anything(edit, node))
    if any_type or not _write(edit, node, ".detach()" * tracked + ".cpu()"):
        edit.wrap(node, f"{edit.recipe('placement.to_cpu', node)}(", ")")
    edit.require(sharing.can_copy(edit.evidence, node))


def rebind(edit: Editor, names: list[ast.Name], above: ast.stmt) -> None:
    """Write `x, y = x.to(device), y.to(device)`. Each name is the variable's first use from there on."""
    moved, device = [], edit.device(above)
    for name in names:
        around = each_tensor(edit, name, edit.evidence.value(name), f".to({device})", above)
        moved.append(name.id.join(around or ("", "")))
        edit.require(sharing.can_rebind(edit.evidence, name))
    edit.before(above, f"{', '.join(name.id for name in names)} = {', '.join(moved)}")


def _write(edit: Editor, node: ast.expr, suffix: str, value: Any = MISSING) -> bool:
    wrapping = each_tensor(edit, node, edit.evidence.value(node) if value is MISSING else value, suffix)
    if wrapping:
        edit.wrap(node, *wrapping)
    return wrapping is not None


def each_tensor(
    edit: Editor, node: ast.expr, value: Any, suffix: str, above: ast.stmt | None = None
) -> tuple[str, str] | None:
    """What to write before and after an expression to apply `.cpu()` or the like to each of its tensors."""
    opening, closing = ("", "") if tree.is_atom(node) else ("(", ")")
    if type(value) not in CONTAINERS:
        if value is not MISSING and not hasattr(type(value), "to"):
            return None
        if is_variable(node) and optional.may_be_no_tensor(edit.evidence, node, above):
            start, end = ("", "") if above else _brackets(node)
            return start, f"{suffix} {_or_else(node)}{end}"
        return opening, closing + suffix
    if not all(hasattr(type(part), "to") for part in (value.values() if isinstance(value, dict) else value)):
        return None
    name = edit.fresh("part", node)
    if isinstance(value, dict):
        return f"{{key: {name}{suffix} for key, {name} in {opening}", f"{closing}.items()}}"
    start, end = ("[", "]") if type(value) is list else ("tuple(", ")")
    return f"{start}{name}{suffix} for {name} in {opening}", closing + end


def make_conditional(edit: Editor, move: ast.Call, value: Any) -> None:
    """Have `x.to(device)` take what has no `.to` as well. The tensors in a list, tuple or dict move."""
    node, (start, end) = tree.receiver(move), _brackets(move)
    suffix = tree.text(move).removeprefix(tree.text(node))
    around = each_tensor(edit, node, value, suffix) if type(value) in CONTAINERS else None
    edit.wrap(move, start, f" {_or_else(node, *around or ())}{end}")


def _or_else(node: ast.expr, opening: str = "", closing: str = "") -> str:
    return f'if hasattr({tree.text(node)}, "to") else {opening}{tree.text(node)}{closing}'


def _brackets(node: ast.expr) -> tuple[str, str]:
    """Those that a conditional expression needs in its place."""
    takers = ast.Assign, ast.Call, ast.keyword, ast.Tuple, ast.List
    return ("", "") if isinstance(tree.parent(node), takers) and not tree.call_of(node) else ("(", ")")


def is_variable(node: ast.expr) -> bool:
    """Whether it is a name, or an attribute or item of one, which can be written twice."""
    kinds = ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.expr_context
    return all(isinstance(part, kinds) for part in ast.walk(node))


def _parameter(edit: Editor, node: ast.expr) -> ast.arg | None:
    """The parameter that a name stands for, if nothing in its function shows it to be a tensor."""
    bindings = edit.program.bindings(node.id, node) if isinstance(node, ast.Name) else []
    if not (bindings and isinstance(bindings[-1], ast.arg)) or tree.method_call_on(node):
        return None
    return bindings[-1]


def _may_be_anything(edit: Editor, node: ast.expr) -> bool:
    """What one caller gave a function says nothing of its other callers, or of those in later cells."""
    while isinstance(node, ast.Subscript) and not tree.method_call_on(node):
        node = node.value
    if _parameter(edit, node):
        return True
    evidence = placement.of_every_cell(edit.evidence)
    operands = dataflow.upstream(edit.program, node, lambda part: isinstance(part, ast.Call))
    parameters = filter(None, (_parameter(edit, part) for part in operands))
    given = (argument for parameter in parameters for argument in flow.passed(evidence.program, parameter))
    return any(value.kind == "array" for argument in given for value in effects.values_of(evidence, argument))
