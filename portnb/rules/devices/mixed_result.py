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

from portnb.facts import placement
from portnb.fixes import kernels
from portnb.live import holders
from portnb.live.kernel_faults import is_mixed_result
from portnb.rules import Evidence, Findings, on_end, on_error, on_kernel
from portnb.source import flow, scopes, tree

_RECIPE = "correct_mixed_results"
_TITLE = "A tensor is neither on the CPU nor on XLA"
_ORIGIN = "comes from an op that was given tensors on two devices"
_SUMMARY = "Have `numpy()` read its values."


@on_kernel(_RECIPE)
def when_read(evidence: Evidence, call: kernels.Call) -> Findings:
    cause = f"What `{tree.brief(call.node, 50)}` reads {_ORIGIN}, so it would get garbage."
    fix = kernels.register(evidence, [_RECIPE], call.statement, summary=_SUMMARY)
    yield evidence.finding(call.node, _TITLE, cause, fix)


@on_end()
def left_in_a_variable(evidence: Evidence) -> Findings:
    """A plain cell may read it."""
    program, variables = evidence.program, evidence.variables
    if not placement.uses_xla(evidence) or kernels.is_written(program, _RECIPE):
        return
    ran = ((node, top) for top in program.cell.tree.body for node in flow.runs(program, [top]))
    names = {
        n.id: top for n, top in ran if isinstance(n, ast.Name) and n.id in variables and scopes.is_global(n)
    }
    if _holds_one([variables[name] for name in names]):  # one search, since nearly always there is none
        name, holder = next(item for item in names.items() if _holds_one(variables[item[0]]))
        cause = f"A tensor in `{name}` {_ORIGIN}, so its `numpy()` would give garbage."
        fix = kernels.register(evidence, [_RECIPE], holder, summary=_SUMMARY)
        yield evidence.finding(holder, _TITLE, cause, fix)


@on_error("invalid python storage|mutating a non-functional tensor", phase="explanation")
def when_copied(evidence: Evidence) -> Findings:
    for node in tree.header(evidence.site.statement):
        if isinstance(node, ast.expr) and _holds_one(evidence.value(node)):
            cause = f"`{tree.brief(node, 50)}` {_ORIGIN}. Move that op's operands to the device."
            yield evidence.finding(node, _TITLE, cause)
            return


def _holds_one(value: object) -> bool:
    return any(map(is_mixed_result, holders.held(value)))
