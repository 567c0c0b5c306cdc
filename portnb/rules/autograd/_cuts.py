"""Finding where a loss lost its graph: an expression without one, computed from a value that has one."""

from __future__ import annotations

import ast
from dataclasses import dataclass, replace

from portnb.facts.dataflow import operands, sources, tells_form, upstream
from portnb.live import autograd_graph, autograd_trail, objects
from portnb.live.autograd_trail import Seen
from portnb.model import Comparison, Graph, Node
from portnb.rules import MISSING
from portnb.rules.autograd._failure import TITLE, Backward
from portnb.source import flow, tree

WRAPPERS = ("tensor", "as_tensor", "Tensor", "FloatTensor", "DoubleTensor", "Variable")
DETACHERS = ("detach", "data")
NUMBERS = ("item", "tolist", "numpy")
_WITH_INDICES = ("max", "min", "topk", "sort")
_DISCRETE = (
    "indices",
    "argmax",
    "argmin",
    "argsort",
    "long",
    "int",
    "bool",
    "eq",
    "ne",
    "gt",
    "lt",
    "ge",
    "le",
    "sample",
)


@dataclass(frozen=True)
class Cut:
    node: ast.expr
    source: ast.expr  # the operand that still has a graph
    op: str


def seen(backward: Backward, node: ast.expr) -> Seen | None:
    if recorded := backward.trail.seen(node):
        return recorded
    value = backward.evidence.value(node) if backward.evidence.program.has_run(node) else MISSING
    return None if value is MISSING else Seen.of(value)


def _op(backward: Backward, node: ast.expr) -> str:
    if isinstance(node, ast.Attribute):
        return node.attr
    return backward.evidence.program.callee(node) or ("comparison" if isinstance(node, ast.Compare) else "")


def _cuts_by_name(backward: Backward, node: ast.expr) -> bool:
    builtin = backward.evidence.program.called(node) in ("float", "int")
    return builtin or _op(backward, node) in (*WRAPPERS, *DETACHERS, *NUMBERS, *_DISCRETE, "comparison")


def has_graph(backward: Backward, node: ast.expr) -> bool:
    """By its recorded value. Where there is none, by the nearest recorded values that it comes from."""

    def settles(part: ast.expr) -> bool:
        return seen(backward, part) is not None or _cuts_by_name(backward, part)

    behind = upstream(backward.evidence.program, node, stop=settles)
    return any((value := seen(backward, part)) and value.tracked for part in behind)


def find(backward: Backward) -> list[Cut]:
    program, found = backward.evidence.program, []
    for node, fed in backward.upstream.items():
        if _op(backward, node) in _WITH_INDICES and isinstance(fed, ast.Name) and isinstance(node, ast.Call):
            taken = seen(backward, fed)  # `_, predicted = torch.max(scores, 1)`
            sources_with_graph = [part for part in operands(node) if has_graph(backward, part)]
            if taken and not taken.tracked and sources_with_graph:
                found.append(Cut(node, sources_with_graph[0], "index"))
                continue
        if tells_form(program, node) or not isinstance(
            node, (ast.Call, ast.Attribute, ast.Compare, ast.Subscript)
        ):
            continue
        if not _cuts_by_name(backward, node):
            value = seen(backward, node)
            plain = isinstance(node, ast.Attribute) or (
                isinstance(node, ast.Call) and flow.callees(program, node)
            )
            if (
                plain
                or value is None
                or value.tracked
                or value.kind != "tensor"
                or _runs_module(backward, node)
            ):
                continue
        elif (value := seen(backward, node)) and value.tracked and value.op:
            continue
        source = next((part for part in operands(node) if has_graph(backward, part)), None)
        if source and not tree.call_of(node):
            found.append(Cut(node, source, _op(backward, node) or "index"))
    return found


def _runs_module(backward: Backward, node: ast.expr) -> bool:
    called = seen(backward, node.func) if isinstance(node, ast.Call) else None
    return called is not None and called.kind == "module"


def graphs(backward: Backward, cut: Cut) -> Comparison:
    """What autograd recorded up to the cut, then the ops from there to the loss, which it did not."""
    value = backward.evidence.value(cut.source)
    live = autograd_graph.walk(value)
    if live:
        nodes = list(autograd_graph.convert(live, TITLE).nodes)
        feeding = [live.index(t.grad_fn) for t in objects.tensors_in(value) if t.grad_fn in live]
    else:  # the tensor is gone, and its graph with it
        nodes = []
        feeding = _recorded(backward, cut.source, nodes, {})
    step: ast.expr | None = cut.node
    while step is not None:
        if step is cut.node or (isinstance(step, (ast.Call, ast.BinOp)) and seen(backward, step)):
            name = _op(backward, step) or (type(step.op).__name__ if isinstance(step, ast.BinOp) else "call")
            node = _node(backward, step, len(nodes), name, feeding)
            nodes.append(replace(node, mark="failing") if step is cut.node else node)
            feeding = [node.id]
        step = backward.upstream[step]
    return Comparison(before=(Graph(TITLE, tuple(nodes)),))


def _recorded(
    backward: Backward, node: ast.expr, nodes: list[Node], known: dict[ast.expr, list[int]]
) -> list[int]:
    """Add the recorded ops behind an expression to `nodes`. Returns the ids of those that give its value."""
    if node not in known and len(known) < 100:
        known[node] = []
        value = seen(backward, node)
        if value is None or value.tracked:
            parts = sources(backward.evidence.program, node)
            known[node] = list(
                dict.fromkeys(i for part in parts for i in _recorded(backward, part, nodes, known))
            )
            if value and value.op and not (isinstance(node, ast.Name) and known[node]):
                nodes.append(_node(backward, node, len(nodes), value.op, known[node]))
                known[node] = [len(nodes) - 1]
    return known.get(node, [])


def _node(backward: Backward, node: ast.expr, index: int, op: str, inputs: list[int]) -> Node:
    value = seen(backward, node)
    shape, device = (str(value.shape), value.device) if value and value.kind == "tensor" else ("", "")
    return Node(index, op, shape, device, tuple(inputs), where=autograd_trail.place(node))
