"""The code imports `torch_mlu` or `torch_npu`, which a TPU runtime does not have.

These packages add Cambricon's and Huawei's devices to PyTorch. Once their calls are ported, the imports go.

    -import torch_npu
    -from torch_npu.contrib import transfer_to_npu
    -model = model.npu()
    +model = model.to(torch_xla.device())

`transfer_to_npu` only redirects `cuda` to the NPU, so the CUDA calls that it served are ported as such. An
import stays while something that was not ported still needs it, and so does one in the user's own `try`.

The fix is safe.
"""

from __future__ import annotations

import ast

from portnb.rules import Editor, Evidence, Findings, on_source
from portnb.rules.accelerators import _vendors
from portnb.source import scopes, tree

MESSAGES = (r"No module named 'torch[_.](mlu|npu)",)
SIGN = "The code is meant to run on a TPU. On an MLU or an NPU, install the vendor's package instead."
SOURCES = ("https://github.com/Cambricon/torch_mlu", "https://github.com/Ascend/pytorch")


@on_source(phase="versions", after=("vendor-call", "mlu-offline-model", "mlu-quantization"))
def unused_imports(evidence: Evidence) -> Findings:
    program, edit = evidence.program, Editor(evidence)
    if not _vendors.imported(program):
        return
    needed = {root.id for use in _vendors.uses(program) if (root := tree.root_name(use.node))} - {"torch"}
    changed = []
    for statement in program.nodes(ast.Import, ast.ImportFrom):
        assert isinstance(statement, (ast.Import, ast.ImportFrom))
        gone = [a for a in statement.names if _vendors.is_vendors(a) and scopes.bound_name(a) not in needed]
        if not gone or gone[0].name == "*" or _vendors.is_optional(program, statement):
            continue
        binds_torch = any(scopes.bound_name(alias) == "torch" for alias in gone)  # as `import torch.npu` does
        edit.drop_imports(statement, gone, *["import torch"] * binds_torch)
        changed.append(statement)
    if changed:
        first = min(changed, key=program.order)
        cause = f"`{tree.brief(first)}` is for another maker's device, and nothing needs it on XLA."
        yield evidence.finding(first, "This runtime has no MLU or NPU", cause, edit.fix("Remove the import."))
