"""The code calls `torch_mlu` or `torch_npu`, which a TPU runtime does not have.

The device becomes XLA's, settings of the vendor's cores and compiler go, and fused optimizers become torch's.
Calls and `amp` modules that mirror `torch.cuda` are ported as those are.

    -ct.set_core_number(4)
    -model.to(ct.mlu_device())
    +model.to(torch_xla.device())

The fix is safe. A call with no counterpart, such as one of `torch_npu`'s fused ops, is explained and stays.
"""

from __future__ import annotations

import ast
import re

from portnb.model import Fix
from portnb.rules import Editor, Evidence, Findings, on_error, on_source
from portnb.rules.accelerators import _vendors
from portnb.rules.accelerators._vendors import CT, Use
from portnb.source import tree

MESSAGES = (r"name '(torch_mlu|torch_npu)' is not defined",)
SOURCES = ("https://github.com/Cambricon/catch", "https://github.com/Ascend/pytorch")

_DEVICE_MODULE = r"(?:torch|torch_npu|torch_mlu)\.(npu|mlu)"
_SETTINGS = re.compile(
    rf"{CT}\.set_(core_number|core_version|cnml_enabled|input_format|device)"
    rf"|{_DEVICE_MODULE}\.(set_compile_mode|set_option|set_aoe|(config|conv|matmul)\.allow_\w+)"
)
_AS_IN_CUDA = (
    "synchronize|is_available|device_count|current_device|empty_cache|manual_seed(?:_all)?"
    r"|(?:max_)?memory_(?:allocated|reserved)"
)
_RENAMED = {
    r"torch_(npu|mlu)\.__version__": "torch_xla.__version__",
    rf"{_DEVICE_MODULE}\.amp\b(.*)": r"torch.cuda.amp\2",
    rf"{_DEVICE_MODULE}\b(.*)": r"torch.\1\2",
    rf"{CT}\.({_AS_IN_CUDA})": r"torch.mlu.\1",
    r"torch_npu\.optim\.NpuFused(SGD|Adam|AdamW|Adadelta|RMSprop)": r"torch.optim.\1",
}


@on_source(phase="versions")
@on_error(_vendors.FAILURE, on_cpu_too=True)
def own_calls(evidence: Evidence) -> Findings:
    yield from _findings(evidence, like_cuda=False)


@on_source(phase="placement", after="cuda-info")
def calls_like_cuda(evidence: Evidence) -> Findings:
    yield from _findings(evidence, like_cuda=True)


def _is_like_cuda(evidence: Evidence, use: Use) -> bool:
    """The rules for CUDA port such a call as it stands, so long as its import is in sight."""
    mirrored = re.match(rf"{_DEVICE_MODULE}\.", use.dotted) and not _SETTINGS.fullmatch(use.dotted)
    return bool(mirrored) and evidence.program.qualified(use.node) == use.dotted


def _findings(evidence: Evidence, like_cuda: bool) -> Findings:
    for use in (use for use in _vendors.uses(evidence.program) if _is_like_cuda(evidence, use) == like_cuda):
        if use.dotted in (*_vendors.QUANTIZATION, _vendors.OFFLINE) or not _vendors.is_behind(evidence, use):
            continue
        shown = tree.brief(use.call or use.node)
        if fix := _ported(Editor(evidence), use):
            cause = f"`{shown}` is for another maker's device, whose package a TPU runtime does not have."
            yield evidence.finding(use.node, "This call is for an MLU or an NPU", cause, fix)
        elif not use.dotted.startswith("torch."):
            cause = (
                f"portnb knows no counterpart on XLA for `{shown}` (`{use.dotted}`), so it has left the "
                "call and its import as they are. Write this step with plain PyTorch, or remove it if it "
                "only tunes the device."
            )
            yield evidence.finding(use.node, "This step has no counterpart on XLA", cause)


def _ported(edit: Editor, use: Use) -> Fix | None:
    call = use.call
    if call and use.dotted == f"{CT}.mlu_device":
        edit.replace(call, edit.device(call))
        return edit.fix("Use the XLA device.")
    if _SETTINGS.fullmatch(use.dotted) and use.statement:
        edit.remove(use.statement)
        return edit.fix("Remove the setting, which means nothing on XLA.")
    if call and len(call.args) == 2 and not tree.unpacks_arguments(call):
        tensor, setting = call.args
        if use.dotted == "torch_npu.npu_format_cast":
            edit.replace(call, tree.operand(tensor))
            edit.discard(setting)
            return edit.fix("Use the tensor as it is. XLA chooses its own layouts.")
        if use.dotted == "torch_npu.npu_dtype_cast":
            edit.replace(call, f"{tree.operand(tensor)}.to({tree.text(setting)})")
            return edit.fix("Cast with `to`.")
    for pattern, template in _RENAMED.items():
        if match := re.fullmatch(pattern, use.dotted):
            dotted = match.expand(template)
            if dotted == ast.unparse(use.node):
                return None
            edit.replace(use.node, edit.name(dotted, use.node))
            return edit.fix(f"Read it as `{dotted}`.")
    return None
