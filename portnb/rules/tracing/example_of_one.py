"""`torch.export` rejects a dynamic size, because the example has size 1 there and that counts as a constant.

    -program = torch.export.export(model, (picture,), dynamic_shapes=shapes)
    +program = torch.export.export(model, two_along_dynamic_axes((picture,), shapes), dynamic_shapes=shapes)

The fix is safe: the example only shows the tracer its shapes.
"""

from __future__ import annotations

import ast

from portnb.facts import effects
from portnb.live import objects
from portnb.rules import Editor, Evidence, Findings, on_error
from portnb.source import tree

SOURCES = ("https://github.com/pytorch/pytorch/issues/133653",)


@on_error(r"Constraints violated.*constant \(1\)|0/1 specialized", needs="torch")
def example_of_one(evidence: Evidence) -> Findings:
    call = evidence.site.node
    if not isinstance(call, ast.Call) or evidence.program.called(call) != "torch.export.export":
        return
    example, shapes = tree.argument(call, 1, "args"), tree.argument(call, None, "dynamic_shapes")
    given = next((variables.get("args") for _, variables in evidence.library_calls()), None)
    if not (example and shapes and any(1 in tensor.shape for tensor in objects.tensors_in(given))):
        return
    if tree.last_name(example) != "two_along_dynamic_axes":
        edit = Editor(evidence)
        calls = (node for node in ast.walk(shapes) if isinstance(node, ast.Call))
        if not all(evidence.program.called(node).endswith(".Dim") for node in calls):
            edit.require(effects.of(evidence, shapes).only())  # it is written twice
        edit.wrap(
            example, f"{edit.recipe('tracing.two_along_dynamic_axes', call)}(", f", {tree.text(shapes)})"
        )
        cause = f"`{tree.brief(example)}` has size 1 along an axis that should vary, and export takes 1 for a constant."
        fix = edit.fix("Give the example two there.", retry=-1)
        yield evidence.finding(call, "The example fixes a dynamic size", cause, fix)
