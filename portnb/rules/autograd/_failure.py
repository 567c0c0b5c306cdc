"""What the differentiation rules know of a backward pass, and the graphs that they draw from it."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from portnb.facts.dataflow import upstream
from portnb.live import autograd_graph, autograd_trail, objects
from portnb.live.autograd_trail import Trail
from portnb.model import Comparison, Graph, Node
from portnb.rules import Evidence
from portnb.source import tree

TITLE = "Autograd graph"
NEVER_RAN = Comparison(
    before_note="The fix was made before this code ran, so there is no graph of the fault."
)


def trail_of(evidence: Evidence) -> Trail:
    return evidence.observations.of(Trail)


@dataclass
class Backward:
    """A backward pass that has failed, or that is about to run."""

    evidence: Evidence
    call: ast.AST
    outputs: Any

    @classmethod
    def failed(cls, evidence: Evidence) -> Backward | None:
        """The error may come from the `backward` of the user's own `autograd.Function`, further in."""
        for depth in range(len(evidence.stack), 0, -1):
            outer = replace(evidence, stack=evidence.stack[:depth])
            for name, variables in outer.library_calls():
                if name in ("torch.autograd.backward", "torch.autograd.grad"):
                    return cls(outer, outer.site.node, variables.get("tensors", variables.get("outputs")))
        return None

    @property
    def trail(self) -> Trail:
        return trail_of(self.evidence)

    @cached_property
    def nodes(self) -> list[Any]:
        return autograd_graph.walk(self.outputs)

    @cached_property
    def loss(self) -> ast.expr | None:
        """What is differentiated: a tensor, or the function that `hessian` and its kind are given."""
        program = self.evidence.program
        if isinstance(self.call, ast.Call) and program.called(self.call) in autograd_trail.FUNCTIONAL:
            return tree.argument(self.call, 0, "func")
        return autograd_trail.differentiated(program, self.call)

    @cached_property
    def upstream(self) -> dict[ast.expr, ast.expr | None]:
        return upstream(self.evidence.program, self.loss) if self.loss else {}

    def can_redo(self, nodes: Iterable[Any]) -> bool:
        """Whether this cell made these nodes. If an earlier one did, a redo would change nothing."""
        first = self.trail.visits[0].start if self.trail.visits else 0
        return all(autograd_graph.number(node) >= first for node in nodes)

    def complaining(self, words: str) -> dict[Any, str]:
        """The nodes whose saved tensors autograd refuses with these words, each with the message."""
        program = self.evidence.program
        if program.references("torch.utils.checkpoint") or program.methods("gradient_checkpointing_enable"):
            return {}  # asking for a checkpointed tensor would run the user's forward pass
        return {n: said for n in self.nodes for said in autograd_graph.complaints(n) if words in said}

    def graphs(self, failing: Collection[Any], op: str = "") -> Comparison:
        """`op` names a failing node that autograd knows only as `NotImplemented`."""
        if not self.nodes:
            return Comparison(before_note="The loss has no autograd graph.")
        at_fault = set(failing)

        def label(node: Any) -> dict[str, Any]:
            if node not in at_fault:
                return {}
            makers = self.trail.makers(node)
            fields = {"mark": "failing", "where": autograd_trail.place(makers[-1]) if makers else ""}
            return fields | ({"op": op} if op and autograd_graph.op_name(node) == "NotImplemented" else {})

        return Comparison(before=(autograd_graph.convert(self.nodes, TITLE, label),))


def refused_op(evidence: Evidence, at: ast.AST, op: str, parts: Iterable[ast.expr]) -> Comparison:
    """The graph behind an op's operands, and the op itself, which autograd refused to record."""
    tensors = [tensor for part in parts for tensor in objects.tensors_in(evidence.value(part), depth=1)][:6]
    live = autograd_graph.walk(tensors)
    nodes, inputs = list(autograd_graph.convert(live, TITLE).nodes), []
    for tensor in tensors:
        if tensor.grad_fn in live:
            inputs.append(live.index(tensor.grad_fn))
        else:
            inputs.append(len(nodes))
            nodes.append(replace(_like(tensor, len(nodes), type(tensor).__name__), kind="input"))
    last = _like(tensors[0], len(nodes), op) if tensors else Node(len(nodes), op)
    last = replace(last, inputs=tuple(inputs), mark="failing", where=autograd_trail.place(at))
    return Comparison(before=(Graph(TITLE, (*nodes, last)),))


def _like(tensor: Any, index: int, op: str) -> Node:
    return Node(index, op, str(tuple(tensor.shape)), str(tensor.device))


def optimizer_of(evidence: Evidence, tensors: Iterable[Any]) -> tuple[str, Any] | None:
    """The first optimizer that steps one of these tensors, with an expression for it."""
    wanted = set(map(id, tensors))
    held = objects.optimizers(evidence.variables).items()
    return next(((name, o) for name, o in held if wanted & set(map(id, objects.tensors_in(o)))), None)
