"""The notebook stops itself unless a GPU is there.

    -assert torch.cuda.is_available(), "Choose a GPU runtime"

An `if` that does nothing but complain and raise, or exit, goes too.

The fix is safe: the check guarded GPU code that now runs on XLA.
"""

from __future__ import annotations

import ast

from portnb.facts import gpu
from portnb.rules import Editor, Evidence, Findings, on_source
from portnb.source import tree
from portnb.source.program import Program


@on_source(phase="device", after="map-location")
def demanded_gpu(evidence: Evidence) -> Findings:
    program = evidence.program
    stops = [node for node in program.nodes(ast.If) if _only_stops(program, node)]
    checks: list[ast.Assert | ast.If] = [*program.nodes(ast.Assert), *stops]
    for check in checks:
        passes = isinstance(check, ast.Assert)
        if not gpu.needs_gpu(program, check.test, passes) or not gpu.is_reached(program, check):
            continue
        if isinstance(check.test, ast.BoolOp) and gpu.outcome(program, check.test, gpu=True) is None:
            continue  # it checks something else too
        edit = Editor(evidence)
        edit.remove(check)
        cause = f"`{tree.brief(check.test)}` stops the cell wherever there is no GPU, as on a TPU runtime."
        yield evidence.finding(check, "The cell insists on a GPU", cause, edit.fix("Remove the check."))


def _only_stops(program: Program, node: ast.If) -> bool:
    last = node.body[-1]
    exits = program.called(getattr(last, "value", None)) in ("sys.exit", "exit", "quit")
    return (
        (exits or isinstance(last, ast.Raise)) and not node.orelse and not tree.text(node).startswith("elif")
    )
