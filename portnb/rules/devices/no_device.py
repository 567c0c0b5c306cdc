"""A model is trained, and the notebook never says on which device.

Then it is the CPU, and the TPU stays idle.

    -model = Net()
    +device = torch_xla.device()
    +model = Net().to(device)
     optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
     for rows, labels in loader:
    +    rows, labels = rows.to(device), labels.to(device)
         loss = criterion(model(rows), labels)

The model moves after it has been initialised and before its optimizer is built. One from an earlier cell
keeps what it and its optimizer have learned. Batches move where they meet the model, in validation too, so the
data stays where it was prepared. Data that is the same in every turn of a loop is copied once, above it.

A target network moves with the one that it copies. A layer's own flag, as in `if self.cuda: mask = mask.cuda()`,
chooses no device for the model, and neither does an earlier fix that moved another model.

Training stays on the CPU if the code says so (`"cpu"`, `model.cpu()`, a name such as `cpu_model`), if
something beside it is already on a device, and if it uses sparse tensors, `.double()` or TorchScript.

The fix is safe: results change only by the device's own rounding and random numbers.
"""

from __future__ import annotations

import ast
from dataclasses import replace
from functools import partial
from typing import Any

from portnb.facts import placement, training
from portnb.fixes import early_move, module_move
from portnb.fixes.device_variable import DeviceEditor
from portnb.live import moves, objects
from portnb.model import Undo
from portnb.rules import MISSING, Editor, Evidence, Findings, on_reach, on_source
from portnb.rules.devices import _batches
from portnb.rules.devices._following import FollowingEditor
from portnb.rules.devices._unplaced import Unplaced, twins, unplaced
from portnb.source import flow, layout, tree
from portnb.source.program import Program
from portnb.targets import xla

_WHY_AGAIN = "  # this makes new parameters, which need a new optimizer"


class _Progress:
    moved = False  # this rule has moved a model in the running cell


@on_source(phase="placement", after="vendor-call")
def training_without_device(evidence: Evidence) -> Findings:
    found = unplaced(evidence)
    if not found:
        return
    program = evidence.program
    evidence.observations.of(_Progress).moved = True
    late = [item for item in found if _can_move_late(evidence, item)]
    late = late if any(_was_used_on_cpu(evidence, item) for item in late) else []  # they move together
    places = [
        _start_of_training(program, i) if i in late else early_move.built(program, i.model) or i.model
        for i in found
    ]
    statements = _batches.after_a_move(program, places)
    edit, earlier = DeviceEditor(evidence, [*places, *filter(tree.function_of, statements)]), []
    for first in dict.fromkeys(_start_of_training(program, item) for item in late):
        _move_with_optimizers(evidence, edit, [i for i in late if _start_of_training(program, i) is first])
    for item in found:
        if item not in late:
            early_move.move_before(edit, item.model)
            earlier += [item.model] if tree.cell_of(item.model).key != program.cell.key else []
    followers = [] if late else twins(evidence, found)
    for twin in followers:
        edit.append(made := program.values(twin)[0], f".to({edit.device(made)})")
        earlier += [twin] if tree.cell_of(made).key != program.cell.key else []
    if evidence.namespace is None:
        _batches.move_by_source(edit, statements, [*(item.model for item in found), *followers])
    live = partial(_move_live, evidence, earlier) if earlier and evidence.namespace is not None else None
    models = " and ".join(dict.fromkeys(f"`{tree.brief(item.model)}`" for item in found))
    cause = f"Nothing names a device for {models}, so `{tree.brief(found[0].step)}` would train on the CPU."
    fix = edit.fix("Move the model to the XLA device.", live=live)
    yield evidence.finding(found[0].step, "The TPU would stay idle", cause, fix)


def _since_optimizer(evidence: Evidence, item: Unplaced) -> list[ast.AST]:
    """What earlier cells have run since they built the optimizer."""
    program, everything = evidence.program, placement.of_every_cell(evidence).program
    since = program.order(tree.top_statement(item.optimizer))
    ran = [s for s in everything.statements if program.has_run(s) and program.order(s) > since]
    return list(flow.runs(everything, [s for s in ran if not isinstance(s, tree.SCOPES)]))


