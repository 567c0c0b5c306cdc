"""Finds the steps in source: the loops and functions of which one turn or call should be one graph."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator

from portnb.facts import placement, training
from portnb.live import objects
from portnb.rules import Evidence
from portnb.rules.speed._generation import generation
from portnb.rules.speed._values import Values, is_backward, is_model, path
from portnb.source import flow, tree
from portnb.source.program import Program

Unit = ast.For | ast.AsyncFor | ast.While | tree.Function
_NO_GRAD = ("torch.no_grad", "torch.inference_mode")
_STEP_WRAPPERS = ("torch_xla.compile", "torch_xla.step", "torch.compile", "torch.jit.script")
_INFERENCE = re.compile(r"generate|evaluate|validate", re.IGNORECASE)
_LOADER = re.compile(r"loader|batches|_dl\b|\bdl\b", re.IGNORECASE)


def training_units(evidence: Evidence) -> dict[Unit, ast.AST]:
    """Each training step, with the call that shows it to be one."""
    program = evidence.program
    if "training units" in program.cache:
        return program.cache["training units"]
    units: dict[Unit, ast.AST] = {}
    for step in training.optimizer_steps(evidence):
        if unit := _unit_of(program, step):
            units[unit] = step
    _merge_into_callers(evidence, units)
    for call in (*program.methods("backward"), *program.calls("torch.autograd.grad")):
        for loop in _nearest_loops(program, call) if is_backward(program, call) else ():
            if loop in units or any(function in units for function in _functions_in(program, loop)):
                continue
            if takes_batches(evidence, loop) or not any(loop in flow.runs(program, u.body) for u in units):
                units[loop] = call
    program.cache["training units"] = units
    return units


def _unit_of(program: Program, step: ast.Call) -> Unit | None:
    loops = tree.loops_around(step)
    for loop in loops:
        if any(is_backward(program, node) for node in flow.runs(program, loop.body)):
            return loop
    given_closure = bool(step.args or step.keywords) and tree.method_name(step) == "step"
    return loops[0] if loops and given_closure else tree.function_of(step)


def _nearest_loops(program: Program, node: ast.AST) -> list[ast.For | ast.AsyncFor | ast.While]:
    """The loop around a node, or else those around the calls of its function."""
    if loops := tree.loops_around(node):
        return loops[:1]
    function = tree.function_of(node)
    calls = flow.callers(program, function) if function else []
    return [loop for call in calls for loop in tree.loops_around(call)[:1]]


def _functions_in(program: Program, loop: Unit) -> set[tree.Function]:
    calls = (node for node in each_turn(program, loop.body) if isinstance(node, ast.Call))
    return {function for call in calls for function in flow.callees(program, call)}


def _merge_into_callers(evidence: Evidence, units: dict[Unit, ast.AST]) -> None:
    """A function that steps and reads nothing is only part of a step, if its caller's loop does more."""
    program, found = evidence.program, dict(units)
    for function in [unit for unit in found if isinstance(unit, tree.FUNCTIONS)]:
        around = [tree.loops_around(call)[:1] for call in flow.callers(program, function)]
        if not around or not all(around) or any(Values(evidence, function.body).reads.values()):
            continue
        loops, own = [loop for (loop,) in around], set(flow.runs(program, function.body))
        others = [(n for n in each_turn(program, loop.body) if n not in own) for loop in loops]
        if all(any(is_backward(program, node) for node in nodes) for nodes in others):
            step = units.pop(function)
            units.update({loop: units.get(loop, step) for loop in loops})


def each_turn(program: Program, statements: Iterable[ast.stmt]) -> Iterator[ast.AST]:
    """The nodes that statements may run, in the functions that they call too, outside any further loop."""
    for statement in statements:
        if (key := ("each turn", statement)) not in program.cache:
            program.cache[key] = list(_outside_loops(program, statement))
        yield from program.cache[key]


