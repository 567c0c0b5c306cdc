"""A call that works only on the CPU's memory is given an XLA tensor.

    -labels = torch.LongTensor(predicted)
    +labels = predicted.long()
    -start = torch.Tensor([[0]], device=device)
    +start = torch.Tensor([[0]]).to(device)
    -parts = x.tensor_split(cuts)
    +parts = x.tensor_split(cuts.cpu())
    -model.share_memory()

The first three fixes are safe: they give the same values. So is dropping `share_memory`, unless the code starts
other processes. Then it is an offer, because they would not see each other's updates. `apply_`, `storage`,
DLPack, nested tensors and quantized layers are named, with what to do instead.
"""

from __future__ import annotations

import ast
import re

from portnb.fixes import copies
from portnb.live import objects
from portnb.rules import Editor, Evidence, Findings, on_error
from portnb.source import tree

SOURCES = ("https://docs.pytorch.org/docs/stable/tensors.html",)
_CASTS = {
    "Float": "float",
    "Double": "double",
    "Half": "half",
    "Long": "long",
    "Int": "int",
    "Bool": "bool",
    "Byte": "byte",
}
_ADVICE = {
    "(apply|map2?)_ is only implemented on CPU": (
        "Write the function with tensor operations, or apply it to a `.cpu()` copy."
    ),
    r"set the storage of a tensor on device \"cpu\" to a storage on different device \"xla": (
        "An XLA tensor has no storage to read. Use a `.cpu()` copy."
    ),
    "xla for Dlpack|Cannot pack tensors on xla|to dlpack an XLA": "Hand over a `.cpu()` copy.",
    "'QuantizedXLA' backend": ("Quantized layers run on the CPU. Quantize `copy.deepcopy(model).cpu()`."),
    r"storage_device\.is_cpu\(\).*NestedTensorImpl": "XLA has no nested tensors. Pad, and keep a mask.",
}
_TITLE = "This call works only on the CPU"


@on_error(r"expected TensorOptions\(.*device=cpu.*got TensorOptions\(.*device=xla")
def typed_constructor(evidence: Evidence) -> Findings:
    call = evidence.site.node
    kind = re.fullmatch(r"torch\.(\w+)Tensor", evidence.program.called(call))
    if isinstance(call, ast.Call) and kind and kind[1] in _CASTS and len(call.args) == 1:
        edit = Editor(evidence)
        edit.replace(call, f"{tree.operand(call.args[0])}.{_CASTS[kind[1]]}()")
        cause = f"`{tree.brief(call.func)}` is a CPU type, and `{tree.brief(call.args[0])}` is on XLA."
        yield evidence.finding(call, _TITLE, cause, edit.fix("Set the dtype, and keep the device."))


@on_error("legacy constructor expects device type: cpu but device type: xla")
def constructor_with_a_device(evidence: Evidence) -> Findings:
    call = evidence.site.node
    if isinstance(call, ast.Call) and (word := tree.keyword(call, "device")):
        (edit := Editor(evidence)).drop_arguments(call, word)
        copies.to_device(edit, call, tree.text(word.value))
        cause = f"`{tree.brief(call.func)}` is a CPU type, and takes no other `device`."
        yield evidence.finding(call, _TITLE, cause, edit.fix("Make it on the CPU, and move it."))


@on_error("tensor_indices_or_sections to be on cpu")
def split_points(evidence: Evidence) -> Findings:
    call = evidence.site.node
    if isinstance(call, ast.Call):
        cuts = tree.argument(call, int(bool(evidence.program.called(call))), "tensor_indices_or_sections")
        if cuts and "xla" in objects.devices_of(evidence.value(cuts)):
            edit = Editor(evidence)
            copies.to_host(edit, cuts)
            cause = f"`{tree.brief(cuts)}` decides the shapes of the parts, so torch needs it on the CPU."
            yield evidence.finding(call, _TITLE, cause, edit.fix("Copy the split points to the CPU."))


@on_error(r"_share_(fd|filename)_: only available on CPU")
def shared_memory(evidence: Evidence) -> Findings:
    call, edit = evidence.site.node, Editor(evidence)
    cause = f"`{tree.brief(call)}` puts a tensor in the host's shared memory, where an XLA tensor cannot be."
    if tree.method_name(call) not in ("share_memory", "share_memory_"):
        yield evidence.finding(call, _TITLE, f"{cause} Send a `.cpu()` copy to the other process.")
        return
    if isinstance(statement := tree.parent(call), ast.Expr) and not isinstance(tree.receiver(call), ast.Call):
        edit.remove(statement)
    else:
        edit.replace(call, tree.operand(tree.receiver(call)))
    summary, risk = "Leave it on the device, unshared.", "Other processes will not see this one's updates."
    shares = bool(evidence.program.mentioning("multiprocessing|ProcessPool"))
    yield evidence.finding(call, _TITLE, cause, edit.offer(summary, risk) if shares else edit.fix(summary))


@on_error("|".join(_ADVICE), phase="explanation")
def no_port(evidence: Evidence) -> Findings:
    node = evidence.site.node
    advice = next(
        text for pattern, text in _ADVICE.items() if re.search(pattern, evidence.message, re.DOTALL)
    )
    yield evidence.finding(node, _TITLE, f"`{tree.brief(node)}` cannot take an XLA tensor. {advice}")
