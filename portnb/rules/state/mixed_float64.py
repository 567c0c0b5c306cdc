"""float64 meets float32 in a layer or a loss. XLA notices only inside `sync()`, and then destroys tensors.

NumPy and pandas make float64 by default. The CPU refuses the mix at once. XLA records it, and the sync that
fails takes with it every tensor that was pending, the weights among them. portnb stops the cell before the
layer runs.

    -x = torch.from_numpy(features).to(device)
    +x = torch.from_numpy(features).to(device).float()

The fix is offered, because float32 keeps fewer digits.
"""

from __future__ import annotations

import ast
from dataclasses import replace
from functools import partial
from typing import Any

from portnb.facts import placement
from portnb.live import objects
from portnb.rules import MISSING, Editor, Evidence, Findings, on_error, on_reach
from portnb.source import tree
from portnb.source.program import Program
from portnb.targets import xla

SOURCES = ("https://github.com/pytorch/xla/issues/1929",)
_F = "torch.nn.functional"
_FUNCTIONS = (
    f"{_F}.linear",
    "torch.addmm",
    "torch.baddbmm",
    f"{_F}.binary_cross_entropy",
    f"{_F}.conv1d",
    f"{_F}.conv2d",
)
_KEEP_DTYPE = (
    "view",
    "reshape",
    "flatten",
    "squeeze",
    "unsqueeze",
    "permute",
    "transpose",
    "contiguous",
    "detach",
    "clone",
)
_FROM_NUMPY = ("torch.from_numpy", "torch.tensor", "torch.as_tensor")
_TITLE = "float64 meets float32"


def _calls(program: Program) -> list[ast.Call]:
    """Calls of what may be a module, and of the functions that cannot mix the two."""
    unknown = [call for call in program.nodes(ast.Call) if call.args and not program.called(call)]
    layers = [
        call for call in unknown if isinstance(call.func, ast.Name) or tree.is_self(tree.root_name(call.func))
    ]
    return layers + program.calls(*_FUNCTIONS)


@on_reach(_calls)
def about_to_mix(evidence: Evidence, call: ast.Call) -> Findings:
    wide = [argument for argument in call.args if _dtype(evidence, argument) == "float64"]
    if not wide or not xla.started():
        return
    layer = evidence.value(call.func)
    if evidence.program.called(call) or objects.is_instance(layer, "torch.nn.BCELoss"):
        others = [evidence.value(argument) for argument in call.args if argument not in wide]
        mixed = any(
            objects.is_tensor(v) and v.device.type == "xla" and "float32" in str(v.dtype) for v in others
        )
    else:
        weight = next(layer.parameters(), None) if _takes_input_as_it_is(layer) else None
        mixed = weight is not None and weight.device.type == "xla" and "float32" in str(weight.dtype)
    if not mixed:
        return
    edit, variables = Editor(evidence), []
    for argument in wide:
        made = evidence.program.value(argument)
        if (
            made is not argument
            and objects.is_tensor(evidence.value(argument))
            and _is_used_only_here(evidence, argument)
        ):
            variables.append(evidence.variable(argument))
            argument = made
        edit.append(argument, ".float()")
    live = partial(_narrow, list(filter(None, variables))) if variables else None
    cause = (
        f"`{tree.brief(wide[0], 40)}` is float64, and `{tree.brief(call.func, 40)}` works in float32. XLA would fail "
        "only at the next sync, and destroy the weights with it."
    )
    fix = edit.offer(
        "Convert it to float32.", "float32 keeps about 7 digits, and float64 about 16.", live=live
    )
    yield replace(evidence.finding(call, _TITLE, cause, fix), halts=True)


def _narrow(variables: list[Any]) -> None:
    for variable in variables:
        variable.write(variable.read().float())


def _is_used_only_here(evidence: Evidence, name: ast.expr) -> bool:
    """Then it can be converted once, where it is made."""
    uses = [
        node
        for node in evidence.program.nodes(ast.Name)
        if isinstance(node.ctx, ast.Load) and tree.same(node, name)
    ]
    return uses == [name]


def _takes_input_as_it_is(layer: Any) -> bool:
    """The user's own `forward` may convert its input, so its layers are looked at when they are reached."""
    while objects.is_instance(layer, "torch.nn.Sequential") and len(layer):
        layer = next(
            (part for part in layer if objects.is_users(type(part)) or list(part.parameters())), None
        )
    return objects.is_module(layer) and not objects.is_users(type(layer))


def _dtype(evidence: Evidence, node: ast.expr) -> str:
    """The dtype that an expression will have, where that can be told before it runs."""
    while (value := evidence.value(node)) is MISSING:
        if isinstance(node, ast.Subscript):
            node = node.value
        elif isinstance(node, ast.Call) and evidence.program.called(node) in _FROM_NUMPY and node.args:
            if tree.keyword(node, "dtype"):
                return ""
            node = node.args[0]
        elif isinstance(node, ast.Call) and tree.method_name(node) in (*_KEEP_DTYPE, "to", "double"):
            if tree.method_name(node) == "double":
                return "float64"
            only_moves = len([*node.args, *node.keywords]) == 1 and placement.destination(evidence, node)
            if tree.method_name(node) == "to" and not only_moves:
                return ""
            node = tree.receiver(node)
        else:
            return ""
    typed = objects.is_tensor(value) or objects.is_instance(value, "numpy.ndarray")
    return str(value.dtype).removeprefix("torch.") if typed else ""


@on_error(r"Seen floating point types of different precisions")
def failed_in_sync(evidence: Evidence) -> Findings:
    found = objects.survey(evidence.variables)
    wide = [
        f"`{path}`"
        for path, v in found
        if objects.is_tensor(v) and v.device.type == "xla" and "float64" in str(v.dtype)
    ]
    cause = "An operation in this step mixed float64 with float32, which XLA refuses only when it compiles the step."
    cause += f" On the device in float64: {', '.join(wide[:4])}. Convert with `.float()`." if wide else ""
    yield evidence.finding(evidence.site.node, _TITLE, cause)
