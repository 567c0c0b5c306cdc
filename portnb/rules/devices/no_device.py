"""A model is trained, and the notebook never says on which device.

Then it is the CPU, and the TPU stays idle.

    -model = Net()
    +device = torch_xla.device()
    +model = Net().to(device)
     optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
     for rows, labels in loader:
    +    rows, labels = rows.to(device), labels.to(device)
         loss = criterion(model(rows), labels)

The model moves after it has been initialised, and before anything takes its parameters. One that has worked on
the CPU since its optimizer was built moves by a pasted `move_in_place`, and keeps what both have learned. So does
one whose maker's caller tries or initialises it first, and one whose optimizer is built in a way that only the
run shows, as in a comprehension. Batches move where they meet the model, in validation too, so the data stays
where it was prepared.

A target network moves with the one that it copies. A layer's own flag, as in `if self.cuda: mask = mask.cuda()`,
chooses no device for the model, and neither does an earlier fix that moved another model.

Training stays on the CPU if the code says so (`"cpu"`, `model.cpu()`, a name such as `cpu_model`), if
something beside it is already on a device, and if it uses sparse tensors, `.double()` or TorchScript.

The fix is safe: results change only by the device's own rounding and random numbers. If a NumPy array or another
tensor shares the weights' memory, and a move would part them, training stays on the CPU and the move is offered. Your
own `.cpu()` counts too, since it copied nothing until then.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from portnb.facts import history, parted, placement, sharing, training
from portnb.facts.answer import no
from portnb.facts.values import GRADIENTS
from portnb.fixes import added, module_move
from portnb.fixes.device_variable import DeviceEditor
from portnb.fixes.following import FollowingEditor
from portnb.live import moves, objects
from portnb.model import Finding
from portnb.rules import MISSING, Evidence, Findings, on_reach, on_source
from portnb.rules.devices import _batches
from portnb.rules.devices._unplaced import (
    Unplaced,
    is_needed_on_cpu,
    steps_without_device,
    trained_on_cpu,
    twins,
    unplaced,
)
from portnb.source import flow, pasting, tree
from portnb.source.program import Program


class _Progress:
    moved = False  # this rule has moved a model in the running cell
    waits = False  # or has only offered to


@on_source(phase="placement", after="vendor-call")
def training_without_device(evidence: Evidence) -> Findings:
    found = unplaced(evidence)
    if not found:
        return
    program = evidence.program
    late = [item for item in found if _can_move_late(evidence, item)]
    late = late if any(_was_used_on_cpu(evidence, item) for item in late) else []  # they move together
    planned = [
        module_move.Move(item.model, _start_of_training(program, item), in_place=True) for item in late
    ]
    planned += [module_move.plan(evidence, item.model) for item in found if item not in late]
    for twin in [] if late else twins(evidence, found):
        planned.append(module_move.Move(twin, program.values(twin)[0]))  # type: ignore[arg-type]
    places, movers = [move.at for move in planned], [move.model for move in planned]
    statements = _batches.after_a_move(program, places)
    edit = DeviceEditor(evidence, [*places, *filter(tree.function_of, statements)])
    for move in planned:
        module_move.move(edit, move)
    if evidence.namespace is None:
        _batches.move_by_source(edit, statements, movers)
        for model in (model for model in movers if is_needed_on_cpu(evidence, model)):
            edit.require(no(f"a caller works with `{tree.brief(model)}` on the CPU"))
    earlier = [move.model for move in planned if tree.cell_of(move.at).key != program.cell.key]
    modules = _live_modules(evidence, earlier) if evidence.namespace is not None else []
    yield _finding(edit, [item.model for item in found], found[0].step, modules)


@on_reach(_batches.step_statements)
def model_on_host(evidence: Evidence, statement: ast.stmt) -> Findings:
    """Where the source does not show whose parameters an optimizer gets, the live objects do."""
    program, models = evidence.program, list(trained_on_cpu(evidence, statement))
    if (
        not (models and (steps := steps_without_device(evidence)))
        or evidence.observations.of(_Progress).waits
    ):
        return
    loops = tree.loops_around(statement)
    planned = [
        module_move.Move(
            m, [statement, *(s for s in loops if module_move.is_same_above(program, m, s))][-1], True
        )
        for m in {tree.text(model): model for model in models}.values()
    ]
    edit = DeviceEditor(evidence, [move.at for move in planned])
    for move in planned:
        module_move.move(edit, move)
    weights = objects.tensors_in(list(map(evidence.value, models)))
    if program.calls(training.GRAD) or any(weight._post_accumulate_grad_hooks for weight in weights):
        for name in sharing.computed_from(evidence, weights):
            edit.require(no(f"`{name}` was computed before the move, so its gradient would arrive apart"))
    yield _finding(edit, models, steps[0], list(map(evidence.value, models)))


def _finding(edit: DeviceEditor, models: list[ast.expr], step: ast.Call, modules: list[Any]) -> Finding:
    """`modules` are live, and their move in the source will not run."""
    evidence = edit.evidence
    for tensor in _read_on_host(evidence, models):
        edit.require(sharing.can_copy(evidence, tensor))
    edit.require(~sharing.has_views(evidence, *modules))
    for module in modules:
        parted.note(evidence, module)
    live = (lambda: moves.together([moves.in_place(m, "xla") for m in modules])) if modules else None
    names = " and ".join(dict.fromkeys(f"`{tree.brief(model)}`" for model in models))
    cause = f"Nothing names a device for {names}, so `{tree.brief(step)}` would train on the CPU."
    fix = edit.fix("Move the model to the XLA device.", live=live)
    progress = evidence.observations.of(_Progress)
    progress.moved, progress.waits = True, bool(fix.risk)
    return evidence.finding(step, "The TPU would stay idle", cause, fix)


def _read_on_host(evidence: Evidence, models: list[ast.expr]) -> Iterator[ast.expr]:
    """The weights and gradients that `.numpy()` or `.cpu()` is called on. On the device that will take a copy."""
    for tensor in map(tree.receiver, evidence.program.methods("numpy", "cpu")):
        if not (evidence.program.has_run(tensor) or pasting.is_pasted(tensor)):
            is_gradient = GRADIENTS in sharing.memory(evidence, tensor)
            if is_gradient or any(sharing.may_share(evidence, tensor, model).value for model in models):
                yield tensor


def _since_optimizer(evidence: Evidence, item: Unplaced) -> list[ast.stmt]:
    """What earlier cells have run since they built the optimizer."""
    start, end = tree.top_statement(item.optimizer), evidence.program.cell.tree.body[0]
    return [s for s in history.statements_between(evidence, start, end) if not isinstance(s, tree.SCOPES)]


def _can_move_late(evidence: Evidence, item: Unplaced) -> bool:
    """Not if one function steps for an earlier cell too. Then both must run on the device."""
    if not isinstance(item.model, ast.Name) or not evidence.is_past(item.model):
        return False
    return item.step not in flow.runs(
        placement.of_every_cell(evidence).program, _since_optimizer(evidence, item)
    )


def _was_used_on_cpu(evidence: Evidence, item: Unplaced) -> bool:
    return bool(module_move.uses_on_cpu(evidence, item.model, _since_optimizer(evidence, item)))


def _start_of_training(program: Program, item: Unplaced) -> ast.stmt:
    """The statement of this cell that steps, or the one that starts the forward pass of that step."""
    body = [s for s in program.cell.tree.body if not isinstance(s, tree.SCOPES)]
    step = next(s for s in body if item.step in flow.runs(program, [s]))
    if step is not tree.statement_of(item.step):
        return step
    return next((s for s in body[: body.index(step)] if tree.text(item.model) in tree.names_read(s)), step)


def _live_modules(evidence: Evidence, models: list[ast.expr]) -> list[Any]:
    """A model that a function built or was given is found through the optimizers that hold its parameters."""
    values = [replace(evidence, ran=True).value(model) for model in models]
    if any(value is MISSING for value in values):
        variables = evidence.variables_in_reach()
        trained = {id(p) for o in objects.optimizers(variables).values() for p in objects.tensors_in(o)}
        owned = tuple(f".{model.attr}" for model in models if isinstance(model, ast.Attribute))
        held = objects.modules(variables).items()
        found = [m for path, m in held if path.endswith(owned) or trained & set(map(id, m.parameters()))]
        classes = filter(None, map(tree.class_of_self, models))
        selves = {id(instance) for owner in classes for instance in evidence.instances(owner)}
        for model in found:  # `self` may be only a part of it
            values += [part for part in model.modules() if id(part) in selves] or [model]
    return [value for value in values if objects.is_module(value)]


@on_reach(_batches.step_statements)
def batch_on_host(evidence: Evidence, statement: ast.AST) -> Findings:
    has_moved = evidence.observations.of(_Progress).moved or added.device_variable(evidence.program)
    if not has_moved or not isinstance(statement, ast.stmt):
        return
    if given := _batches.on_host(evidence, statement):
        edit = FollowingEditor(evidence)
        _batches.Mover(edit, partial(_batches.is_host_tensor, evidence)).move(statement, given)
        cause = f"The model is on the XLA device now, and `{tree.brief(given[0])}` is on the CPU."
        fix = edit.fix("Move the batch to the device.")
        yield evidence.finding(statement, "The batch must follow the model", cause, fix)
