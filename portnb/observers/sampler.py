"""Follows one iteration of a loop statement by statement: what each cost, and the shapes and numbers it used."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any

from portnb.facts.profile import Cost, Sample, TensorFact, fact_of
from portnb.live import frames, objects
from portnb.live.peek import MISSING, peek
from portnb.runtime.parts import operands
from portnb.source import tree
from portnb.targets import xla_metrics
from portnb.targets.xla_metrics import Reading

_FREE = Cost()


def cost_between(start: Reading, end: Reading) -> Cost:
    """Counters that the user cleared meanwhile count as nothing."""
    if start == end or end.tensors < start.tensors:
        return _FREE
    fallbacks = {}
    if start.fallbacks != end.fallbacks:
        before = dict(start.fallbacks)
        moved = ((name, count - before.get(name, 0)) for name, count in end.fallbacks)
        fallbacks = {name.removeprefix("aten::"): count for name, count in moved if count > 0}
    compiles = max(0, end.compiles - start.compiles)
    executions = compiles + max(0, end.cached - start.cached)
    return Cost(compiles, executions, max(0, end.syncs - start.syncs), end.tensors - start.tensors, fallbacks)


def value_of(node: ast.AST, variables: Mapping[str, Any]) -> Any:
    return peek(node, lambda n: variables.get(n.id, MISSING) if isinstance(n, ast.Name) else MISSING)


class Sampler:
    """With `hashes` it also hashes the pending graph after each statement, which only a slow loop repays."""

    def __init__(self, loop: ast.stmt, frame: FrameType, reading: Reading, hashes: bool):
        self.sample = Sample()
        self._hashes, self._reading, self._nodes = hashes, reading, xla_metrics.nodes_run()
        self._open: list[tuple[ast.stmt, int]] = [(loop, id(frame))]  # begun, and not known to have ended
        self._note(_places(loop, ast.Store), frames.variables(frame))

    def entering(self, statement: ast.stmt, frame: FrameType) -> None:
        callers, outer = set(), frame.f_back
        while outer:
            callers.add(id(outer))
            outer = outer.f_back
        while len(self._open) > 1:  # `break`, `continue` and errors end statements unannounced
            top, home = self._open[-1]
            if home in callers or (home == id(frame) and tree.contains(top, statement)):
                break
            self._open.pop()
        self._charge(self._open[-1][0])
        self._open.append((statement, id(frame)))
        if statement not in self.sample.costs:
            self.sample.costs[statement] = _FREE
            self._note(_places(statement, ast.Load), frames.variables(frame))

    def leaving(self, statement: ast.stmt, frame: FrameType) -> None:
        if (statement, id(frame)) not in self._open[1:]:
            return
        del self._open[self._open.index((statement, id(frame)), 1) :]
        self._charge(statement)
        if tree.blocks(statement):
            return
        variables, results = frames.variables(frame), []
        for index, part in enumerate(operands(statement)):
            value = variables.get(f"{objects.HIDDEN}{index}")
            if (fact := fact_of(value)) is not None:
                self.sample.facts.setdefault(part, fact)
                results += [value] if isinstance(fact, TensorFact) and fact.on_xla else []
        self._note(_places(statement, ast.Store), variables)
        if self._hashes and results and (graph := xla_metrics.graph_hash(results)):
            self.sample.graphs.setdefault(statement, graph)

    def close(self, cost: Cost) -> Sample:
        self._charge(self._open[0][0])
        self.sample.cost, self.sample.nodes = cost, xla_metrics.nodes_run() - self._nodes
        return self.sample

    def _charge(self, statement: ast.stmt) -> None:
        """Put down to a statement what has happened since the last event."""
        before, self._reading = self._reading, xla_metrics.read()
        if before != self._reading:
            costs = self.sample.costs
            costs[statement] = costs.get(statement, _FREE) + cost_between(before, self._reading)

    def _note(self, places: Iterable[ast.AST], variables: Mapping[str, Any]) -> None:
        for node in places:
            if (fact := fact_of(value_of(node, variables))) is not None:
                self.sample.facts.setdefault(node, fact)


def _places(statement: ast.stmt, context: type[ast.expr_context]) -> list[ast.AST]:
    """The names and attributes that a statement reads, or writes. An `if` stands for its branches too."""
    if isinstance(statement, tree.SCOPES):
        return []
    nodes = list(tree.walk(statement) if isinstance(statement, ast.If) else tree.header(statement))
    own = {
        n for node in nodes if isinstance(node, ast.comprehension) for n in tree.names_written(node.target)
    }
    return [
        node
        for node in nodes
        if isinstance(node, (ast.Name, ast.Attribute))
        and (isinstance(node.ctx, context) or isinstance(tree.parent(node), ast.AugAssign))
        and getattr(tree.root_name(node), "id", None) not in own
    ]
