"""Runs a recipe beside the op that it replaces, on a copy of the arguments that the cell really gave it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from portnb.facts.violations import LimitViolation
from portnb.fixes.reclassing import recipe_object
from portnb.live import objects
from portnb.live.op_graph import OpRecorder, describe
from portnb.model import Comparison, Graph, Node

NUMPY_WORDS = {"axis": "dim", "keepdims": "keepdim"}  # torch's functions take these, and the recipes do not
_INPUTS_DRAWN = 6
_TOLERANCE = 1e-4


def check_recipe(violation: LimitViolation, recipe: str, reduction: str = "") -> Comparison | None:
    """The graphs of both. None if the recipe refuses these arguments, or gives other values."""
    import torch

    name, formula = recipe.partition(".")[2], recipe_object(recipe)
    try:
        with torch.no_grad():
            wanted = _call(violation.function, violation)()
            wanted = getattr(wanted, reduction)() if reduction else wanted
            rewritten = _call(formula, violation)
            with OpRecorder() as recorder:
                got = rewritten()
            wanted, got = objects.tensors_in(wanted)[0], objects.tensors_in(got)[0]
            scale = float(wanted.nan_to_num(0, 0, 0).abs().max()) if wanted.numel() else 0
            torch.testing.assert_close(got, wanted, rtol=_TOLERANCE, atol=_TOLERANCE * scale, equal_nan=True)
    except Exception:
        return None
    nodes = tuple(replace(node, mark="added") if node.kind == "op" else node for node in recorder.nodes)
    return Comparison((as_called(violation, wanted, reduction),), (_few_inputs(Graph(name, nodes)),))


def _call(function: Any, violation: LimitViolation) -> Callable[[], Any]:
    """A call on copies, in float32 so that one tolerance serves."""
    from torch.utils._pytree import tree_map

    def copied(part: Any) -> Any:
        if not objects.is_tensor(part):
            return part
        return (part.float() if part.is_floating_point() else part).to("cpu", copy=True)

    args, kwargs = tree_map(copied, (violation.args, violation.kwargs))
    return lambda: function(*args, **{NUMPY_WORDS.get(word, word): value for word, value in kwargs.items()})


def as_called(violation: LimitViolation, result: Any = None, reduction: str = "") -> Graph:
    """The call that broke the limit, under its inputs."""
    from torch.utils._pytree import tree_leaves

    tensors = filter(objects.is_tensor, tree_leaves((violation.args, violation.kwargs)))
    nodes = [Node(index, "tensor", *describe(tensor), kind="input") for index, tensor in enumerate(tensors)]
    shape = describe(result)[0] if result is not None else ""
    op = "index by mask" if violation.op == "__getitem__" else violation.op
    nodes.append(Node(len(nodes), op, "" if reduction else shape, "", tuple(range(len(nodes))), "failing"))
    if reduction:
        nodes.append(Node(len(nodes), reduction, shape, "", (len(nodes) - 1,)))
    return _few_inputs(Graph(op, tuple(nodes)))


def _few_inputs(graph: Graph) -> Graph:
    """Draws the hundreds of tensors that go into one op as one box."""
    nodes = {node.id: node for node in graph.nodes}
    hidden: set[int] = set()
    for node in graph.nodes:
        given = [source for source in node.inputs if nodes[source].kind == "input"]
        if len(given) > _INPUTS_DRAWN:
            nodes[given[0]] = replace(nodes[given[0]], op=f"{len(given)} tensors")
            nodes[node.id] = replace(node, inputs=tuple(i for i in node.inputs if i not in given[1:]))
            hidden.update(given[1:])
    hidden -= {source for node in nodes.values() for source in node.inputs}
    return replace(graph, nodes=tuple(node for node in nodes.values() if node.id not in hidden))
