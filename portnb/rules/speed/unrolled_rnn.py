"""XLA unrolls a recurrent layer, so a long sequence takes minutes to compile.

Each time step adds about 75 nodes. The pasted function runs the layer's own weights through torch-xla's `scan`,
which compiles one step. It takes several layers, both directions, dropout and a given state.

    -output, state = self.lstm(vectors)
    +output, state = scanned(self.lstm, vectors)

It is used from 24 time steps on. A packed sequence has a new shape for each set of lengths, so at any length it
becomes a mask, where it goes only from `pack_padded_sequence` through the layer to `pad_packed_sequence`.

The fix is safe: values and gradients are the same, and so are the layer and its checkpoint. It is not made where the
notebook takes second derivatives, or traces, compiles or exports a model.
"""

from __future__ import annotations

import ast
import importlib.util
import re
from typing import Any

from portnb.facts import dataflow
from portnb.live import objects
from portnb.rules import Editor, Evidence, Findings, on_reach
from portnb.source import flow, pasting, scopes, tree
from portnb.source.program import Program

SOURCES = ("https://github.com/pytorch/xla/issues/1027",)
_LONG = 24  # time steps
_NEEDS_THE_LAYER = r"create_graph|\bjit\b|torch\.(compile|export|onnx|func)|\bhessian"
_PACKS, _PADS = ("pack_padded_sequence", "pack_padded_on_device"), "torch.nn.utils.rnn.pad_packed_sequence"


def _calls(program: Program) -> list[ast.Call]:
    cells = {*program.cells, *map(tree.cell_of, program.statements)}
    if not any(re.search(r"LSTM|GRU|RNN", cell.text) for cell in cells) or program.mentioning(
        _NEEDS_THE_LAYER
    ):
        return []
    calls = (call for call in program.nodes(ast.Call) if call.args and not program.called(call))
    return [call for call in calls if not (pasting.is_pasted(call) or tree.unpacks_arguments(call))]


def _is_stock(layer: Any) -> bool:
    if not objects.is_instance(layer, "torch.nn.RNNBase") or layer.proj_size:
        return False
    has_hooks = layer._forward_hooks or layer._forward_pre_hooks
    return getattr(layer.forward, "__module__", None) == "torch.nn.modules.rnn" and not has_hooks


@on_reach(_calls, times=4, phase="general")
def long_sequence(evidence: Evidence, call: ast.Call) -> Findings:
    layer = evidence.value(call.func)
    if not _is_stock(layer) or objects.devices_of(layer) != {"xla"} or _packing(evidence.program, call):
        return
    tensors = filter(objects.is_tensor, map(evidence.value, ast.walk(call.args[0])))
    length = max((t.shape[int(layer.batch_first)] for t in tensors if t.dim() > 1), default=0)
    if length >= _LONG:
        cause = f"XLA unrolls `{tree.brief(call.func)}` over {length} time steps, and compiles them all."
        edit = Editor(evidence)
        _scan(edit, call)
        fix = edit.fix("Run it as one loop on the device.") if _can_scan() else None
        cause += " torch-xla's `scan` would compile one, but needs jax: `pip install jax`." * (fix is None)
        yield evidence.finding(call, "The recurrent layer is unrolled", cause, fix)


def _can_scan() -> bool:
    return importlib.util.find_spec("jax") is not None


def _scan(edit: Editor, call: ast.Call) -> None:
    opened = tree.cell_of(call).text.index("(", tree.span(call.func)[1]) + 1
    recipe = edit.recipe("recurrent.scanned", call)
    edit.splice(call, tree.span(call)[0], opened, f"{recipe}({tree.text(call.func)}, ")


def _packing(program: Program, call: ast.Call) -> ast.Call | None:
    made = program.value(call.args[0])
    return made if isinstance(made, ast.Call) and tree.last_name(made) in _PACKS else None


def _packed(program: Program) -> list[ast.Call]:
    return [pack for call in _calls(program) if (pack := _packing(program, call))]


@on_reach(_packed, phase="general")
def packed_sequence(evidence: Evidence, pack: ast.Call) -> Findings:
    program = evidence.program
    call, *others = dataflow.takers(program, pack) or [pack]
    if others or not isinstance(call, ast.Call) or not call.args or _packing(program, call) is not pack:
        return
    layer, pads = evidence.value(call.func), _paddings(program, call)
    if pads is None or not _is_stock(layer) or objects.devices_of(layer) != {"xla"} or not _can_scan():
        return
    function = tree.function_of(call)
    if function and any(
        len(flow.passed(program, a)) > 1 for a in function.args.args if a.arg == tree.text(call.func)
    ):
        return  # another caller may give another kind of layer
    edit = Editor(evidence)
    edit.replace(pack.func, name := edit.recipe("recurrent.Masked", pack))
    _scan(edit, call)
    for pad in pads:
        edit.replace(pad.func, f"{name}.unpacked")
    cause = f"`{tree.brief(pack)}` gives another shape for each set of lengths, and XLA compiles each."
    yield evidence.finding(
        pack, "Each set of lengths compiles anew", cause, edit.fix("Mask the padding instead.")
    )


def _paddings(program: Program, call: ast.Call) -> list[ast.Call] | None:
    """The calls that pad a layer's output again. None if anything else may get that output."""
    around, takers = tree.parent(call), list[ast.AST]()
    if isinstance(around, ast.Subscript) and tree.constant(around.slice) in (0, 1):
        takers = [] if tree.constant(around.slice) else dataflow.takers(program, around)
    elif isinstance(around, ast.Assign) and isinstance(target := around.targets[0], ast.Tuple):
        output = target.elts[0]
        if not isinstance(output, ast.Name) or (scopes.is_global(output) and output.id != "_"):
            return None
        takers = [dataflow.taker(use) for use in dataflow.uses(program, output)]
    else:
        return None
    pads = [t for t in takers if isinstance(t, ast.Call) and t.args and program.called(t) == _PADS]
    return (
        pads if len(pads) == len(takers) and all(len(program.values(p.args[0])) < 2 for p in pads) else None
    )
