"""Makes the two sides of a comparison from recorded ops, and marks what a fix added or removed."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from portnb.facts.evidence import Evidence
from portnb.live import objects, op_graph
from portnb.live.op_graph import OpRecorder
from portnb.model import Comparison, Finding, Graph, Node
from portnb.source import edits, tree

Line = tuple[int, int]  # a cell's key, and a line of it as the user wrote it
_SYNCS = ("sync(", "mark_step(", "barrier=True", "DeviceLoader(")
_MOVES_THE_WORK = ("device-choice", "no-device")
_MOST_OPERANDS = 4
_FIRST_OPS = 12  # shown where a fix added no op of its own
OFFERED = "The fix has not been applied, so this side has not run."


def line_of(node: ast.AST) -> Line:
    cell = tree.cell_of(node)
    return cell.key, cell.original_line(tree.span(node)[0])


def failure(evidence: Evidence, tape: OpRecorder | None) -> Graph:
    """What ran up to an error if that was being recorded, and otherwise the failing call with its tensors."""
    where = _where(evidence.site.node)
    if tape and tape.recording and tape.nodes and tape.nodes[-1].mark == "failing":
        last = tape.nodes[-1]
        graph = op_graph.without(
            tape.graph("What ran up to the error"), lambda n: bool(n.mark) and n is not last
        )
        return replace(graph, nodes=(*graph.nodes[:-1], replace(graph.nodes[-1], where=where)))
    op, operands = _failing_call(evidence)
    inputs = [
        Node(number, name, *op_graph.describe(tensor), kind="input")
        for number, (name, tensor) in enumerate(operands[:_MOST_OPERANDS])
    ]
    failed = Node(len(inputs), op, inputs=tuple(range(len(inputs))), mark="failing", where=where)
    return Graph("The call that failed, and its tensors", (*inputs, failed) if inputs else ())


def _failing_call(evidence: Evidence) -> tuple[str, list[tuple[str, Any]]]:
    """The innermost call that was given tensors: in a library if there is one, or else the user's own."""
    calls = evidence.library_calls()
    for depth, (_, variables) in reversed(list(enumerate(calls, 1))):
        if operands := [pair for key, value in variables.items() for pair in _named(key, value)]:
            layer = variables.get("self")
            own = list(layer._parameters.items()) if objects.is_module(layer) else []
            operands += [pair for key, value in own for pair in _named(key, value)]
            name = _public_name([name for name, _ in calls[:depth]])
            return name, list({id(t): (key, t) for key, t in operands}.values())
    node = evidence.site.node
    parts: list[ast.AST] = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Call):
        receiver = [node.func.value] if isinstance(node.func, ast.Attribute) else []
        parts = [*receiver, *node.args, *(word.value for word in node.keywords)]
    parts = [item for part in parts for item in getattr(part, "elts", [part]) if isinstance(item, ast.expr)]
    operands = [pair for part in parts for pair in _named(tree.brief(part, 28), evidence.value(part))]
    return tree.brief(node.func if isinstance(node, ast.Call) else node, 32), operands


def _public_name(calls: list[str]) -> str:
    """The innermost of these dotted names that a user would know, as `Linear.forward` or `linear`."""
    public = [name for name in calls if "<" not in name and not name.rpartition(".")[2].startswith("_")]
    owner, name = (public or calls)[-1].split(".")[-2:]
    return f"{owner}.{name}" if owner[0].isupper() else name