def _outside_loops(program: Program, statement: ast.stmt) -> Iterator[ast.AST]:
    seen: set[ast.AST] = set()
    pending: list[ast.AST] = [statement]
    while pending:
        yield (node := pending.pop())
        if isinstance(node, ast.Call):
            fresh = [function for function in flow.callees(program, node) if function not in seen]
            seen.update(fresh)
            pending += [part for function in fresh for part in (*function.decorator_list, *function.body)]
        if not isinstance(node, (ast.Name, *tree.LOOPS, *tree.SCOPES)):
            pending += ast.iter_child_nodes(node)


def takes_batches(evidence: Evidence, loop: ast.AST) -> bool:
    """Whether a loop goes through a data set, and not through the layers, times or parts of one batch."""
    if not isinstance(loop, ast.For):
        return False
    if re.search(r"\.(chunk|split|parameters)\(", tree.text(loop.iter)):
        return False
    own = tree.names_written(loop.target)
    moves = (node for statement in loop.body for node in tree.walk(statement) if places(evidence, node))
    return bool(_LOADER.search(tree.text(loop.iter))) or any(own & tree.names_read(move) for move in moves)


def inference_loops(evidence: Evidence) -> Iterator[tuple[Unit, ast.Call]]:
    """Evaluation and generation loops that carry a tensor from turn to turn, each with its model's call."""
    program, units = evidence.program, training_units(evidence)
    loops: list[Unit] = [*program.nodes(ast.For), *program.nodes(ast.While)]
    for loop in loops:
        if loop in units or in_forward(loop):
            continue
        named = _INFERENCE.search(getattr(tree.function_of(loop), "name", "")) or generation(evidence, loop)
        if not (named or without_gradients(program, loop) or takes_batches(evidence, loop)):
            continue
        calls = [node for node in each_turn(program, loop.body) if isinstance(node, ast.Call)]
        own = tree.names_written(loop.target) if isinstance(loop, ast.For) else set()
        calls = [call for call in calls if path(call.func) not in own and is_model(evidence, call.func)]
        if not calls or any(is_backward(program, node) for node in flow.runs(program, loop.body)):
            continue
        if not (named or without_gradients(program, loop)) and is_part_of_step(evidence, loop):
            continue
        if _carries(Values(evidence, loop.body), loop.body):
            yield loop, min(calls, key=lambda call: (not tree.contains(loop, call), tree.span(call)))


def _carries(values: Values, body: list[ast.stmt]) -> bool:
    read: set[str] = set()
    bound: set[str] = set()
    for statement in (node for top in body for node in tree.walk(top) if isinstance(node, ast.stmt)):
        names = [node for node in tree.header(statement) if isinstance(node, ast.Name)]
        read |= {name.id for name in names if isinstance(name.ctx, ast.Load)} - bound
        written = {name.id for name in names if isinstance(name.ctx, ast.Store)}
        if statement in values.computes and not tree.blocks(statement):
            added_to = isinstance(statement, ast.AugAssign) and not written & bound
            if added_to or not written or written & read:
                return True
        bound |= written
    return False


def in_forward(node: ast.AST) -> bool:
    function = tree.function_of(node)
    return function is not None and function.name in ("forward", "__call__", "__init__", "backward")


def is_part_of_step(evidence: Evidence, loop: ast.AST) -> bool:
    program = evidence.program
    if "in steps" not in program.cache:
        bodies = [statement for unit in training_units(evidence) for statement in unit.body]
        program.cache["in steps"] = set(flow.runs(program, bodies))
    return loop in program.cache["in steps"]


def without_gradients(program: Program, node: ast.AST, depth: int = 2) -> bool:
    """Whether a node stands under `no_grad`, or in a function that puts a model in evaluation mode."""
    function = tree.function_of(node)
    contexts = [i.context_expr for w in tree.ancestors(node) if isinstance(w, ast.With) for i in w.items]
    contexts += function.decorator_list if function else []
    if any((program.called(item) or program.qualified(item)) in _NO_GRAD for item in contexts):
        return True
    if function is None:
        return False
    if any(tree.method_name(getattr(statement, "value", None)) == "eval" for statement in function.body):
        return True
    calls = flow.callers(program, function) if depth else []
    return bool(calls) and all(without_gradients(program, call, depth - 1) for call in calls)