def _can_move_late(evidence: Evidence, item: Unplaced) -> bool:
    """Not if one function steps for an earlier cell too. Then both must run on the device."""
    named = isinstance(item.model, ast.Name) and moves.target_of(item.optimizer) is not None
    return (
        named and evidence.program.has_run(item.model) and item.step not in _since_optimizer(evidence, item)
    )


def _was_used_on_cpu(evidence: Evidence, item: Unplaced) -> bool:
    """Whether earlier cells, since the optimizer was built, used the model in ways that count on the CPU."""
    program = placement.of_every_cell(evidence).program
    ran = [n for n in _since_optimizer(evidence, item) if isinstance(tree.parent(n), ast.Module)]
    return not early_move.is_idle(program, item.model, [s for s in ran if not isinstance(s, tree.SCOPES)])


def _start_of_training(program: Program, item: Unplaced) -> ast.stmt:
    """The statement of this cell that steps, or the one that starts the forward pass of that step."""
    body = [s for s in program.cell.tree.body if not isinstance(s, tree.SCOPES)]
    step = next(s for s in body if item.step in flow.runs(program, [s]))
    if step is not tree.statement_of(item.step):
        return step
    return next((s for s in body[: body.index(step)] if tree.text(item.model) in tree.names_read(s)), step)


def _move_with_optimizers(evidence: Evidence, edit: Editor, items: list[Unplaced]) -> None:
    program, first = edit.program, _start_of_training(edit.program, items[0])
    lines: list[str] = []
    again: dict[ast.stmt, None] = {}
    for item in items:
        name, device = tree.text(item.model), edit.device(first)
        alike = program.calls(program.called(item.optimizer))
        holders = {item.optimizer, *(call for call in alike if name in tree.names_read(call))}
        builds = sorted(map(tree.statement_of, holders), key=program.order)
        if all(training.can_build_again(evidence, build, first) for build in builds):
            lines.append(f"{name}.to({device})" + _WHY_AGAIN * (not again))
            again |= dict.fromkeys(builds)
        else:
            optimizers = sorted({tree.text(target) for call in holders if (target := moves.target_of(call))})
            mover = module_move.mover(edit, evidence, first, evidence.value(item.model))
            lines.append(f"{name} = {mover}({name}, {device}, {', '.join(optimizers)})")
    edit.before(first, "\n".join([*lines, *map(layout.dedented, again)]))


def _move_live(evidence: Evidence, models: list[ast.expr]) -> Undo:
    """A model that a function built or was given is found through the optimizers that hold its parameters."""
    values = [replace(evidence, ran=True).value(model) for model in models]
    if any(value is MISSING for value in values):
        read = {name.id for name in evidence.program.nodes(ast.Name)}
        variables = {name: value for name, value in evidence.variables.items() if name in read}
        trained = {id(p) for o in objects.optimizers(variables).values() for p in objects.tensors_in(o)}
        owned = tuple(f".{model.attr}" for model in models if isinstance(model, ast.Attribute))
        held = objects.modules(variables).items()
        values += [m for path, m in held if path.endswith(owned) or trained & set(map(id, m.parameters()))]
    modules = [value for value in values if objects.is_module(value)]
    return moves.together([moves.move_module(module, xla.device(), evidence.variables) for module in modules])


@on_reach(_batches.step_statements)
def batch_on_host(evidence: Evidence, statement: ast.AST) -> Findings:
    if not evidence.observations.of(_Progress).moved or not isinstance(statement, ast.stmt):
        return
    if given := _batches.on_host(evidence, statement):
        edit = FollowingEditor(evidence)
        copies = _batches.Mover(edit, partial(_batches.is_host_tensor, evidence)).move(statement, given)
        cause = f"The model is on the XLA device now, and `{tree.brief(given[0])}` is on the CPU."
        live = partial(_copy_live, evidence.namespace or {}, copies) if copies else None
        fix = edit.fix("Move the batch to the device.", live=live)
        yield evidence.finding(statement, "The batch must follow the model", cause, fix)


def _copy_live(namespace: dict[str, Any], copies: dict[str, str]) -> None:
    """The loop has started, so the lines that were put above it will not run."""
    namespace.update({copy: namespace[name].to(xla.device()) for name, copy in copies.items()})
