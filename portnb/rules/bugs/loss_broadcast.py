"""A loss compares shape (n, 1) with shape (n,), and so every prediction with every target.

The two broadcast to (n, n). Nothing fails and the loss goes down, but the model learns to predict the mean of
the targets. It happens in `F.mse_loss` and its kind, in their modules, and in a hand-written
`((pred - y) ** 2).mean()`. Most likely you want:

    -loss = F.mse_loss(model(x), y)
    +loss = F.mse_loss(model(x).squeeze(1), y)

There is no automatic fix: it changes what is learned, and only you know which shape was meant. A hand-written
difference is left alone if it adds an axis on purpose, as `a[:, None] - b` does, or is not reduced to one
number.
"""

from __future__ import annotations

import ast
import itertools
import math
import re
from typing import Any

from portnb.facts import dataflow
from portnb.live import objects
from portnb.rules import Evidence, Findings, on_leave
from portnb.source import flow, tree
from portnb.source.program import Program

MESSAGES = (r"Using a target size .* that is different to the input size.*broadcasting",)
SOURCES = ("https://docs.pytorch.org/docs/stable/notes/broadcasting.html",)
_FUNCTION = re.compile(r"torch\.nn\.functional\.(mse|l1|smooth_l1|huber|poisson_nll|hinge_embedding)_loss")
_MODULES = tuple(
    f"torch.nn.{name}Loss" for name in ("MSE", "L1", "SmoothL1", "Huber", "PoissonNLL", "HingeEmbedding")
)
_DISTANCES = ("pow", "square", "abs")


def _operands(node: ast.AST) -> tuple[ast.expr, ast.expr] | None:
    if isinstance(node, ast.BinOp):
        return node.left, node.right
    assert isinstance(node, ast.Call)
    first, second = tree.argument(node, 0, "input"), tree.argument(node, 1, "target")
    return (first, second) if first and second else None


def _comparisons(program: Program) -> list[ast.expr]:
    """Calls that may be a loss, and differences that end in one number."""
    calls = [call for call in program.nodes(ast.Call) if _operands(call) and _may_be_loss(program, call)]
    differences = [
        n for n in program.nodes(ast.BinOp) if isinstance(n.op, ast.Sub) and _is_hand_written(program, n)
    ]
    return [*calls, *differences]


def _may_be_loss(program: Program, call: ast.Call) -> bool:
    if called := program.called(call):
        return _FUNCTION.fullmatch(called) is not None
    if re.search("loss|crit|cost|objective|mse|mae", tree.text(call.func), re.IGNORECASE):
        return True
    origins = flow.origins(program, call.func) if len(call.args) + len(call.keywords) == 2 else []
    return any(program.called(o) in _MODULES or _FUNCTION.fullmatch(program.qualified(o)) for o in origins)


def _is_hand_written(program: Program, difference: ast.BinOp) -> bool:
    if isinstance(difference.left, ast.Constant) or isinstance(difference.right, ast.Constant):
        return False
    steps = dataflow.downstream(program, difference)
    names = {tree.last_name(step) for step in steps}
    squared = any(
        isinstance(s, ast.BinOp) and (isinstance(s.op, ast.Pow) or tree.same(s.left, s.right)) for s in steps
    )
    reductions = [
        step for step in steps if isinstance(step, ast.Call) and tree.last_name(step) in ("mean", "sum")
    ]
    whole = any(len(call.args) + len(call.keywords) == bool(program.called(call)) for call in reductions)
    return whole and (squared or not names.isdisjoint(_DISTANCES))


def _adds_an_axis(program: Program, node: ast.expr) -> bool:
    outer = program.value(node)
    if isinstance(outer, ast.Subscript):
        return re.search(r"\b(None|newaxis)\b", tree.text(outer.slice)) is not None
    return tree.method_name(outer) == "unsqueeze"


def _is_loss(program: Program, call: ast.Call, callee: Any) -> bool:
    dotted = (
        f"{getattr(callee, '__module__', '')}.{callee.__name__}"
        if type(callee).__name__ == "function"
        else ""
    )
    return objects.is_instance(callee, *_MODULES) or bool(_FUNCTION.fullmatch(program.called(call) or dotted))


@on_leave(_comparisons, needs="torch")
def broadcasts(evidence: Evidence, node: ast.expr) -> Findings:
    program, parts = evidence.program, _operands(node)
    values = [evidence.value(part) for part in parts or ()]
    if not parts or not all(objects.is_tensor(value) and not value.is_nested for value in values):
        return
    first, second = (tuple(value.shape) for value in values)
    if isinstance(node, ast.Call):
        if not _is_loss(program, node, evidence.value(node.func)):
            return
    elif (
        (*first, 1) != second and first != (*second, 1) or any(_adds_an_axis(program, part) for part in parts)
    ):
        return
    sizes = list(itertools.zip_longest(first[::-1], second[::-1], fillvalue=1))
    joint = tuple(max(pair) for pair in sizes)[::-1]
    if math.prod(first) != math.prod(second) or math.prod(joint) == math.prod(first):
        return
    longer = parts[0] if len(first) > len(second) else parts[1]
    cause = (
        f"`{tree.brief(parts[0])}` has shape {first} and `{tree.brief(parts[1])}` has shape {second}. They "
        f"broadcast to {joint}, so each prediction is compared with every target, and a model learns their "
        f"mean. Give them one shape, for example by `.squeeze()` on `{tree.brief(longer)}`."
    )
    yield evidence.finding(node, "The loss broadcasts its two arguments", cause)
