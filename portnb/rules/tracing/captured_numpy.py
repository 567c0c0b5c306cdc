"""`forward` takes a tensor to NumPy, which `torch.export` cannot record.

    -level = signal.numpy().mean()
    +level = signal.detach().mean()
    -scaled = torch.from_numpy(np.tanh(signal.numpy()))
    +scaled = torch.tanh(signal.detach())

The fix is safe where NumPy only reduces the whole tensor to a number for arithmetic with tensors, or applies a function
to each element. Any other use is named by `captured-value`.
"""

from __future__ import annotations

import ast
import re

from portnb.facts import dataflow
from portnb.live import objects
from portnb.rules import Editor, Evidence, Findings, on_error
from portnb.source import tree

SOURCES = ("https://github.com/pytorch/pytorch/issues/148779",)
_REDUCTIONS = ("mean", "sum", "max", "min", "prod")
_POINTWISE = re.compile(r"numpy\.(abs|exp|log|log1p|log2|log10|sqrt|square|sin|cos|tanh|floor|ceil)")


@on_error(r"\.numpy\(\) is not supported for tensor subclasses", needs="torch")
def captured_numpy(evidence: Evidence) -> Findings:
    program, call, edit = evidence.program, evidence.site.node, Editor(evidence)
    if not isinstance(call, ast.Call) or tree.method_name(call) != "numpy" or call.keywords:
        return
    tensor, user = evidence.value(tree.receiver(call)), dataflow.taker(call)
    if (
        not (objects.is_tensor(tensor) and tensor.is_floating_point() and isinstance(user, ast.Call))
        or user.keywords
    ):
        return
    back = dataflow.taker(user)
    if tree.method_name(user) in _REDUCTIONS and not user.args:
        if all(_is_tensor_arithmetic(evidence, taker) for taker in dataflow.takers(program, user)):
            edit.rename_method(call, "detach")
    elif (match := _POINTWISE.fullmatch(program.called(user))) and program.called(back) == "torch.from_numpy":
        edit.replace(
            back, f"{edit.name(f'torch.{match[1]}', call)}({tree.text(tree.receiver(call))}.detach())"
        )
    if edit.edits:
        cause = f"`{tree.brief(call)}` takes values out of torch, and the exporter's tensors have none."
        exports = (
            i for i, site in enumerate(evidence.stack) if program.called(site.node).endswith(".export")
        )
        fix = edit.fix("Compute it in torch.", retry=next(exports, None))
        yield evidence.finding(call, "NumPy cannot be exported", cause, fix)


def _is_tensor_arithmetic(evidence: Evidence, node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) and any(
        objects.is_tensor(evidence.value(n)) for n in tree.operands(node)
    )