def has_boundary(evidence: Evidence, unit: Unit) -> bool:
    """Whether a sync, a device loader or a library already ends each turn of a loop or call of a function."""
    program = evidence.program
    if placement.is_managed(program, unit) or program.calls("torch_xla.experimental.eager_mode"):
        return True
    function = unit if isinstance(unit, tree.FUNCTIONS) else tree.function_of(unit)
    for wrapper in program.references(*_STEP_WRAPPERS) if function else ():
        given = getattr(tree.parent(wrapper), "args", None)
        named = isinstance(given, list) and given and function in flow.definitions(program, given[0])
        if named or tree.statement_of(wrapper) is function:
            return True
    units: list[Unit] = [unit]
    if isinstance(unit, tree.FUNCTIONS):
        units += [loop for call in flow.callers(program, unit) for loop in _nearest_loops(program, call)]
    for node in each_turn(program, [statement for item in units for statement in item.body]):
        if training.is_sync(program, node) or program.called(node) == "torch_xla.compile":
            return True
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            if any(program.called(value) == "torch_xla.compile" for value in program.values(node.func)):
                return True
            if node.func.id == "next" and node.args and _is_device_loader(evidence, node.args[0]):
                return True
    return any(isinstance(loop, ast.For) and _is_device_loader(evidence, loop.iter) for loop in units)


def _is_device_loader(evidence: Evidence, source: ast.expr) -> bool:
    """Through `enumerate`, `tqdm`, variables and parameters. Accelerate's and Fabric's loaders are such."""
    program, seen, pending = evidence.program, set[ast.expr](), [source]
    while pending and len(seen) < 60:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        kind = f"{program.called(node)} {type(evidence.value(node)).__name__}"
        if re.search(r"parallel_loader|MpDeviceLoader|PerDeviceLoader", kind):
            return True
        if tree.method_name(node) in ("per_device_loader", "prepare_data_loader", "setup_dataloaders"):
            return True
        if isinstance(node, ast.Name):
            bound = (getattr(tree.statement_of(b), "value", None) for b in program.bindings(node.id, node))
            if any(tree.method_name(value) == "prepare" for value in bound):
                return True
        pending += [*flow.origins(program, node), *(node.args if isinstance(node, ast.Call) else ())]
    return False


def places(evidence: Evidence, node: ast.AST) -> bool:
    """Whether a node is a call that puts something on the XLA device."""
    device = placement.device_argument(evidence.program, node) if isinstance(node, ast.Call) else None
    return device is not None and placement.is_xla(evidence, device)


def on_device(evidence: Evidence, unit: Unit) -> bool:
    """Whether a step works with anything that is on the XLA device."""
    program = evidence.program
    if any(places(evidence, call) for call in program.calls("torch.set_default_device")):
        return True
    if any(places(evidence, n) for swap in program.calls("torch.utils.swap_tensors") for n in ast.walk(swap)):
        return True
    calls = [call for call in program.methods("to") if isinstance(tree.parent(call), ast.Expr)]
    moved = [tree.receiver(call) for call in calls if places(evidence, call)]
    if not tree.function_of(unit.body[0]):
        moved = [n for n in moved if tree.function_of(n) or program.order(n) < program.order(unit)]
    homes = {origin for node in moved for origin in flow.origins(program, node)}
    pending: list[ast.AST] = [*unit.body, *([unit.iter] if isinstance(unit, ast.For) else [])]
    seen: set[ast.AST] = set()
    while pending and len(seen) < 3000:
        if (node := pending.pop(0)) in seen or tree.method_name(node) in ("cpu", "numpy", "item", "tolist"):
            continue
        seen.add(node)
        if node in homes or places(evidence, node):
            return True
        if isinstance(node, (ast.Name, ast.Attribute)) and not program.qualified(node):
            if devices := objects.devices_of(evidence.value(node)):
                if "xla" in devices:
                    return True
                if any(tree.same(node, other) and not program.has_run(other) for other in moved):
                    return True
                continue
            pending += flow.origins(program, node) if isinstance(node.ctx, ast.Load) else []
        if isinstance(node, ast.Call):
            pending += [s for function in flow.callees(program, node) for s in function.body]
        pending += ast.iter_child_nodes(node)
    return False
