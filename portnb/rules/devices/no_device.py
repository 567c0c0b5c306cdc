"""A model is trained, and the notebook never says on which device.

Then it is the CPU, and the TPU stays idle.

    -model = Net()
    +model = Net().to(device)
     optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
     for rows, labels in loader:
    +    rows, labels = rows.to(device), labels.to(device)
         loss = criterion(model(rows), labels)

The model moves after it has been initialised and before its optimizer is built. One from an earlier cell
keeps what it and its optimizer have learned. Batches move where they enter the step, so the data stays where
it was prepared.

Training stays on the CPU if the code says so (`"cpu"`, `model.cpu()`, a name such as `cpu_model`), if
something beside it is already on a device, and if it uses sparse tensors, `.double()` or TorchScript.

The fix is safe: results change only by the device's own rounding and random numbers.
"""

from __future__ import annotations

import ast
from dataclasses import replace
from functools import partial

from portnb.live import moves, objects
from portnb.model import Undo
from portnb.rules import MISSING, Editor, Evidence, Findings, on_reach, on_source
from portnb.rules.devices import _batches
from portnb.rules.devices._unplaced import Unplaced, unplaced
from portnb.source import flow, tree
from portnb.source.program import Program
from portnb.targets import xla

_MOVED = "a model without a device was moved"


@on_source(rank=-4)  # after the rules that turn a GPU into XLA
def training_without_device(evidence: Evidence) -> Findings:
    found = unplaced(evidence)
    if not found:
        return
    program, edit = evidence.program, Editor(evidence)
    evidence.memory[_MOVED] = True
    everything = Program(program.cells, program.helper, evidence.namespace, whole=True)
    earlier = []
    for item in found:
        if _moves_in_this_cell(evidence, everything, item):
            _move_with_optimizers(edit, item)
        else:
            _move_before_optimizer(edit, item.model)
            earlier += [item.model] if tree.cell_of(item.model).key != program.cell.key else []
    if evidence.namespace is None:
        _move_batches_by_source(edit, found)
    live = partial(_move_live, evidence, earlier) if earlier and evidence.namespace is not None else None
    models = " and ".join(f"`{tree.brief(item.model)}`" for item in found)
    cause = f"Nothing names a device for {models}, so `{tree.brief(found[0].step)}` would train on the CPU."
    fix = edit.safe("Move the model to the XLA device.", live=live)
    yield evidence.finding(found[0].step, "The TPU would stay idle", cause, fix)


def _move_before_optimizer(edit: Editor, model: ast.expr) -> None:
    program, statement = edit.program, tree.statement_of(model)
    values = program.values(model)
    if len(values) == 1 and isinstance(built := values[0], ast.Call) and moves.target_of(built):
        source, block = tree.statement_of(built), tree.block_of(statement)
        between = block[block.index(source) + 1 : block.index(statement)] if source in block else None
        if between is not None and not any(tree.text(model) in tree.text(other) for other in between):
            edit.append(built, f".to({edit.device(built)})")
            return
    edit.before(model, f"{tree.text(model)}.to({edit.device(model)})")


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


def _move_with_optimizers(edit: Editor, item: Unplaced) -> None:
    program, name = edit.program, tree.text(item.model)
    body = [s for s in program.cell.tree.body if not isinstance(s, tree.SCOPES)]
    first = next(s for s in body if item.step in flow.runs(program, [s]))
    holders = {
        item.optimizer,
        *(c for c in program.calls(program.called(item.optimizer)) if name in tree.names_read(c)),
    }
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


def _move_batches_by_source(edit: Editor, found: list[Unplaced]) -> None:
    """Without live values, what the model and the loss are given is taken to be tensors."""
    program, names = edit.program, {tree.text(item.model).rpartition(".")[2] for item in found}
    first_move = min(program.order(item.model) for item in found)
    for statement in _batches.step_statements(program):
        if not tree.function_of(statement) and program.order(statement) < first_move:
            continue
        calls = [node for node in tree.walk(statement) if isinstance(node, ast.Call)]
        models = [call for call in calls if tree.text(call.func).rpartition(".")[2] in names]
        given = [part for call in models for part in call.args[:1]]
        given += [call.args[1] for call in calls if _batches.is_loss(call)]
        given = [part for part in given if part not in models and not isinstance(part, ast.Starred)]
        if given:
            _batches.move(edit, statement, given, lambda read, given=given: read in given)  # type: ignore[misc]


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
        _batches.move(edit, statement, given, partial(_is_host_tensor, evidence))
        cause = f"The model is on the XLA device now, and `{tree.brief(given[0])}` is on the CPU."
        fix = edit.safe("Move the batch as it enters the step.")
        yield evidence.finding(statement, "The batch must follow the model", cause, fix)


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
