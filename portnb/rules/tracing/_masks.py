"""Rewriting a selection by a boolean mask so that every shape is fixed."""

from __future__ import annotations

import ast

from portnb.facts import effects
from portnb.rules import Editor
from portnb.rules.tracing import _reads
from portnb.source import tree

_TOTAL = {"abs", "square", "pow", "exp", "tanh", "sigmoid", "relu", "clamp", "float", "neg", "sin", "cos"}
_PARTIAL = {"log", "log1p", "sqrt"}  # their derivative may be infinite at the zeros outside the mask
_POINTWISE_LOSSES = {
    "mse_loss",
    "l1_loss",
    "smooth_l1_loss",
    "huber_loss",
    "binary_cross_entropy_with_logits",
}
_LOSS_MODULES = {  # each with its function, and the settings that it passes on
    "MSELoss": ("mse_loss",),
    "L1Loss": ("l1_loss",),
    "SmoothL1Loss": ("smooth_l1_loss", "beta"),
    "HuberLoss": ("huber_loss", "delta"),
    "BCEWithLogitsLoss": ("binary_cross_entropy_with_logits", "weight", "pos_weight"),
}
_CLASS_LOSSES = {"cross_entropy", "nll_loss"}


def rewrite(edit: Editor, read: _reads.Read, alike: list[ast.AST]) -> bool:
    """Returns False if a selection is used in a way that has no rewrite. `alike` are those by the same mask."""
    assert read.node is not None
    edit.require(effects.of(read.seen_in(edit.evidence), *parts(read.node)[1:]).only())  # it is written twice
    return _as_loss(edit, read) or _as_reductions(edit, read.node, alike) or _as_write(edit, read, alike)


def parts(node: ast.AST) -> list[ast.expr]:
    """The tensor and the mask of `x[mask]` or of `masked_select`; none for any other node."""
    if isinstance(node, ast.Subscript):
        return [node.value, node.slice]
    if not isinstance(node, ast.Call) or tree.last_name(node) != "masked_select" or node.keywords:
        return []
    return [tree.receiver(node), *node.args] if len(node.args) == 1 else node.args


def _as_write(edit: Editor, read: _reads.Read, alike: list[ast.AST]) -> bool:
    """Rewrite `y[mask] = x[mask] * 2` and `y[mask] *= 2`."""
    assert read.node is not None
    statement, mask = tree.statement_of(read.node), parts(read.node)[1]
    if not isinstance(statement, (ast.Assign, ast.AugAssign)):
        return False
    target, *others = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    if others or not isinstance(target, ast.Subscript) or not tree.same(target.slice, mask):
        return False
    if not isinstance(target.value, ast.Name):
        return False
    name, zeroed = target.value.id, edit.recipe("masked.zero_outside_mask", statement)

    def whole(node: ast.AST) -> ast.expr | None:
        """The expression on every element, if it is pointwise and finite at zero."""
        if node in alike or node is target:
            return ast.Call(ast.Name(zeroed), parts(node), [])
        if isinstance(node, ast.UnaryOp):
            return (operand := whole(node.operand)) and ast.UnaryOp(node.op, operand)
        if isinstance(node, ast.BinOp):
            left, right = whole(node.left), whole(node.right)
            finite = isinstance(node.op, (ast.Add, ast.Sub, ast.Mult)) or isinstance(right, ast.Constant)
            return ast.BinOp(left, node.op, right) if left and right and finite else None
        if isinstance(node, ast.Call) and tree.last_name(node) in _TOTAL and not node.keywords:
            function = node.func if edit.program.called(node) else None
            if not function and tree.method_name(node) and (owner := whole(tree.receiver(node))):
                function = ast.Attribute(owner, tree.last_name(node))
            arguments = list(filter(None, map(whole, node.args)))
            return (
                ast.Call(function, arguments, []) if function and len(arguments) == len(node.args) else None
            )
        return node if isinstance(node, (ast.Constant, ast.Name, ast.Attribute)) else None

    given = statement.value
    value = whole(ast.BinOp(target, statement.op, given) if isinstance(statement, ast.AugAssign) else given)
    if value is None:
        return False
    edit.replace(
        statement,
        f"{edit.recipe('masked.write_where', statement)}({name}, {tree.text(mask)}, {ast.unparse(value)})",
    )
    return True


