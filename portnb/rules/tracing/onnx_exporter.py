"""Since torch 2.9 `torch.onnx.export` uses a new exporter, which refuses what the old one took.

It cannot convert every `dynamic_axes`, takes no TorchScript module, and needs onnxscript.

    -torch.onnx.export(model, example, "model.onnx", dynamic_axes=axes)
    +torch.onnx.export(model, example, "model.onnx", dynamic_axes=axes, dynamo=False)

The fix is safe: it names the exporter that the call was written for.
"""

from __future__ import annotations

import ast

from portnb.rules import Editor, Evidence, Findings, on_error
from portnb.source import tree

SOURCES = ("https://github.com/open-edge-platform/anomalib/issues/3398",)


@on_error(
    r"Failed to convert 'dynamic_axes'|No module named 'onnxscript'|Exporting a ScriptModule is not supported",
    needs="torch",
)
def new_exporter(evidence: Evidence) -> Findings:
    call = evidence.site.node
    if not isinstance(call, ast.Call) or evidence.program.called(call) != "torch.onnx.export":
        return
    if not (
        tree.keyword(call, "dynamo") or tree.keyword(call, "dynamic_shapes") or tree.unpacks_keywords(call)
    ):
        (edit := Editor(evidence)).add_argument(call, "dynamo=False")
        cause = f"`{tree.brief(call.func)}` now defaults to another exporter, which stops before it reads the model."
        fix = edit.fix("Name the exporter that was the default.", retry=-1)
        yield evidence.finding(call, "The ONNX exporter has changed", cause, fix)
