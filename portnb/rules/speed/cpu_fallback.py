"""An op that XLA cannot run falls back to the CPU, which splits each step and copies tensors both ways.

Which ops fall back depends on the backend, so portnb acts only on the `aten::` counters that moved in this
run, and not on the few that only XLA's CPU backend lacks. The op's function, method or layer is replaced by a
formula that stays on the device, which is pasted into the notebook.
Live layers keep their parameters and their checkpoint keys.

    -hidden = F.glu(scores, dim=1)
    +hidden = glu_by_halves(scores, dim=1)

The fix is safe: each formula is tested for the same values and gradients. An op without a formula, or one
that a library calls, is named with the line that ran it.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

from portnb.facts import dataflow, sharing
from portnb.facts.profile import Profile, TensorFact
from portnb.fixes import reclassing, wrapping
from portnb.fixes.editor import Live
from portnb.live import objects
from portnb.model import Undo
from portnb.rules import Editor, Evidence, Findings, on_loop
from portnb.rules.speed._fallbacks import ONLY_OFF_TPU, OPS, PLAIN_RESIZE, SIZED_BY_DATA, WEIGHT_NORM, Op
from portnb.source import flow, pasting, tree

SOURCES = ("https://github.com/pytorch/xla/issues/9359",)
_TITLE = "An op falls back to the CPU"
_COST = "XLA hands that to the CPU here, so each step stops to copy tensors there and back."
_SUMMARY = "Use a formula that stays on the device."
_REFUSED = {"out", "axis", "keepdims", "max_norm", "scale_grad_by_freq", "sparse", None}


@on_loop(after="host-read")
def cpu_fallback(evidence: Evidence, profile: Profile) -> Findings:
    where: dict[str, list[ast.stmt]] = {}
    for statement, cost in profile.statements():
        for counter in (counter for counter in cost.fallbacks if not ONLY_OFF_TPU.moved(counter)):
            where.setdefault(counter, []).append(statement)
    left = {counter for counter in where if not SIZED_BY_DATA.moved(counter)}
    for op in (*OPS, WEIGHT_NORM) if left else ():
        if not (counters := sorted(filter(op.moved, where))):
            continue
        if op.layer == PLAIN_RESIZE.layer and _resizes_plainly(evidence):
            op = PLAIN_RESIZE
        forward = [s for counter in counters if "backward" not in counter for s in where[counter]]
        edit = Editor(evidence)
        live: Live | None
        if op is WEIGHT_NORM:
            places, live = _weight_norms(evidence, edit)
        else:
            places, live = _layers(evidence, edit, op)
            places = _calls(evidence, edit, profile, op, forward) + places
        if places:
            left -= set(counters)
            cause = f"`{tree.brief(places[0])}` needs {_named(counters)}. {_COST}"
            yield evidence.finding(places[0], _TITLE, cause, edit.fix(_SUMMARY, live=live))
    by_statement: dict[ast.stmt, list[str]] = {}
    for counter in sorted(left):
        by_statement.setdefault(where[counter][0], []).append(counter)
    for statement, counters in by_statement.items():
        shown = tree.brief(getattr(statement, "test", None) or getattr(statement, "iter", statement))
        yield evidence.finding(statement, _TITLE, f"`{shown}` needs {_named(counters)}. {_COST}")


def _resizes_plainly(evidence: Evidence) -> bool:
    """Whether every resize in reach is nearest or linear, with no further option."""
    calls = evidence.program.calls(*PLAIN_RESIZE.functions, "torch.nn.Upsample")
    calls = [call for call in calls if not pasting.is_pasted(call)]
    modes = [layer.mode for layer in evidence.layers() if objects.is_instance(layer, "torch.nn.Upsample")]
    for call in calls:
        mode = tree.argument(call, 2 if evidence.program.called(call).endswith("Upsample") else 3, "mode")
        varies = mode and dataflow.depends_on_caller(evidence.program, mode)
        modes.append(None if varies else evidence.known_value(mode) if mode else "nearest")
    words = {word.arg for call in calls for word in call.keywords}
    is_plain = words <= {"input", "size", "scale_factor", "mode", "align_corners"} and all(
        len(c.args) < 5 for c in calls
    )
    return is_plain and all(mode in ("nearest", "linear", "bilinear", "trilinear") for mode in modes)


def _named(counters: list[str]) -> str:
    return " and ".join(f"`aten::{counter}`" for counter in counters)


def _calls(
    evidence: Evidence, edit: Editor, profile: Profile, op: Op, forward: list[ast.stmt]
) -> list[ast.AST]:
    """Swap the calls of an op that the loop runs on the device. `forward` holds where its counter moved."""
    program, seen = evidence.program, [statement for statement, _ in profile.statements()]
    nodes = [node for statement in forward or seen for node in tree.header(statement)]
    nodes += [
        n
        for node in nodes
        if isinstance(node, ast.Call)
        for n in flow.runs(program, flow.callees(program, node))
    ]
    swapped: list[ast.AST] = []
    for call in dict.fromkeys(node for node in nodes if isinstance(node, ast.Call)):
        name = program.called(call)
        is_method = bool(op.method) and not name and tree.method_name(call) == op.method
        if not (is_method or name in op.functions) or _declines(profile, call) or pasting.is_pasted(call):
            continue
        if is_method and not profile.tensor(tree.receiver(call)):
            continue
        if isinstance(result := profile.fact(call), TensorFact) and not result.on_xla:
            continue
        if op.method == "unfold" and not sharing.can_copy(evidence, call).is_yes:  # its formula gives no view
            continue
        edit.replace_callee(call, edit.recipe(op.recipe, call))
        swapped.append(call)
    return swapped


def _declines(profile: Profile, call: ast.Call) -> bool:
    """Options and inputs that the recipes do not take."""
    words = [word for word in call.keywords if tree.constant(word.value, True) not in (None, False)]
    factor = tree.argument(call, None, "scale_factor")
    scale = tree.constant(factor, profile.fact(factor))
    nearest = tree.constant(tree.argument(call, None, "mode"), "nearest") == "nearest"
    tensors = filter(None, map(profile.tensor, call.args))
    return (
        any(word.arg in _REFUSED for word in words)
        or tree.unpacks_arguments(call)
        or (
            "embedding" in tree.last_name(call).lower() and len(call.args) > 3
        )  # `max_norm` may be among them
        or (nearest and isinstance(scale, float) and scale % 1 > 0 and scale > 1)
        or any(tensor.dtype.startswith("complex") for tensor in tensors)
    )


def _live_modules(evidence: Evidence) -> list[Any]:
    return list(objects.modules(evidence.variables).values())


def _layers(evidence: Evidence, edit: Editor, op: Op) -> tuple[list[ast.AST], Callable[[], Undo] | None]:
    """Swap the constructors of an op's layer, and the class of the layers that they have made."""
    kind = f"torch.nn.{op.layer}"
    calls = evidence.program.calls(kind) if op.layer else []
    if not calls or any(_declines(Profile(tree.statement_of(call)), call) for call in calls):
        return [], None
    layers = reclassing.live_layers(evidence, kind)
    if any(getattr(layer, option or "", None) for layer in layers for option in _REFUSED):
        return [], None
    for call in calls:
        edit.replace(call.func, edit.recipe(op.layer_recipe, call))
    return list(calls), reclassing.live_action(evidence, kind, op.layer_recipe, home=tree.cell_of(calls[0]))


def _weight_norms(evidence: Evidence, edit: Editor) -> tuple[list[ast.AST], Callable[[], None] | None]:
    program = evidence.program
    calls = [
        c for c in program.calls(*WEIGHT_NORM.functions) if not wrapping.is_wrapped(c, WEIGHT_NORM.recipe)
    ]
    for call in calls:
        edit.wrap(call, f"{edit.recipe(WEIGHT_NORM.recipe, call)}(", ")")

    def live() -> None:
        for module in _live_modules(evidence):
            reclassing.recipe_object(WEIGHT_NORM.recipe, evidence.globals_of(tree.cell_of(calls[0])))(module)

    return list(calls), live if calls else None
