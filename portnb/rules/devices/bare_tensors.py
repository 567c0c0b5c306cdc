"""A loop trains bare tensors, or updates weights by hand, and names no device. It stays on the CPU.

Work moves by itself only if it asks for an accelerator or trains a module with an optimizer. Without those,
nothing tells training that is worth a TPU from a small example of autograd. So the move is offered,
from 1,000 weights up:

    +device = torch_xla.device()
    +for leaf in parameters:
    +    move_in_place(leaf, device)
     for step in range(steps):
         ...
         for p in parameters:
             p.data += -lr * p.grad

That function is pasted above it. It keeps each tensor the object that it was, so the lists and classes that hold
it follow. The batches follow where they meet the weights.

The fix is unsafe only in that it guesses intent: results change by the device's own rounding.
"""

from __future__ import annotations

import ast
from typing import Any

from portnb.facts import placement, training
from portnb.fixes.device_variable import DeviceEditor
from portnb.live import objects
from portnb.rules import Evidence, Findings, on_reach, on_source
from portnb.rules.devices import _placed
from portnb.source import flow, tree
from portnb.source.program import Program

FEWEST_WEIGHTS = 1000
_RISK = "It guesses that this is meant for the TPU."


def _updating_loops(program: Program) -> list[ast.stmt]:
    outermost = (loop for loop in training.training_loops(program) if not tree.loops_around(loop))
    return [loop for loop in outermost if _updated(program, loop)]


@on_source(phase="placement", after="no-device")
def weights_of_an_earlier_cell(evidence: Evidence) -> Findings:
    for loop in _updating_loops(evidence.program):
        if not tree.function_of(loop) and not evidence.program.has_run(loop):
            yield from updated_by_hand(evidence, loop)


@on_reach(_updating_loops)
def updated_by_hand(evidence: Evidence, loop: ast.stmt) -> Findings:
    leaves = _updated(evidence.program, loop)
    weights = {id(t): t for leaf in leaves for t in _weights(evidence, leaf)}.values()
    if sum(t.numel() for t in weights) < FEWEST_WEIGHTS or any(t.device.type != "cpu" for t in weights):
        return
    if _placed.has_a_place(evidence) or placement.is_managed(evidence.program, loop):
        return
    calls = (node for s in tree.block_of(loop) for node in tree.walk(s) if isinstance(node, ast.Call))
    if any(
        placement.is_pasted_move(evidence.program, call) or tree.last_name(call) == "swap_tensors"
        for call in calls
    ):
        return
    names = " and ".join(f"`{tree.brief(leaf, 40)}`" for leaf in leaves[:3])
    cause = (
        f"This loop updates {names} by hand and names no device. Only a module that an optimizer trains "
        "moves by itself, so it runs on the CPU."
    )
    edit = DeviceEditor(evidence)
    moved = _move(evidence, edit, loop, leaves)
    fix = edit.offer("Move what it trains to the XLA device.", _RISK) if moved else None
    yield evidence.finding(loop, "This training stays on the CPU", cause, fix)


def _weights(evidence: Evidence, leaf: ast.expr) -> list[Any]:
    owner = evidence.value(_owner(leaf))
    return objects.tensors_in(owner) or objects.tensors_in(getattr(owner, "__dict__", None))


def _updated(program: Program, loop: ast.stmt) -> list[ast.expr]:
    """What a loop changes in place by its gradient: each a tensor, or what a `for` takes the tensors from."""
    found: dict[str, ast.expr] = {}
    for node in flow.runs(program, [loop]):
        if isinstance(node, ast.AugAssign):
            target: ast.expr = node.target
        elif isinstance(node, ast.Assign) and getattr(node.targets[0], "attr", "") == "data":
            target = node.targets[0]
        elif tree.method_name(node) in ("add_", "sub_"):
            target = tree.receiver(node)
        else:
            continue
        leaf = target.value if isinstance(target, ast.Attribute) and target.attr == "data" else target
        grads = (n.value for n in ast.walk(node) if isinstance(n, ast.Attribute) and n.attr == "grad")
        if any(tree.same(owner, leaf) for owner in grads):
            over = (
                f.iter
                for f in tree.loops_around(node)
                if isinstance(f, ast.For) and tree.same(f.target, leaf)
            )
            leaf = next(over, leaf)
            found.setdefault(tree.text(leaf), leaf)
    return list(found.values())


def _is_many(leaf: ast.expr) -> bool:
    return isinstance(tree.parent(leaf), ast.For)


def _owner(leaf: ast.expr) -> ast.expr:
    """`model` for `model.parameters()`."""
    return tree.receiver(leaf) if tree.method_name(leaf) == "parameters" else leaf


def _move(evidence: Evidence, edit: DeviceEditor, loop: ast.stmt, leaves: list[ast.expr]) -> bool:
    """False if what the loop trains cannot be named above it."""
    read = {name for leaf in leaves for name in tree.names_read(leaf)}
    if read & tree.names_written(loop) - {tree.text(leaf) for leaf in leaves if _only_changed(loop, leaf)}:
        return False
    if not all(tree.contains(loop, leaf) for leaf in leaves):
        return False
    device, move, name = (
        edit.device(loop),
        edit.recipe("placement.move_in_place", loop),
        edit.fresh("leaf", loop),
    )
    lines = []
    for leaf in leaves:
        if _is_many(leaf) and not objects.is_module(evidence.value(_owner(leaf))):
            lines += [f"for {name} in {tree.text(leaf)}:", f"    {move}({name}, {device})"]
        else:
            lines += [f"{move}({tree.text(_owner(leaf))}, {device})"]
    edit.before(loop, "\n".join(lines))
    return True


def _only_changed(loop: ast.stmt, leaf: ast.expr) -> bool:
    """Whether a loop changes a variable only in place, as in `w -= step`."""
    stores = (n for n in tree.walk(loop) if isinstance(n, ast.Name) and not isinstance(n.ctx, ast.Load))
    return all(isinstance(tree.parent(name), ast.AugAssign) for name in stores if tree.same(name, leaf))
