"""Python code depends on a tensor's value in a way that has no rewrite, under `torch.export` or
`torch.compile`.

A loop that runs until a tensor says so, a slice whose end is a tensor's value, or branches of different
shapes cannot be one graph of fixed shapes. The finding names the first such place in the user's code.

There is no fix. `torch.cond` and `torch.while_loop` record control flow, and `torch.compile` without
`fullgraph=True` runs that part in Python.
"""

from __future__ import annotations

from portnb.rules import Evidence, Findings, on_error
from portnb.rules.tracing import _errors, _graphs, _lines, _reads, _rewrites

SIGN = "The line is a loop, a check that raises, or a use of a tensor's value as a size or an index."
SOURCES = ("https://github.com/pytorch/pytorch/issues/173915",)
_ADVICE = {
    "branch": "tests a tensor's value, and is more than a choice between two tensors of one shape. Use "
    "`torch.cond`, `torch.while_loop` or `torch._check`, or move the test out of the model",
    "number": "needs a tensor's value as a Python number. Compute with the tensor, or pass the number in",
    "mask": "has a size that depends on the data. Keep the full shape and use `torch.where`",
    "array": "takes a tensor's values out of torch. Use torch's own ops there",
}


@on_error(_errors.DATA_DEPENDENT, needs="torch", phase="explanation")
def captured_value(evidence: Evidence) -> Findings:
    if not (tracing := _errors.failed(evidence, "export", "compile")):
        return
    seen = _reads.watch(tracing)
    for read in (seen.of("branch") or seen.of("number", "mask", "array"))[:1]:
        assert read.node is not None
        cause = f"In {tracing.name}, `{_lines.headline(read.node)}` {_ADVICE[read.kind]}."
        graphs = _graphs.comparison(_rewrites.as_it_stands(tracing, [read.node]))
        yield evidence.finding(read.node, "The graph depends on a tensor's value", cause, None, graphs)
