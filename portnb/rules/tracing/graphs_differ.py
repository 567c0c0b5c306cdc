"""The tracer ran the model twice and recorded two different graphs, for a cause that no other rule knows.

A trace holds the ops of one run. `torch.jit.trace` runs the model again to check it, so anything that changes
from call to call shows: a counter, a carried state, the time, a random choice. The finding names the first
node that differs and the line that recorded it, and draws both graphs.

There is no fix. `check_trace=False` ends the error, and leaves the first run's values frozen in the trace.
"""

from __future__ import annotations

from portnb.rules import Evidence, Findings, on_error
from portnb.rules.tracing import _errors, _graphs

SIGN = "The model has no attention, builds nothing on its first call, and draws no random numbers."
SOURCES = ("https://github.com/pytorch/pytorch/pull/10841",)


@on_error(_errors.CHECK_FAILED, needs="torch", phase="explanation")
def graphs_differ(evidence: Evidence) -> Findings:
    tracing = _errors.failed(evidence, "trace", "graph")
    if tracing and (divergence := _graphs.of_failed_check(tracing)):
        cause = (
            f"{tracing.name} did something else when the tracer ran it again. {divergence.sentence} "
            "What changes there must become an input or a buffer; `check_trace=False` would only freeze it."
        )
        graphs = _graphs.comparison(divergence.graphs)
        yield evidence.finding(
            divergence.line or tracing.node, "Two traces of the model differ", cause, None, graphs
        )
