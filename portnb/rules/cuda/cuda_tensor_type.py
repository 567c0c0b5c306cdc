"""`torch.cuda.FloatTensor` and its kind make tensors on a GPU.

They are often reached through an alias, `Tensor = torch.cuda.FloatTensor if cuda else torch.FloatTensor`,
which on a TPU runtime means the CPU. XLA has no such types, so each use is rewritten and the alias is left.

    -noise = Tensor(rows, 100).normal_()
    -real = images.type(Tensor)
    -torch.set_default_tensor_type(torch.cuda.FloatTensor)
    +noise = torch.FloatTensor(rows, 100).to(device).normal_()
    +real = images.to(device, torch.float32)
    +torch.set_default_device(device)

The fix is safe: each tensor keeps its dtype and its values.
"""

from __future__ import annotations

import ast

from portnb.facts import gpu
from portnb.fixes.catch_up import catch_up
from portnb.rules import Editor, Evidence, Findings, on_source
from portnb.rules.cuda import _gpu, _moves
from portnb.source import tree

MESSAGES = (r"type torch\.cuda\.\w+Tensor not available", *_gpu.NO_GPU)
SIGN = "The failing line uses `torch.cuda.FloatTensor` or the like, perhaps under another name."


@on_source(phase="placement")
def gpu_tensor_types(evidence: Evidence) -> Findings:
    program = evidence.program
    names = {call: name for call, name in _moves.typed_moves(program) if gpu.is_reached(program, call)}
    for calls in _gpu.by_line(names):
        edit = _moves.editor(evidence)
        for call in calls:
            _rewrite(edit, call, names[call])
        cause = (
            f"`{tree.brief(calls[0])}` is meant to use a GPU's `{names[calls[0]]}`, and XLA has no such type."
        )
        live = catch_up(edit, _moves.not_switched_off(evidence, calls))
        fix = edit.fix("Name the dtype and the XLA device.", live=live)
        yield evidence.finding(calls[0], "This tensor type lives on a GPU", cause, fix)


def _rewrite(edit: Editor, call: ast.Call, name: str) -> None:
    device, dtype = _moves.device(edit, call), edit.name(f"torch.{_moves.DTYPES[name]}", call)
    if edit.program.called(call) == "torch.set_default_tensor_type":
        edit.replace(call, f"{edit.name('torch.set_default_device', call)}({device})")
        if name != "FloatTensor":
            edit.after(call, f"{edit.name('torch.set_default_dtype', call)}({dtype})")
    elif tree.method_name(call) == "type":
        start = tree.span(call.func)[1] - len("type")
        edit.splice(call, start, tree.span(call)[1], f"to({device}, {dtype})")
    else:
        edit.replace(call.func, edit.name(f"torch.{name}", call))
        if word := tree.keyword(call, "device"):
            edit.drop_arguments(call, word)
        edit.append(call, f".to({device})")
