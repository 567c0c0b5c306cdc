"""A layer computes something else on XLA than on the CPU, and nothing raises.

| layer | on XLA |
| --- | --- |
| BatchNorm, InstanceNorm | for n values in a channel, the running variance is (n - 1) / n of torch's |
| `BatchNorm1d`, `InstanceNorm1d` | for values far from zero, such as years, the output is wrong or NaN |
| `LayerNorm`, `GroupNorm` | the same, where one is a model's first layer and is given such values |
| `AvgPool2d`, `AvgPool3d` | `divisor_override` gives other values at a padded edge |
| `BCELoss` | a `weight` that is on the CPU is ignored |
| `Upsample` | a `scale_factor` that gives no whole size reads other pixels |

The live model is searched, so the layers of a library's model count too. A pasted function registers a kernel for
XLA tensors in the place of XLA's own, so it serves subclasses and copies as well.

    +correct_batch_norm()
     for images, labels in loader:

The fix is safe: it gives the CPU's values, and does nothing off XLA. The model itself is not changed.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from portnb.facts import placement, training
from portnb.fixes import kernels
from portnb.live import objects
from portnb.live.moves import together
from portnb.rules import Editor, Evidence, Findings, on_reach
from portnb.source import pasting, tree
from portnb.source.program import Program
from portnb.targets import xla

_LAYER_NORM = "correct_layer_norm"
_FAR = 30  # standard deviations from zero, at which XLA's output is off by 0.001


@dataclass(frozen=True)
class _Kind:
    classes: tuple[str, ...]  # in `torch.nn`
    differs: Callable[[Evidence, Any], bool]
    kernel: str
    how: str


def _is_inexact_norm(evidence: Evidence, layer: Any) -> bool:
    codes = (getattr(hook, "__code__", None) for hook in layer._forward_hooks.values())
    if any(code and {"running_var", "var"} <= set(code.co_names) for code in codes):
        return False  # the notebook corrects it by itself
    if not layer.track_running_stats:
        return objects.is_instance(layer, "torch.nn.BatchNorm1d", "torch.nn.InstanceNorm1d")
    return layer.training or training.may_train(evidence.program)


def _has_odd_option(evidence: Evidence, layer: Any) -> bool:
    if hasattr(layer, "divisor_override"):
        return bool(layer.divisor_override and (layer.ceil_mode or layer.padding))
    factor = layer.scale_factor
    return any(each % 1 for each in (factor if isinstance(factor, tuple) else [factor or 1]))


def _may_ignore_its_weight(evidence: Evidence, layer: Any) -> bool:
    owners = (evidence.value(getattr(store, "value", None)) for store in evidence.program.stores("weight"))
    return objects.devices_of(layer) == {"cpu"} or any(owner is layer for owner in owners)


_KINDS = (
    _Kind(
        ("modules.batchnorm._NormBase",),
        _is_inexact_norm,
        kernels.BATCH_NORM,
        "whose variance on XLA is over n values and not n - 1, and is wrong for values far from zero",
    ),
    _Kind(
        ("LayerNorm", "GroupNorm"),
        lambda evidence, layer: True,
        _LAYER_NORM,
        "whose variance on XLA is wrong for values as far from zero as it is given",
    ),
    _Kind(
        ("BCELoss",),
        _may_ignore_its_weight,
        "correct_loss_weight",
        "whose weight XLA ignores while it is on the CPU",
    ),
    _Kind(
        ("AvgPool2d", "AvgPool3d", "Upsample"),
        _has_odd_option,
        "correct_resampling",
        "whose `divisor_override` or fractional `scale_factor` XLA applies in another way",
    ),
)


def _calls(program: Program) -> list[ast.Call]:
    """Those that may run a model, or hand one to code that does."""
    calls = (call for call in program.nodes(ast.Call) if not pasting.is_pasted(call))
    return [call for call in calls if not program.called(call) or program.member(program.called(call))]


def _comprehended(program: Program, node: ast.expr) -> list[ast.Name]:
    """`nets` for the `net` of `[net(x) for net in nets]`, which has no value before its statement runs."""
    bindings = program.bindings(node.id, node) if isinstance(node, ast.Name) else []
    clauses = filter(None, (tree.enclosing(binding, ast.comprehension) for binding in bindings))
    return [name for clause in clauses for name in ast.walk(clause.iter) if isinstance(name, ast.Name)]


def _models(evidence: Evidence, call: ast.Call) -> dict[str, Any]:
    """By expression, the models that a call may run on XLA."""
    callee, owner = evidence.value(call.func), evidence.value(getattr(call.func, "value", None))
    is_trainer = tree.method_name(call) in training.TRAINER_METHODS and not objects.is_module(owner)
    if objects.is_module(callee):
        found = {tree.text(call.func): callee}
    elif sources := _comprehended(evidence.program, call.func):
        found = objects.modules({name.id: evidence.value(name) for name in sources})
    elif tree.method_name(call) == "forward":
        found = {tree.text(tree.receiver(call)): owner}
    elif is_trainer or (callable(callee) and hasattr(callee, "__code__") and objects.is_users(callee)):
        found = {tree.text(given): evidence.value(given) for given in tree.arguments(call)}
        if is_trainer and "model" in getattr(owner, "__dict__", ()):
            found[f"{tree.operand(tree.receiver(call))}.model"] = vars(owner)["model"]
    else:
        return {}
    will_move = is_trainer and str(type(owner).__module__).startswith(("lightning", "pytorch_lightning"))
    found = {text: model for text, model in found.items() if objects.is_module(model)}
    on_xla = (placement.on_device(evidence, given).value for given in tree.arguments(call))
    return (
        found
        if will_move or any("xla" in objects.devices_of(m) for m in found.values()) or any(on_xla)
        else {}
    )


def _given_raw_values(evidence: Evidence, call: ast.Call, model: Any, classes: list[str]) -> list[Any]:
    """The model's first layer, if it is of these classes and its data is far from zero. No graph is run."""
    first = next(
        (
            layer
            for layer in model.modules()
            if list(layer.parameters(False)) or objects.is_instance(layer, *classes)
        ),
        None,
    )
    if not objects.is_instance(first, *classes):
        return []
    names = (node for given in tree.arguments(call) for node in ast.walk(given) if isinstance(node, ast.Name))
    tensors = objects.tensors_in([evidence.value(name) for name in names])[:8]
    data = (d for t in tensors for d in (xla.graph_inputs(t) if xla.is_pending(t) else [t]))
    rows = (d.detach().cpu().float() for d in data if d.is_floating_point() and d.dim() and d.shape[-1] > 1)
    return [first] * any((row.mean(-1).abs() > _FAR * row.std(-1) + 1).any() for row in rows)


@on_reach(_calls, times=2, for_each_model=True, phase="general")
def layer_differs(evidence: Evidence, call: ast.Call) -> Findings:
    if not placement.uses_xla(evidence) and not evidence.program.methods("fit", "train"):
        return
    missing = [kind for kind in _KINDS if not kernels.is_written(evidence.program.cell, kind.kernel)]
    edit, lives, causes = Editor(evidence), [], []
    for (text, model), kind in itertools.product(_models(evidence, call).items(), missing):
        classes = [f"torch.nn.{name}" for name in kind.classes]
        layers = (
            _given_raw_values(evidence, call, model, classes)
            if kind.kernel == _LAYER_NORM
            else model.modules()
        )
        found = (layer for layer in layers if objects.is_instance(layer, *classes))
        if (layer := next((layer for layer in found if kind.differs(evidence, layer)), None)) is not None:
            lives.append(kernels.register(edit, evidence.stack[0].node, kind.kernel))
            causes.append(f"`{text}` holds `{type(layer).__name__}`, {kind.how}.")
    if lives:
        fix = edit.fix(
            "Compute what the CPU computes.", live=lambda: together([live() for live in lives if live])
        )
        yield evidence.finding(call, "A layer gives another result on XLA", " ".join(causes), fix)
