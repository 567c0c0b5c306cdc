"""Loops that only look at a device tensor piece by piece, and the edit that copies it to the host once."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from portnb.facts import training
from portnb.facts.dataflow import reaching, uses
from portnb.facts.models import in_forward, is_model
from portnb.facts.training import is_backward
from portnb.fixes.editor import Live
from portnb.live import objects
from portnb.rules import Editor, Evidence
from portnb.rules.speed._host_flow import HostFlow, host_flow
from portnb.rules.speed._to_host import MOST_COPIED, DeviceResolver
from portnb.rules.speed._values import is_in_place
from portnb.source import flow, pasting, tree
from portnb.source.program import Program

_WRAPPERS = ("zip", "enumerate", "reversed", "list", "tqdm")


def picking_loops(program: Program) -> Iterator[ast.AST]:
    """The loops and comprehensions that go through a variable, or index one by their own."""
    loops: list[ast.AST] = [*program.nodes(ast.For), *program.nodes(*tree.COMPREHENSIONS)]
    return (loop for loop in loops if not in_forward(loop) and _picked(loop))


@tree.remembered
def _picked(loop: ast.AST) -> list[ast.expr]:
    """One mention of each such variable or attribute, which the loop does not bind."""
    heads = getattr(loop, "generators", [loop])
    bound, found = tree.names_written(loop), [part for head in heads for part in _gone_through(head.iter)]
    for node in tree.walk(loop):
        if isinstance(node, ast.Subscript) and tree.names_read(node.slice) & bound:
            found += _gone_through(node.value)
    return list({tree.text(node): node for node in found if not tree.names_read(node) & bound}.values())


def _gone_through(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.Call) and tree.text(node.func).rpartition(".")[2] in _WRAPPERS:
        return [part for argument in node.args for part in _gone_through(argument)]
    if isinstance(node, ast.Subscript) or getattr(node, "attr", "") in ("data", "T"):
        return _gone_through(node.value)  # type: ignore[attr-defined]
    if tree.method_name(node) == "detach":
        return _gone_through(tree.receiver(node))
    plain = all(isinstance(part, (ast.Name, ast.Attribute, ast.Load)) for part in ast.walk(node))
    return [node] if plain else []


def copy_once(evidence: Evidence, edit: Editor, loop: ast.AST) -> tuple[list[ast.expr], Live | None]:
    """Edit a loop that is about to run. Returns the tensors that it will find on the CPU, and a live action."""
    program = evidence.program
    tensors = [node for node in _picked(loop) if _is_worth_copying(evidence.value(node))]
    if not tensors or pasting.is_pasted(loop) or not _changes_nothing(evidence, loop, tensors):
        return [], None
    mentions = {
        t: [n for n in tree.walk(loop) if isinstance(n, ast.expr) and tree.same(n, t)] for t in tensors
    }
    flows = {t: found for t in tensors if (found := host_flow(program, mentions[t])) and found.is_read}
    arguments = {t: given for t in flows if (given := _argument_for(evidence, t))}
    flows |= {tensor: found for tensor, (_, found) in arguments.items()}
    if not flows or (crossings := DeviceResolver(evidence).crossings(list(flows.values()))) is None:
        return [], None
    for node in crossings:
        edit.append(node, ".cpu()")
    for tensor in flows:
        if tensor in arguments:
            edit.append(arguments[tensor][0], ".cpu()")
        else:
            _copy_before(edit, loop, tensor, mentions[tensor])

    def live() -> None:
        for variable in filter(None, map(evidence.variable, arguments)):
            variable.write(variable.read().cpu())

    return list(flows), live if arguments else None


def _is_worth_copying(value: object) -> bool:
    if not objects.is_tensor(value) or objects.devices_of(value) != {"xla"}:
        return False
    return objects.tensors_in(value)[0].numel() <= MOST_COPIED


def _changes_nothing(evidence: Evidence, loop: ast.AST, tensors: list[ast.expr]) -> bool:
    """Whether a copy that is made before the loop stays true: no step, and no write to a device tensor."""
    program, names = evidence.program, {getattr(t, "attr", None) or tree.text(t) for t in tensors}
    where, steps = DeviceResolver(evidence), training.optimizer_steps(evidence)
    for node in flow.runs(program, [loop]):
        if isinstance(node, ast.Call) and (is_in_place(node) or is_backward(program, node) or node in steps):
            return False
        if isinstance(node, ast.Call) and _may_be_a_model(evidence, node.func):
            return False
        if isinstance(node, ast.Global) and names & set(node.names):
            return False
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and node.attr in names:
            return False
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store) and where.on_xla(node.value):
            return False
        if isinstance(node, ast.AugAssign) and objects.devices_of(evidence.value(node.target)) == {"xla"}:
            return False
    return True


def _may_be_a_model(evidence: Evidence, callee: ast.expr) -> bool:
    value = evidence.value(callee)
    return is_model(evidence, callee) and (not callable(value) or objects.is_module(value))


def _argument_for(evidence: Evidence, tensor: ast.expr) -> tuple[ast.expr, HostFlow] | None:
    """The caller's argument, if a function only reads it. Other callers may give the function an array."""
    program = evidence.program
    bindings = reaching(program, tensor) if isinstance(tensor, ast.Name) else []
    if len(bindings) != 1 or not isinstance(parameter := bindings[0], ast.arg) or len(evidence.stack) < 2:
        return None
    given = [node for node in flow.passed(program, parameter) if tree.contains(evidence.stack[-2].node, node)]
    found = host_flow(program, uses(program, parameter)) if len(given) == 1 else None
    return (given[0], found) if found else None


def _copy_before(edit: Editor, loop: ast.AST, tensor: ast.expr, mentions: list[ast.expr]) -> None:
    source = getattr(loop, "generators", [loop])[0].iter
    if len(mentions) == 1 and tree.contains(source, mentions[0]):
        edit.append(mentions[0], ".cpu()")
        return
    name = edit.fresh(f"{tree.text(tensor).rpartition('.')[2]}_cpu", loop)
    edit.before(loop, f"{name} = {tree.text(tensor)}.cpu()")
    for mention in mentions:
        edit.replace(mention, name)
