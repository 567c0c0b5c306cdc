"""Finds the models that are trained without any device being named."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from portnb.facts import effects, history, placement, training
from portnb.fixes import module_move
from portnb.live import objects
from portnb.rules import MISSING, Evidence
from portnb.rules.devices import _batches, _placed
from portnb.source import flow, scopes, tree
from portnb.source.program import Program

_MEANT_FOR_HOST = re.compile(r"(^|[_.])(cpu|host)($|[_.\d])", re.IGNORECASE)


@dataclass(frozen=True)
class Unplaced:
    model: ast.expr  # `model`, where it must have moved: mostly in its optimizer's `model.parameters()`
    optimizer: ast.Call
    step: ast.Call


def steps_without_device(evidence: Evidence) -> list[ast.Call]:
    """The optimizer steps that this cell takes, if nothing in reach says where."""
    program, steps = evidence.program, training.optimizer_steps(evidence)
    if not steps or _placed.has_a_place(evidence):
        return []
    entered = [tree.function_of(site.statement) for site in evidence.stack]  # also as a library's callback
    running = set(flow.runs(program, [*_to_run(program), *(s for f in entered if f for s in f.body)]))
    steps = [step for step in steps if step in running and not placement.is_managed(program, step)]
    return [step for step in steps if not training.only_traces_rates(step)]


def trained_on_cpu(evidence: Evidence, statement: ast.stmt) -> Iterator[ast.expr]:
    """The live models that a block is about to call on the CPU, and whose parameters an optimizer holds."""
    program, block = evidence.program, tree.block_of(statement)
    ahead = block[block.index(statement) :] if tree.loops_around(statement) else [statement]
    for call in (node for part in ahead for node in tree.walk(part) if isinstance(node, ast.Call)):
        module = evidence.value(model := _batches.model_of(program, call))
        is_on_cpu = objects.is_module(module) and "cpu" in objects.devices_of(module)
        if is_on_cpu and (
            tree.contains(statement, call) or module_move.is_same_above(program, model, statement)
        ):
            optimizers = objects.optimizers(evidence.variables).values()
            held = {id(parameter) for optimizer in optimizers for parameter in objects.tensors_in(optimizer)}
            if not held.isdisjoint(map(id, module.parameters())) and _can_move(evidence, model):
                yield model


def unplaced(evidence: Evidence) -> list[Unplaced]:
    """The models that this cell trains, if nothing in reach says where."""
    program, steps = evidence.program, steps_without_device(evidence)
    found: dict[tuple[ast.AST, str], Unplaced] = {}
    for call in program.nodes(ast.Call) if steps else ():
        if _builds_optimizer(program, call) and not placement.is_managed(program, call):
            for model in _models(program, call):
                first = _first_needed(program, model)
                is_whole = not _is_still_built(program, model)
                if (
                    is_whole
                    and not (evidence.namespace is not None and is_needed_on_cpu(evidence, model))
                    and _can_move(evidence, model)
                    and (first is model or _is_beside(program, first, model))
                ):
                    found.setdefault(_identity(program, model), Unplaced(first, call, steps[0]))
    return list(found.values())


def twins(evidence: Evidence, found: list[Unplaced]) -> list[ast.expr]:
    """The networks that copy a trained one's weights and take part in its steps, as targets do."""
    program, made = evidence.program, list[ast.expr]()
    for call in program.methods("load_state_dict"):
        given, twin = tree.argument(call, 0), tree.receiver(call)
        source = tree.receiver(given) if given and tree.method_name(given) == "state_dict" else None
        item = next((item for item in found if source and tree.same(item.model, source)), None)
        values = program.values(twin)
        if item is None or len(values) != 1 or any(tree.same(other.model, twin) for other in found):
            continue
        steps = (node for s in _batches.step_statements(program) for node in tree.walk(s))
        called = any(
            isinstance(n, ast.Call) and tree.same(_batches.model_of(program, n), twin) for n in steps
        )
        beside = tree.cell_of(values[0]) is tree.cell_of(item.optimizer) and isinstance(values[0], ast.Call)
        if (
            called
            and beside
            and _can_move(evidence, twin)
            and not any(tree.same(twin, other) for other in made)
        ):
            made.append(twin)
    return made


def _builds_optimizer(program: Program, call: ast.Call) -> bool:
    """Also by a class that was passed in, as in `fit(model, kind=torch.optim.SGD)`."""
    if not (isinstance(call.func, ast.Name) and scopes.local_bindings(call.func.id, call)):
        return training.builds_optimizer(program, call)
    kinds = (program.qualified(origin) for origin in flow.origins(program, call.func))
    return any(re.fullmatch(r"torch\.optim\.[A-Z]\w+", kind) for kind in kinds)


def is_needed_on_cpu(evidence: Evidence, model: ast.expr) -> bool:
    """Whether a caller of the function around a mention tries, initialises or shows the model before any step.

    A move in that function would come too early. The model moves when it is about to be trained.
    """
    whole, calls = placement.of_every_cell(evidence), list[ast.Call]()
    steps = set(training.optimizer_steps(whole))

    def takes_no_step(statement: ast.stmt) -> bool:
        return steps.isdisjoint(flow.runs(whole.program, [statement]))

    for place in itertools.chain([model], calls):  # it grows
        function = tree.function_of(place)
        if function and takes_no_step(function):
            calls += [call for call in flow.callers(whole.program, function) if call not in calls]
    for call in calls:
        below = history.statements_after(evidence, call)
        before_step = list(itertools.takewhile(takes_no_step, below))
        given = [
            a for a in tree.arguments(call) if any(v.kind == "module" for v in effects.values_of(whole, a))
        ]
        if any(module_move.uses_on_cpu(evidence, part, before_step) for part in (call, *given)):
            return True
    return False


