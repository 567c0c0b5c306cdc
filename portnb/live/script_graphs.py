"""TorchScript and export graphs as `Graph`s, and the places where two TorchScript graphs differ."""

from __future__ import annotations

import difflib
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from portnb.model import Graph, Node

# These pass values along, and are not drawn.
_PLUMBING = re.compile(r"prim::(GetAttr|NumToTensor|(List|Tuple|Dict)(Construct|Unpack))|aten::(Int|size)$")
_FRAME = re.compile(r"^(.+)\((\d+)\): ", re.MULTILINE)
_COMPARED = 256  # elements of a tensor constant
CONSTANT = "constant"


@dataclass(frozen=True)
class Origin:
    """What a node of a TorchScript graph does, and where it was recorded."""

    signature: str  # the op with its constant arguments
    layer: str  # the submodule's dotted name
    frames: tuple[tuple[str, int], ...]  # file and line, innermost first


def from_script(graph: Any, title: str, derived: bool = False) -> Graph:
    """A `torch._C.Graph`, such as `traced.graph`, with its submodules inlined. The graph is not changed."""
    return Graph(title, tuple(node for node, _ in script_nodes(graph)), derived)


def script_nodes(graph: Any) -> list[tuple[Node, Origin]]:
    """The inputs, tensor constants and ops of a `torch._C.Graph`. A node's id is its position."""
    graph = graph.copy()
    sys.modules["torch"]._C._jit_pass_inline(graph)
    rows: list[tuple[Node, Origin]] = []
    makers: dict[int, tuple[int, ...]] = {}
    literals: dict[int, str] = {}
    for value in graph.inputs():
        if value.type().kind() != "ClassType":
            makers[value.unique()] = (len(rows),)
            name = value.debugName().partition(".")[0]
            rows.append((Node(len(rows), name, *_typed(value), kind="input"), Origin("input", "", ())))
    for op in _in_order(graph):
        given = [value.unique() for value in op.inputs()]
        given += [value.unique() for block in op.blocks() for value in block.outputs()]
        sources = tuple(dict.fromkeys(maker for value in given for maker in makers.get(value, ())))
        literal, outputs = ",".join(literals.get(value, "") for value in given), list(op.outputs())
        is_constant = op.kind() == "prim::Constant"
        if is_constant:
            literal = _literal(op)
        if _PLUMBING.match(op.kind()) or (is_constant and outputs[0].type().kind() != "TensorType"):
            literals.update({value.unique(): literal for value in outputs})
            makers.update({value.unique(): () if op.kind() == "aten::size" else sources for value in outputs})
            continue
        name = CONSTANT if is_constant else op.kind().removeprefix("aten::")
        shape, device = _typed(outputs[0]) if outputs else ("", "")
        frames = tuple((path, int(line)) for path, line in _FRAME.findall(op.sourceRange()))
        layer = op.scopeName().rpartition("/")[2].removeprefix("__module").lstrip(".")
        makers.update({value.unique(): (len(rows),) for value in outputs})
        node = Node(len(rows), name, shape, device, sources)
        rows.append((node, Origin(f"{name}({literal})", layer, frames)))
    return rows


def _in_order(block: Any) -> Iterator[Any]:
    """A branch or a loop comes after the ops inside it."""
    for op in block.nodes():
        for inner in op.blocks():
            yield from _in_order(inner)
        yield op


def _typed(value: Any) -> tuple[str, str]:
    kind = value.type()
    if kind.kind() != "TensorType" or kind.sizes() is None:
        return "", ""
    return str(kind.sizes()), str(kind.device() or "")


def _literal(constant: Any) -> str:
    value = constant.output().toIValue() if constant.hasAttribute("value") else None
    if not isinstance(value, sys.modules["torch"].Tensor):
        return repr(value)
    if value.device.type != "cpu" or value.is_nested or "strided" not in str(value.layout):
        return "tensor"  # reading it would run a graph on the device
    flat = value.detach().flatten()
    return str(flat[:: max(1, len(flat) // _COMPARED)].tolist())


def differences(first: list[Origin], second: list[Origin]) -> tuple[list[int], list[int]]:
    """The positions in each graph of the nodes that the other lacks."""
    matcher = difflib.SequenceMatcher(
        None, [origin.signature for origin in first], [origin.signature for origin in second], autojunk=False
    )
    changes = [change for change in matcher.get_opcodes() if change[0] != "equal"]
    return (
        [index for _, start, end, _, _ in changes for index in range(start, end)],
        [index for _, _, _, start, end in changes for index in range(start, end)],
    )


def from_export(program: Any, title: str, derived: bool = False) -> Graph:
    """The graph of a `torch.export.ExportedProgram`, without its weights."""
    users = set(program.graph_signature.user_inputs)
    nodes: list[Node] = []
    ids: dict[Any, int] = {}
    for op in program.graph.nodes:
        value = op.meta.get("val")
        if (op.op != "call_function" and op.name not in users) or "_assert_tensor" in op.name:
            continue
        sources = tuple(ids[source] for source in op.all_input_nodes if source in ids)
        node = Node(len(nodes), getattr(op.target, "__name__", op.name).partition(".")[0], inputs=sources)
        if isinstance(value, sys.modules["torch"].Tensor):
            node = replace(node, shape=str(list(value.shape)), device=str(value.device))
        ids[op] = node.id
        nodes.append(replace(node, kind="input") if op.name in users else node)
    return Graph(title, tuple(nodes), derived)
