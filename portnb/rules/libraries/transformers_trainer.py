"""The Hugging Face Trainer has settings, and a default optimizer, that only a GPU serves.

The Trainer finds XLA, moves the model and the batches and ends each step itself, so portnb changes only its
arguments. The default optimizer is fused, which torch refuses for XLA tensors.

    -args = TrainingArguments("out", fp16=True)
    +args = TrainingArguments("out", fp16=False, optim="adamw_torch")

`tf32`, `torch_compile` with its default backend and `gradient_checkpointing` are switched off too. So is
`bf16`, with which Accelerate narrows the weights on a TPU, so that most never move. `use_cpu=True` stays.

The fix is safe: the same training in float32, which may take more memory. An 8-bit or paged optimizer has no
equal on XLA, so AdamW in its place is only offered.
"""

from __future__ import annotations

import ast
import re
from functools import partial
from typing import Any

from portnb.live import moves
from portnb.model import Undo
from portnb.rules import MISSING, Editor, Evidence, Findings, on_source
from portnb.rules.libraries import _settings
from portnb.source import flow, tree

MESSAGES = ("--tf32 requires Ampere", "`fused=True` requires all the params")
SIGN = "The error comes from inside `transformers`."
_ARGUMENTS = ("transformers.TrainingArguments", "transformers.Seq2SeqTrainingArguments")
_TRAINERS = ("transformers.Trainer", "transformers.Seq2SeqTrainer")
_GPU_ONLY = ("fp16", "bf16", "fp16_full_eval", "tf32", "torch_compile", "gradient_checkpointing")
_FUSED = ("adamw_torch_fused", "adamw_apex_fused", "adamw_torch_npu_fused")
_QUANTIZED = re.compile(r"(?=.*adamw).*(bnb|[48]bit|paged)")
_LEFT = (
    "The Trainer moves the model and the batches to the XLA device and ends each step, so portnb adds no "
    "move and no sync there. XLA compiles again for each new batch shape, so pad to a fixed length."
)


@on_source(phase="placement")
def training_arguments(evidence: Evidence) -> Findings:
    program = evidence.program
    calls = program.calls(*_ARGUMENTS)
    on_xla = [c for c in calls if not any(_settings.possible(evidence, c, "use_cpu"))]
    for call in on_xla:
        if not flow.is_guarded(program, call, "ValueError"):
            yield from _ported(evidence, call)
    for trainer in program.calls(*_TRAINERS):
        if not tree.argument(trainer, 1, "args") and not tree.unpacks_keywords(trainer):
            yield from _with_arguments(evidence, trainer)
    if on_xla or not calls:
        yield from _settings.left_to(evidence, program.calls(*_TRAINERS), "the Trainer", _LEFT)


def _with_arguments(evidence: Evidence, trainer: ast.Call) -> Findings:
    """Spells out the arguments that a Trainer makes for itself, so that they can be ported."""
    if evidence.program.has_run(trainer) or tree.unpacks_arguments(trainer):
        return
    edit = Editor(evidence)
    edit.add_argument(
        trainer, f'args={edit.name(_ARGUMENTS[0], trainer)}("tmp_trainer", optim="adamw_torch")'
    )
    cause = f"`{tree.brief(trainer)}` takes the default optimizer, a fused one that XLA cannot serve."
    yield evidence.finding(trainer, "The Trainer is set up for a GPU", cause, edit.fix("Use plain AdamW."))


def _ported(evidence: Evidence, call: ast.Call) -> Findings:
    values: dict[str, Any] = {
        name: False for name in _GPU_ONLY if any(_settings.possible(evidence, call, name))
    }
    if tree.keyword(call, "torch_compile_backend"):
        values.pop("torch_compile", None)
    optimizers = _settings.possible(evidence, call, "optim")
    by_default = not tree.keyword(call, "optim") and not tree.unpacks_keywords(call)
    quantized = any(_QUANTIZED.match(str(name)) for name in optimizers)
    if by_default or quantized or any(name in _FUSED for name in optimizers):
        values["optim"] = "adamw_torch"
    if not values:
        return
    settings = {name: f'"{value}"' if value else "False" for name, value in values.items()}
    edit, summary = _settings.change(evidence, call, settings), f"Set {_settings.listed(settings)}."
    made = evidence.made_by(call)
    live = None if made is MISSING else partial(_update, made, values)
    if quantized:
        fix = edit.offer(summary, "Plain AdamW keeps its state in float32, and takes other steps.", live=live)
    else:
        fix = edit.fix(summary, live=live)
    faults = [f"`{name}`" if name != "optim" else "the optimizer" for name in values]
    cause = f"In `{tree.brief(call)}`, XLA cannot serve {', '.join(faults)}."
    cause += " The default optimizer is a fused one." if by_default else ""
    yield evidence.finding(call, "The Trainer is set up for a GPU", cause, fix)


def _update(arguments: Any, values: dict[str, Any]) -> Undo:
    """Also sets what the arguments worked out from these when they were made."""
    values = dict(values)
    if "optim" in values:
        values["optim"] = type(arguments.optim)(values["optim"])
    if values.keys() & {"fp16", "bf16"} and hasattr(arguments, "mixed_precision"):
        values["mixed_precision"] = "no"
    if "torch_compile" in values:
        values["torch_compile_backend"] = None
    return moves.together([moves.Variable.attribute(arguments, name).set(v) for name, v in values.items()])
