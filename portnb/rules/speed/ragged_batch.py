"""The last batch has a new size in each round, and each size compiles a new graph.

A short last batch that recurs compiles once, and is fine. On a data set that grows or shrinks it never
recurs.

    -loader = DataLoader(pool, batch_size=16)
    +loader = DataLoader(pool, batch_size=16, drop_last=True)

The fix is unsafe, and so only offered: the last rows of each round are not trained on. It is never offered
for an evaluation.
"""

from __future__ import annotations

import ast

from portnb.facts import training
from portnb.facts.profile import Profile
from portnb.rules import Editor, Evidence, Findings, on_loop
from portnb.source import flow, tree

_RISK = (
    "The rows of each short last batch are left out, and a data set smaller than one batch is not trained on."
)


@on_loop(phase="general")
def ragged_batch(evidence: Evidence, profile: Profile) -> Findings:
    program, loop = evidence.program, profile.loop
    sizes = list(dict.fromkeys(shape[0] for shape in profile.last_batches if shape))
    if (
        len(sizes) < 3
        or len({shape[1:] for shape in profile.last_batches}) > 1
        or not isinstance(loop, ast.For)
    ):
        return
    cause = (
        f"The last batch had {', then '.join(map(str, sizes[:3]))} rows. XLA compiles a graph for each size."
    )
    origins = [
        o for node in ast.walk(loop.iter) if isinstance(node, ast.expr) for o in flow.origins(program, node)
    ]
    loaders = {o for o in origins if isinstance(o, ast.Call) and program.called(o).endswith(".DataLoader")}
    loaders = {call for call in loaders if not tree.keyword(call, "batch_sampler") and len(call.args) < 4}
    edit = Editor(evidence)
    for loader in loaders if loop in training.steps(evidence) else ():
        edit.set_keyword(loader, "drop_last", "True")
    fix = edit.offer("Drop the short last batch.", _RISK) if edit.edits else None
    yield evidence.finding(loop, "Each last batch compiles anew", cause, fix)
