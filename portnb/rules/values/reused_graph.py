"""XLA runs a graph that it compiled earlier in the place of another, and nothing raises.

    +correct_reads()
     print(((a - b) / a).mean(), ((a - b) / b).mean())

It looks a graph up by its ops and shapes, and not by which operands are the same tensor
([issue 8353](https://github.com/pytorch/xla/issues/8353)). So the second number above has the wrong sign, and a loop
that draws its samples from a list of tensors on the device trains wrongly.

| where | the pasted function | its cost |
| --- | --- | --- |
| `item()`, `cpu()` and other reads | adds a checksum of the graph's text to the graph | as much as tracing it |
| a sync | does the same | a pass over Python's objects, to find its tensors |
| `cat` or `stack` of stored tensors | joins them on the CPU, so that one graph serves all | a copy each way |

The fix is safe: each graph is compiled as it was written. [What it misses](checks.md#reused-graphs).
"""

from __future__ import annotations

from portnb.facts import training
from portnb.fixes import kernels
from portnb.rules import Evidence, Findings, on_kernel
from portnb.source import tree

_READS, _SYNCS = "correct_reads", "correct_syncs"
_SUMMARIES = {
    _READS: "Give each read a graph of its own.",
    _SYNCS: "Give each sync a graph of its own. That adds about 0.1 s to each.",
    "correct_joins": "Join stored tensors on the CPU.",
}


@on_kernel(*_SUMMARIES)
def when_called(evidence: Evidence, call: kernels.Call) -> Findings:
    cause = (
        f"`{tree.brief(call.node, 50)}` has the ops of an earlier graph, with the same tensors in other places. "
        "XLA cannot tell the two apart."
    )
    names = [_READS, _SYNCS] if call.kernel == _READS and _is_in_a_step(evidence, call) else [call.kernel]
    fix = kernels.register(
        evidence, names, call.statement, summary=" ".join(_SUMMARIES[name] for name in names)
    )
    yield evidence.finding(call.node, "XLA would run the wrong graph", cause, fix)


def _is_in_a_step(evidence: Evidence, call: kernels.Call) -> bool:
    """What a training step reads is a part of the graph that its sync runs."""
    loops = [*tree.loops_around(call.node), *tree.loops_around(call.statement)]
    return training.runs_backward(evidence.program, loops[:1]) and not kernels.is_written(
        evidence.program, _SYNCS
    )
