"""`fused=True` in an optimizer, and `foreach=True` in gradient clipping, are refused on XLA.

They choose hand-written CUDA and CPU kernels. XLA fuses the whole step by itself.

    -optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    +optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

The option may also come from a dict. An optimizer that already exists keeps its state. An optimizer's
`foreach=True` works on XLA, and stays.

The fix is safe: the same update is computed in another way.
"""

from __future__ import annotations

import ast
from dataclasses import replace
from functools import partial

from portnb.facts import training
from portnb.live import moves, objects
from portnb.live.moves import Variable
from portnb.model import Undo
from portnb.rules import Editor, Evidence, Findings, on_error, on_source
from portnb.rules.refusals._shared import refused
from portnb.source import flow, tree

MESSAGES = (
    r"`fused=True` requires all the params.*xla",
    "foreach=True is not supported with XLA",
    "can't use the foreach API on xla",
)
SOURCES = ("https://docs.pytorch.org/docs/stable/optim.html",)
_FOREACH_POSITIONS = {
    "clip_grad_norm_": 4,
    "clip_grad_value_": 2,
    "get_total_norm": 3,
    "clip_grads_with_norm_": 3,
}
_TITLE = "XLA has no `{}` kernels"


@on_source()
def written_option(evidence: Evidence) -> Findings:
    program = evidence.program
    calls = [call for call in program.nodes(ast.Call) if _option(evidence, call)]
    for call in refused(evidence, calls):
        yield from _without_option(evidence, call, certain=False)


def _option(evidence: Evidence, call: ast.Call) -> str:
    called = evidence.program.called(call)
    if called.startswith("torch.nn.utils.") and called.rpartition(".")[2] in _FOREACH_POSITIONS:
        return "foreach"
    return "fused" if call.keywords and training.builds_optimizer(evidence.program, call) else ""


def _without_option(evidence: Evidence, call: ast.Call, certain: bool) -> Findings:
    program, edit, option = evidence.program, Editor(evidence), _option(evidence, call)
    built = evidence.made_by(call)
    if objects.devices_of(built) == {"cpu"}:
        return

    def is_on(node: ast.expr) -> bool:
        return certain or evidence.known_value(node) is True

    given = tree.argument(call, _FOREACH_POSITIONS.get(program.callee(call)), option)
    if given and is_on(given):
        edit.drop_arguments(call, given)
    for word in (word for word in call.keywords if word.arg is None):
        origins = flow.origins(program, word.value)
        for origin in origins if certain or len(origins) == 1 else ():
            if (
                isinstance(origin, ast.Call)
                and (entry := tree.keyword(origin, option))
                and is_on(entry.value)
            ):
                edit.drop_arguments(origin, entry)
            for key, value in (
                zip(origin.keys, origin.values, strict=True) if isinstance(origin, ast.Dict) else ()
            ):
                if tree.constant(key) == option and is_on(value) and tree.constant(value) is not False:
                    edit.replace(value, "False")
    if edit.edits:
        cause = (
            f"`{tree.brief(call.func)}` gets `{option}=True`, which is for CUDA and the CPU. XLA fuses the "
            "step itself."
        )
        live = partial(_turn_off, evidence, call, option) if evidence.namespace is not None else None
        yield evidence.finding(
            call, _TITLE.format(option), cause, edit.fix("Leave the option out.", live=live)
        )


def _turn_off(evidence: Evidence, call: ast.Call, option: str) -> Undo:
    """In the dicts that the call unpacks, and in the optimizers that exist."""
    holders = [evidence.value(word.value) for word in call.keywords if word.arg is None]
    for optimizer in objects.optimizers(evidence.variables).values() if option == "fused" else ():
        if "xla" in objects.devices_of(optimizer) and any(
            group.get("fused") for group in optimizer.param_groups
        ):
            holders += [optimizer.defaults, *optimizer.param_groups]
            for state in (
                state for state in optimizer.state.values() if objects.is_tensor(state.get("step"))
            ):
                state["step"] = state["step"].cpu()  # only a fused optimizer counts steps on the device
    return moves.together(
        Variable.item(holder, option).set(False)
        for holder in holders
        if isinstance(holder, dict) and holder.get(option)
    )


@on_error("|".join(MESSAGES))
def computed_option(evidence: Evidence) -> Findings:
    """The source did not show the option's value."""
    option, node = "fused" if "fused" in evidence.message else "foreach", evidence.site.node
    calls = evidence.program.nodes(ast.Call) if option == "fused" else [node]
    chosen = [call for call in calls if isinstance(call, ast.Call) and _option(evidence, call) == option]
    found = [finding for call in chosen for finding in _without_option(evidence, call, certain=True)]
    for finding in found:
        assert finding.fix is not None
        yield replace(finding, fix=replace(finding.fix, retry=-1)) if _did_nothing(evidence) else finding
    if not found:
        cause = (
            f"`{tree.brief(node)}` runs with `{option}=True`, which is for CUDA and the CPU. Turn it off "
            "where it is set."
        )
        yield evidence.finding(node, _TITLE.format(option), cause)


def _did_nothing(evidence: Evidence) -> bool:
    """Clipping refuses before it writes. So does a bare `step()`, unless a group on the CPU came first."""
    call = evidence.site.node
    if not isinstance(call, ast.Call) or tree.method_name(call) != "step":
        return evidence.program.called(call).startswith("torch.nn.utils.")
    optimizer = evidence.value(tree.receiver(call))
    is_bare = objects.is_optimizer(optimizer) and not tree.arguments(call)
    return is_bare and objects.devices_of(optimizer.param_groups[0]["params"]) == {"xla"}
