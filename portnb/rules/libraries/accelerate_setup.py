"""Accelerate is told to use a GPU's mixed precision, which a TPU refuses, or applies to the weights too.

Accelerate finds XLA, moves what is given to `prepare`, and its loaders end each step, so portnb changes only
its precision. With `"bf16"` Accelerate narrows every float32 tensor on a TPU, and most weights then never move.
A pasted function turns on XLA's autocast in its place.

    -accelerator = Accelerator(mixed_precision="fp16")
    +accelerator = with_xla_autocast(Accelerator(mixed_precision="no"), "fp16")

`cpu=True` stays. Accelerate keeps its first settings for the whole process, so an `Accelerator` from an
earlier cell gets a remark and no edit.

The fix is safe: weights stay float32, and results change only by the mixed-precision type.
"""

from __future__ import annotations

import ast

from portnb.facts import library_objects
from portnb.fixes import wrapping
from portnb.rules import Evidence, Findings, on_reach, on_source
from portnb.rules.libraries import _settings
from portnb.source import flow, tree

MESSAGES = ("fp16 mixed precision (requires a (GPU|device)|is not supported on 'xla')",)
_NARROW = {"fp16": "refuses", "fp8": "refuses", "bf16": "applies to the weights too"}


@on_source(phase="placement")
def accelerator_settings(evidence: Evidence) -> Findings:
    for call in library_objects.constructions(evidence, "accelerator"):
        yield from precision(evidence, call)


@on_reach(lambda program: [c for c in _settings.calls(program) if tree.keyword(c, "mixed_precision")])
def precision(evidence: Evidence, call: ast.Call) -> Findings:
    """Asked again as the call is reached, for a setting that only the live values tell."""
    program = evidence.program
    narrow = [kind for kind in _settings.possible(evidence, call, "mixed_precision") if kind in _NARROW]
    if not narrow or library_objects.made_by(evidence, call) != "accelerator":
        return
    if any(_settings.possible(evidence, call, "cpu")) or flow.is_guarded(program, call, "ValueError"):
        return
    title = "Accelerate is set up for a GPU"
    cause = f"`{tree.brief(call)}` asks for {narrow[0]}, which on a TPU Accelerate {_NARROW[narrow[0]]}."
    if program.has_run(call):
        yield evidence.finding(call, title, f"{cause} Its settings last until the kernel restarts.")
    else:
        edit = _settings.change(evidence, call, {"mixed_precision": '"no"'})
        wrapping.wrap(edit, call, _settings.AUTOCAST, tree.argument(call, None, "mixed_precision"))
        yield evidence.finding(call, title, cause, edit.fix("Use XLA's autocast, in bfloat16."))
