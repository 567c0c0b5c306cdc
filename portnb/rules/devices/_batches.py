"""Moves a training step's batch where it meets the model and the loss."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Sequence

from portnb.facts import sharing, training
from portnb.fixes import copies
from portnb.live import objects
from portnb.rules import MISSING, Editor, Evidence
from portnb.source import flow, pasting, scopes, tree
from portnb.source.program import Program

_LOSS = re.compile(r"loss|criterion|entropy|kl_div", re.IGNORECASE)
_KEEPS_A_TENSOR = re.compile(r"view|reshape|flatten|float|long|(un)?squeeze|permute|transpose")


def step_statements(program: Program) -> list[ast.stmt]:
    """The simple statements of the loops and functions that run a backward pass, and of those that evaluate."""
    units: dict[ast.AST, None] = {}
    for call in training.backward_passes(program):
        units |= dict.fromkeys([_unit(call) or tree.scope_of(call), *training.nearest_loops(program, call)])
    for call in _model_calls(program, _owners_of_parameters(program)) if units else ():
        units[_unit(call) or tree.statement_of(call)] = None
    statements = (node for unit in units for node in tree.walk(unit) if isinstance(node, ast.stmt))
    return [s for s in dict.fromkeys(statements) if not tree.blocks(s) and not program.has_run(s)]


def after_a_move(program: Program, places: Sequence[ast.AST]) -> list[ast.stmt]:
    """The step statements that may run once a model has moved at the first of these places."""
    first = min(map(program.order, places))
    found = (s for s in step_statements(program) if tree.function_of(s) or program.order(s) >= first)
    return sorted(found, key=program.order)


def _owners_of_parameters(program: Program) -> list[ast.expr]:
    return [tree.receiver(call) for call in program.methods("parameters", "named_parameters")]


def _model_calls(program: Program, models: Sequence[ast.expr]) -> list[ast.Call]:
    """The calls of these models, by their own names or through a function's parameter."""
    names = {_last_name(model) for model in models}
    made = {origin for model in models for origin in flow.origins(program, model)}
    found = []
    for call in program.nodes(ast.Call):
        callee = model_of(program, call)
        is_local = isinstance(callee, ast.Name) and scopes.local_bindings(callee.id, callee)
        if _last_name(callee) in names or (is_local and made.intersection(flow.origins(program, callee))):
            found.append(call)
    return found


def model_of(program: Program, call: ast.Call) -> ast.expr:
    """`model` for `model(x)`, `model.forward(x)`, and `model.loss(x)` if the user's `loss` gives a result."""
    name = tree.method_name(call)
    returns = (
        n
        for method in flow.methods_named(program, name)
        for n in tree.walk(method)
        if isinstance(n, ast.Return)
    )
    return tree.receiver(call) if name == "forward" or any(n.value for n in returns) else call.func


def _last_name(node: ast.expr) -> str:
    return tree.text(node).rpartition(".")[2]


def is_loss(call: ast.Call) -> bool:
    return len(call.args) > 1 and _LOSS.search(_last_name(call.func)) is not None


def on_host(evidence: Evidence, statement: ast.stmt) -> list[ast.expr]:
    """The CPU tensors that a statement is about to give to a model on XLA, or to a loss of its output."""
    given: list[ast.expr] = []
    for call in (node for node in tree.walk(statement) if isinstance(node, ast.Call)):
        parts = [*call.args, *(word.value for word in call.keywords if word.arg)]
        is_checkpoint = call.args and any(
            map(pasting.stands_for, flow.definitions(evidence.program, call.func))
        )
        callee = evidence.value(call.args[0] if is_checkpoint else model_of(evidence.program, call))
        is_model = objects.is_module(callee) and "xla" in objects.devices_of(callee)
        if is_model or (is_loss(call) and any(_is_on_xla(evidence, part) for part in parts)):
            given += [part for part in parts if is_host_tensor(evidence, part)]
    return given


