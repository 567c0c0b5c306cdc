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

Training stays on the CPU if the code says so (`"cpu"`, `model.cpu()`, a name such as `cpu_model`), if
something beside it is already on a device, and if it uses sparse tensors, `.double()` or TorchScript.

The fix is safe: results change only by the device's own rounding and random numbers.
"""

from __future__ import annotations

import ast
from dataclasses import replace
from functools import partial
from typing import Any

from portnb.live import moves, objects
from portnb.model import Undo
from portnb.rules import MISSING, Editor, Evidence, Findings, on_reach, on_source, training
from portnb.rules.device_variable import DeviceEditor, device_variable
from portnb.rules.devices import _batches
from portnb.rules.devices._unplaced import Unplaced, unplaced
from portnb.source import flow, layout, tree
from portnb.source.program import Program
from portnb.targets import xla

_MOVED = "a model without a device was moved"


@on_source(rank=-4)  # after the rules that turn a GPU into XLA
def training_without_device(evidence: Evidence) -> Findings:
    found = unplaced(evidence)
    if not found:
        return
    program = evidence.program
    evidence.memory[_MOVED] = True
    everything = Program(program.cells, program.helper, evidence.namespace, whole=True)
    late = [item for item in found if _moves_in_this_cell(evidence, everything, item)]
    places = [
        _start_of_training(program, i) if i in late else _built(program, i.model) or i.model for i in found
    ]
    statements = _batches.after_a_move(program, places)
    variable = device_variable(evidence, [*places, *filter(tree.function_of, statements)])
    edit, earlier = DeviceEditor(evidence, variable), []
    for item in found:
        if item in late:
            _move_with_optimizers(evidence, edit, item)
        else:
            _move_before_optimizer(edit, item.model)
            earlier += [item.model] if tree.cell_of(item.model).key != program.cell.key else []
    if evidence.namespace is None:
        _batches.move_by_source(edit, statements, [item.model for item in found])
    live = partial(_move_live, evidence, earlier) if earlier and evidence.namespace is not None else None
    models = " and ".join(dict.fromkeys(f"`{tree.brief(item.model)}`" for item in found))
    cause = f"Nothing names a device for {models}, so `{tree.brief(found[0].step)}` would train on the CPU."
    fix = edit.safe("Move the model to the XLA device.", live=edit.with_variable(live))
    yield evidence.finding(found[0].step, "The TPU would stay idle", cause, fix)


def _move_before_optimizer(edit: Editor, model: ast.expr) -> None:
    if built := _built(edit.program, model):
        edit.append(built, f".to({edit.device(built)})")
    else:
        edit.before(model, f"{tree.text(model)}.to({edit.device(model)})")


def _built(program: Program, model: ast.expr) -> ast.Call | None:
    """The call that makes a model, if nothing uses it between there and this mention."""
    statement = tree.statement_of(model)
    values = program.values(model)
    if len(values) == 1 and isinstance(built := values[0], ast.Call) and moves.target_of(built):
        source, block = tree.statement_of(built), tree.block_of(statement)
        between = block[block.index(source) + 1 : block.index(statement)] if source in block else None
        if between is not None and not any(tree.text(model) in tree.text(other) for other in between):
            return built
    return None


def _moves_in_this_cell(evidence: Evidence, everything: Program, item: Unplaced) -> bool:
    """Whether earlier cells, since the optimizer was built, used the model in ways that count on the CPU."""
    program, model = evidence.program, item.model
    if not (program.has_run(model) and isinstance(model, ast.Name) and moves.target_of(item.optimizer)):
        return False
    since = program.order(tree.top_statement(item.optimizer))
    ran = [s for s in everything.statements if program.has_run(s) and program.order(s) > since]
    used = list(flow.runs(everything, [s for s in ran if not isinstance(s, tree.SCOPES)]))
    if item.step in used:  # one function serves both cells, so both must run on the device
        return False
    return any(isinstance(node, ast.Name) and node.id == model.id for node in used)


def _start_of_training(program: Program, item: Unplaced) -> ast.stmt:
    """The statement of this cell that steps, or the one that starts the forward pass of that step."""
    body = [s for s in program.cell.tree.body if not isinstance(s, tree.SCOPES)]
    step = next(s for s in body if item.step in flow.runs(program, [s]))
    if step is not tree.statement_of(item.step):
        return step
    return next((s for s in body[: body.index(step)] if tree.text(item.model) in tree.names_read(s)), step)


def _move_with_optimizers(evidence: Evidence, edit: Editor, item: Unplaced) -> None:
    program, name = edit.program, tree.text(item.model)
    first = _start_of_training(program, item)
    holders = {
        item.optimizer,
        *(c for c in program.calls(program.called(item.optimizer)) if name in tree.names_read(c)),
    }
    builds = sorted(map(tree.statement_of, holders), key=program.order)
    if all(training.can_build_again(evidence, build, first) for build in builds):
        moved = f"{name}.to({edit.device(first)})  # this makes new parameters, which need a new optimizer"
        edit.before(first, "\n".join([moved, *map(layout.dedented, builds)]))
        return
    optimizers = sorted({tree.text(target) for call in holders if (target := moves.target_of(call))})
    mover = edit.recipe("placement.move_model", first)
    edit.before(first, f"{name} = {mover}({name}, {edit.device(first)}, {', '.join(optimizers)})")


def _move_live(evidence: Evidence, models: list[ast.expr]) -> Undo:
    """A model that a function built or was given is found through the optimizers that hold its parameters."""
    values = [replace(evidence, ran=True).value(model) for model in models]
    if any(value is MISSING for value in values):
        read = {name.id for name in evidence.program.nodes(ast.Name)}
        variables = {name: value for name, value in evidence.variables.items() if name in read}
        trained = {id(p) for o in objects.optimizers(variables).values() for p in objects.tensors_in(o)}
        values += [m for m in objects.modules(variables).values() if trained & set(map(id, m.parameters()))]
    modules = [value for value in values if objects.is_module(value)]
    return moves.together([moves.move_module(module, xla.device(), evidence.variables) for module in modules])


@on_reach(_batches.step_statements)
def batch_on_host(evidence: Evidence, statement: ast.AST) -> Findings:
    if not evidence.memory.get(_MOVED) or not isinstance(statement, ast.stmt):
        return
    given: list[ast.expr] = []
    for call in (node for node in tree.walk(statement) if isinstance(node, ast.Call)):
        parts = [*call.args, *(word.value for word in call.keywords if word.arg)]
        callee = evidence.value(call.func)
        is_model = objects.is_module(callee) and "xla" in objects.devices_of(callee)
        if is_model or (_batches.is_loss(call) and any(_is_on_xla(evidence, part) for part in parts)):
            given += [part for part in parts if _is_host_tensor(evidence, part)]
    if given:
        edit = Editor(evidence)
        copies = _batches.Mover(edit, partial(_is_host_tensor, evidence)).move(statement, given)
        cause = f"The model is on the XLA device now, and `{tree.brief(given[0])}` is on the CPU."
        live = partial(_copy_live, evidence.namespace or {}, copies) if copies else None
        fix = edit.safe("Move the batch to the device.", live=live)
        yield evidence.finding(statement, "The batch must follow the model", cause, fix)


def _copy_live(namespace: dict[str, Any], copies: dict[str, str]) -> None:
    """The loop has started, so the lines that were put above it will not run."""
    namespace.update({copy: namespace[name].to(xla.device()) for name, copy in copies.items()})


_KEEPS_A_TENSOR = (
    "view",
    "reshape",
    "flatten",
    "float",
    "long",
    "squeeze",
    "unsqueeze",
    "permute",
    "transpose",
)


def _is_host_tensor(evidence: Evidence, node: ast.expr) -> bool:
    while (value := evidence.value(node)) is MISSING:
        if isinstance(node, ast.Subscript):
            node = node.value
        elif tree.method_name(node) in _KEEPS_A_TENSOR:
            node = tree.receiver(node)
        else:
            return False
    learns = objects.is_tensor(value) and value.requires_grad  # it must move where it is made
    return objects.is_tensor(value) and value.device.type == "cpu" and value.ndim > 0 and not learns


def _is_on_xla(evidence: Evidence, node: ast.expr) -> bool:
    names = (part for part in ast.walk(node) if isinstance(part, (ast.Name, ast.Attribute)))
    return any("xla" in objects.devices_of(evidence.value(name)) for name in names)
