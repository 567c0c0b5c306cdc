"""A reduction names an axis of a single number, which the CPU forgives and XLA does not.

    -score = f1.mean(0)
    +score = torch.atleast_1d(f1).mean(0)

A function of torchmetrics, which does this to its counts, is called on the CPU.

The fix is safe: a number gives the CPU's result, and any other tensor passes as it is. With `keepdim` the shape
would change, so there is only a finding.
"""

from __future__ import annotations

import ast

from portnb.fixes import host_call
from portnb.rules import Editor, Evidence, Findings, on_error
from portnb.source import tree

SIGN = "The tensor in the failing call has the shape `()`."
_NO_AXIS = r"Value out of range \(expected to be in range of \[0, -1\], but got (0|-1)\)"
_TITLE = "A number has no axis"
_DROP_THE_AXIS = (
    "sum",
    "mean",
    "prod",
    "max",
    "min",
    "amax",
    "amin",
    "argmax",
    "argmin",
    "all",
    "any",
    "logsumexp",
    "squeeze",
)


@on_error(_NO_AXIS)
def reduced_number(evidence: Evidence) -> Findings:
    call = evidence.site.node
    if not isinstance(call, ast.Call) or evidence.library_calls():
        return
    if evidence.program.callee(call) not in _DROP_THE_AXIS:
        return
    is_function = evidence.program.called(call).startswith("torch.")
    given = tree.argument(call, 0, "input") if is_function else tree.receiver(call)
    if given is None or tree.unpacks_arguments(call) or len(tree.arguments(call)) != 1 + is_function:
        return
    edit = Editor(evidence)
    edit.wrap(given, f"{edit.name('torch.atleast_1d', call)}(", ")")
    cause = f"`{tree.brief(call)}` names an axis of a single number. The CPU allows that, and XLA does not."
    yield evidence.finding(call, _TITLE, cause, edit.fix("Give it one first."))


@on_error(_NO_AXIS)
def inside_a_metric(evidence: Evidence) -> Findings:
    call = evidence.site.node
    if not isinstance(call, ast.Call) or not call.args or tree.unpacks_arguments(call):
        return
    if evidence.program.called(call).startswith("torchmetrics.functional."):
        host_call.on_cpu(edit := Editor(evidence), call)
        cause = f"Inside, `{tree.brief(call)}` names an axis of a single number, which XLA does not allow."
        yield evidence.finding(call, _TITLE, cause, edit.fix("Compute the metric on the CPU."))
