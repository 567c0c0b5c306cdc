"""Reading a live autograd graph, and turning it into a `Graph` that holds no tensors."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from portnb.live import objects
from portnb.model import Graph, Node

MOST_NODES = 20_000
_VIEWS = re.compile(
    r"T|Transpose|Permute|View|UnsafeView|ReshapeAlias|Select|Slice|Squeeze|Unsqueeze|Expand|AsStrided|Alias"
    r"|Split|SplitWithSizes|Unbind"
)


def inputs(node: Any) -> list[Any]:
    return [source for source, _ in node.next_functions if source is not None]


def walk(value: Any, limit: int = MOST_NODES) -> list[Any]:
    """The autograd nodes behind a value's tensors, each after its inputs."""
    tensors = filter(objects.is_tensor, objects.tensors_in(value))  # a module may hold anything as a buffer
    return behind([tensor.grad_fn for tensor in tensors if tensor.grad_fn], limit)


def behind(roots: Iterable[Any], limit: int = MOST_NODES) -> list[Any]:
    ordered = []
    seen: set[Any] = set()
    pending = [(root, False) for root in roots]
    while pending:
        node, finished = pending.pop()
        if finished:
            ordered.append(node)
        elif node not in seen and len(seen) < limit:
            seen.add(node)
            pending += [(node, True), *((source, False) for source in reversed(inputs(node)))]
    return ordered


def leaf(node: Any) -> Any:
    """The tensor whose gradient a node accumulates, or None for an op."""
    return node.variable if type(node).__name__ == "AccumulateGrad" else None


def moved_leaf(tensor: Any) -> Any:
    """The leaf on the CPU that an XLA tensor was copied from, or None. Either may have changed since."""
    is_copy = tensor.is_xla and tensor.grad_fn and op_name(tensor.grad_fn) == "ToCopy"
    source = leaf(inputs(tensor.grad_fn)[0]) if is_copy else None
    return source if source is not None and source.is_cpu and source.dtype == tensor.dtype else None


def number(node: Any) -> int:
    """Autograd numbers its ops in the order that they ran."""
    return node._sequence_nr()


def op_name(node: Any) -> str:
    """`Relu` for `ReluBackward0`."""
    name = node.name().rstrip(">").rpartition("::")[2]
    return re.sub(r"(Backward\d*|AutogradFunction)$", "", name)


def with_bases(node: Any) -> Iterator[Any]:
    """A node and, while it is a view, the nodes of what it views."""
    yield node
    while _VIEWS.fullmatch(op_name(node)) and inputs(node):
        yield (node := inputs(node)[0])


def complaints(node: Any) -> list[str]:
    """What autograd says of the tensors that a node saved and can no longer use."""
    found = []
    for name in dir(type(node)):
        if name.startswith("_saved_") or name == "saved_tensors":  # the latter in an `autograd.Function`
            try:
                getattr(node, name)
            except RuntimeError as error:
                found.append(str(error))
    return found


def convert(nodes: list[Any], title: str, label: Callable[[Any], dict[str, Any]] = lambda node: {}) -> Graph:
    """`label` gives the fields of a `Node` that autograd does not know, such as its mark."""
    ids = {node: index for index, node in enumerate(nodes)}
    converted = []
    for node, index in ids.items():
        tensor = leaf(node)
        result = tensor if tensor is not None else next(iter(getattr(node, "_input_metadata", ())), None)
        fields: dict[str, Any] = {
            "op": op_name(node) if tensor is None else type(tensor).__name__,
            "kind": "op" if tensor is None else "input",
            "inputs": tuple(ids[source] for source in inputs(node) if source in ids),
        }
        if result is not None and not getattr(result, "is_nested_tensor", False):
            fields |= {"shape": str(tuple(result.shape)), "device": str(result.device)}
        converted.append(Node(index, **(fields | label(node))))
    return Graph(title, tuple(converted))
