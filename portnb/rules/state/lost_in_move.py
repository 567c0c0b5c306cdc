"""Tied weights come apart when a model moves to XLA, and whatever holds its parameters is left behind.

The move makes a new parameter for each layer. Two layers that shared one now train two. Hooks, attributes and a
subclass stay on the old tensors, and so does a list that is kept for clipping or for a moving average. A loss that was
begun before the move sends its gradient there. Nothing raises. A lazy layer, such as `nn.LazyLinear`, is left with an
empty weight, and fails at its first call.

    -model = LanguageModel().to(device)
    +model = move_in_place(LanguageModel(), device)

That function is pasted above it. It keeps each parameter the object that it was.

The fix is safe: it is what the same code does on a GPU. Weights that came apart in an earlier cell and have
since been trained apart are tied again only on request. Two parameters in one memory, as after
`nn.Parameter(weight.t())`, cannot move together, so the cell stops before the move.
A hook that a plain cell's move has dropped cannot be had back, so the cell stops before its backward pass.
A variable that such a move has left with the old parameters is assigned again, if its line only takes them from the
model and their values are unchanged. Otherwise a cell that reads it stops.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from portnb.facts import (
    effects,
    history,
    left_behind,
    parameter_holders,
    parted,
    placement,
    sharing,
    training,
)
from portnb.facts.answer import no
from portnb.facts.evidence import MISSING
from portnb.fixes import added, catch_up, module_move
from portnb.live import holders, moves, objects
from portnb.model import Finding
from portnb.rules import Editor, Evidence, Findings, on_error, on_move, on_reach, on_source, on_stop
from portnb.source import flow, pasting, tree

MESSAGES = (r"not equal to in_features from self\.weight: 0\b",)
SOURCES = ("https://github.com/Lightning-AI/pytorch-lightning/issues/2705",)
_HOOKS = "register_(post_accumulate_grad_)?hook"


@on_move(after="optimizer-before-move")
def about_to_lose(evidence: Evidence, call: ast.Call, module: Any) -> Findings:
    if not module_move.changes_device(evidence, call, module):
        return
    if apart := _parted(evidence, call, module):
        yield apart
    if apart and apart.halts:
        return
    if losses := module_move.losses(
        evidence, module, restored=partial(_is_tied_again, evidence, call, module)
    ):
        live = partial(moves.in_place, module, placement.destination(evidence, call))
        yield _finding(Editor(evidence), call, losses, live)


@on_reach(lambda program: [c for c in program.nodes(ast.Call) if placement.is_pasted_move(program, c)])
def about_to_move_in_place(evidence: Evidence, call: ast.Call) -> Findings:
    """That keeps all but a shared memory, which the source of a model that is not yet made does not show."""
    module, device = evidence.value(call.args[0]), placement.device_argument(evidence.program, call)
    if objects.is_module(module) and device and placement.is_xla(evidence, device):
        yield from filter(None, [_parted(evidence, call, module)])


@on_reach(lambda program: training.backward_passes(program) if program.mentions(_HOOKS) else [])
def hook_was_dropped(evidence: Evidence, backward: ast.Call) -> Findings:
    """By a move that was not watched. The old parameters are gone, and their hooks with them."""
    whole = placement.of_every_cell(evidence)
    for call in (call for call in whole.program.methods("to") if evidence.program.has_run(call)):
        model = evidence.value(tree.receiver(call))
        if not objects.is_module(model) or objects.devices_of(model) != {"xla"}:
            continue
        if any(p._backward_hooks is not None or p._post_accumulate_grad_hooks for p in model.parameters()):
            continue
        made = next(iter(whole.program.values(tree.receiver(call))), None)
        above = history.statements_between(evidence, made, call)
        nodes = list(flow.runs(whole.program, [s for s in above if not isinstance(s, tree.SCOPES)]))
        hooks = [n for n in nodes if re.fullmatch(_HOOKS, tree.method_name(n)) and not _is_removed(whole, n)]
        for hook in hooks:
            if sharing.may_share(whole, tree.receiver(hook), tree.receiver(call)).value:
                cause = (
                    f"`{tree.brief(call)}` made new parameters in a plain cell, and they lack the hook of "
                    f"`{tree.brief(hook)}`. Make the model again, and move it under `%%port_tpu`."
                )
                yield replace(evidence.finding(call, "A gradient hook is lost", cause), halts=True)
                return


def _is_removed(evidence: Evidence, hook: ast.AST) -> bool:
    return any(
        hook in flow.origins(evidence.program, tree.receiver(c)) for c in evidence.program.methods("remove")
    )


@on_error(f"{MESSAGES[0]}|weight should have at least three dimensions")
def lazy_layer_was_emptied(evidence: Evidence) -> Findings:
    """By a move that was not watched."""
    for layer in evidence.layers():
        weight = layer._parameters.get("weight")
        if weight is not None and weight.is_xla and not objects.is_lazy(weight) and weight.shape == (0,):
            cause = (
                f"A lazy `{type(layer).__name__}` moved to XLA before its first call, and got an empty weight. "
                "Run the cell that makes and moves it under `%%port_tpu`."
            )
            yield evidence.finding(evidence.site.node, "A lazy layer has no weights", cause)
            return


def _parted(evidence: Evidence, call: ast.Call, module: Any) -> Finding | None:
    if not (pair := holders.overlapping(module.parameters())):
        if added.is_added_move(evidence.program, call):
            parted.note(evidence, module)
        return None
    one, other = (name for name, p in module.named_parameters() if any(p is tensor for tensor in pair))
    cause = (
        f"`{one}` and `{other}` are two parameters in one memory, and `{tree.brief(call)}` would give each its "
        "own. Keep one, and compute the other from it in `forward`, as in `F.linear(h, self.encoder.weight.t())`."
    )
    return replace(evidence.finding(call, "Tied weights come apart", cause), halts=True)


@on_source(after="optimizer-before-move")
def in_source(evidence: Evidence) -> Findings:
    """The ties that a class shows, for a move that will not be watched or that an earlier cell has made."""
    for call in evidence.program.methods("to"):
        if not (evidence.program.has_run(call) or evidence.namespace is None):
            continue
        ties = [
            names
            for names in _declared_ties(evidence, call)
            if not _is_tied_again(evidence, call, None, names)
        ]
        if not ties or placement.destination(evidence, call) != "xla":
            continue
        model, edit, live = (
            evidence.value(moves.target_of(call) or tree.receiver(call)),
            Editor(evidence),
            None,
        )
        if objects.is_module(model) and not module_move.ties(model):
            if not dict(model.named_parameters()).keys() >= {name for names in ties for name in names}:
                continue
            live = partial(_tie, model, ties, evidence)
            if _differ(model, ties):
                edit.require(no("the two have been trained apart, and the second one's values are dropped"))
        losses = [f"the tie between `{one}` and `{other}`" for one, other in ties[:2]]
        yield _finding(edit, call, losses, live, evidence.program.has_run(call))


@on_stop()
@on_source(after="optimizer-before-move")
def held_before_the_move(evidence: Evidence) -> Findings:
    """An earlier cell's `.to` stayed on the CPU, and the live model has since moved in place. Its source must too."""
    models = [model for model in moves.moved_in_place if module_move.losses(evidence, model)]
    whole = placement.of_every_cell(evidence)
    for call, statement in dict(catch_up.earlier_code(evidence)).items() if models else ():
        if not isinstance(call, ast.Call) or tree.method_name(call) != "to" or _keeps_parameters(whole, call):
            continue
        is_declared = evidence.program.has_run(call) and any(_declared_ties(whole, call))  # see `in_source`
        if is_declared or placement.destination(whole, call) != "xla":
            continue
        counts = partial(_may_be_older, whole, call, statement)
        for model in (model for model in models if _may_move(whole, call, model)):
            if losses := module_move.losses(
                evidence, model, counts, partial(_is_tied_again, whole, call, model)
            ):
                yield _finding(Editor(whole), call, losses, None, evidence.program.has_run(call))
                break


