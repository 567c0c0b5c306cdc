"""Keeps the autograd trail, from the first visits to each statement of a cell with a backward pass."""

from __future__ import annotations

import ast
import sys
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any

from portnb.facts import sharing
from portnb.facts.evidence import Evidence
from portnb.live import autograd_graph, autograd_trail, frames, objects
from portnb.live.autograd_trail import Change, Pass, Seen, Trail, Visit, changed_by, expressions
from portnb.live.peek import MISSING, peek
from portnb.model import Fix
from portnb.observers.base import Observer, RunView
from portnb.runtime.alignment import Successor
from portnb.runtime.parts import operands
from portnb.source import tree

_VISITS = 3  # to a statement that changes a tensor in place or runs a backward pass
_OPERATIONS = (ast.Call, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Subscript, ast.ListComp)
_MOST_VISITS = 5000
_MOST_RETURNS = 16  # to one statement under one top-level statement, as other observers go on sampling it
_MOST_NODES = 3000  # recorded of one backward pass


def reader(statement: ast.stmt, frame: FrameType) -> Callable[[ast.AST | None], Any]:
    """Gives the values of a running statement's parts, at less cost than `Evidence.value`."""
    variables = frames.variables(frame)
    hidden = {node: f"{objects.HIDDEN}{index}" for index, node in enumerate(operands(statement))}

    def known(node: ast.AST) -> Any:
        value = variables.get(node.id if isinstance(node, ast.Name) else hidden.get(node, ""), MISSING)  # type: ignore[call-overload]
        return MISSING if type(value).__name__ == "Runtime" else value

    return lambda node: peek(node, known)


class AutogradTrail(Observer):
    def __init__(self, run: RunView):
        super().__init__(run)
        self.trail = run.observations.of(Trail)
        self._open: dict[tuple[ast.stmt, int], Visit] = {}
        self._repeats: Counter[ast.stmt] = Counter()
        self._returns: Counter[ast.stmt] = Counter()
        self._wanted = False

    def starting(self) -> None:
        program = self.run.program
        self._wanted = bool(
            autograd_trail.backward_calls(program) or program.calls(*autograd_trail.FUNCTIONAL)
        )

    def entering(self, statement: ast.stmt, frame: FrameType) -> None:
        torch = sys.modules.get("torch")
        if not (self._wanted and hasattr(torch, "autograd")) or len(self.trail.visits) > _MOST_VISITS:
            return
        if isinstance(tree.parent(statement), ast.Module):
            self._returns.clear()
        self._returns[statement] += 1
        if self._returns[statement] > _MOST_RETURNS:
            return
        if isinstance(statement, (ast.Assign, ast.AugAssign, ast.Expr, ast.Return)):
            assert torch is not None
            visit = Visit(statement, torch.autograd._get_sequence_nr(), torch.is_grad_enabled())
            self._look(visit, reader(statement, frame), (ast.Name, ast.Attribute))
            self._open[statement, id(frame)] = visit
            self.trail.visits.append(visit)

    def leaving(self, statement: ast.stmt, frame: FrameType) -> bool:
        if (visit := self._open.pop((statement, id(frame)), None)) is None:
            return False
        visit.end = sys.modules["torch"].autograd._get_sequence_nr()
        value, again = reader(statement, frame), False
        self._look(visit, value, _OPERATIONS)
        for position, node in enumerate(expressions(statement)):
            if target := changed_by(node):
                tensor = value(node) if objects.is_tensor(value(node)) else value(target)
                if objects.is_tensor(tensor) and not tensor.is_inference():
                    self.trail.changes.append(self._change(visit, position, tensor, target))
                    again = True
            elif loss := autograd_trail.differentiated(self.run.program, node):
                nodes = autograd_graph.walk(value(loss), _MOST_NODES)
                numbers = (autograd_graph.number(n) for n in nodes if autograd_graph.leaf(n) is None)
                self.trail.passes.append(Pass(visit, position, frozenset(numbers)))
        self._repeats[statement] += 1
        return again and self._repeats[statement] < _VISITS

    def failing(self, evidence: Evidence) -> None:
        """The statements that an error ends may have run a forward pass of their own."""
        for site in evidence.stack:
            if visit := self._open.pop((site.statement, id(site.frame)), None):
                visit.end = sys.modules["torch"].autograd._get_sequence_nr()
                self._look(visit, lambda node, done=site.values: done.get(node, MISSING), _OPERATIONS)  # type: ignore[misc]

    @staticmethod
    def _look(visit: Visit, value: Callable[[ast.AST], Any], kinds: tuple[type, ...]) -> None:
        for position, node in enumerate(expressions(visit.statement)):
            stored = isinstance(getattr(node, "ctx", None), ast.Store) and changed_by(node) is not node
            wanted = isinstance(node, kinds) and not stored and not tree.enclosing(node, tree.COMPREHENSIONS)
            if wanted and (found := value(node)) is not MISSING:
                visit.seen[position] = Seen.of(found)

    def _change(self, visit: Visit, position: int, tensor: Any, target: ast.expr) -> Change:
        base = _base(tensor)
        old = base.grad_fn
        if old and visit.grad_enabled and old.next_functions:  # the change has added a node of its own
            old = old.next_functions[0][0]
        if old and autograd_graph.op_name(old) == "CopySlices" and autograd_graph.number(old) >= visit.start:
            old = old.next_functions[0][0]  # `x[i] += y` writes twice
        is_weight = base.is_leaf and base.requires_grad
        return Change(
            visit,
            position,
            tensor._version,
            (tuple(tensor.shape), tuple(base.shape)),
            autograd_graph.number(old) if old else None,
            base.requires_grad,
            is_weight,
            "" if is_weight else sharing.is_sole_holder(self.run.evidence(), target, tensor).reason,
        )

    def edited(self, successors: dict[ast.stmt, Successor], fix: Fix) -> None:
        """What was recorded of a statement that has been rewritten no longer holds."""
        outdated = set()
        for visit in self.trail.visits:
            successor = successors.get(visit.statement)
            if successor and successor.own and not successor.changed:
                visit.statement = successor.own
            elif tree.cell_of(visit.statement) is not self.run.latest(tree.cell_of(visit.statement)):
                outdated.add(id(visit))
        self.trail.visits[:] = [visit for visit in self.trail.visits if id(visit) not in outdated]
        self.trail.changes[:] = [change for change in self.trail.changes if id(change.visit) not in outdated]
        self.trail.passes[:] = [done for done in self.trail.passes if id(done.visit) not in outdated]
        self._open = {(visit.statement, key[1]): visit for key, visit in self._open.items()}


def _base(tensor: Any) -> Any:
    return tensor if tensor._base is None else tensor._base
