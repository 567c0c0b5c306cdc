"""Attention takes its fast path in the tracer's check and not in the trace, so the two graphs differ.

In evaluation mode, and without gradients, `nn.MultiheadAttention` and `nn.TransformerEncoder` run as one
fused op. `torch.jit.trace` records with gradients and checks without them, so it sees two graphs. `add_graph`
meets this in any mode, since it traces in evaluation mode.

    +torch.backends.mha.set_fastpath_enabled(False)
    +try:
         writer.add_graph(model, tokens)
    +finally:
    +    torch.backends.mha.set_fastpath_enabled(True)

The fix is safe: both paths compute the same attention, the trace stays differentiable, and its check stays
on. `torch.no_grad()` around the trace also ends the error, but records the fused op, which has no derivative.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from contextlib import contextmanager

from portnb.live import objects
from portnb.rules import Editor, Evidence, Findings, on_error
from portnb.rules.tracing import _errors, _graphs, _trials
from portnb.source import tree

MESSAGES = (r"Graphs differed across invocations",)
SIGN = "The diff holds `_native_multi_head_attention` or `_transformer_encoder_layer_fwd` on one side only."
SOURCES = (
    "https://github.com/pytorch/pytorch/pull/10841",
    "https://github.com/pytorch/pytorch/issues/106302",
)
_FUSED = {"_native_multi_head_attention", "_transformer_encoder_layer_fwd"}
_SWITCH = "torch.backends.mha.set_fastpath_enabled"


@on_error("TracingCheckError", needs="torch")
def attention_fast_path(evidence: Evidence) -> Findings:
    tracing = _errors.failed(evidence, "trace", "graph")
    divergence = tracing and _graphs.of_failed_check(tracing)
    if not tracing or not divergence or not divergence.ops & _FUSED:
        return
    with _slow_path():
        trial = _trials.run(tracing, lambda tracing: _trials.trace(tracing, check=True))
    edit = Editor(evidence)
    switch = edit.name(_SWITCH, tracing.node)
    opening = f"{switch}(False)  # or the trace and its check take different paths\ntry:"
    statement, closing = tree.statement_of(tracing.node), f"finally:\n    {switch}(True)"
    is_last = statement is evidence.program.cell.tree.body[-1] and isinstance(statement, ast.Expr)
    if is_last and tracing.kind == "trace" and tracing.api and tree.parent(tracing.node) is statement:
        name = edit.fresh("traced", statement)  # it is the cell's value, which a `try` would not show
        edit.nest([statement], opening, f"{closing}\n{name}")
        edit.wrap(tracing.node, f"{name} = ", "")
    else:
        edit.nest([statement], opening, closing)
    cause = (
        f"The attention in {tracing.name} runs as one fused op when gradients are off. The tracer records "
        f"with gradients and checks without them. {divergence.sentence}"
    )
    fix = edit.fix("Turn attention's fast path off while tracing.", **trial.fix_arguments())
    title = "Attention took its fast path in only one of two traces"
    yield evidence.finding(tracing.node, title, cause, fix, _graphs.comparison(divergence.graphs, trial))


@contextmanager
def _slow_path() -> Iterator[None]:
    switch = objects.lookup(_SWITCH)
    switch(False)
    try:
        yield
    finally:
        switch(True)
