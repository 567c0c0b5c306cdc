"""A `torch.Generator` cannot be made on XLA, nor on a GPU that is not there.

    -rng = torch.Generator(device=device).manual_seed(seed)
    +rng = torch.Generator().manual_seed(seed)

Given a CPU generator, `torch.randn(..., generator=rng, device=device)` and its kind draw on the host and send
the result to the device. `exponential_` refuses any generator on XLA.

The fix is safe: the stream stays private and follows its seed, with the CPU's random numbers.
"""

from __future__ import annotations

import ast

from portnb.facts import gpu, placement
from portnb.rules import Editor, Evidence, Findings, on_error, on_source
from portnb.rules.cuda import _gpu
from portnb.source import tree

MESSAGES = ("XLA device type not an accelerator", "Device type XLA is not supported for torch.Generator")
SOURCES = ("https://github.com/vllm-project/vllm/pull/16172",)


@on_source(phase="device", after="device-choice")
def generators(evidence: Evidence) -> Findings:
    program = evidence.program
    for call in program.calls("torch.Generator"):
        device = tree.argument(call, 0, "device")
        if not device or not gpu.is_reached(program, call):
            continue
        if placement.device_kinds(program, device) & {*gpu.KINDS} or placement.is_xla(evidence, device):
            yield from _on_host(evidence, call, device)


@on_error("|".join((*MESSAGES, *_gpu.NO_GPU, "CUDA")), on_cpu_too=True)
def refused_generator(evidence: Evidence) -> Findings:
    call = evidence.site.node
    if not isinstance(call, ast.Call) or evidence.program.called(call) != "torch.Generator":
        return
    if device := tree.argument(call, 0, "device"):
        yield from _on_host(evidence, call, device)


def _on_host(evidence: Evidence, call: ast.Call, device: ast.expr) -> Findings:
    edit = Editor(evidence)
    edit.drop_arguments(call, device)
    cause = f"`{tree.brief(call)}` asks for a generator on the device, and only the CPU has them here."
    yield evidence.finding(
        call, "XLA has no generator objects", cause, edit.fix("Keep the generator on the CPU.")
    )
