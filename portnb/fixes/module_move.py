"""Moves a module so that all that holds its parameters follows. On XLA, `module.to(device)` makes new ones.

A module moves where it is made. If it is needed on the CPU first, it moves after that: by `.to` if that loses
nothing, and else by the pasted `move_in_place`.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from portnb.facts import dataflow, effects, history, library, placement, sharing
from portnb.facts import values as known
from portnb.facts.answer import Answer, every, no
from portnb.facts.evidence import Evidence
from portnb.fixes.editor import Editor
from portnb.live import holders, moves, objects
from portnb.source import flow, tree
from portnb.source.program import Program

_RECIPE = "placement.move_in_place"
_BOOKKEEPING = re.compile("_dynamo_|_is_hf_initialized")  # attributes whose loss changes no result
_TAKES_A_VIEW = re.compile(r"\.(data\b|detach\(|state_dict\()")


@dataclass(frozen=True)
class Move:
    model: ast.expr
    at: ast.Call | ast.stmt  # the call that makes it, or the statement above which it moves
    in_place: bool = False


def plan(evidence: Evidence, model: ast.expr) -> Move:
    """How to have a module on the device by the time of this mention."""
    program, live = evidence.program, evidence.value(model)
    values, is_variable = program.values(model), isinstance(model, ast.Name)
    has_one_source = len(values) == 1 and not (is_variable and len(_bindings(program, model)) > 1)
    made = values[0] if has_one_source and isinstance(values[0], ast.Call) else None
    before = history.statements_between(evidence, made, model)
    on_cpu = uses_on_cpu(evidence, model, before)
    is_module = objects.is_module(live)
    if made and not on_cpu and tree.function_of(made) is tree.function_of(model):
        is_held = is_module and not sharing.is_temporary(evidence, made) and losses(evidence, live)
        if not is_held and not (is_module and _own_losses(live)):
            return Move(model, made)
    count = before.index(on_cpu[-1]) + 1 if on_cpu else 0
    assignments = history.assignments_in(before[:count])
    shares = {s: sharing.may_share(evidence, s.value, model).value for s in assignments}
    holding = [s for s in shares if shares[s]]
    in_doubt = [s for s in shares if shares[s] is None and tree.names_read(model) & tree.names_read(s)]
    users = (
        s for s in before[count:] if is_same_above(program, model, s) and tree.text(model) in tree.text(s)
    )
    to_come = [s for s in (*holding, *in_doubt) if not (is_module and evidence.program.has_run(s))]
    in_place = bool(to_come or (is_module and losses(evidence, live)))
    return Move(model, next(users, tree.statement_of(model)), in_place)


def _bindings(program: Program, model: ast.expr) -> list[ast.AST]:
    return [
        b for node in ast.walk(model) if isinstance(node, ast.Name) for b in program.bindings(node.id, node)
    ]


def is_same_above(program: Program, model: ast.expr, statement: ast.stmt) -> bool:
    """Whether a mention would stand for the same module just above an earlier statement, or one around it."""
    names, start, here = tree.names_read(model), program.order(statement), program.order(model)
    stores = (n for n in tree.walk(tree.scope_of(model)) if isinstance(getattr(n, "ctx", None), ast.Store))
    own = [n for n in stores if getattr(n, "id", "") in names or tree.same(n, model)]
    bindings = (*_bindings(program, model), *own)
    if any(tree.function_of(b) not in (None, tree.function_of(model)) for b in bindings):
        later = (s for s in tree.walk(tree.scope_of(model)) if isinstance(s, ast.stmt))
        between = [s for s in (*program.statements, *later) if start <= program.order(s) < here]
        if not set(bindings).isdisjoint(
            flow.runs(program, [s for s in between if not isinstance(s, tree.SCOPES)])
        ):
            return False
    return not any(start <= program.order(b) < here or tree.contains(statement, b) for b in bindings)


def move(edit: Editor, planned: Move) -> None:
    name, at, device = tree.text(planned.model), planned.at, edit.device(planned.at)
    if isinstance(at, ast.Call):
        edit.append(at, f".to({device})")
    elif planned.in_place:
        edit.before(at, f"{edit.recipe(_RECIPE, at)}({name}, {device})")
    else:
        edit.before(at, f"{name}.to({device})")
    edit.require(every(_leaves_no_view(edit.evidence, planned)))


def _leaves_no_view(evidence: Evidence, planned: Move) -> Iterator[Answer]:
    """Of whichever module the mention stands for: one that is live, or one that is still to be taken."""
    whole = placement.of_every_cell(evidence)
    for value in (evidence.value(planned.model), *(v.live for v in effects.values_of(whole, planned.model))):
        is_moved = objects.is_module(value) or objects.is_tensor(value)
        yield ~sharing.has_views(evidence, value if is_moved else None)
    above = history.leading_to(whole, planned.at) if isinstance(planned.at, ast.stmt) else []
    for statement in history.assignments_in(above):
        is_view = _TAKES_A_VIEW.search(tree.text(statement))
        if is_view and sharing.may_share(whole, statement.value, planned.model).value:
            yield no(f"`{tree.brief(statement)}` shares its memory, and would no longer follow it")


def keep_parameters(edit: Editor, call: ast.Call) -> None:
    """Turn the user's `model.to(device)` or `model.cpu()` into `move_in_place(model, device)`."""
    given, model = placement.device_argument(edit.program, call), tree.receiver(call)
    start, end = tree.span(call)
    is_like = objects.is_tensor(edit.evidence.value(given))  # `.to(x)`
    closing = ", " + (tree.text(given) if given else '"cpu"') + ".device" * is_like + ")"
    recipe = edit.recipe(
        "placement.to_keeping_parameters" if _may_be_data(edit.evidence, model) else _RECIPE, call
    )
    if is_like or len(call.args) + sum(word.arg != "non_blocking" for word in call.keywords) > 1:
        edit.wrap(model, f"{recipe}(", closing)  # the call still sets the dtype
    else:
        edit.splice(call, start, tree.span(model)[0], f"{recipe}(")
        edit.splice(call, tree.span(model)[1], end, closing)


