"""The optimizer would train nothing, because the model moves after the optimizer is built.

Between the CPU and XLA, `model.to(device)` makes new parameters. An optimizer from before keeps the old ones,
which never get a gradient. Nothing raises. The same happens when a helper takes the model to the CPU and back.

    +model.to(device)
     optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    -model.to(device)

Where the two lines cannot change places, an optimizer that is still unused is built again, or the model gets
a `.to(device)` where it is made, after which the later move does nothing. Only for a model that has worked in
between does the move become `move_model(model, device, optimizer)`, a short function that is pasted above it
and hands the optimizer the new parameters with all that it has learned.

The fix is safe: it is what the same code does on a GPU.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import partial
from typing import Any

from portnb.facts import placement, training
from portnb.fixes import early_move, module_move
from portnb.fixes.device_variable import DeviceEditor
from portnb.fixes.editor import Live
from portnb.live import moves, objects, orphans
from portnb.model import Undo
from portnb.rules import Editor, Evidence, Findings, on_move, on_source
from portnb.rules.state import _reordering
from portnb.source import flow, layout, scopes, tree
from portnb.source.program import Program
from portnb.targets import xla

SOURCES = ("https://github.com/pytorch/xla/issues/1623",)
_TITLE = "The optimizer would train nothing"
_EARLY = "Move the model before the optimizer is built."


def _cause(call: ast.Call, names: list[str]) -> str:
    holds = "holds" if len(names) == 1 else "hold"
    optimizers = " and ".join(f"`{name}`" for name in names)
    return f"`{tree.brief(call)}` makes new parameters, and {optimizers} still {holds} the old ones."


@on_source()
def built_first(evidence: Evidence) -> Findings:
    program = evidence.program
    for call in program.methods("to"):
        built = list(_built_before(evidence, call))
        if not built or not module_move.can_rewrite(call) or placement.destination(evidence, call) != "xla":
            continue
        names = [tree.text(target) for target, _ in built]
        first = min((statement for _, statement in built), key=program.order)
        statement, model = tree.statement_of(call), evidence.value(tree.receiver(call))
        live: Live | None = None
        if _reordering.can_go_above(statement, first):
            edit, summary = Editor(evidence), _EARLY
            edit.before(first, layout.dedented(statement))
            edit.remove(statement)
        elif lowered := _reordering.can_go_below(statement, [built_by for _, built_by in built]):
            edit, summary = Editor(evidence), "Build the optimizer after the model has moved."
            edit.after(statement, "\n".join(map(layout.dedented, lowered)))
            for other in lowered:
                edit.remove(other)
        elif not program.has_run(call) and all(
            training.can_build_again(evidence, by, call) for _, by in built
        ):
            edit, summary = Editor(evidence), "Build the optimizer again after the move."
            again = (layout.dedented(built_by) for _, built_by in built)
            edit.after(statement, "\n".join(["# the move made new parameters", *again]))
        elif early := _idle_model(evidence, call, first):
            edit, summary = _move_early(evidence, early), _EARLY
            if program.has_run(early) and not program.has_run(call):
                live = partial(_move_now, model, evidence)
        else:
            edit, summary = (
                module_move.rewrite(evidence, call, model, names),
                "Move the optimizer with the model.",
            )
        optimizers = [evidence.value(target) for target, _ in built]
        repairs = (
            program.has_run(call) and objects.is_module(model) and all(map(objects.is_optimizer, optimizers))
        )
        live = partial(_reconnect, optimizers, model) if repairs else live
        yield evidence.finding(call, _TITLE, _cause(call, names), edit.fix(summary, live=live))


def _idle_model(evidence: Evidence, move: ast.Call, build: ast.stmt) -> ast.expr | None:
    """The live model in its optimizer's statement, if it could as well have moved there."""
    model = evidence.value(tree.receiver(move))
    if not objects.is_module(model) or not module_move.is_plain(model):
        return None
    mention = next(
        n for n in ast.walk(build) if isinstance(n, ast.expr) and tree.same(n, tree.receiver(move))
    )
    return mention if _reordering.is_idle_until(placement.of_every_cell(evidence), mention, move) else None


def _move_early(evidence: Evidence, model: ast.expr) -> Editor:
    edit = DeviceEditor(evidence, alone=True)
    early_move.move_before(edit, model)
    return edit


def _move_now(model: Any, evidence: Evidence) -> Undo | None:
    return moves.move_module(model, xla.device(), evidence.variables)


