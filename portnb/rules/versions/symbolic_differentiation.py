"""TorchScript's own differentiator meets an op that it has no formula for.

"differentiation of aten::X is not supported" does not come from autograd. It comes from the symbolic
differentiator, which works on a traced graph and knows a short, fixed list of ops. The first torch_xla API
traced the model and its loss together and sent them there, so the loss was the usual victim, and another loss
does not help. Ordinary autograd has the derivative, on XLA too:

    -gradient_graph = torch._C._jit_differentiate(traced.graph)
    +traced(inputs, target).backward()

There is no automatic fix for a direct call, since a graph and a gradient are different things. `first-api`
ports code that got here through `XlaModel` or `XlaModule`.
"""

from __future__ import annotations

import ast
import re
from dataclasses import replace
from typing import Any

from portnb.live import autograd_graph, autograd_trail, objects, script_graphs
from portnb.model import Comparison, Graph
from portnb.rules import Evidence, Findings, on_error
from portnb.source import tree

SOURCES = ("https://github.com/pytorch/xla/blob/a4b3d27871/torch_xla_py/xla_model.py",)
_MESSAGE = r"differentiation of (\w+::\w+) is not supported"
_PURE = re.compile(
    r"aten::(?!\w*(batch|instance)_norm|embedding)\w*[^_]|prim::(Constant|\w+(Construct|Unpack)|NumToTensor)"
)


@on_error(_MESSAGE, needs="torch")
def unsupported_op(evidence: Evidence) -> Findings:
    op, node = re.findall(_MESSAGE, evidence.message)[0], evidence.site.node
    cause = (
        f"`{tree.brief(node)}` gives a traced graph to TorchScript's symbolic differentiator, which knows "
        f"only a fixed list of ops, and `{op}` is not on it. "
        + ("Another loss does not help. " if "loss" in op or "entropy" in op else "")
        + "Ordinary autograd has no such list: call the function, traced or not, and then `backward()` on "
        "its result. That is also how today's torch-xla trains."
    )
    graph = _given_graph(evidence, node)
    graphs = None if graph is None else _comparison(graph, op, autograd_trail.place(node))
    yield evidence.finding(node, f"TorchScript cannot differentiate `{op}`", cause, None, graphs)


def _given_graph(evidence: Evidence, call: ast.AST) -> Any:
    """The graph in the call's arguments, or that of the traced function which they name."""
    for value in (evidence.value(part) for part in ast.walk(call)):
        if objects.is_instance(value, "torch._C.Graph"):
            return value
        if objects.is_instance(value, "torch._C.ScriptFunction"):
            return value.graph
    return None


def _comparison(graph: Any, op: str, where: str) -> Comparison:
    name = op.partition("::")[2]
    before = script_graphs.from_script(graph, "TorchScript's differentiator")
    nodes = (replace(n, mark="failing", where=where) if n.op == name else n for n in before.nodes)
    after = _by_autograd(graph, name)
    note = "" if after else "This graph cannot run on stand-in inputs, so its autograd graph is not drawn."
    return Comparison((replace(before, nodes=tuple(nodes)),), (after,) if after else (), after_note=note)


def _by_autograd(graph: Any, name: str) -> Graph | None:
    """What autograd records when the same ops run on zeros. None if they may do more than give a value."""
    torch, kinds = objects.lookup("torch"), [value.type() for value in graph.inputs()]
    if not all(kind.kind() == "TensorType" and kind.sizes() is not None for kind in kinds):
        return None
    if not all(_PURE.fullmatch(node.kind()) for node in graph.nodes()):
        return None
    zeros = [torch.zeros(k.sizes(), dtype=k.dtype(), requires_grad=bool(k.requires_grad())) for k in kinds]
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            result = torch._C._jit_interpret_graph(graph.copy(), tuple(zeros))
    except RuntimeError:
        return None

    def label(node: Any) -> dict[str, str]:
        is_its = autograd_graph.op_name(node).lower() == name.replace("_", "")
        return {"mark": "added", "op": node.name()} if is_its else {}

    nodes = autograd_graph.walk(result)
    return autograd_graph.convert(nodes, "Ordinary autograd, on the same ops", label) if nodes else None