def keep_through_round_trip(edit: Editor, call: ast.Call, since: ast.AST | None) -> None:
    """The same for a move to the device, and for each move of that model to the CPU that has led up to it."""
    for statement in history.statements_between(edit.evidence, since, call):
        for away in tree.walk(statement):
            is_own = tree.method_name(away) and tree.same(tree.receiver(away), tree.receiver(call))
            if is_own and isinstance(away, ast.Call) and placement.destination(edit.evidence, away) == "cpu":
                keep_parameters(edit, away)
    keep_parameters(edit, call)


def _may_be_data(evidence: Evidence, node: ast.expr) -> bool:
    """Whether the same code may also move a tensor, which must be copied. A later cell can pass anything."""
    bindings = evidence.program.bindings(node.id, node) if isinstance(node, ast.Name) else []
    return any(isinstance(binding, ast.arg) for binding in bindings) or any(
        value.kind == "tensor" for value in effects.values_of(evidence, node)
    )


def replaced(evidence: Evidence, call: ast.Call, module: Any) -> list[Any]:
    """The parameters of which a move makes new ones. They may be only those of a new head."""
    goal = placement.destination(evidence, call)
    return [parameter for parameter in module.parameters() if {goal, parameter.device.type} == {"cpu", "xla"}]


def uses_on_cpu(evidence: Evidence, model: ast.expr, statements: Iterable[ast.stmt]) -> list[ast.stmt]:
    """Those that run, change or export a module, or that have already made CPU tensors from it.

    The others only hand it on, so they do the same with a module that is on the device.
    """
    whole = placement.of_every_cell(evidence)
    own, found = sharing.memory(whole, model), []
    parameters = set(map(id, objects.tensors_in(evidence.value(model))))
    for statement in statements:
        done = effects.of(whole, statement)
        touching = [effect for effect in done.all if known.overlap(effect.memory, own)]
        if not touching and tree.text(model) not in tree.names_read(statement):
            continue
        names = tree.names_read(statement) | tree.names_written(statement)
        values = [evidence.variables.get(name) for name in names if evidence.program.has_run(statement)]
        tensors = (t for value in values for t in (*holders.held(value), *objects.tensors_in(value)))
        if (
            any(_works_with(effect) for effect in (*touching, *done.of_kind("unknown", "output")))
            or any(needs_the_cpu(whole.program, node) for node in flow.runs(whole.program, [statement]))
            or not parameters.issuperset(map(id, tensors))
        ):
            found.append(statement)
    return found


def needs_the_cpu(program: Program, node: ast.AST) -> bool:
    return tree.method_name(node) == "numpy" or bool(library.NEED_THE_CPU.match(program.called(node)))


