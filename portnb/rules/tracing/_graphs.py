"""The graphs of a tracing finding: where two of them part, and the user's line behind that."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from typing import Any

from portnb.live import frames, objects, script_graphs
from portnb.live.autograd_trail import place
from portnb.live.script_graphs import Origin
from portnb.model import Comparison, Graph, Node
from portnb.rules.tracing import _errors, _lines
from portnb.rules.tracing._calls import Tracing
from portnb.rules.tracing._trials import Trial
from portnb.source import tree

Rows = list[tuple[Node, Origin]]
STOPPED = "The tracer stopped before it had a graph."


@dataclass(frozen=True)
class GraphDivergence:
    """Two graphs of one model, with the nodes that differ marked."""

    graphs: tuple[Graph, ...]
    sentence: str  # names the first node that differs
    line: ast.AST | None  # the statement of the user's model behind that node
    layer: str
    ops: frozenset[str]  # of all the nodes that differ


def _line_of(tracing: Tracing, origin: Origin) -> ast.AST | None:
    """The innermost statement of the user's that recorded a node, short of the tracer's own call."""
    for path, line in origin.frames:
        if path.endswith("_trace.py"):
            break
        if node := _lines.statement_at(tracing.evidence.program, path, line):
            return node
    return None


def _marked(tracing: Tracing, rows: Rows, marks: dict[int, Any], title: str, derived: bool) -> Graph:
    def drawn(node: Node, origin: Origin) -> Node:
        if node.id not in marks:
            return node
        line = _line_of(tracing, origin)
        return replace(node, mark=marks[node.id], where=place(line) if line else origin.layer)

    return Graph(title, tuple(drawn(*row) for row in rows), derived)


def part(tracing: Tracing, pair: Sequence[Any], titles: Sequence[str], derived: bool) -> GraphDivergence:
    """Compare two `torch._C.Graph`s."""
    sides = [script_graphs.script_nodes(graph) for graph in pair]
    changed = script_graphs.differences(*([origin for _, origin in rows] for rows in sides))
    graphs, firsts = [], []
    leading = [rows[positions[0]][0].op for rows, positions in zip(sides, changed, strict=True) if positions]
    for rows, positions, title in zip(sides, changed, titles, strict=True):
        if leading != [script_graphs.CONSTANT] * 2:  # a constant is then only an argument of what differs
            constants = {node.id for node, _ in rows if node.op == script_graphs.CONSTANT}
            positions = sorted(positions, key=constants.__contains__)
        marks = dict.fromkeys(positions, "removed") | dict.fromkeys(positions[:1], "failing")
        graphs.append(_marked(tracing, rows, marks, title, derived))
        firsts += [(*rows[position], title.lower()) for position in positions[:1]]
    ops = frozenset(rows[i][0].op for rows, positions in zip(sides, changed, strict=True) for i in positions)
    if not firsts:
        return GraphDivergence(
            tuple(graphs), "The two graphs hold the same ops, joined differently.", None, "", ops
        )
    node, origin, title = firsts[0]
    if len(firsts) == 1:
        difference = f"`{node.op}`, which only the {title} has"
    elif firsts[1][0].op == node.op:
        what = "value" if node.op == script_graphs.CONSTANT else "arguments"
        difference = f"`{node.op}`, with other {what} in the {firsts[1][2]}".replace(
            "other value", "another value"
        )
    else:
        difference = f"`{node.op}` in the {title} against `{firsts[1][0].op}` in the {firsts[1][2]}"
    line = next(filter(None, (_line_of(tracing, first[1]) for first in firsts)), None)
    where = f", from `{_lines.headline(line)}` ({place(line)})" if line else ""
    where = where or (f", in the layer `{origin.layer}`" if origin.layer else "")
    return GraphDivergence(
        tuple(graphs), f"The graphs first part at {difference}{where}.", line, origin.layer, ops
    )


class _LastCheck:
    key: object = None
    divergence: GraphDivergence | None = None


def of_failed_check(tracing: Tracing) -> GraphDivergence | None:
    """The two graphs that the tracer's own check has just compared."""
    last, error = tracing.evidence.observations.of(_LastCheck), tracing.evidence.error
    frame = _errors.library_frames(tracing.evidence).get("torch.jit._trace._check_trace")
    given = frames.locals_of(frame) if frame else {}
    if "check_mod_func" not in given:
        return None
    if last.key != (id(error), tracing.node):
        pair = given["traced_func"].graph, given["check_mod_func"].graph
        last.key, last.divergence = (id(error), tracing.node), part(tracing, pair, ("Trace", "Check"), False)
    return last.divergence


def blamed(
    tracing: Tracing, made: Any, at_fault: Callable[[Node, ast.AST | None], bool]
) -> tuple[Graph, ...]:
    """A trace that portnb made of the code as it stands, with the nodes at fault marked."""
    if made is None:
        return ()
    rows = script_graphs.script_nodes(made.graph)
    marks = {node.id: "failing" for node, origin in rows if at_fault(node, _line_of(tracing, origin))}
    return (_marked(tracing, rows, marks, "Trace", True),)


def from_lines(tracing: Tracing, made: Any, nodes: Sequence[ast.AST]) -> tuple[Graph, ...]:
    """The same, where the constants and selections that these nodes' statements recorded are at fault."""
    statements = set(map(tree.statement_of, nodes))
    names = {name for statement in statements for name in tree.names_written(statement)}

    def at_fault(node: Node, line: ast.AST | None) -> bool:
        if node.op == script_graphs.CONSTANT and line:
            return line in statements or bool(names & tree.names_read(line))
        return line in statements and node.op in ("index", "masked_select", "nonzero")

    return blamed(tracing, made, at_fault)


def comparison(before: Sequence[Graph], trial: Trial | None = None) -> Comparison:
    """`before` beside the graph of a trial, in which the ops that one of those graphs lacks are marked."""
    note = "" if before else STOPPED
    if trial is None:
        return Comparison(_remarked(before, lambda node: "failing"), (), note, "No fix is known.")
    if trial.made is None:
        return Comparison(tuple(before), (), note, "Another fault still stops the tracer after this fix.")
    if objects.is_instance(trial.made, "torch.export.ExportedProgram"):
        after = script_graphs.from_export(trial.made, "Exported graph")
    else:
        after = script_graphs.from_script(trial.made.graph, "Fixed graph")
    new = {node.id for graph in before for node in _lacking(graph, after) if node.kind == "op"}
    nodes = [replace(node, mark="added") if node.id in new else node for node in after.nodes]
    kept = {node.op for node in after.nodes}
    before = _remarked(before, lambda node: "" if node.op in kept else "removed")
    return Comparison(before, (replace(after, nodes=tuple(nodes)),), note)


def _lacking(graph: Graph, other: Graph) -> list[Node]:
    """The nodes of `other` that have no counterpart in `graph`."""
    ours, theirs = ([node.op for node in side.nodes] for side in (graph, other))
    changes = SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes()
    return [node for tag, _, _, start, end in changes if tag != "equal" for node in other.nodes[start:end]]


def _remarked(graphs: Sequence[Graph], mark: Callable[[Node], Any]) -> tuple[Graph, ...]:
    """A node that differs between two traces counts as removed only if the fix does remove it."""

    def changed(node: Node) -> Node:
        return replace(node, mark=mark(node)) if node.mark == "removed" else node

    return tuple(replace(graph, nodes=tuple(map(changed, graph.nodes))) for graph in graphs)
