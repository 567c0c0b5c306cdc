"""Which loops need a sync in each iteration, and which have one already."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from portnb.facts import placement, training
from portnb.facts.models import in_forward, is_model, without_gradients
from portnb.facts.reads import READ_METHODS, StepReads, path
from portnb.facts.training import Unit
from portnb.rules import Evidence
from portnb.rules.speed._generation import generation
from portnb.source import flow, scopes, tree

_STEP_WRAPPERS = ("torch_xla.compile", "torch_xla.step", "torch.compile", "torch.jit.script")
_INFERENCE = re.compile(r"generate|evaluate|validate", re.IGNORECASE)


def inference_loops(evidence: Evidence) -> Iterator[tuple[Unit, ast.Call]]:
    """Evaluation and generation loops that carry a tensor from iteration to iteration, each with its model's call."""
    program, units = evidence.program, training.steps(evidence)
    loops: list[Unit] = [*program.nodes(ast.For), *program.nodes(ast.While)]
    for loop in loops:
        if loop in units or in_forward(loop):
            continue
        named = _INFERENCE.search(getattr(tree.function_of(loop), "name", "")) or generation(evidence, loop)
        inner = (tree.blocks(statement)[0][0] for statement in loop.body if isinstance(statement, ast.With))
        infers = any(without_gradients(program, node) for node in (loop, *inner))
        if not (named or infers or training.takes_batches(loop)):
            continue
        calls = [node for node in flow.each_iteration(program, loop.body) if isinstance(node, ast.Call)]
        own = tree.names_written(loop.target) if isinstance(loop, ast.For) else set()
        calls = [call for call in calls if path(call.func) not in own and is_model(evidence, call.func)]
        if not calls or training.runs_backward(program, loop.body):
            continue
        if not (named or without_gradients(program, loop)) and training.is_part_of_step(evidence, loop):
            continue
        if _carries(StepReads(evidence, loop.body), loop.body):
            yield loop, min(calls, key=lambda call: (not tree.contains(loop, call), tree.span(call)))


def _carries(values: StepReads, body: list[ast.stmt]) -> bool:
    read: set[str] = set()
    bound: set[str] = set()
    for statement in (node for top in body for node in tree.walk(top) if isinstance(node, ast.stmt)):
        names = [node for node in tree.header(statement) if isinstance(node, ast.Name)]
        read |= {name.id for name in names if isinstance(name.ctx, ast.Load)} - bound
        written = {name.id for name in names if isinstance(name.ctx, ast.Store)}
        if not tree.blocks(statement) and values.computes(statement):
            added_to = isinstance(statement, ast.AugAssign) and not written & bound
            if added_to or not written or written & read:
                return True
        bound |= written
    return False


def has_boundary(evidence: Evidence, unit: Unit) -> bool:
    """Whether a sync, a device loader or a library already ends each iteration of a loop or call of a function."""
    program = evidence.program
    if placement.is_managed(program, unit) or program.calls("torch_xla.experimental.eager_mode"):
        return True
    function = unit if isinstance(unit, tree.FUNCTIONS) else tree.function_of(unit)
    for wrapper in program.references(*_STEP_WRAPPERS) if function else ():
        given = getattr(tree.parent(wrapper), "args", None)
        named = isinstance(given, list) and given and function in flow.definitions(program, given[0])
        is_eager = 'backend="eager"' in tree.text(tree.call_of(wrapper) or wrapper)
        if (named or tree.statement_of(wrapper) is function) and not is_eager:
            return True
    units: list[Unit] = [unit]
    if isinstance(unit, tree.FUNCTIONS):
        units += [
            loop for call in flow.callers(program, unit) for loop in training.nearest_loops(program, call)
        ]
    for node in flow.each_iteration(program, [statement for item in units for statement in item.body]):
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
    """Whether a step may work with anything that is on the XLA device."""
    program = evidence.program
    settings = program.calls("torch.set_default_device", "torch.utils.swap_tensors")
    settings += [
        c for c in program.nodes(ast.Call) if placement.is_pasted_move(program, c) and tree.loops_around(c)
    ]
    if any(places(evidence, node) for call in settings for node in ast.walk(call)):
        return True
    for node in flow.runs(program, unit.body):
        if any(tree.method_name(around) in READ_METHODS for around in tree.ancestors(node)):
            continue
        # A function that the step calls may get device tensors from another caller.
        is_own = isinstance(node, ast.Name) and (
            tree.contains(unit, node) or not scopes.local_bindings(node.id, node)
        )
        is_own |= isinstance(node, ast.Attribute) and tree.is_self(node.value) and tree.contains(unit, node)
        if places(evidence, node) or (is_own and placement.on_device(evidence, node).value):  # type: ignore[arg-type]
            return True
    return False