@on_stop()
@on_source(after="optimizer-before-move")
def taken_before_the_move(evidence: Evidence) -> Findings:
    """For a move that is not watched. What the source shows to hold the parameters may be gone, or an optimizer."""
    if not (evidence.program.mentions("parameters|weight|(?i:optim)") and placement.uses_xla(evidence)):
        return
    seen = placement.as_far_as_fixes_reach(evidence)
    for call in seen.program.methods("to"):
        if _keeps_parameters(seen, call) or placement.destination(seen, call) != "xla":
            continue
        holder = next(parameter_holders.before(seen, call), None)
        if holder and (evidence.namespace is None or history.has_run(evidence, call)):
            edit = Editor(placement.of_every_cell(evidence))
            yield _finding(edit, call, [f"what `{tree.brief(holder)}` holds"], None, True)


@on_reach(lambda program: program.cell.tree.body[:1] if program.mentions("torch") else [])
def about_to_use_old_parameters(evidence: Evidence, statement: ast.stmt) -> Findings:
    """A plain cell has made the move, so no edit of it helps this kernel."""
    for use, model in left_behind.used_by_cell(evidence):
        cause = (
            f"`{use.id}` holds parameters that `{tree.brief(model)}` had before a plain cell moved it to XLA."
        )
        new, variable, fix = left_behind.taken_again(evidence, use), evidence.variable(use), None
        if variable and new is not MISSING:
            (edit := Editor(evidence)).require(left_behind.is_same_model(evidence, model))
            fix = edit.fix(f"Give `{use.id}` the new ones.", live=partial(variable.set, new))
        else:
            cause += " Make the model again, and move it under `%%port_tpu`."
        yield replace(evidence.finding(use, "This holds the old parameters", cause, fix), halts=True)


