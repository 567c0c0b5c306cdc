"""torch has no derivative for an op, or none for that op's own backward pass.

Floor division and `heaviside` lack a first derivative. Fused attention, `grid_sample`, `cdist`, `pdist`,
`hardsigmoid`, `EmbeddingBag` and the margin losses lack the second, which a gradient penalty or meta-learning
needs. The op is replaced by an equivalent formula, and the forward pass runs again.

    -turns = degrees // 360
    +turns = torch.div(degrees, 360, rounding_mode="floor")
    -warped = F.grid_sample(images, grid)
    +warped = grid_sample_by_gather(images, grid)

The fix is safe: values and first derivatives are the same. It declines arguments that the formula does not
take. An op with no practical formula, such as CTC loss at second order, is explained.
"""

from __future__ import annotations

import ast
import re
from typing import Any

from portnb.facts import dataflow
from portnb.fixes import reclassing
from portnb.live import autograd_graph, autograd_trail
from portnb.model import Fix
from portnb.rules import Editor, Evidence, Findings, on_error
from portnb.rules.autograd import _cuts
from portnb.rules.autograd._derivatives import ATTENTION, FLOOR, Op, op_named
from portnb.rules.autograd._failure import Backward
from portnb.source import tree
from portnb.source.program import Program

SIGN = "The message names the op. If it ends in `_backward`, a second derivative was asked for."
SOURCES = (
    "https://github.com/pytorch/pytorch/issues/116350",
    "https://github.com/pytorch/pytorch/issues/34704",
    "https://github.com/pytorch/pytorch/issues/43327",
)
_MESSAGE = r"derivative for '?(?:aten::)?(\w+)(?:: \w+)?'? is not implemented"


_REFUSED = ("out", "max_norm", "scale_grad_by_freq", "sparse", "size_average", "reduce")


@on_error(_MESSAGE, needs="torch")
def missing_derivative(evidence: Evidence) -> Findings:
    backward, named = Backward.failed(evidence), re.search(_MESSAGE, evidence.message)
    if backward is None or named is None:
        return
    op = op_named(named[1])
    second = "backward" in named[1]
    ops = {node: autograd_graph.op_name(node) for node in backward.nodes}
    failing = [
        n for n, name in ops.items() if re.match(op.node, name, re.IGNORECASE) and "Backward" not in name
    ]
    failing = failing or [node for node, name in ops.items() if name == "NotImplemented"]
    makers = [statements for node in failing if (statements := backward.trail.makers(node))]
    uses = _uses(backward, op, {statements[-1] for statements in makers})
    at = next(iter(uses), None) or (makers[0][-1] if makers else backward.call)
    fix = _fix(backward, op, uses, makers) if backward.can_redo(failing) else None
    subject = f"`{op.name}`" if at is backward.call else f"`{op.name}`, which `{tree.brief(at)}` runs"
    if second:
        title = f"`{op.name}` has no second derivative"
        cause = f"`{tree.brief(backward.call)}` needs a second derivative that torch lacks for {subject}."
        advice = "Take the inner gradient without `create_graph=True`, which is a first-order approximation."
    else:
        title = f"`{op.name}` has no derivative"
        cause = f"The loss depends on {subject}, and torch has no derivative for it."
        advice = "If no gradient should pass through it, `.detach()` its input."
    cause += "" if fix else f" portnb has no equivalent formula to put there. {advice}"
    yield evidence.finding(at, title, cause, fix, backward.graphs(failing, op.name))


def _uses(backward: Backward, op: Op, makers: set[ast.stmt]) -> list[Any]:
    """The op's calls and operators that lead to the loss."""
    program = backward.evidence.program
    found: list[Any] = program.calls(op.function, f"torch.{op.name}")
    if op.function == f"torch.{op.name}":
        found += [call for call in program.methods(op.name) if not program.called(call)]
    if op is FLOOR:
        operators = program.nodes(ast.BinOp) + program.nodes(ast.AugAssign)
        found += [node for node in operators if isinstance(node.op, ast.FloorDiv)]
        found = [node for node in found if _is_tracked(backward, node)]
    found = list(dict.fromkeys(found))
    return [
        n for n in found if tree.statement_of(n) in makers or getattr(n, "target", n) in backward.upstream
    ]


