"""A layer computes something else on XLA than on the CPU, and nothing raises.

| layer | on XLA |
| --- | --- |
| BatchNorm, InstanceNorm | for n values in a channel, the running variance is (n - 1) / n of torch's |
| `BatchNorm1d`, `InstanceNorm1d` | for values far from zero, such as years, the output is wrong or NaN |
| `LayerNorm`, `GroupNorm` | the same, which portnb sees where they are given the raw data |
| `AvgPool2d`, `AvgPool3d` | `divisor_override` at a padded edge, and `ceil_mode` on an input smaller than the window |
| `MaxPool2d`, `MaxPool3d` | the gradient leaves `dilation` out. A subclass that pools by indices takes their place |
| `Upsample` | reads other pixels if `scale_factor` gives no whole size, and off a TPU at bilinear ratios such as 3 |

The call itself is heard, so the functional forms and a library's layers count too. A pasted function registers a
kernel for XLA tensors in the place of XLA's own.

    +correct_batch_norm()
     for images, labels in loader:

The fix is safe: it gives the CPU's values from the first call on, and does nothing off XLA. The model is not changed.
"""

from __future__ import annotations

from typing import Any

from portnb.facts import library_objects
from portnb.fixes import kernels, reclassing
from portnb.rules import Editor, Evidence, Findings, on_kernel, on_source
from portnb.source import tree

_TITLE = "`{}` gives another result on XLA"
_HOW = {
    "correct_batch_norm": "BatchNorm, whose variance on XLA is over n values and not n - 1, and fails far from zero",
    "correct_layer_norm": "a normalisation, whose variance on XLA is wrong for values as far from zero as these",
    "correct_resampling": "`{}`, which on XLA reads other pixels for these options and sizes",
}


def _corrects_itself(layer: Any) -> bool:
    codes = (getattr(hook, "__code__", None) for hook in layer._forward_hooks.values())
    return any(code and {"running_var", "var"} <= set(code.co_names) for code in codes)


@on_kernel(*_HOW)
def layer_differs(evidence: Evidence, call: kernels.Call) -> Findings:
    if call.op != "batch_norm" or not any(map(_corrects_itself, evidence.layers())):
        cause = f"`{tree.brief(call.node, 50)}` runs {_HOW[call.kernel].format(call.op)}."
        fix = kernels.register(evidence, [call.kernel], call.statement)
        yield evidence.finding(call.node, _TITLE.format(call.op), cause, fix)


@on_source(phase="reads")
def dilated_pools(evidence: Evidence) -> Findings:
    """torch-xla's own kernel holds the place that a pasted one would take."""
    for kind in ("MaxPool2d", "MaxPool3d"):
        for call in evidence.program.calls(f"torch.nn.{kind}"):
            given, recipe = tree.argument(call, 3, "dilation"), f"max_pooling.{kind}ByIndices"
            is_dilated = given and evidence.known_value(given) not in (1, (1, 1), (1, 1, 1))  # or not known
            if is_dilated and library_objects.reaches_xla(evidence):
                (edit := Editor(evidence)).replace(call.func, edit.recipe(recipe, call))
                live = reclassing.live_action(
                    evidence, f"torch.nn.{kind}", recipe, lambda pool: pool.dilation != 1
                )
                fix = edit.fix("Pool by indices.", live=live)
                cause = f"On XLA the gradient of `{tree.brief(call, 50)}` leaves the dilation out."
                yield evidence.finding(call, _TITLE.format(kind), cause, fix)