def _as_loss(edit: Editor, read: _reads.Read) -> bool:
    """Rewrite `F.mse_loss(scores[mask], target[mask])` and its kind."""
    if not isinstance(node := read.node, ast.Subscript):
        return False
    call = tree.parent(node)
    if not isinstance(call, ast.Call) or len(call.args) != 2 or call.args[0] is not node:
        return False
    target, name = call.args[1], edit.program.called(call).removeprefix("torch.nn.functional.")
    reduction = tree.constant(tree.argument(call, None, "reduction") or ast.Constant("mean"))
    if not isinstance(target, ast.Subscript) or not tree.same(node.slice, target.slice):
        return False
    if isinstance(call.func, (ast.Name, ast.Attribute)) and not name and not call.keywords:
        return _as_loss_module(edit, read, call, [node.value, target.value, node.slice])
    if name not in _POINTWISE_LOSSES | _CLASS_LOSSES or reduction not in ("mean", "sum"):
        return False
    mask, zeroed = tree.text(node.slice), edit.recipe("masked.zero_outside_mask", call)
    edit.replace(node, f"{zeroed}({tree.text(node.value)}, {mask})")
    if name in _CLASS_LOSSES:
        ignored = tree.argument(call, None, "ignore_index")
        label = tree.text(ignored) if ignored else "-100"
        edit.replace(
            target, f"{tree.operand(target.value)}.masked_fill(~{tree.operand(node.slice)}, {label})"
        )
        return True
    edit.replace(target, f"{zeroed}({tree.text(target.value)}, {mask})")
    edit.set_keyword(call, "reduction", '"none"')
    edit.wrap(call, f"{edit.recipe(f'masked.{reduction}_where', call)}(", f", {mask})")
    return True


def _as_loss_module(edit: Editor, read: _reads.Read, call: ast.Call, operands: list[ast.expr]) -> bool:
    """Dynamo cannot copy a module to change its reduction, so a pointwise loss is called as its function."""
    loss, options = tree.text(call.func), []
    kind = type(read.value(call.func))
    if kind.__module__ != "torch.nn.modules.loss":
        return False
    if kind.__name__ in _LOSS_MODULES:
        function, *settings = _LOSS_MODULES[kind.__name__]
        options = [f"{setting}={loss}.{setting}" for setting in ("reduction", *settings)]
        loss = edit.name(f"torch.nn.functional.{function}", call)
    elif kind.__name__ not in ("CrossEntropyLoss", "NLLLoss"):
        return False
    arguments = ", ".join([loss, *map(tree.text, operands), *options])
    edit.replace(call, f"{edit.recipe('masked.loss_where', call)}({arguments})")
    return True


def _as_reductions(edit: Editor, node: ast.AST, alike: list[ast.AST]) -> bool:
    """Rewrite a selection, and the others by the same mask that end in the same reductions."""
    ends = {other: _reductions(other) for other in alike}
    if not (reductions := ends[node]) or isinstance(parts(node)[1], ast.Tuple):
        return False
    mask = tree.text(parts(node)[1])
    for selection in (other for other, own in ends.items() if own and set(own) <= set(reductions)):
        whole = tree.text(parts(selection)[0])
        if not _is_reduced(selection):
            whole = f"{edit.recipe('masked.zero_outside_mask', node)}({whole}, {mask})"
        edit.replace(selection, whole)
    for call in reductions:
        name = edit.recipe(f"masked.{tree.last_name(call)}_where", node)
        start, end = tree.span(call)
        inner_start, inner_end = tree.span(call.args[0] if call.args else tree.receiver(call))
        edit.splice(call, start, inner_start, f"{name}(")
        edit.splice(call, inner_end, end, f", {mask})")
    return True


def _applied_to(node: ast.AST) -> ast.Call | None:
    """The call that has a node as its receiver or its first argument."""
    around = tree.parent(node)
    return around if isinstance(around, ast.Call) and around.args[:1] == [node] else tree.method_call_on(node)


def _is_reduced(node: ast.AST) -> bool:
    call = _applied_to(node)
    return bool(
        call and tree.last_name(call) in ("sum", "mean") and not call.keywords and call.args in ([], [node])
    )


def _reductions(node: ast.AST, partial: bool = False) -> list[ast.Call] | None:
    """The sums and means that a selection ends in, or None if it is used in any other way."""
    around, call = tree.parent(node), _applied_to(node)
    if call and _is_reduced(node):
        return [call]
    if call and tree.last_name(call) in _TOTAL | _PARTIAL:
        return _reductions(call, partial or tree.last_name(call) in _PARTIAL)
    if isinstance(around, ast.UnaryOp):
        return _reductions(around, partial)
    if isinstance(around, ast.BinOp) and not isinstance(around.op, ast.MatMult):
        other = around.left if node is around.right else around.right
        partial = partial or (isinstance(around.op, ast.Div) and node is around.right)
        # Times an infinite value, the zero gradient outside the mask would be NaN for the other operand.
        harmless = isinstance(other, (ast.Constant, ast.Subscript)) or isinstance(
            around.op, (ast.Add, ast.Sub)
        )
        return _reductions(around, partial) if harmless or not partial else None
    if isinstance(around, ast.Assign) and [type(target) for target in around.targets] == [ast.Name]:
        name = around.targets[0]
        uses = [n for n in tree.walk(tree.scope_of(node)) if n is not name and tree.same(n, name)]
        ends = [_reductions(use, partial) if tree.span(use) > tree.span(around) else None for use in uses]
        return list(dict.fromkeys(call for own in ends for call in own or ())) if all(ends) else None
    return None