def _works_with(effect: effects.Effect) -> bool:
    if effect.kind == "read":
        return isinstance(effect.node, ast.Call)  # of a layer
    return tree.last_name(effect.node) not in (*sharing.ON_ANY_DEVICE, "print")


def losses(
    evidence: Evidence,
    module: Any,
    counts: Callable[[str], bool] | None = None,
    restored: Callable[[list[str]], bool] = lambda names: False,
) -> list[str]:
    """What `.to` would lose, apart from the optimizers that the variables hold, each as a phrase.

    `counts` picks among the variables, for a move that has been made.
    `restored` says of a tie whether it is made again after the move.
    """
    parameters, at = list(module.parameters()), evidence.stack[-1].node if evidence.stack else None
    names = filter(counts, sharing.holders(evidence, parameters))
    held = [f"what `{name}` holds" for name in names if not _is_loop_variable(evidence, name, at)]
    graphs = filter(counts, sharing.computed_from(evidence, parameters))
    held += [f"what `{name}` was computed from" for name in graphs]
    own, inside = set(map(id, parameters)), set(map(id, module.modules()))
    outside = (layer for layer in evidence.layers() if id(layer) not in inside)
    sharers = [layer for layer in outside if own.intersection(map(id, layer._parameters.values()))]
    shared = [f"what a `{type(layer).__name__}` outside it holds" for layer in sharers[:1]]
    optimizers = moves.optimizers_at_moves if counts else holders.every_optimizer()
    users = {id(o): type(o).__name__ for o in optimizers if own.intersection(map(id, objects.tensors_in(o)))}
    in_sight = {id(value) for _, value in objects.survey(evidence.variables)} if users else set()
    shared += [f"what an optimizer, `{users[key]}`, holds" for key in users.keys() - in_sight][:1]
    return _own_losses(module, restored) + shared + held[:2]


def _is_loop_variable(evidence: Evidence, name: str, at: ast.AST | None) -> bool:
    """As `p` is after `for p in model.parameters()`, if only that loop reads it."""
    bindings = list(evidence.program.every_binding(name, at or evidence.program.cell.tree))
    loops = [tree.statement_of(binding) for binding in bindings]
    if not all(isinstance(loop, ast.For) for loop in loops) or not objects.is_tensor(
        evidence.variables[name]
    ):
        return False
    uses = (use for binding in bindings for use in dataflow.uses(evidence.program, binding))
    return bool(loops) and all(any(tree.contains(loop, use) for loop in loops) for use in uses)


def _own_losses(module: Any, restored: Callable[[list[str]], bool] = lambda names: False) -> list[str]:
    lost = [names for names in ties(module) if not restored(names)]
    named = dict(module.named_parameters())
    hooked = [name for name, p in named.items() if p._backward_hooks or p._post_accumulate_grad_hooks]
    marked = [name for name, p in named.items() if not all(map(_BOOKKEEPING.match, vars(p)))]
    plain = objects.lookup("torch.nn.Parameter")
    special = [name for name, p in named.items() if plain in type(p).__mro__[1:]]  # as a lazy layer's are
    listed = holders.refers_to(module, named.values())
    return [
        *(f"the tie between `{names[0]}` and `{names[1]}`" for names in lost[:2]),
        *(f"the gradient hook on `{name}`" for name in hooked[:1]),
        *(f"the attributes of `{name}`" for name in marked[:1]),
        *(f"the class of `{name}`, `{type(named[name]).__name__}`" for name in special[:1]),
        *["what the model itself holds outside its layers"] * listed,
    ]


def is_declared(module: Any, names: list[str]) -> bool:
    """Whether a tie is among those that a transformers model lists, and so one that its `tie_weights` restores."""
    listed = getattr(module, "all_tied_weights_keys", getattr(module, "_tied_weights_keys", None))
    return len(set(names).difference(listed or ())) < 2


def ties(module: Any) -> list[list[str]]:
    """The names of each parameter that a module holds in more than one layer."""
    slots: dict[int, dict[tuple[int, str], str]] = {}
    for prefix, layer in module.named_modules():
        for name, parameter in layer._parameters.items():
            if parameter is not None:
                slots.setdefault(id(parameter), {})[id(layer), name] = f"{prefix}.{name}".lstrip(".")
    return [list(names.values()) for names in slots.values() if len(names) > 1]
