"""A tensor that learns, or one of several views of a tensor, is changed in place while autograd records.

An update or an initialisation of a weight belongs under `no_grad`. A step of the computation must make a new
tensor.

    -w -= rate * w.grad
    +with torch.no_grad():
    +    w -= rate * w.grad

The fix is safe where the code shows which of the two it is. Otherwise `no_grad` is offered.
"""

from __future__ import annotations

import ast
import re
from typing import Any

from portnb.facts import sharing
from portnb.facts.answer import unknown
from portnb.facts.dataflow import operands, upstream
from portnb.live import autograd_trail, objects
from portnb.live.autograd_trail import changed_by
from portnb.model import Fix
from portnb.rules import Editor, Evidence, Findings, on_error, on_source
from portnb.rules.autograd import _out_of_place
from portnb.rules.autograd._failure import optimizer_of, refused_op
from portnb.source import scopes, tree

SOURCES = ("https://docs.pytorch.org/docs/stable/notes/autograd.html",)
_LEAF = r"leaf Variable that requires grad (is being|has been) used in an in-place operation"
_VIEW = r"is a view and is being modified inplace"
_LEAF_TITLE = "A tensor that learns is changed in place"
_SETS_VALUES = re.compile(r"(zero|fill|copy|normal|uniform|random|bernoulli|exponential|clamp\w*|clip)_")
_NO_GRAD = "Change it under `no_grad`."


@on_error(f"{_LEAF}|{_VIEW}", needs="torch")
def leaf_changed(evidence: Evidence) -> Findings:
    failed, statement = evidence.site.node, evidence.site.statement
    changes = [node for node in autograd_trail.expressions(statement) if changed_by(node)]
    node = next((change for change in changes if change is failed), changes[0] if changes else None)
    is_leaf = _VIEW not in evidence.message
    title = _LEAF_TITLE if is_leaf else "One of several views is changed in place"
    if node is None or (isinstance(failed, ast.Call) and failed is not node):
        yield from _in_layer(evidence, title)
        return
    target = changed_by(node)
    assert target is not None
    shown = node if isinstance(node, ast.Call) else statement
    kind = "requires a gradient" if is_leaf else "shares its memory with other results of one op"
    cause = f"`{tree.brief(shown)}` overwrites `{tree.brief(target)}`, which {kind}."
    given = [p for p in (operands(node) if shown is node else [statement.value]) if p is not target]  # type: ignore[attr-defined]
    fix = _fix_leaf(evidence, node, target, given) if is_leaf else _new_tensor(evidence, node)
    op = evidence.program.callee(node) or "change in place"
    yield evidence.finding(node, title, cause, fix, refused_op(evidence, node, op, [target, *given]))


@on_source(needs="torch")
def in_source(evidence: Evidence) -> Findings:
    """For `portnb check`: `w -= rate * w.grad` at top level, where no block can have turned gradients off."""
    program = evidence.program
    if evidence.namespace is not None or program.references("torch.set_grad_enabled"):
        return
    for update in program.nodes(ast.AugAssign):
        if not isinstance(update.target, ast.Name) or program.has_run(update):
            continue
        name = update.target.id
        own = any(isinstance(n, ast.Attribute) and tree.text(n) == f"{name}.grad" for n in ast.walk(update))
        if own and not tree.enclosing(update, (ast.With, ast.Try, *tree.FUNCTIONS)):
            edit = Editor(evidence)
            edit.nest([update], f"with {edit.name('torch.no_grad', update)}():")
            cause = f"`{tree.brief(update)}` overwrites `{name}`, which requires a gradient."
            yield evidence.finding(update, _LEAF_TITLE, cause, edit.fix(_NO_GRAD))


def _new_tensor(evidence: Evidence, node: ast.expr) -> Fix | None:
    edit = Editor(evidence)
    target = changed_by(node) or node
    tensor = evidence.value(target)
    is_known = objects.is_tensor(tensor)
    alone = (
        sharing.is_sole_holder(evidence, target, tensor)
        if is_known
        else unknown(f"who else holds `{tree.brief(target)}` is not known")
    )
    _out_of_place.rewrite(edit, node, alone)
    return edit.fix(_out_of_place.SUMMARY) if edit.edits else None


def _fix_leaf(evidence: Evidence, node: ast.expr, target: ast.expr, given: list[ast.expr]) -> Fix | None:
    program, statement = evidence.program, tree.statement_of(node)
    tensor = evidence.value(target)
    tensor = tensor._base if objects.is_tensor(tensor) and tensor._base is not None else tensor
    is_weight = objects.is_instance(tensor, "torch.nn.Parameter") or optimizer_of(evidence, [tensor])
    behind = [source for part in given for source in upstream(program, part)]
    updates = any(getattr(n, "attr", "") == "grad" or program.callee(n) == "grad" for n in behind)
    values = [t for part in given for t in objects.tensors_in(evidence.value(part))]
    tracked = any(value.requires_grad for value in values)
    function, root = tree.function_of(node), tree.root_name(target)
    in_forward = function is not None and function.name in ("forward", "__call__")
    if not (updates or is_weight) and (
        tracked or (in_forward and root and scopes.local_bindings(root.id, node))
    ):
        return _new_tensor(evidence, node)
    if not isinstance(statement, (ast.Expr, ast.Assign, ast.AugAssign)):
        return None
    edit = Editor(evidence)
    edit.nest([statement], f"with {edit.name('torch.no_grad', statement)}():")
    overwrites = isinstance(statement, ast.Assign) and not isinstance(node, ast.Call)
    overwrites = overwrites or bool(_SETS_VALUES.fullmatch(tree.method_name(node)))
    if updates or ((is_weight or overwrites) and not (in_forward and tracked)):
        return edit.fix(_NO_GRAD)
    return edit.offer(
        _NO_GRAD, "Gradients are then taken with respect to the new value, not through the change."
    )


def _in_layer(evidence: Evidence, title: str) -> Findings:
    running: list[Any] = [variables.get("self") for _, variables in evidence.library_calls()]
    layer = next((one for one in running[::-1] if objects.is_module(one) and vars(one).get("inplace")), None)
    if layer is None:
        return
    edit, name, failed = Editor(evidence), type(layer).__name__, evidence.site.node
    layers = _out_of_place.in_place_layers(evidence, name.__eq__) or {f"torch.nn.{name}": [layer]}
    calls, live = _out_of_place.rewrite_layers(edit, layers)
    cause = f"In `{tree.brief(failed)}`, `{name}(inplace=True)` overwrites an input that autograd must keep."
    fix = edit.fix("Turn `inplace` off.", live=live) if calls else None
    graphs = refused_op(evidence, failed, name, failed.args if isinstance(failed, ast.Call) else [])
    yield evidence.finding(calls[0] if calls else failed, title, cause, fix, graphs)
