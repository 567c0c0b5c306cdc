"""Pinning memory needs a GPU's driver.

It only speeds up copies to a GPU.

    -rows = rows.pin_memory().to(device, non_blocking=True)
    +rows = rows.to(device, non_blocking=True)

Where no move follows, `.clone()` makes the copy that pinning made. `pin_memory=True` goes from
`torch.empty` and its kind too. On a `DataLoader` it stays, as torch ignores it.

The fix is safe: no value changes.
"""

from __future__ import annotations

import ast

from portnb.facts import gpu
from portnb.rules import Editor, Evidence, Findings, on_source
from portnb.rules.cuda import _gpu, _moves
from portnb.source import tree

MESSAGES = ("Cannot access accelerator device when none is available", "[Pp]inned memory", *_gpu.NO_GPU)
SIGN = "The failing line calls `.pin_memory()`, or makes a tensor with `pin_memory=True`."


@on_source(phase="placement", after="cuda-move")
def pinned_tensors(evidence: Evidence) -> Findings:
    program = evidence.program
    found = [call for call in program.methods("pin_memory") if _moves.is_torchs_method(evidence, call)]
    for word in program.nodes(ast.keyword):
        call = tree.parent(word)
        if word.arg == "pin_memory" and isinstance(call, ast.Call):
            makes_tensor = program.called(call).rpartition(".")[0] == "torch"
            if makes_tensor and gpu.outcome(program, word.value, gpu=False) not in (False,):
                found.append(call)
    for calls in _gpu.by_line(call for call in found if gpu.is_reached(program, call)):
        edit = Editor(evidence)
        for call in calls:
            if pinning := tree.keyword(call, "pin_memory"):
                edit.drop_arguments(call, pinning)
            elif _gpu.chained(call)[:1] not in (["to"], ["cuda"]):  # pinning makes a copy
                edit.rename_method(call, "clone")
            else:
                dot = tree.cell_of(call).text.rindex(".", 0, tree.span(call.func)[1])
                edit.splice(call, dot, tree.span(call)[1], "")
        cause = f"`{tree.brief(calls[0])}` asks a GPU's driver for memory, and XLA has no use for it."
        yield evidence.finding(calls[0], "Memory cannot be pinned", cause, edit.fix("Leave it unpinned."))