def is_host_tensor(evidence: Evidence, node: ast.expr) -> bool:
    while (value := evidence.value(node)) is MISSING:
        if isinstance(node, ast.Subscript):
            node = node.value
        elif _KEEPS_A_TENSOR.fullmatch(tree.method_name(node)):
            node = tree.receiver(node)
        else:
            return False
    if objects.is_graph(value):
        return objects.devices_of(value) == {"cpu"}
    learns = objects.is_tensor(value) and value.requires_grad  # it must move where it is made
    return objects.is_tensor(value) and value.device.type == "cpu" and value.ndim > 0 and not learns


def _is_on_xla(evidence: Evidence, node: ast.expr) -> bool:
    names = (part for part in ast.walk(node) if isinstance(part, (ast.Name, ast.Attribute)))
    return any("xla" in objects.devices_of(evidence.value(name)) for name in names)


def move_by_source(edit: Editor, statements: Sequence[ast.stmt], models: Sequence[ast.expr]) -> None:
    """Without live values, what the model and the loss are given is taken to be tensors."""
    forwards = set(_model_calls(edit.program, models))
    given: dict[ast.stmt, set[ast.expr]] = {}
    for statement in statements:
        calls = [node for node in tree.walk(statement) if isinstance(node, ast.Call)]
        parts = [part for call in calls if call in forwards for part in call.args[:1]]
        parts += [call.args[1] for call in calls if is_loss(call)]
        outputs = (part for part in parts if forwards.intersection(flow.origins(edit.program, part)))
        given[statement] = set(parts).difference(outputs)
    names = {part.id for parts in given.values() for part in parts if isinstance(part, ast.Name)}
    mover = Mover(edit, lambda read: tree.text(read) in names)
    for statement, inputs in given.items():
        mover.move(statement, [part for part in inputs if not isinstance(part, ast.Starred)])


class Mover:
    """Sends arguments to the device: a batch's variables once, and anything else at each use."""

    def __init__(self, edit: Editor, on_host: Callable[[ast.expr], bool]):
        self.edit, self.on_host = edit, on_host
        self._moved: set[tuple[ast.AST | None, str]] = set()  # variables, with their loop or function

    def move(self, statement: ast.stmt, given: list[ast.expr]) -> None:
        unit, evidence = _unit(statement), self.edit.evidence
        roots = {part: getattr(tree.root_name(part), "id", "") for part in given}
        batch = [read for name, read in _batch(statement).items() if (unit, name) not in self._moved]
        names = [read for read in batch if self.on_host(read) and sharing.can_rebind(evidence, read).is_yes]
        if {name.id for name in names} & set(roots.values()):  # they go together, on a line of their own
            copies.rebind(self.edit, names, statement)
            self._moved.update((unit, name.id) for name in names)
        for part in sorted(given, key=tree.span):
            if (unit, roots[part]) not in self._moved:
                copies.to_device(self.edit, part, self.edit.device(statement))


def _unit(node: ast.AST) -> ast.AST | None:
    """The innermost loop around a node, or else its function."""
    return next(iter(tree.loops_around(node)), None) or tree.function_of(node)


def _batch(statement: ast.stmt) -> dict[str, ast.Name]:
    """The loop's variables, or the function's, that go into calls from here on and never index anything."""
    loops, function = tree.loops_around(statement), tree.function_of(statement)
    if loops:
        unit: ast.AST = loops[0]
        target = getattr(loops[0], "target", None)
        names = [node.id for node in tree.walk(target) if isinstance(node, ast.Name)] if target else []
    elif function:
        unit, names = function, [parameter.arg for parameter in function.args.args]
    else:
        return {}
    if next(a for a in tree.ancestors(statement) if not isinstance(a, ast.With)) is not unit:
        return {}
    start = tree.span(statement)[0]
    reads = [n for n in tree.walk(unit) if isinstance(n, ast.Name) and tree.span(n)[0] >= start]
    indices = {
        name for n in tree.walk(unit) if isinstance(n, ast.Subscript) for name in tree.names_read(n.slice)
    }
    usable = {read.id: read for read in reversed(reads) if isinstance(read.ctx, ast.Load)}
    return {name: usable[name] for name in names if name in usable and name not in indices}
