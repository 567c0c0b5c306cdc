"""An op is given tensors on the CPU and on XLA, and `numpy()` of its result reads the wrong memory.

A GPU would raise an error. On XLA a convolution, `binary_cross_entropy_with_logits`, `linalg.solve` and some 60 other
ops return the right values, in a wrapper that claims to be on the CPU and has no memory there. Where portnb sees that
a model's input is on the CPU, `wrong-device` moves it. For any other such tensor that is read, or left in a variable:

    +correct_mixed_results()
     blurred = F.conv2d(image, kernel_on_device).cpu().numpy()

The fix is safe: the pasted function has `numpy()` and `tolist()` read the values inside the wrapper. Saving such a
tensor, or writing it into a plain one, still fails, and is named.
"""

from __future__ import annotations

import ast

from portnb.fixes import kernels
from portnb.live import objects
from portnb.live.kernel_faults import is_mixed_result
from portnb.rules import Evidence, Findings, on_end, on_error, on_kernel
from portnb.source import scopes, tree

_RECIPE = "correct_mixed_results"
_TITLE = "A tensor is neither on the CPU nor on XLA"
_ORIGIN = "comes from an op that was given tensors on both"
_SUMMARY = "Have `numpy()` read its values."


@on_kernel(_RECIPE)
def when_read(evidence: Evidence, call: kernels.Call) -> Findings:
    cause = f"What `{tree.brief(call.node, 50)}` reads {_ORIGIN}, so it would get garbage."
    fix = kernels.register(evidence, [_RECIPE], call.statement, summary=_SUMMARY)
    yield evidence.finding(call.node, _TITLE, cause, fix)


@on_end()
def left_in_a_variable(evidence: Evidence) -> Findings:
    """A plain cell may read it."""
    for name, (first, *_) in scopes.bound_in(evidence.program.cell.tree).items():
        if _holds_one(evidence.variables.get(name)) and not kernels.is_written(evidence.program, _RECIPE):
            cause = f"`{name}` {_ORIGIN}, so its `numpy()` would give garbage."
            fix = kernels.register(evidence, [_RECIPE], first, summary=_SUMMARY)
            yield evidence.finding(first, _TITLE, cause, fix)
            return


@on_error("invalid python storage|mutating a non-functional tensor", phase="explanation")
def when_copied(evidence: Evidence) -> Findings:
    for node in tree.header(evidence.site.statement):
        if isinstance(node, ast.expr) and _holds_one(evidence.value(node)):
            cause = f"`{tree.brief(node, 50)}` {_ORIGIN}. Move that op's operands to the device."
            yield evidence.finding(node, _TITLE, cause)
            return


def _holds_one(value: object) -> bool:
    return any(map(is_mixed_result, objects.tensors_in(value)))