def _is_tracked(backward: Backward, node: Any) -> bool:
    """Tells a tensor's `//` from that of two sizes."""
    parts = [node.target, node.value] if isinstance(node, ast.AugAssign) else [node]
    return any(_cuts.has_graph(backward, part) for part in parts)


def _fix(backward: Backward, op: Op, uses: list[Any], makers: list[list[ast.stmt]]) -> Fix | None:
    evidence, edit, live = backward.evidence, Editor(backward.evidence), None
    if any(tree.may_be_on(use, name) for use in uses if isinstance(use, ast.Call) for name in _REFUSED):
        return None
    if op is ATTENTION:
        _attend_by_matmul(edit, uses, makers)
    for use in uses:
        if op is FLOOR:
            _floor(edit, use)
        elif op.recipe:
            edit.replace_callee(use, edit.recipe(op.recipe, use))
    if op.layer and (layers := reclassing.live_layers(evidence, op.layer)):
        if any(getattr(layer, name, None) for layer in layers for name in _REFUSED):
            return None
        if not reclassing.layer_mentions(evidence.program, op.layer):
            reclassing.reclass_in_source(
                evidence, edit, op.layer, op.layer_recipe, makers[0] if makers else []
            )
        live = reclassing.live_action(evidence, op.layer, op.layer_recipe)
    for mention in reclassing.layer_mentions(evidence.program, op.layer) if op.layer else ():
        edit.replace(mention, edit.recipe(op.layer_recipe, mention))
    summary = f"Compute `{op.name}` by an equivalent formula that has the derivative."
    if not edit.edits:
        return None
    if _can_call_again(backward):
        return edit.fix(summary, live=live, retry=-1)
    return edit.fix(summary, live=live, redo=True)


def _can_call_again(backward: Backward) -> bool:
    """`hessian` and its kind run the forward pass themselves, and leave no `.grad` behind."""
    evidence = backward.evidence
    if evidence.program.called(backward.call) not in autograd_trail.FUNCTIONAL:
        return False
    return not any(layer.training and vars(layer).get("track_running_stats") for layer in evidence.layers())


def _attend_by_matmul(edit: Editor, uses: list[ast.Call], makers: list[list[ast.stmt]]) -> None:
    """Inside a library's layer the call cannot be edited, so torch is asked for its own unfused form."""
    for use in uses:
        edit.replace_callee(use, edit.recipe("attention.attention_by_matmul", use))
    callers = {statement for statements in makers for statement in statements[:-1]}
    for statement in [] if uses else dict.fromkeys(statements[-1] for statements in makers):
        if statement not in callers:
            kernel, backend = (
                edit.name(f"torch.nn.attention.{n}", statement) for n in ("sdpa_kernel", "SDPBackend")
            )
            edit.nest([statement], f"with {kernel}({backend}.MATH):")


def _floor(edit: Editor, use: Any) -> None:
    if isinstance(use, ast.Call):
        if edit.program.called(use):
            edit.replace(use.func, edit.name("torch.div", use))
        else:
            edit.rename_method(use, "div")
        edit.set_keyword(use, "rounding_mode", '"floor"')
    elif isinstance(use, ast.AugAssign):
        edit.replace(use, f'{tree.text(use.target)}.div_({tree.text(use.value)}, rounding_mode="floor")')
    elif not any(isinstance(a, ast.BinOp) and isinstance(a.op, ast.FloorDiv) for a in tree.ancestors(use)):
        operands = f"{tree.text(use.left)}, {tree.text(use.right)}"
        if _has_other_callers(edit.program, use):
            edit.replace(use, f"{edit.recipe('elementwise.floor_divided', use)}({operands})")
        else:
            edit.replace(use, f'{edit.name("torch.div", use)}({operands}, rounding_mode="floor")')


def _has_other_callers(program: Program, use: ast.expr) -> bool:
    """A helper may also be given numbers or arrays. A module's `forward` is not."""
    function = tree.function_of(use)
    return function is not None and function.name != "forward" and dataflow.depends_on_caller(program, use)
