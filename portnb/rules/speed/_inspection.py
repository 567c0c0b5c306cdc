"""Loops that only look at a device tensor piece by piece, and the edit that copies it to the host once."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from portnb.facts import dataflow, effects, sharing
from portnb.facts.answer import no
from portnb.facts.dataflow import reaching, uses
from portnb.facts.host_flow import HostFlow, host_flow
from portnb.facts.models import in_forward
from portnb.fixes.editor import Live
from portnb.live import objects
from portnb.rules import Editor, Evidence
from portnb.rules.speed._to_host import MOST_COPIED, crossings, to_host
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
    if tree.method_name(node) in ("detach", "max", "min", "argmax", "argmin"):
        return _gone_through(tree.receiver(node))
    plain = all(isinstance(part, (ast.Name, ast.Attribute, ast.Load)) for part in ast.walk(node))
    return [node] if plain else []


def copy_once(evidence: Evidence, edit: Editor, loop: ast.AST) -> tuple[list[ast.expr], Live | None]:
    """Edit a loop that is about to run. Returns the tensors that it will find on the CPU, and a live action."""
    tensors = [node for node in _picked(loop) if _is_worth_copying(evidence.value(node))]
    if not tensors or pasting.is_pasted(loop):
        return [], None
    mentions = {
        t: [n for n in tree.walk(loop) if isinstance(n, ast.expr) and tree.same(n, t)] for t in tensors
    }
    flows = {t: found for t in tensors if (found := host_flow(evidence, mentions[t])) and found.is_read}
    arguments = {t: given for t in flows if (given := _argument_for(evidence, t))}
    flows |= {tensor: found for tensor, (_, found) in arguments.items()}
    if not flows or (copied := crossings(evidence, list(flows.values()))) is None:
        return [], None
    for node in copied:
        to_host(edit, node)
    for tensor in flows:
        edit.require(~effects.of(evidence, loop).changes(sharing.memory(evidence, tensor)))
        if tensor in arguments:
            to_host(edit, arguments[tensor][0])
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


def _argument_for(evidence: Evidence, tensor: ast.expr) -> tuple[ast.expr, HostFlow] | None:
    """The caller's argument, if a function only reads it. Other callers may give the function an array."""
    program = evidence.program
    bindings = reaching(program, tensor) if isinstance(tensor, ast.Name) else []
    if len(bindings) != 1 or not isinstance(parameter := bindings[0], ast.arg) or len(evidence.stack) < 2:
        return None
    given = [node for node in flow.passed(program, parameter) if tree.contains(evidence.stack[-2].node, node)]
    found = host_flow(evidence, uses(program, parameter)) if len(given) == 1 else None
    return (given[0], found) if found else None


def _copy_before(edit: Editor, loop: ast.AST, tensor: ast.expr, mentions: list[ast.expr]) -> None:
    source = getattr(loop, "generators", [loop])[0].iter
    if len(mentions) == 1 and tree.contains(source, mentions[0]):
        to_host(edit, mentions[0])
        return
    name = edit.fresh(f"{tree.text(tensor).rpartition('.')[2]}_cpu", loop)
    varies = dataflow.depends_on_caller(edit.program, tensor)
    copy = (
        f"{edit.recipe('placement.to_cpu', loop)}({tree.text(tensor)})"
        if varies
        else f"{tree.text(tensor)}.cpu()"
    )
    edit.before(loop, f"{name} = {copy}")
    rebound = effects.of(edit.evidence, loop).of_kind("bind", "store")
    if any(effect.name.lstrip(".") in re.findall(r"\w+", tree.text(tensor)) for effect in rebound):
        edit.require(no(f"the loop assigns `{tree.brief(tensor)}`"))
    for mention in mentions:
        edit.require(sharing.can_copy(edit.evidence, mention))
        edit.replace(mention, name)