def _reconnect(optimizers: list[Any], model: Any) -> None:
    for optimizer in optimizers:
        orphans.follow(optimizer, model)
    model.zero_grad()  # no optimizer has been clearing them


def _parameters_by_root(program: Program) -> dict[str, list[ast.Call]]:
    """The calls of `parameters()`, under each name in what they are called on."""
    if "parameters" not in program.cache:
        found: dict[str, list[ast.Call]] = program.cache.setdefault("parameters", {})
        for use in program.methods("parameters", "named_parameters"):
            for name in tree.names_read(tree.receiver(use)):
                found.setdefault(name, []).append(use)
    return program.cache["parameters"]


def _built_before(evidence: Evidence, move: ast.Call) -> Iterator[tuple[ast.expr, ast.stmt]]:
    """The optimizers that were given this model's parameters while it was still on the CPU."""
    program, model = evidence.program, tree.receiver(move)
    if not isinstance(model, (ast.Name, ast.Attribute)):
        return
    for use in _parameters_by_root(program).get(getattr(tree.root_name(model), "id", ""), ()):
        owner = tree.receiver(use)
        build = next((a for a in tree.ancestors(use) if training.builds_optimizer(program, a)), None)
        target = moves.target_of(build) if build else None
        if not target or not any(tree.same(part, model) for part in ast.walk(owner)):
            continue
        if tree.function_of(use) is not tree.function_of(move) or program.order(use) > program.order(move):
            continue
        if isinstance(model, ast.Name) and program.bindings(model.id, use) != program.bindings(
            model.id, move
        ):
            continue
        if isinstance(target, ast.Name) and target not in program.bindings(target.id, move):
            continue
        if not _was_moved(evidence, model, use) and not _is_rebuilt(target, move):
            yield target, tree.statement_of(use)


def _was_moved(evidence: Evidence, model: ast.expr, at: ast.AST) -> bool:
    program = evidence.program
    values = program.values(next(n for n in ast.walk(tree.receiver(at)) if tree.same(n, model)))
    made = [value for value in values if program.order(value) < program.order(at)]
    if not made or any(
        program.called(n) == "" and tree.method_name(n) in ("to", "cuda") for v in made for n in ast.walk(v)
    ):
        return True  # where it comes from is not known, the live check decides
    if any("move_model" in tree.text(value) or "device" in tree.text(value) for value in made):
        return True
    moved = [c for c in program.methods("to") if tree.same(tree.receiver(c), model)]
    moved += [
        c
        for c in program.nodes(ast.Call)
        if placement.is_pasted_move(c) and c.args and tree.same(c.args[0], model)
    ]
    return any(program.order(made[0]) < program.order(call) < program.order(at) for call in moved)


def _is_rebuilt(target: ast.expr, move: ast.Call) -> bool:
    """Whether the next thing that happens to the optimizer's name is a new optimizer."""
    later = (
        n
        for n in tree.walk(tree.scope_of(move))
        if type(n) is type(target) and tree.span(n) > tree.span(move)
    )
    uses = [node for node in later if tree.same(node, target)]
    return any(scopes.assigned(node) is not None for node in uses)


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
    if not module_move.changes_device(evidence, call, module) or not module_move.can_rewrite(call):
        return
    if placement.destination(evidence, call) == "cpu" and not _may_step_after(evidence, call):
        return  # training is over
    held = moves.holders(module, evidence.variables)
    if not any(map(objects.is_optimizer, held.values())):
        return
    roots = {path: path.partition(".")[0].partition("[")[0] for path in held}
    if all(_is_rebuilt(ast.Name(root), call) for root in roots.values()):
        return
    in_sight = all(
        scopes.local_bindings(root, call) if tree.function_of(call) else root in (evidence.namespace or ())
        for root in roots.values()
    )
    arrives = placement.destination(evidence, call) == "xla" and module_move.is_plain(module)
    summary = "Move the optimizer with the model."
    if arrives and (early := _reordering.idle_since(placement.of_every_cell(evidence), module, held)):
        edit, summary = _move_early(evidence, early), _EARLY
    elif in_sight:
        edit = module_move.rewrite(evidence, call, module, list(held))
    else:
        edit = module_move.rewrite(
            evidence, call, module, [f"*optimizers_of({tree.text(tree.receiver(call))})"]
        )
        edit.recipe("placement.optimizers_of", call)
    live = module_move.redirect(module, tree.method_name(call), list(held.values()))
    yield evidence.finding(call, _TITLE, _cause(call, list(held)), edit.fix(summary, live=live))
