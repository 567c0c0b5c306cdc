"""Moves work that only the host reads to the CPU: finds the operands that need a `.cpu()` for it."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterable, Sequence

from portnb.facts import dataflow, placement
from portnb.facts.host_flow import HostFlow
from portnb.facts.profile import Profile, TensorFact
from portnb.fixes import copies
from portnb.live import moves, objects
from portnb.rules import MISSING, Editor, Evidence
from portnb.source import scopes, tree

MOST_COPIED = 2**24  # elements of a tensor that is cheap to copy to the host


def crossings(
    evidence: Evidence,
    flows: Sequence[HostFlow],
    given: Iterable[ast.expr] = (),
    profile: Profile | None = None,
) -> list[ast.expr] | None:
    """The device tensors that enter some flows, `given` among them. None if one is in doubt, or too large."""

    def on_device(node: ast.expr) -> bool | None:
        if profile and (fact := profile.fact(node)) is not None:
            return isinstance(fact, TensorFact) and fact.on_xla
        if evidence.program.qualified(node):
            return False
        if isinstance(node, (ast.BinOp, ast.UnaryOp, ast.Compare)):
            parts = list(map(on_device, tree.operands(node)))
            return None if None in parts else any(parts)
        answer = placement.on_device(evidence, node)
        return None if answer.basis == "guessed" else answer.value

    def is_bound_on_host(binding: ast.AST) -> bool:
        around = tree.parent(binding)
        value = around.value if isinstance(around, ast.AugAssign) else scopes.assigned(binding)
        value = value or getattr(tree.enclosing(binding, (ast.stmt, ast.comprehension)), "iter", None)
        return value is not None and on_device(value) is False

    reached = set[ast.AST]().union(*(found.reached for found in flows))
    needed = [node for node in (*given, *(n for f in flows for n in f.partners)) if node not in reached]
    wanted = [node for found in flows for node in found.tolerated if node not in reached]
    if (
        any(on_device(node) is None for node in needed)
        or any(on_device(node) for found in flows for node in found.written)
        or not all(is_bound_on_host(b) for found in flows for b in found.merged if b not in reached)
    ):
        return None
    crossing = [node for node in dict.fromkeys([*needed, *wanted]) if on_device(node)]
    facts = [profile.tensor(node) for node in crossing] if profile else []
    return None if any(fact and math.prod(fact.shape) > MOST_COPIED for fact in facts) else crossing


def to_host(edit: Editor, node: ast.expr) -> None:
    """What is worked out from a parameter may be an array or a list in another call, unless torch makes it."""
    program = edit.program

    def is_torchs(part: ast.expr) -> bool:
        return program.called(part).startswith("torch.") or tree.method_name(part) in ("to", "detach")

    copies.to_host(edit, node, any_type=dataflow.depends_on_caller(program, node, stop=is_torchs))


def bring_stores(evidence: Evidence, flows: Sequence[HostFlow]) -> None:
    """A live action: what earlier iterations have put in lists and totals joins what later iterations will."""
    for node in (node for found in flows for node in found.stores):
        variable = evidence.variable(node)
        if variable is None or (value := variable.read()) is MISSING:
            continue
        if type(value) is list:
            value[:] = [moves.moved(part, "cpu") for part in value]
        elif type(value) is dict:
            value.update(moves.moved(value, "cpu"))
        elif objects.is_tensor(value):
            variable.write(value.cpu())
