"""In bfloat16 and float16, XLA's kernels do their inner arithmetic in that type too, and nothing raises.

The CPU and a GPU add up in float32, and round once. bfloat16 cannot count past 256, and float16 ends at 65,504. So
under autocast, or in a half-precision model:

| op | on XLA's CPU backend |
| --- | --- |
| `sum`, `mean`, `var`, `norm`, average pooling, losses | stop growing: the mean of 64 × 64 threes is 1 |
| the gradient of a bias, or of anything that is broadcast | the same, so most of it is lost |
| `interpolate` | reads other pixels, or gives NaN |
| `LayerNorm`, BatchNorm, `normalize`, `softplus` in float16 | overflow, and give 0 or infinity |
| `multinomial` | never draws most of a large vocabulary |

A pasted function has these ops work in float32, in libraries and in the backward pass too. Matrix products and
convolutions stay in half precision. Each result is rounded once, unless a GPU's autocast would leave it in float32,
as it does for `sum`, `exp` or `grid_sample`. XLA's autocast lacks those rules.

    +correct_half_precision()
     for images, masks in loader:

The calls are heard in a notebook that names a precision, or uses Hugging Face's models.

The fix is safe: it gives the CPU's values.
"""

from __future__ import annotations

from portnb.fixes import kernels
from portnb.rules import Evidence, Findings, on_kernel
from portnb.source import tree

_WORDS = r"(?i)autocast|half|(float|fp|bf)16|precision\s*=|transformers|diffusers"


@on_kernel("correct_half_precision", mentioning=_WORDS)
def half_precision(evidence: Evidence, call: kernels.Call) -> Findings:
    cause = (
        f"`{tree.brief(call.node, 50)}` runs `{call.op}` in half precision. XLA then adds and counts in that "
        "precision too, and not in float32, so its result or its gradient may be far off."
    )
    fix = kernels.register(
        evidence, [call.kernel], call.statement, summary="Add up in float32, as torch does."
    )
    yield evidence.finding(call.node, "Half precision loses sums on XLA", cause, fix)
