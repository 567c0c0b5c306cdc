"""`.item()` turns a tensor into a Python number, which `torch.compile(fullgraph=True)` cannot record.

`torch.export` records it, and stops where the number is tested.

    -scale = guess.abs().max().item()
    +scale = traceable_item(guess.abs().max())

The fix is safe. A plain call still gets the number, and a graph gets a tensor that passes no gradient. It is made only
where the number is used in arithmetic, and the graph is first compared with the old code on several inputs.
"""

from __future__ import annotations

from portnb.rules import Editor, Evidence, Findings, on_error
from portnb.rules.tracing import _errors, _graphs, _numbers, _reads, _rewrites, _trials
from portnb.source import tree

SIGN = "The compiled code calls `.item()`, `float()` or `int()` on a tensor."
SOURCES = ("https://github.com/pytorch/pytorch/issues/173915",)


@on_error(_errors.DATA_DEPENDENT, needs="torch", after="captured-branch")
def captured_item(evidence: Evidence) -> Findings:
    if not (tracing := _errors.failed(evidence, "export", "compile")):
        return
    seen, edit = _reads.watch(tracing), Editor(evidence)
    nodes = [read.node for read in seen.of("number") if read.node and _numbers.rewrite(edit, read)]
    if nodes and (trial := _rewrites.tried(tracing, edit, seen, _trials.export)):
        cause = f"`{tree.brief(nodes[0])}` takes a value out of the graph of {tracing.name} and into Python."
        fix = edit.fix("Keep the value as a tensor that passes no gradient.", **trial.fix_arguments())
        graphs = _graphs.comparison(_rewrites.as_it_stands(tracing, nodes), trial)
        yield evidence.finding(nodes[0], "A Python number cannot be captured", cause, fix, graphs)
