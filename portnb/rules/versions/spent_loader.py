"""A `ParallelLoader` gives its batches once, so every epoch after the first trains nothing.

    -feeder = pl.ParallelLoader(loader, [device])
    +feeder = pl.MpDeviceLoader(loader, device)
     for epoch in range(epochs):
    -    for batch in feeder.per_device_loader(device):
    +    for batch in feeder:

The fix is unsafe, and so only offered: the later epochs then train, which changes the result.
"""

from __future__ import annotations

import ast

from portnb.facts import dataflow, training
from portnb.rules import Editor, Evidence, Findings, on_source
from portnb.source import flow, tree
from portnb.source.program import Program

SOURCES = ("https://github.com/pytorch/xla/issues/2077",)
_MODULE = "torch_xla.distributed.parallel_loader"


@on_source()
def spent_loader(evidence: Evidence) -> Findings:
    program = evidence.program
    for made in program.calls(f"{_MODULE}.ParallelLoader"):
        devices, uses = tree.argument(made, 1, "devices"), dataflow.takers(program, made)
        views = [use for use in uses if tree.method_name(use) == "per_device_loader"]
        if not (isinstance(devices, ast.List) and len(devices.elts) == 1 and views and views == uses):
            continue
        if loop := next(
            (loop for loop in program.nodes(ast.For) if _goes_again(program, loop, made, views)), None
        ):
            edit = Editor(evidence)
            edit.replace(made.func, edit.name(f"{_MODULE}.MpDeviceLoader", made))
            edit.replace(
                tree.keyword(made, "devices") or devices,
                "device=" * bool(tree.keyword(made, "devices")) + tree.text(devices.elts[0]),
            )
            for view in views:
                edit.splice(view, tree.span(tree.receiver(view))[1], tree.span(view)[1], "")
            cause = f"`{tree.brief(made)}` is made once, so `{tree.brief(loop.iter)}` is empty after the first epoch."
            fix = edit.offer("Use a loader that starts again.", "The later epochs then train too.")
            yield evidence.finding(
                made, "Only the first epoch trains", cause, None if program.has_run(made) else fix
            )


def _goes_again(program: Program, loop: ast.For, made: ast.Call, views: list[ast.AST]) -> bool:
    parts = (node for node in ast.walk(loop.iter) if isinstance(node, ast.expr))
    if not any(origin in views for part in parts for origin in flow.origins(program, part)):
        return False
    return any(made not in flow.runs(program, outer.body) for outer in training.nearest_loops(program, loop))
