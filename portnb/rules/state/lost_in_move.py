"""Tied weights come apart when a model moves to XLA, and whatever holds its parameters is left behind.

The move makes a new parameter for each layer. Two layers that shared one now train two. Hooks, attributes and a
subclass stay on the old tensors, and so does a list that is kept for clipping or for a moving average. A loss that was
begun before the move sends its gradient there. Nothing raises. A lazy layer, such as `nn.LazyLinear`, is left with an
empty weight, and fails at its first call.

    -model = LanguageModel().to(device)
    +model = move_in_place(LanguageModel(), device)

That function is pasted above it. It keeps each parameter the object that it was.

The fix is safe: it is what the same code does on a GPU. Two parameters in one memory, as after
`nn.Parameter(weight.t())`, cannot move together, so the cell stops before the move. It stops before the
backward pass if the source shows a tie that a lambda or a library has broken.

If a plain cell has already made the move, the live objects are mended too:

- Weights are tied again, if the source or a model of transformers shows the tie. That waits for a click if they have
  since been trained apart, or if the source leaves the tie in doubt. While they are still alike, the cell stops.
- A variable with the old parameters is assigned again, if its line only takes them from the model and their values
  are unchanged. Otherwise a cell that reads it stops.
- A parameter's hook, attribute, class or `id` cannot be had back. If the source shows that one is lost, the cell stops
  before its backward pass.
"""

from __future__ import annotations

import ast
from dataclasses import replace
from functools import partial
from typing import Any

from portnb.facts import (
    broken_ties,
    dropped,
    effects,
    history,
    left_behind,
    parameter_holders,
    parted,
    placement,
    training,
)
from portnb.facts.answer import every
from portnb.facts.evidence import MISSING
from portnb.fixes import added, catch_up, module_move
from portnb.live import holders, moves, objects
from portnb.model import Finding
from portnb.rules import Editor, Evidence, Findings, on_error, on_move, on_reach, on_source, on_stop
from portnb.rules.state import _ties
from portnb.source import pasting, tree
from portnb.source.program import Program

MESSAGES = (r"not equal to in_features from self\.weight: 0\b",)
SOURCES = ("https://github.com/Lightning-AI/pytorch-lightning/issues/2705",)
_REPLACED = "The move has replaced the parameters"
_APART = "Tied weights come apart"


def _start(program: Program) -> list[ast.stmt]:
    return program.cell.tree.body[:1] if program.mentions("torch") else []


def _backward_passes(program: Program) -> list[ast.Call]:
    return [call for call in training.backward_passes(program) if not pasting.is_pasted(call)]


@on_move(after="optimizer-before-move")
def about_to_lose(evidence: Evidence, call: ast.Call, module: Any) -> Findings:
    if not module_move.replaced(evidence, call, module):
        return
    if apart := _parted(evidence, call, module):
        yield apart
    if apart and apart.halts:
        return
    if losses := module_move.losses(
        evidence, module, restored=partial(_ties.is_made_again, evidence, call, module)
    ):
        live = partial(moves.in_place, module, placement.destination(evidence, call))
        yield _finding(Editor(evidence), call, losses, live)


@on_reach(lambda program: [c for c in program.nodes(ast.Call) if placement.is_pasted_move(program, c)])
def about_to_move_in_place(evidence: Evidence, call: ast.Call) -> Findings:
    """That keeps all but a shared memory, which the source of a model that is not yet made does not show."""
    module, device = evidence.value(call.args[0]), placement.device_argument(evidence.program, call)
    if objects.is_module(module) and device and placement.is_xla(evidence, device):
        yield from filter(None, [_parted(evidence, call, module)])


@on_reach(lambda program: _backward_passes(program) if program.mentions(dropped.HINTS) else [])
def was_dropped(evidence: Evidence, backward: ast.Call) -> Findings:
    """By a move that was not watched. The old parameters are gone, and what they had is gone with them."""
    models = objects.modules(evidence.variables_in_reach()).values()
    if not any(dropped.is_possible(evidence, model) for model in models):
        return
    written = replace(evidence, program=evidence.program.original)  # no fix undoes a move that has been made
    whole = placement.of_every_cell(written)
    for call in whole.program.methods("to"):
        if _keeps_parameters(whole, call) or not placement.device_argument(whole.program, call):
            continue
        moved = [m for m in models if objects.devices_of(m) == {"xla"} and _may_move(whole, call, m)]
        if moved and (lost := next(dropped.by_move(written, call, moved), None)):
            cause = (
                f"`{tree.brief(call)}` has made new parameters, and they lack {lost}. Make the model again, "
                "and move it under `%%port_tpu`, in a statement of its own."
            )
            yield replace(evidence.finding(backward, _REPLACED, cause), halts=True)
            return


@on_error(f"{MESSAGES[0]}|weight should have at least three dimensions")
def lazy_layer_was_emptied(evidence: Evidence) -> Findings:
    """By a move that was not watched."""
    for layer in evidence.layers():
        weight = objects.parameter_of(layer, "weight")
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
    return replace(evidence.finding(call, _APART, cause), halts=True)


@on_source(after="optimizer-before-move")
def in_source(evidence: Evidence) -> Findings:
    """The ties that a class shows, for a move that will not be watched or that an earlier cell has made."""
    for call in evidence.program.methods("to"):
        if not (evidence.program.has_run(call) or evidence.namespace is None):
            continue
        ties = [
            names
            for names in _ties.declared(evidence, call)
            if not _ties.is_made_again(evidence, call, None, names)
        ]
        if not ties or placement.destination(evidence, call) != "xla":
            continue
        model = evidence.value(moves.target_of(call) or tree.receiver(call))
        if not objects.is_module(model) or module_move.ties(model):  # else see `tie_has_come_apart`
            losses = [f"the tie between `{one}` and `{other}`" for one, other in ties[:2]]
            yield _finding(Editor(evidence), call, losses, None, evidence.program.has_run(call))


