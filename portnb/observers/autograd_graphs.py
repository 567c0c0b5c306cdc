"""Gives each differentiation finding its "after" graph, from the first backward pass with the fix."""

from __future__ import annotations

import ast
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

from portnb.facts.evidence import Evidence
from portnb.live import autograd_graph, autograd_trail
from portnb.model import Comparison, Finding, Fix, Graph, Report
from portnb.observers.autograd_trail import reader
from portnb.observers.base import Observer, RunView
from portnb.rules import registry
from portnb.source import tree


@dataclass
class _Wanted:
    finding: Finding
    failed_at: str  # the place of the backward pass that failed, if one did
    applied: bool = False
    after: Graph | None = None


class AutogradGraphs(Observer):
    def __init__(self, run: RunView):
        super().__init__(run)
        self._wanted: dict[Any, _Wanted] = {}

    def found(self, finding: Finding, evidence: Evidence) -> None:
        rule = registry.all_rules().get(finding.rule)
        if finding.graphs and rule and rule.family == "autograd":
            in_backward = evidence.error and autograd_trail.differentiated(
                evidence.program, evidence.site.node
            )
            failed_at = autograd_trail.place(evidence.site.statement) if in_backward else ""
            # A fix's live action may hold frames, so only its edits are kept.
            light = replace(finding, fix=finding.fix and replace(finding.fix, live=None))
            self._wanted[finding.key] = _Wanted(light, failed_at)

    def applied(self, fix: Fix) -> None:
        for wanted in self._wanted.values():
            if wanted.finding.fix == fix:
                wanted.applied = True
                self.run.arm()

    def leaving(self, statement: ast.stmt, frame: FrameType) -> None:
        waiting = [wanted for wanted in self._wanted.values() if wanted.applied and wanted.after is None]
        for call in autograd_trail.expressions(statement) if waiting else ():
            if (loss := autograd_trail.differentiated(self.run.program, call)) is None:
                continue
            nodes = autograd_graph.walk(reader(statement, frame)(loss))
            for wanted in waiting:
                if nodes and wanted.failed_at in ("", autograd_trail.place(statement)):
                    wanted.after = self._graph(nodes, wanted)

    def _graph(self, nodes: list[Any], wanted: _Wanted) -> Graph:
        """Added ops are those that the failed pass did not have, or else those of the line that was fixed."""
        assert wanted.finding.graphs is not None
        graph = autograd_graph.convert(nodes, "Autograd graph")
        before = {
            (node.op.lower(), node.shape) for side in wanted.finding.graphs.before for node in side.nodes
        }
        trail = self.run.observations.of(autograd_trail.Trail)
        fixed = [visit for visit in trail.visits if _covers(visit.statement, wanted.finding)]
        marked = []
        for live, node in zip(nodes, graph.nodes, strict=True):
            if wanted.failed_at:
                added = (node.op.lower(), node.shape) not in before
            else:
                added = any(visit.start <= autograd_graph.number(live) < visit.end for visit in fixed)
            marked.append(replace(node, mark="added") if added and node.kind == "op" else node)
        return replace(graph, nodes=tuple(marked))

    def amend(self, report: Report) -> Report:
        return replace(report, findings=tuple(map(self._completed, report.findings)))

    def _completed(self, finding: Finding) -> Finding:
        if (wanted := self._wanted.get(finding.key)) is None:
            return finding
        graphs = finding.graphs or Comparison()
        if wanted.after:
            return replace(finding, graphs=replace(graphs, after=(wanted.after,), after_note=""))
        if finding.fix is None:
            note = "There is no fix, so there is no graph after one."
        elif finding.fix.applied:
            note = "No backward pass was seen after the fix, so there is no graph of it."
        else:
            note = "The fix has not been applied, so its graph has not run."
        return replace(finding, graphs=replace(graphs, after_note=note))


def _covers(statement: ast.stmt, finding: Finding) -> bool:
    cell = tree.cell_of(statement)
    first, last = (cell.original_line(offset) for offset in tree.span(statement))
    return cell.key == finding.unit and first <= (finding.line or 0) <= last
