"""Moves work that only the host reads to the CPU: finds the operands that need a `.cpu()` for it."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from portnb.facts.dataflow import reaching
from portnb.facts.profile import Profile, TensorFact
from portnb.live import moves, objects
from portnb.rules import MISSING, Evidence
from portnb.rules.speed import _steps
from portnb.rules.speed._host_flow import HostFlow, operands
from portnb.rules.speed._values import ABOUT, READ_METHODS
from portnb.source import scopes, tree

MOST_COPIED = 2**24  # elements of a tensor that is cheap to copy to the host
_OPERATIONS = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.Subscript, ast.List, ast.Tuple, ast.Attribute)


@dataclass(frozen=True)
class DeviceResolver:
    evidence: Evidence
    profile: Profile | None = None

    def crossings(self, flows: Sequence[HostFlow], given: Iterable[ast.expr] = ()) -> list[ast.expr] | None:
        """The device tensors that enter some flows, `given` among them. None if one is in doubt, or too large."""
        reached = set[ast.AST]().union(*(found.reached for found in flows))
        needed = [node for node in (*given, *(n for f in flows for n in f.partners)) if node not in reached]
        wanted = [node for found in flows for node in found.tolerated if node not in reached]
        merged = [binding for found in flows for binding in found.merged if binding not in reached]
        if (
            any(self.on_xla(node) is None for node in needed)
            or any(self.on_xla(node) for found in flows for node in found.written)
            or any(self._bound_on_xla(binding, 3) is not False for binding in merged)
        ):
            return None
        crossing = [node for node in dict.fromkeys([*needed, *wanted]) if self.on_xla(node)]
        facts = [self.profile.tensor(node) for node in crossing] if self.profile else []
        return None if any(fact and math.prod(fact.shape) > MOST_COPIED for fact in facts) else crossing

    def on_xla(self, node: ast.expr, depth: int = 3) -> bool | None:
        """True for a tensor on the device, False for what holds none, and None in doubt."""
        program = self.evidence.program
        if self.profile and (fact := self.profile.fact(node)) is not None:
            return isinstance(fact, TensorFact) and fact.on_xla
        if (value := self.evidence.value(node)) is not MISSING:
            return "xla" in objects.devices_of(value) and (objects.is_tensor(value) or None)
        name = program.called(node)
        if isinstance(node, (ast.Constant, ast.JoinedStr)) or program.qualified(node):
            return False
        if tree.method_name(node) in (*READ_METHODS, *ABOUT) or getattr(node, "attr", "") in ABOUT:
            return False
        if name in ("len", "int", "float", "range") or name.startswith(("numpy.", "math.", "random.")):
            return False
        if _steps.places(self.evidence, node):
            return True
        if isinstance(node, ast.Name) and depth:
            return _agreed([self._bound_on_xla(binding, depth - 1) for binding in reaching(program, node)])
        if isinstance(node, _OPERATIONS) or name.startswith("torch.") or name in ("min", "max", "abs"):
            parts = [self.on_xla(part, depth) for part in operands(node)]
            return None if None in parts else any(parts)
        return (self.on_xla(tree.receiver(node), depth) or None) if tree.method_name(node) else None

    def _bound_on_xla(self, binding: ast.AST, depth: int) -> bool | None:
        around = tree.parent(binding)
        if isinstance(around, ast.AugAssign):
            return self.on_xla(around.value, depth)
        if isinstance(binding, ast.arg):  # another caller's argument stays what it was
            return None
        if value := scopes.assigned(binding):
            return self.on_xla(value, depth)
        return False if is_counter(self.evidence, binding) else None


def is_counter(evidence: Evidence, binding: ast.AST) -> bool:
    """Whether a binding is the number that `range` or `enumerate` gives to a loop."""
    around = tree.parent(binding)
    first = isinstance(around, ast.Tuple) and around.elts[0] is binding
    loop = tree.parent(around) if first and around else around
    return evidence.program.called(getattr(loop, "iter", None)) == ("enumerate" if first else "range")


def _agreed(answers: list[bool | None]) -> bool | None:
    return answers[0] if len(set(answers)) == 1 else None


def bring_stores(evidence: Evidence, flows: Sequence[HostFlow]) -> None:
    """A live action: what earlier turns have put in lists and totals joins what later turns will."""
    for node in (node for found in flows for node in found.stores):
        variable = evidence.variable(node)
        if variable is None or (value := variable.read()) is MISSING:
            continue
        if type(value) is list:
            value[:] = [moves.moved(part, "cpu", evidence.variables) for part in value]
        elif type(value) is dict:
            value.update(moves.moved(value, "cpu", evidence.variables))
        elif objects.is_tensor(value):
            variable.write(value.cpu())
