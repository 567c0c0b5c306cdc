"""The model is quantized for the MLU270, and XLA has no counterpart to that.

`quantize_dynamic_mlu` gives a copy of the model whose layers compute in int8 or int16 on that device. On XLA
the model runs in floating point.

    -small = mlu_quantize.quantize_dynamic_mlu(model, dtype="int8")
    +small = copy.deepcopy(model)

The fix is offered, because results change without the rounding, and a checkpoint that was saved from the
quantized model no longer fits.
"""

from __future__ import annotations

from portnb.rules import Editor, Evidence, Findings, on_error, on_source
from portnb.rules.accelerators import _vendors
from portnb.source import tree

MESSAGES = ()
SOURCES = ("https://github.com/Cambricon/catch",)
_RISK = (
    "Results change without the integer rounding. Load the original floating-point weights, not a quantized "
    "checkpoint. If the settings normalise the input (`firstconv`, `mean`, `std`), do that yourself."
)


@on_source(phase="versions")
@on_error(_vendors.FAILURE, on_cpu_too=True)
def quantization(evidence: Evidence) -> Findings:
    for use in _vendors.uses(evidence.program):
        if use.dotted not in _vendors.QUANTIZATION or not _vendors.is_behind(evidence, use):
            continue
        edit, call, fix = Editor(evidence), use.call, None
        model = tree.argument(call, 0, "model") if call and "quantize_dynamic" in use.dotted else None
        if call and model:
            in_place = tree.constant(tree.argument(call, None, "inplace"))
            copied = "" if in_place else edit.name("copy.deepcopy", call)
            edit.replace(call, f"{copied}({tree.text(model)})" if copied else tree.operand(model))
        elif use.statement:
            edit.remove(use.statement)
        if (call and model) or use.statement:
            fix = edit.offer("Keep the model in floating point.", _RISK)
        cause = f"`{tree.brief(call or use.node)}` quantizes for the MLU's integer units (int8 or int16)."
        yield evidence.finding(use.node, "The MLU's quantization is lost on XLA", cause, fix)