def _is_still_built(program: Program, model: ast.expr) -> bool:
    """`self`, in an `__init__` that goes on to make layers or tensors."""
    function = tree.function_of(model) if tree.is_self(model) else None
    calls = [node for node in tree.walk(function) if isinstance(node, ast.Call)] if function else []
    later = (call for call in calls if tree.span(call) > tree.span(model))
    return any(re.fullmatch(r"torch\.(?!optim|device).*(?<!Loss)", program.called(node)) for node in later)


def _first_needed(program: Program, model: ast.expr) -> ast.expr:
    """The model in a forward pass above this mention whose backward pass is below it. Else this mention."""
    here, found = program.order(model), [model]
    pending = [tree.receiver(call) for call in program.methods("backward") if program.order(call) > here]
    seen = set(pending)
    while pending:
        for node in ast.walk(pending.pop()):
            if isinstance(node, ast.Call):
                callee = tree.receiver(node) if tree.method_name(node) == "forward" else node.func
                if tree.same(callee, model) and tree.function_of(node) is tree.function_of(model):
                    found += [callee] if _identity(program, callee) == _identity(program, model) else []
            elif isinstance(node, ast.Name):
                fresh = [value for value in program.values(node) if value not in seen]
                seen.update(fresh)
                pending += fresh
    return min(found, key=program.order)


def _is_beside(program: Program, forward: ast.expr, model: ast.expr) -> bool:
    """A step that an earlier cell began on the CPU has to end there."""
    return tree.cell_of(forward) is tree.cell_of(model) and not program.has_run(forward)


def _identity(program: Program, model: ast.expr) -> tuple[ast.AST, str]:
    bindings = program.bindings(model.id, model) if isinstance(model, ast.Name) else []
    return bindings[0] if bindings else tree.scope_of(model), tree.text(model)


def _to_run(program: Program) -> list[ast.stmt]:
    statements = program.statements if program.whole else program.cell.tree.body
    return [statement for statement in statements if not isinstance(statement, tree.SCOPES)]


def _models(program: Program, optimizer: ast.Call) -> Iterator[ast.expr]:
    """The modules whose parameters an optimizer is given, directly or through lists and groups."""
    seen: set[ast.AST] = set()
    pending = list(filter(None, [tree.argument(optimizer, 0, "params")]))
    while pending:
        for node in ast.walk(pending.pop(0)):
            if tree.method_name(node) in ("parameters", "named_parameters"):
                yield from _whole_model(program, tree.receiver(node))
            elif isinstance(node, ast.Name) and not _is_owner(node):
                fresh = [value for value in program.values(node) if value not in seen]
                seen.update(fresh)
                pending += fresh


def _is_owner(node: ast.AST) -> bool:
    return isinstance(tree.parent(node), (ast.Attribute, ast.Subscript))


def _whole_model(program: Program, part: ast.expr) -> Iterator[ast.expr]:
    """`model` for `model.head`, and `self.model` for `self.model.head`."""
    root = tree.root_name(part)
    if root is None or any(isinstance(node, ast.Call) for node in ast.walk(part)):
        return
    owner, around = tree.enclosing(root, ast.ClassDef), tree.parent(root)
    is_module = owner is not None and any(tree.text(base).endswith("Module") for base in owner.bases)
    is_called = any(tree.same(call.func, root) for call in program.nodes(ast.Call))
    if root is not part and isinstance(around, ast.Subscript) and not is_called:
        yield part  # one of a list or dict of models
    elif root is not part and tree.is_self(root) and not is_module and isinstance(around, ast.Attribute):
        yield around
    else:
        yield root


def _can_move(evidence: Evidence, model: ast.expr) -> bool:
    program, value = evidence.program, evidence.value(model)
    if _MEANT_FOR_HOST.search(tree.text(model)) or tree.enclosing(model, ast.Lambda):
        return False
    pasted = (call.args[0] for call in program.nodes(ast.Call) if placement.is_pasted_move(program, call))
    moved_later = any(tree.same(other, model) and program.means_the_same(model, other) for other in pasted)
    if moved_later or placement.on_device(evidence, model).value:
        return False
    for name in (node for node in ast.walk(model) if isinstance(node, ast.Name)):
        if any(tree.enclosing(b, ast.comprehension) for b in scopes.local_bindings(name.id, name) or ()):
            return False
    if any(tree.same(tree.receiver(call), model) for call in program.methods("cpu")):
        return False
    origins = flow.origins(program, model)
    if any(tree.method_name(o) == "cpu" or program.called(o).startswith("torch.jit.") for o in origins):
        return False
    if value is not MISSING:
        return objects.is_module(value)
    if not tree.method_call_on(model) and not any(tree.same(c.func, model) for c in program.nodes(ast.Call)):
        # What only holds a model, as a pipeline does, may have no `.to`.
        return any(value.kind == "module" for value in effects.values_of(evidence, model))
    return all(owner.bases for owner in flow.classes_of(program, model))  # nor may a class of the user's own
