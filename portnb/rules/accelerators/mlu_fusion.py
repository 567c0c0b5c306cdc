"""`torch.jit.trace` is how the MLU270 fuses a model, and XLA does that with `torch_xla.compile`.

On XLA a trace fuses nothing, and can freeze a convolution's result into a constant.

    -fused = torch.jit.trace(model, example.to(ct.mlu_device()), check_trace=False)
    +fused = torch_xla.compile(model)

Only a trace on the device, in code that uses the MLU270's API, is changed. One that is saved as TorchScript
stays. Where the result is used as a module, the model takes its place: XLA fuses each step anyway.

The fix is safe: the same model runs on the same inputs.
"""

from __future__ import annotations

import ast

from portnb.facts import placement
from portnb.live import moves
from portnb.rules import Editor, Evidence, Findings, on_source
from portnb.rules.accelerators import _vendors
from portnb.source import scopes, tree
from portnb.source.program import Program

SOURCES = ("https://github.com/Cambricon/catch",)
_OF_TORCHSCRIPT = {"save", "graph", "code", "inlined_graph", "graph_for"}


@on_source(phase="placement", after="cuda-move")
def fusion(evidence: Evidence) -> Findings:
    program = evidence.program
    traces = program.calls("torch.jit.trace")
    imports = map(scopes.imported, _vendors.imported(program).values()) if traces else ()
    dotted = [*imports, *(use.dotted for use in _vendors.uses(program))] if traces else []
    if not any(name.startswith(_vendors.CT) for name in dotted):
        return
    for call in traces:
        model, asked = tree.argument(call, 0, "func"), _asked_of(program, call)
        is_there = any(placement.on_device(evidence, given).value for given in tree.arguments(call))
        if model is None or asked & _OF_TORCHSCRIPT or not is_there:
            continue
        edit = Editor(evidence)
        for given in (given for given in tree.arguments(call) if given is not model):
            edit.keep_effects(given)
        if asked:
            edit.replace(call, tree.operand(model))
        else:
            edit.replace(call, f"{edit.name('torch_xla.compile', call)}({tree.text(model)})")
        cause = f"`{tree.brief(call)}` fuses the model on an MLU270. XLA fuses it without a trace."
        fix = edit.fix("Use the model itself." if asked else "Use `torch_xla.compile`.")
        yield evidence.finding(call, "Fusion needs no trace on XLA", cause, fix)


def _asked_of(program: Program, trace: ast.Call) -> set[str]:
    """The attributes that are asked of a trace's result, with `save` for `torch.jit.save` and the like."""
    target = moves.target_of(trace)
    names = program.nodes(type(target)) if target else []
    same = [n for n in names if target and n is not target and tree.same(n, target)]
    if isinstance(target, ast.Name):
        same = [name for name in same if target in program.bindings(target.id, name)]
    asked = set()
    for around in map(tree.parent, [trace, *same]):
        if isinstance(around, ast.Attribute):
            asked.add(around.attr)
        elif program.called(around).startswith("torch.jit.") and around is not trace:
            asked.add("save")
    return asked
