"""The optimizer would train nothing, because the model moves after the optimizer is built.

Between the CPU and XLA, `model.to(device)` makes new parameters. An optimizer from before keeps the old ones,
which never get a gradient. Nothing raises. The same happens when a helper takes the model to the CPU and back.

    -model = Net()
    +model = Net().to(device)
     optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
     model.to(device)

The later move then does nothing. If the model has worked on the CPU in between, or moves in another function,
the move becomes `move_in_place(model, device)`. That function is pasted above it. It keeps each parameter the
object that it was, and brings along what its optimizers have learned.

The fix is safe: it is what the same code does on a GPU.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import partial
from typing import Any

from portnb.facts import history, parameter_holders, placement, sharing, training
from portnb.fixes import module_move
from portnb.fixes.device_variable import DeviceEditor
from portnb.fixes.editor import Live
from portnb.live import moves, objects, orphans
from portnb.rules import Editor, Evidence, Findings, on_move, on_source
from portnb.source import flow, tree
from portnb.source.program import Program

SOURCES = ("https://github.com/pytorch/xla/issues/1623",)
_TITLE = "The optimizer would train nothing"
_IN_PLACE = "Move the model in a way that its optimizer follows."


def _cause(call: ast.Call, names: list[str]) -> str:
    holds = "holds" if len(names) == 1 else "hold"
    optimizers = " and ".join(f"`{name}`" for name in names)
    return f"`{tree.brief(call)}` makes new parameters, and {optimizers} still {holds} the old ones."


@on_source()
def built_first(evidence: Evidence) -> Findings:
    program = evidence.program
    for call in program.methods("to"):
        built = dict(_built_before(evidence, call))
        if not built or placement.destination(evidence, call) != "xla":
            continue
        first, model = min(built.values(), key=program.order), evidence.value(tree.receiver(call))
        edit = DeviceEditor(evidence, alone=True)
        live: Live | None = None
        between = history.statements_between(evidence, first, call)
        statement = tree.statement_of(call)
        is_certain = tree.contains(
            tree.parent(statement) or statement, first
        ) or statement is tree.top_statement(call)
        # A view that was taken below a move which has run would make an earlier move only an offer.
        is_viewed = program.has_run(call) and sharing.has_views(evidence, model).is_yes
        early = is_certain and not is_viewed and not module_move.uses_on_cpu(evidence, first, between)
        if early and not (planned := module_move.plan(evidence, first)).in_place:
            module_move.move(edit, planned)
            if objects.is_module(model) and tree.cell_of(planned.at).key != program.cell.key:
                live = partial(moves.in_place, model, "xla")  # in this cell, the move has yet to run
        else:
            module_move.keep_through_round_trip(edit, call, first)
            early = False
        if program.has_run(call):
            live = _after_the_fact([evidence.value(target) for target in built], model)
        fix = edit.fix("Move the model before the optimizer is built." if early else _IN_PLACE, live=live)
        yield evidence.finding(call, _TITLE, _cause(call, list(map(tree.text, built))), fix)


def _after_the_fact(optimizers: list[Any], model: Any) -> Live | None:
    """An earlier cell has made the move. Only the optimizers can still be handed the new parameters."""
    if not objects.is_module(model) or not all(map(objects.is_optimizer, optimizers)):
        return None
    return partial(_reconnect, optimizers, model)


def _reconnect(optimizers: list[Any], model: Any) -> None:
    held = {parameter for optimizer in optimizers for parameter in objects.tensors_in(optimizer)}
    for optimizer in optimizers:
        orphans.follow(optimizer, model)
    for parameter in {p for optimizer in optimizers for p in objects.tensors_in(optimizer)} - held:
        parameter.grad = None  # no optimizer has been clearing it


def _parameters_by_root(program: Program) -> dict[str, list[ast.Call]]:
    """The calls of `parameters()`, under each name in what they are called on."""
    if "parameters" not in program.cache:
        found: dict[str, list[ast.Call]] = program.cache.setdefault("parameters", {})
        for use in program.methods("parameters", "named_parameters"):
            for name in tree.names_read(tree.receiver(use)):
                found.setdefault(name, []).append(use)
    return program.cache["parameters"]


def _built_before(evidence: Evidence, move: ast.Call) -> Iterator[tuple[ast.expr, ast.expr]]:
    """The optimizers that got this model's parameters on the CPU, each with its mention of the model."""
    program, own = evidence.program, tree.receiver(move)
    for model in (own, *program.values(own)):  # also under its other name, after `net = model`
        if isinstance(model, (ast.Name, ast.Attribute)) and program.means_the_same(model, move):
            yield from _built_from(evidence, model, move)


def _built_from(evidence: Evidence, model: ast.expr, move: ast.Call) -> Iterator[tuple[ast.expr, ast.expr]]:
    program = evidence.program
    for use in _parameters_by_root(program).get(getattr(tree.root_name(model), "id", ""), ()):
        mention: Any = next((part for part in ast.walk(tree.receiver(use)) if tree.same(part, model)), None)
        build = next((a for a in tree.ancestors(use) if training.builds_optimizer(program, a)), None)
        target = moves.target_of(build) if build else None
        if not target or not mention:
            continue
        if tree.function_of(use) is not tree.function_of(move) or program.order(use) > program.order(move):
            continue
        if isinstance(model, ast.Name) and program.bindings(model.id, use) != program.bindings(
            model.id, move
        ):
            continue
        if isinstance(target, ast.Name) and target not in program.bindings(target.id, move):
            continue
        if _was_on_cpu(evidence, mention) and not parameter_holders.is_replaced(evidence, target, move):
            yield target, mention


def _was_on_cpu(evidence: Evidence, model: ast.expr) -> bool:
    """By the source, since the live model may have moved since. Where that leaves doubt, the move is watched."""
    made = evidence.program.values(model)
    is_plain = bool(made) and not any("device" in tree.text(value) for value in made)
    return is_plain and placement.on_device(Evidence(evidence.program), model).value is False


def _may_step_after(evidence: Evidence, move: ast.Call) -> bool:
    """Whether, in any running frame, an optimizer's step lies ahead or comes round again."""
    program, steps = evidence.program, set(training.optimizer_steps(evidence))
    for site in evidence.stack:
        scope = tree.scope_of(site.statement)
        later = [
            n
            for n in tree.walk(scope)
            if isinstance(n, ast.Call) and tree.span(n) > tree.span(site.statement)
        ]
        if steps & set(flow.runs(program, [*tree.loops_around(site.statement), *later])):
            return True
    return False


@on_move()
def moving_under_an_optimizer(evidence: Evidence, call: ast.Call, module: Any) -> Findings:
    goal, own = placement.destination(evidence, call), set(module_move.replaced(evidence, call, module))
    if not own or (goal == "cpu" and not _may_step_after(evidence, call)):
        return  # or training is over
    optimizers = objects.optimizers(evidence.variables).items()
    held = [path for path, optimizer in optimizers if own.intersection(objects.tensors_in(optimizer))]
    names = (ast.Name(path.partition(".")[0].partition("[")[0]) for path in held)
    if not all(parameter_holders.is_replaced(evidence, name, call) for name in names):
        edit = Editor(evidence)
        module_move.keep_parameters(edit, call)
        fix = edit.fix(
            _IN_PLACE, live=partial(moves.in_place, module, goal)
        )  # the call that has begun then does nothing
        yield evidence.finding(call, _TITLE, _cause(call, held), fix)
