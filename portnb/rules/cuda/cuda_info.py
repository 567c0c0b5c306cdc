"""Questions to `torch.cuda`, and its housekeeping calls, raise without a GPU.

    -torch.cuda.set_device(0)
    -print("training on", torch.cuda.get_device_name(0))
    +print("training on", xm.xla_device_kind())

The device, its name and its memory are asked of XLA. Housekeeping goes, and so does a line that only prints
something that XLA cannot tell. Calls that wait for a GPU to be there stay, and so do those that work without
one, such as `empty_cache` and `memory_allocated`, which then gives 0. For `torch.npu` and `torch.mlu`, which
do not exist here, those are respelled as `torch.cuda`.

The fix is safe: only what is printed changes. Code that branches on a GPU's compute capability gets an offer,
and CUDA graphs are only explained.
"""

from __future__ import annotations

import ast

from portnb.facts import gpu, removal
from portnb.model import Fix
from portnb.rules import Editor, Evidence, Findings, on_source
from portnb.rules.cuda import _gpu
from portnb.source import tree
from portnb.source.program import Program

MESSAGES = (*_gpu.NO_GPU, "_cuda_setDevice", "invalid argument to reset_peak_memory_stats")
SIGN = "The failing line asks `torch.cuda` about the GPU, or sets it up."

_ASKED_OF_XLA = {
    "current_device": "torch_xla.device",
    "get_device_name": "torch_xla.core.xla_model.xla_device_kind",
}
_RECIPES = {"mem_get_info": "runtime.xla_memory", "get_device_properties": "runtime.xla_properties"}
_HOUSEKEEPING = (
    *("set_device", "init", "ipc_collect", "set_per_process_memory_fraction", "set_sync_debug_mode"),
    *("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached"),
    *("reset_accumulated_memory_stats", "set_compile_mode", "nvtx.range_push", "nvtx.range_pop", "nvtx.mark"),
    *("profiler.start", "profiler.stop"),
)
_UNANSWERED = (
    *("get_device_capability", "memory_summary", "memory_snapshot", "list_gpu_processes", "utilization"),
    *("memory_usage", "temperature", "power_draw", "clock_rate", "CUDAGraph", "make_graphed_callables"),
)
_HARMLESS = (
    *("is_available", "device_count", "empty_cache", "is_bf16_supported", "memory_allocated", "memory_stats"),
    *("max_memory_allocated", "memory_reserved", "max_memory_reserved", "manual_seed", "manual_seed_all"),
)


@on_source(phase="placement", after=("cuda-timing", "cuda-seed", "cuda-autocast"))
def gpu_questions(evidence: Evidence) -> Findings:
    program = evidence.program
    found = _gpu.calls(program, *_ASKED_OF_XLA, *_RECIPES, *_HOUSEKEEPING, *_UNANSWERED)
    found += [
        call
        for call in _gpu.calls(program, *_HARMLESS)
        if _is_foreign(program, call) or _scales(program, call)
    ]
    for call in found:
        if gpu.is_reached(program, call) and not any(around in found for around in tree.ancestors(call)):
            cause = f"`{tree.brief(call)}` needs a device that a TPU runtime does not have."
            yield evidence.finding(call, "There is no GPU to ask", cause, _fix(evidence, call))


def _is_foreign(program: Program, call: ast.Call) -> bool:
    return not program.called(call).startswith("torch.cuda.")


def _scales(program: Program, call: ast.Call) -> bool:
    """As in `batch_size * torch.cuda.device_count()`, which would be 0."""
    around = tree.parent(call)
    arithmetic = isinstance(around, ast.BinOp) and isinstance(around.op, (ast.Mult, ast.Div, ast.FloorDiv))
    return arithmetic and _gpu.member(program, call) == "device_count"


def _fix(evidence: Evidence, call: ast.Call) -> Fix | None:
    program, edit = evidence.program, Editor(evidence)
    name, statement = _gpu.member(program, call), tree.statement_of(call)
    if _scales(program, call):
        edit.replace(call, "1")
        return edit.fix("Count the one XLA device that is used.")
    if name in _HARMLESS:
        edit.replace(call.func, edit.name(f"torch.cuda.{name}", call))
        return edit.fix("Use `torch.cuda`'s, which works without a device.")
    edit.discard(*tree.arguments(call))
    if name in _ASKED_OF_XLA:
        edit.replace(call, f"{edit.name(_ASKED_OF_XLA[name], call)}()")
        return edit.fix("Ask XLA.")
    if name in _RECIPES and not _reads_gpu_details(program, call):
        edit.replace(call, f"{edit.recipe(_RECIPES[name], call)}()")
        return edit.fix("Ask XLA.")
    around = tree.parent(call)
    if isinstance(statement, ast.Expr) and (
        around is statement or removal.is_removable(evidence, [statement]).is_yes
    ):
        edit.remove(statement)
        return edit.fix("Remove the line, which means nothing on XLA.")
    is_printed = program.called(getattr(statement, "value", None)) == "print"
    if is_printed and (isinstance(around, ast.FormattedValue) or program.called(around) == "print"):
        edit.replace(call, 'float("nan")')
        return edit.fix("Print `nan` for what XLA cannot tell.")
    if name == "get_device_capability":
        edit.replace(call, "(8, 0)")
        return edit.offer(
            "Answer as the first GPU with bfloat16 would.", "It guesses what the answer is used for."
        )
    return None


def _reads_gpu_details(program: Program, call: ast.Call) -> bool:
    """Whether a GPU's properties are read for more than the name and the memory."""
    read = (node.attr for node in program.nodes(ast.Attribute) if program.value(node.value) is call)
    return any(name not in ("name", "total_memory") for name in read)