def _keeps_parameters(evidence: Evidence, call: ast.Call) -> bool:
    """Also for the `.to` that is left to set the dtype, as in `move_in_place(model, device).to(device, dtype)`."""
    model = tree.receiver(call)
    return pasting.is_pasted(call) or (
        isinstance(model, ast.Call) and placement.is_pasted_move(evidence.program, model)
    )


def _may_move(evidence: Evidence, call: ast.Call, model: Any) -> bool:
    """Whether an earlier `.to` may have been called on a live model, or on a part of it."""
    named = filter(objects.is_module, map(evidence.value, (tree.receiver(call), moves.target_of(call))))
    values = effects.values_of(evidence, tree.receiver(call))
    moved = [*named] or [value.live for value in values if value.kind == "module"]
    return any(
        not objects.is_module(one) or not {*one.modules()}.isdisjoint(model.modules()) for one in moved
    )


def _may_be_older(evidence: Evidence, call: ast.Call, statement: ast.stmt, name: str) -> bool:
    """Whether a variable may hold something from before a move, which a statement makes or calls a function for."""
    order = evidence.program.order
    last = order(call) if tree.contains(statement, call) else (order(statement)[0], tree.span(statement)[1])
    return any(order(binding) < last for binding in evidence.program.every_binding(name, statement))


def _finding(edit: Editor, call: ast.Call, losses: list[str], live: Any, has_run: bool = False) -> Finding:
    if has_run:  # no move before it was watched either
        module_move.keep_through_round_trip(
            edit, call, next(iter(edit.program.values(tree.receiver(call))), None)
        )
    else:
        module_move.keep_parameters(edit, call)
    is_tie = losses[0].startswith("the tie")
    title = "Tied weights come apart" if is_tie else "The move leaves the old parameters in use"
    cause = f"`{tree.brief(call)}` makes a new parameter for each layer, and leaves behind {' and '.join(losses)}."
    return edit.evidence.finding(call, title, cause, edit.fix("Move the parameters in place.", live=live))


def _is_tied_again(evidence: Evidence, call: ast.Call, module: Any, names: list[str]) -> bool:
    """Whether one of the next statements ties just these weights, itself or in a method of the moved model."""
    block, statement = tree.block_of(tree.statement_of(call)), tree.statement_of(call)
    models = [tree.text(node) for node in (tree.receiver(call), moves.target_of(call)) if node]
    for following in block[block.index(statement) + 1 :][:3]:
        if any(_ties(following, model, names) for model in models):
            return True
        called = following.value if isinstance(following, ast.Expr) else None
        if (
            isinstance(called, ast.Call)
            and tree.method_name(called)
            and tree.text(tree.receiver(called)) in models
        ):
            if methods := flow.callees(evidence.program, called):
                return all(
                    any(_ties(line, tree.self_name(line), names) for line in method.body)
                    for method in methods
                )
            if tree.method_name(called) == "tie_weights":
                return module_move.is_declared(module, names)
    return False


def _ties(statement: ast.stmt, model: str, names: list[str]) -> bool:
    return set(_dotted(statement).split(" = ")) == {f"{model}.{name}" for name in names}


def _dotted(statement: ast.stmt) -> str:
    return re.sub(r"\[(\d+)\]", r".\1", tree.text(statement))


def _declared_ties(evidence: Evidence, call: ast.Call) -> Iterator[list[str]]:
    """`self.head.weight = self.embedding.weight` in the `__init__` of the model's class, or the like above the move."""
    program, model = placement.of_every_cell(evidence).program, tree.receiver(call)
    methods = (item for owner in flow.classes_of(evidence.program, model)[:1] for item in owner.body)
    own = [
        (tree.self_name(s), s)
        for m in methods
        if isinstance(m, ast.FunctionDef) and m.name == "__init__"
        for s in m.body
    ]
    made = program.values(model)
    above = history.statements_between(evidence, made[0], call) if len(made) == 1 else []
    for owner, statement in (*own, *((re.escape(tree.text(model)), s) for s in above)):
        if tie := re.fullmatch(rf"{owner}\.([\w.]+\.weight) = {owner}\.([\w.]+\.weight)", _dotted(statement)):
            yield [tie[2], tie[1]]


def _differ(model: Any, ties: list[list[str]]) -> bool:
    values = [[objects.copy_to(model.get_parameter(name)) for name in names] for names in ties]
    return any(not first.equal(other) for first, *others in values for other in others)


def _tie(model: Any, ties: list[list[str]], evidence: Evidence) -> None:
    optimizers = objects.optimizers(evidence.variables).values()
    for first, *others in ties:
        for name in others:
            dropped = model.get_parameter(name)
            layer, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(layer), attribute, model.get_parameter(first))
            for optimizer in optimizers:
                optimizer.state.pop(dropped, None)
                for group in optimizer.param_groups:
                    group["params"] = [held for held in group["params"] if held is not dropped]
