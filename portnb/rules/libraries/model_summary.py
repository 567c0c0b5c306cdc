"""torchsummary makes its example on the CPU or a GPU, and refuses any other device.

    -summary(model, (3, 32, 32), device="cuda")
    +with_cpu_inputs(summary, model, (3, 32, 32), device="cpu")

The pasted function moves the example to the model as that is called. torchinfo finds the device itself.

The fix is safe: the same model runs once, on the same example.
"""

from __future__ import annotations

import ast

from portnb.facts import placement
from portnb.fixes import host_call
from portnb.rules import Editor, Evidence, Findings, on_reach, on_source
from portnb.source import tree
from portnb.source.program import Program

MESSAGES = ("Input device is not valid, please specify 'cuda' or 'cpu'",)
SOURCES = ("https://github.com/sksq96/pytorch-summary",)


def _summaries(program: Program) -> list[ast.Call]:
    return program.calls("torchsummary.summary")


@on_source()
def in_source(evidence: Evidence) -> Findings:
    for call in _summaries(evidence.program):
        yield from when_reached(evidence, call)


@on_reach(_summaries)
def when_reached(evidence: Evidence, call: ast.Call) -> Findings:
    model, device = tree.argument(call, 0, "model"), tree.argument(call, 3, "device")
    code = getattr(evidence.value(call.func), "__code__", None)
    if model is None or (code and "input_size" not in code.co_varnames[: code.co_argcount]):
        return  # the package `torch-summary` has the same name, and moves the model
    names_xla = device and placement.is_xla(evidence, device)
    if names_xla or placement.on_device(evidence, model).value:
        host_call.through(edit := Editor(evidence), call, "libraries.with_cpu_inputs")
        if device:
            edit.replace(device, '"cpu"')
            edit.discard(device)
        cause = f"`{tree.brief(call)}` gives the model an example on the CPU, and knows no XLA."
        yield evidence.finding(call, "The summary would fail", cause, edit.fix("Move the example."))
