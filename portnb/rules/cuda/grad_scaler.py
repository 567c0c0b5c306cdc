"""A `GradScaler` has nothing to do on a TPU.

It keeps small float16 gradients from vanishing. bfloat16 has float32's range and needs no scaling, and a
scaler that stays on reads a value from the device at every step.

    -scaler = GradScaler()
    +scaler = GradScaler(enabled=False)

A scaler that is off passes every call through, so the loop and its checkpoints need no other change.

The fix is safe: a CUDA scaler switches itself off here anyway. So a step whose gradients are not finite is not
skipped as on a GPU. [`not-learning`](#not-learning) says so if that ruins the weights.
"""

from __future__ import annotations

import ast
from functools import partial

from portnb.facts import gpu, placement
from portnb.live import moves, objects
from portnb.model import Undo
from portnb.rules import Editor, Evidence, Findings, on_source
from portnb.rules.cuda import _gpu
from portnb.source import tree
from portnb.source.program import Program

SOURCES = ("https://github.com/Lightning-AI/pytorch-lightning/issues/17927",)
_GENERAL = ("torch.GradScaler", "torch.amp.GradScaler", "torch.amp.grad_scaler.GradScaler")


@on_source(phase="placement", after="cuda-move")
def scaled_gradients(evidence: Evidence) -> Findings:
    program = evidence.program
    for call in (
        *_gpu.calls(program, "amp.GradScaler", "amp.grad_scaler.GradScaler"),
        *program.calls(*_GENERAL),
    ):
        if not gpu.is_reached(program, call) or not placement.uses_xla(evidence):
            continue
        edit = Editor(evidence)
        if not program.called(call).startswith(("torch.cuda.", *_GENERAL)):
            edit.replace(call, f"{edit.name('torch.amp.GradScaler', call)}(enabled=False)")
        elif _is_on(evidence, call):
            edit.set_keyword(call, "enabled", "False", _place_of_enabled(program, call))
        else:
            continue
        earlier = evidence.namespace is not None and tree.cell_of(call).key != program.cell.key
        fix = edit.fix("Switch the scaler off.", live=partial(_switch_off, evidence) if earlier else None)
        cause = f"`{tree.brief(call)}` protects float16 gradients, and a TPU's bfloat16 needs no scaling."
        yield evidence.finding(call, "Gradient scaling is not needed", cause, fix)


def _place_of_enabled(program: Program, call: ast.Call) -> int:
    return 5 if program.called(call) in _GENERAL else 4  # only the general one takes a device first


def _is_on(evidence: Evidence, call: ast.Call) -> bool:
    program = evidence.program
    device = tree.argument(call, 0, "device")
    enabled = tree.argument(call, _place_of_enabled(program, call), "enabled")
    if device and placement.device_kinds(program, device) == {"cpu"}:
        return False
    return enabled is None or gpu.outcome(program, enabled, gpu=False) not in (False,)


def _switch_off(evidence: Evidence) -> Undo:
    values = [value for _, value in objects.survey(evidence.variables)]
    scalers = [v for v in values if objects.is_instance(v, "torch.amp.GradScaler") and v._device != "cpu"]
    return moves.together([moves.Variable.attribute(scaler, "_enabled").set(False) for scaler in scalers])