def _named(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if objects.is_tensor(value):
        yield name, value
    elif type(value) in (list, tuple):
        yield from ((f"{name}[{i}]", item) for i, item in enumerate(value[:2]) if objects.is_tensor(item))


def of_error(
    finding: Finding, failed: Graph, tape: OpRecorder | None, start: int, line: Line
) -> Comparison | None:
    """The failure, beside what ran from the fix to the end of the statement that had failed."""
    before = (failed,) if failed.nodes else ()
    if finding.fix is None or not finding.fix.applied or tape is None:
        why = "portnb has no fix for this." if finding.fix is None else OFFERED
        why = "The ops after the fix were not recorded." if finding.fix and finding.fix.applied else why
        return Comparison(before, after_note=why) if before else None
    graph = _marked(tape, "What ran after the fix", _Change([finding]), start)
    end = _end_of(line, tape, start)
    if end > start + _FIRST_OPS and not any(node.mark for node in graph.nodes if node.id < end):
        graph, end = replace(graph, title="The first ops after the fix"), start + _FIRST_OPS
    after = replace(graph, nodes=tuple(node for node in graph.nodes if node.id < end))
    if not any(node.id >= start for node in after.nodes):
        return Comparison(before, after_note="The fixed code ran no op here.") if before else None
    return Comparison(before, (after,), "" if before else "It failed before any op was given a tensor.")


def of_accepted(
    finding: Finding, before: Graph, tape: OpRecorder | None, start: int, line: Line
) -> Comparison | None:
    """What ran while a fix was on offer, beside the same stretch of the run that has it."""
    if tape is None or any(node.mark == "failing" for node in before.nodes):
        return of_error(finding, before, tape, start, line)
    return Comparison((before,), (_marked(tape, f"{before.title}, with the fix", _Change([finding]), start),))


def _end_of(line: Line, tape: OpRecorder, start: int) -> int:
    """The first node after the next visit to a line, or the end of the tape."""
    reached = False
    for number, origin in tape.origins.items():
        if number >= start:
            here = any(line_of(tree.statement_of(node)) == line or line_of(node) == line for node in origin)
            if reached and not here:
                return max(n for n in tape.origins if n < number) + 1
            reached = reached or here
    return len(tape.nodes)


def of_step(
    findings: Sequence[Finding], tape: OpRecorder, title: str, earlier: OpRecorder | None, ran_before: bool
) -> Comparison | None:
    """One step, for findings whose fixes were either all applied or all offered. None if it shows nothing."""
    change = _Change(findings)
    if not all(finding.fix and finding.fix.applied for finding in findings):
        ran = _marked(tape, title, change.reversed(), mark="removed")
        return Comparison((ran,), after_note=OFFERED) if ran.nodes else None
    after = _marked(tape, title, change)
    if earlier and after.nodes:
        before = _marked(earlier, "A step before the fix", change.reversed(), mark="removed")
        if all(node.op != op_graph.EARLY_RUN for node in after.nodes):
            before = _with_mark(before, "removed", lambda node: node.op == op_graph.EARLY_RUN)
        return Comparison((before,), (after,))
    moved = any(finding.rule in _MOVES_THE_WORK for finding in findings)
    if moved and any(node.device.startswith("xla") for node in after.nodes):
        return _moved(after, "cuda" if "cuda" in change.removed and "cpu" not in change.removed else "cpu")
    if any(finding.rule == "host-read" for finding in findings) and (deferred := _deferred(after)):
        return deferred
    if not any(node.mark for node in after.nodes):
        return None
    if all(node.kind == "boundary" for node in after.nodes if node.mark):
        before = op_graph.without(after, lambda node: bool(node.mark))
        return Comparison((replace(before, title="The same step, with no end", derived=True),), (after,))
    if ran_before:
        return Comparison((), (after,), "The ops before the fix were not recorded.")
    return Comparison((), (after,), "The fix was applied before the cell started, so this side never ran.")


def _moved(after: Graph, device: str) -> Comparison:
    """Without the fix the same ops would have been sent to another device, which has no steps to end."""
    devices = {node.id: node.device for node in after.nodes}

    def is_transfer(node: Node) -> bool:
        return node.op == "to" and any(devices.get(source) != node.device for source in node.inputs)

    before = op_graph.without(after, lambda n: n.kind == "boundary" or (device == "cpu" and is_transfer(n)))
    nodes = (
        replace(n, device=device if n.device.startswith("xla") else n.device, mark="") for n in before.nodes
    )
    title = "The same ops, on the CPU" if device == "cpu" else "The same ops, on the GPU that is not here"
    before = _with_mark(Graph(title, tuple(nodes), derived=True), "removed", is_transfer)
    return Comparison((before,), (_with_mark(after, "added", is_transfer),))


def _deferred(after: Graph) -> Comparison | None:
    """Without the fix, the read that now follows the sync would have made XLA run the graph once more."""
    sync = next((node for node in after.nodes if node.op == op_graph.SYNC), None)
    reads = (n for n in after.nodes if sync and n.id > sync.id and n.op == "item" and n.inputs[0] < sync.id)
    if sync is None or (read := next(reads, None)) is None:
        return None
    early = Node(-1, op_graph.EARLY_RUN, inputs=read.inputs, mark="removed", kind="boundary")
    nodes = [replace(node, mark="") for node in after.nodes if node.id <= sync.id]
    nodes[-1:-1] = [early, replace(read, inputs=(early.id,), mark="removed")]
    moved = (replace(n, inputs=(sync.id,), mark="added") if n is read else n for n in after.nodes)
    before = Graph("The same step, read before its end", tuple(nodes), derived=True)
    return Comparison((before,), (replace(after, nodes=tuple(moved)),))


def _with_mark(graph: Graph, mark: Any, chosen: Callable[[Node], bool]) -> Graph:
    return replace(graph, nodes=tuple(replace(n, mark=mark) if chosen(n) else n for n in graph.nodes))


def _marked(tape: OpRecorder, title: str, change: _Change, start: int = 0, mark: Any = "added") -> Graph:
    nodes = []
    for node in op_graph.without(tape.graph(title), lambda node: node.mark == "failing").nodes:
        origin = tape.origins.get(node.id, ())
        new = change.adds_a_sync if node.op == op_graph.SYNC else any(map(change.adds, origin))
        where = _where(origin[0]) if origin else ""
        nodes.append(replace(node, mark=mark if new and node.id >= start else "", where=where))
    return Graph(title, tuple(nodes))


def _where(node: ast.AST) -> str:
    return f"{edits.label(tree.cell_of(node))}, line {line_of(node)[1]}"


class _Change:
    """The lines that some fixes added and removed."""

    def __init__(self, findings: Sequence[Finding]):
        lines = [line for f in findings if f.fix for line in f.fix.diff.splitlines()]
        self.added, self.removed = (
            "\n".join(line[1:] for line in lines if line[:1] == sign and line[:4] != f"{sign * 3} ")
            for sign in "+-"
        )
        self._known: dict[ast.AST, bool] = {}

    def reversed(self) -> _Change:
        other = _Change(())
        other.added, other.removed = self.removed, self.added
        return other

    @property
    def adds_a_sync(self) -> bool:
        return any(call in self.added and call not in self.removed for call in _SYNCS)

    def adds(self, node: ast.AST) -> bool:
        """Whether an expression is new in itself, and not only because a part of it is."""
        if node not in self._known:
            parts = (part for part in ast.walk(node) if part is not node and isinstance(part, ast.Call))
            name = tree.method_name(node)
            own = bool(name) and f".{name}(" not in self.removed
            is_new = isinstance(node, ast.expr) and self._is_new(node)
            self._known[node] = is_new and (own or not any(map(self._is_new, parts)))
        return self._known[node]

    def _is_new(self, node: ast.AST) -> bool:
        text = tree.text(node).partition("\n")[0]
        return text in self.added and text not in self.removed
