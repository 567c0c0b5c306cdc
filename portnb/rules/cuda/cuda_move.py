"""`.cuda()` and `.to(0)` move to a GPU, which a TPU runtime does not have.

The same goes for Ascend's `.npu()` and Cambricon's `.mlu()`, and for a bare number as `device=`.

    -model = Net().cuda()
    -rows = rows.cuda(0, non_blocking=True)
    +model = Net().to(device)
    +rows = rows.to(device, non_blocking=True)

Where there are several moves and no variable for the device, `device = torch_xla.device()` is added.

The user's own method of that name stays, and so does a move inside the user's own `try`. A move that waits
for a GPU to be there is `cuda-guard`'s.

The fix is safe: results change only by the device's own rounding and random numbers.
"""

from __future__ import annotations

import ast

from portnb.facts import gpu, placement
from portnb.fixes.catch_up import catch_up
from portnb.live import objects
from portnb.rules import MISSING, Editor, Evidence, Findings, on_error, on_source
from portnb.rules.cuda import _gpu, _moves
from portnb.source import flow, tree

MESSAGES = (*_gpu.NO_GPU, r"object has no attribute '(npu|mlu)'")
SIGN = "The failing line calls `.cuda()`, or gives a number as a device."
SOURCES = ("https://github.com/vllm-project/vllm/issues/12936",)


@on_source(phase="placement")
def gpu_moves(evidence: Evidence) -> Findings:
    program = evidence.program
    numbered = [c for c, device in _moves.placements(program) if _is_numbered(evidence, c, device)]
    reached = [c for c in (*_moves.method_moves(evidence), *numbered) if gpu.is_reached(program, c)]
    for calls in _gpu.by_line(reached):
        yield from _moved(evidence, calls)


@on_error("|".join(MESSAGES), on_cpu_too=True)
def failed_move(evidence: Evidence) -> Findings:
    """For what only the live values tell: whose method it is, or that a device is a number."""
    node = evidence.site.node
    call = tree.parent(node) if isinstance(node, ast.Attribute) else node
    if not isinstance(call, ast.Call) or not tree.method_name(call):
        return
    if tree.method_name(call) in gpu.KINDS:
        if evidence.value(tree.receiver(call)) is not MISSING and _moves.is_torchs_method(evidence, call):
            yield from _moved(evidence, [call])
    elif type(evidence.value(placement.device_argument(evidence.program, call))) is int:
        yield from _moved(evidence, [call])


def _is_numbered(evidence: Evidence, call: ast.Call, device: ast.expr) -> bool:
    program = evidence.program
    if program.called(getattr(device, "test", None)) == "isinstance":
        return False
    if not _is_a_tensors_number(evidence, device) and not _moves.is_gpu_number(program, device):
        return False
    if tree.method_name(call) == "to":
        return not flow.methods_named(program, "to") and not program.qualified(tree.receiver(call))
    name = program.called(call)
    return name == "transformers.pipeline" or (
        name.count(".") == 1 and name.startswith("torch.") and name.islower()
    )


def _is_a_tensors_number(evidence: Evidence, node: ast.expr) -> bool:
    """`x.get_device()`, and not a function of that name that the user or a library wrote."""
    if not isinstance(node, ast.Call) or tree.method_name(node) != "get_device":
        return False
    value = evidence.value(tree.receiver(node))
    is_foreign = evidence.program.called(node) or flow.methods_named(evidence.program, "get_device")
    return not is_foreign if value is MISSING else objects.is_tensor(value)


def _moved(evidence: Evidence, calls: list[ast.Call]) -> Findings:
    edit = _moves.editor(evidence)
    calls = [c for c in calls if not any(_is_argument(c, other) for other in calls)]
    for call in calls:
        if tree.method_name(call) in gpu.KINDS:
            start = tree.span(call.func)[1] - len(tree.method_name(call))
            edit.splice(call, start, tree.span(call)[1], f"to({_arguments(evidence, edit, call)})")
        elif given := placement.device_argument(evidence.program, call):
            device, text = _device(evidence, edit, call, given), tree.text(given)
            if _may_be_no_number(evidence, given):
                device = f"{device} if isinstance({text}, int) else {text}"
            edit.replace(given, device)
    cause = f"`{tree.brief(calls[0])}` asks for a device that a TPU runtime does not have."
    fix = edit.fix(
        "Move it to the XLA device.", live=catch_up(edit, _moves.not_switched_off(evidence, calls))
    )
    yield evidence.finding(calls[0], "There is no GPU to move to", cause, fix)


def _may_be_no_number(evidence: Evidence, device: ast.expr) -> bool:
    """Another call of the function may give it the CPU."""
    bindings = evidence.program.bindings(device.id, device) if isinstance(device, ast.Name) else []
    return any(isinstance(binding, ast.arg) for binding in bindings)


def _is_argument(call: ast.Call, other: ast.Call) -> bool:
    return any(tree.contains(part, call) for part in (*other.args, *other.keywords))


def _arguments(evidence: Evidence, edit: Editor, call: ast.Call) -> str:
    parts = [_device(evidence, edit, call, tree.argument(call, 0, "device"))]
    for index, name in enumerate(("non_blocking", "memory_format"), start=1):
        if value := tree.argument(call, index, name):
            parts.append(f"{name}={tree.text(value)}")
    return ", ".join(parts)


def _device(evidence: Evidence, edit: Editor, call: ast.Call, given: ast.expr | None) -> str:
    if given and _is_a_tensors_number(evidence, given):
        return f"{tree.operand(tree.receiver(given))}.device"
    follows = (
        isinstance(given, ast.Attribute) and given.attr == "device" and not evidence.program.values(given)
    )
    if given and (
        placement.is_xla(evidence, given) or follows and not _moves.is_gpu_number(edit.program, given)
    ):
        return tree.text(given)
    edit.discard(given)
    return _moves.device(edit, call)
