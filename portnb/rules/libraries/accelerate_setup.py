"""Accelerate is told to use a GPU's mixed precision, which a TPU refuses, or applies to the weights too.

Accelerate finds XLA, moves what is given to `prepare`, and its loaders end each step, so portnb changes only
its settings.

    -accelerator = Accelerator(mixed_precision="fp16")
    +accelerator = Accelerator(mixed_precision="no")

`"bf16"` goes too. With it Accelerate narrows every float32 tensor on a TPU, and most weights then never move.
Without it a TPU still multiplies matrices in bfloat16, and the weights stay float32, as on a GPU.
`cpu=True` stays. Accelerate keeps its first settings for the whole process, so an `Accelerator` from an
earlier cell gets a remark and no edit.

The fix is safe: the same training in float32, which may take more memory.
"""

from __future__ import annotations

from portnb.rules import Evidence, Findings, on_source
from portnb.rules.libraries import _settings
from portnb.source import flow, tree

MESSAGES = ("fp16 mixed precision (requires a GPU|is not supported on 'xla')",)
_NARROW = {"fp16": "refuses", "fp8": "refuses", "bf16": "applies to the weights too"}
_LEFT = (
    "Accelerate moves what is given to `prepare`, and a prepared loader ends each step, so portnb adds "
    "no move and no sync there. A loop that takes its batches from elsewhere needs `torch_xla.sync()` after "
    "each step."
)


@on_source(phase="placement")
def accelerator_settings(evidence: Evidence) -> Findings:
    program = evidence.program
    calls = program.calls("accelerate.Accelerator", "accelerate.accelerator.Accelerator")
    calls = [call for call in calls if not any(_settings.possible(evidence, call, "cpu"))]
    for call in calls:
        narrow = [kind for kind in _settings.possible(evidence, call, "mixed_precision") if kind in _NARROW]
        if not narrow or flow.is_guarded(program, call, "ValueError"):
            continue
        title = "Accelerate is set up for a GPU"
        cause = f"`{tree.brief(call)}` asks for {narrow[0]}, which on a TPU Accelerate {_NARROW[narrow[0]]}."
        if program.has_run(call):
            yield evidence.finding(call, title, f"{cause} Its settings last until the kernel restarts.")
        else:
            edit = _settings.change(evidence, call, {"mixed_precision": '"no"'})
            yield evidence.finding(call, title, cause, edit.fix("Keep the weights in float32."))
    yield from _settings.left_to(evidence, calls, "Accelerate", _LEFT)