@on_reach(_start)
def tie_has_come_apart(evidence: Evidence, statement: ast.stmt) -> Findings:
    """In a plain cell's move. Two that are alike and stay apart would train wrongly, so that stops the cell."""
    whole, ties = placement.of_every_cell(evidence), broken_ties.found(evidence)
    layers = [slot.layer for tie in ties for slot in (tie.kept, tie.follower)]
    earlier = _earlier_moves(evidence) if ties else ()
    if calls := [call for call in earlier if any(_may_move(whole, call, layer) for layer in layers)]:
        edit = Editor(whole)
        edit.require(every(broken_ties.can_restore(evidence, tie) for tie in ties))
        for call in (call for call in calls if not _keeps_parameters(whole, call)):
            module_move.keep_through_round_trip(edit, call, _made(edit, call))
        losses = [f"the tie between `{tie.kept.shown}` and `{tie.follower.shown}`" for tie in ties[:2]]
        cause = f"A move to XLA in a plain cell made a new parameter for each layer, and lost {' and '.join(losses)}."
        fix = edit.fix(
            "Tie them again, and move the parameters in place.", live=partial(_tie, ties, evidence)
        )
        yield replace(evidence.finding(calls[0], _APART, cause, fix), halts=any(t.is_alike() for t in ties))


@on_reach(_backward_passes)
def about_to_train_apart(evidence: Evidence, backward: ast.Call) -> Findings:
    """After a move that portnb can neither watch nor rewrite, as in a lambda or a library."""
    if tie := next((tie for tie in broken_ties.found(evidence) if tie.is_alike()), None):
        cause = (
            f"A move to XLA has made two weights of `{tie.kept.shown}` and `{tie.follower.shown}`. "
            "Move the model with `model.to(device)` in a statement of its own, or tie them after the move."
        )
        yield replace(evidence.finding(backward, _APART, cause), halts=True)


@on_stop()
@on_source(after="optimizer-before-move")
def held_before_the_move(evidence: Evidence) -> Findings:
    """An earlier cell's `.to` stayed on the CPU, and the live model has since moved in place. Its source must too."""
    models = [model for model in moves.moved_in_place if module_move.losses(evidence, model, bool)]
    whole = placement.of_every_cell(evidence)
    for call, statement in _earlier_moves(evidence).items() if models else ():
        if _keeps_parameters(whole, call) or (
            evidence.program.has_run(call) and any(_ties.declared(whole, call))
        ):
            continue  # see `in_source`
        counts = partial(_may_be_older, whole, call, statement)
        for model in (model for model in models if _may_move(whole, call, model)):
            if losses := module_move.losses(
                evidence, model, counts, partial(_ties.is_made_again, whole, call, model)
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


@on_reach(_start)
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


def _earlier_moves(evidence: Evidence) -> dict[ast.Call, ast.stmt]:
    """Each move to XLA that an earlier cell may have run, with the statement that led to it."""
    whole = placement.of_every_cell(evidence)
    calls = ((n, top) for n, top in catch_up.earlier_code(evidence) if isinstance(n, ast.Call))
    return {
        call: statement
        for call, statement in calls
        if not pasting.is_pasted(call)
        if placement.is_pasted_move(whole.program, call) or placement.destination(whole, call) == "xla"
    }


def _made(edit: Editor, move: ast.Call) -> ast.expr | None:
    return next(iter(edit.program.values(tree.receiver(move))), None)


def _keeps_parameters(evidence: Evidence, call: ast.Call) -> bool:
    """Also for the `.to` that is left to set the dtype, as in `move_in_place(model, device).to(device, dtype)`."""
    calls = (node for node in (call, _subject(call)) if isinstance(node, ast.Call))
    return pasting.is_pasted(call) or any(placement.is_pasted_move(evidence.program, node) for node in calls)


def _subject(move: ast.Call) -> ast.expr:
    return tree.receiver(move) if tree.method_name(move) else move.args[0]


def _may_move(evidence: Evidence, call: ast.Call, model: Any) -> bool:
    """Whether an earlier `.to` may have been called on a live model, or on a part of it."""
    named = filter(objects.is_module, map(evidence.value, (_subject(call), moves.target_of(call))))
    values = effects.values_of(evidence, _subject(call))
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
        module_move.keep_through_round_trip(edit, call, _made(edit, call))
    else:
        module_move.keep_parameters(edit, call)
    is_tie = losses[0].startswith("the tie")
    title = _APART if is_tie else "The move leaves the old parameters in use"
    cause = f"`{tree.brief(call)}` makes a new parameter for each layer, and leaves behind {' and '.join(losses)}."
    return edit.evidence.finding(call, title, cause, edit.fix("Move the parameters in place.", live=live))


def _tie(ties: list[broken_ties.Tie], evidence: Evidence) -> None:
    optimizers = objects.optimizers(evidence.variables).values()
    for kept, follower, _ in ties:
        if (old := follower.weight) is kept.weight:
            continue
        setattr(follower.layer, follower.name, kept.weight)
        for optimizer in optimizers:
            optimizer.state.pop(old, None)
            has_both = any(held is kept.weight for held in objects.tensors_in(optimizer))
            for group in optimizer.param_groups:
                rest = (held for held in group["params"] if not (has_both and held is old))
                group["params"] = [kept.weight if held is old else held for held in rest]
