"""The model builds something on its first call, so the trace and its check record different graphs.

A position table, an anchor grid or a layer that `forward` makes once and keeps is computed in the first run
and read as a constant in the second.

    +with torch.no_grad():
    +    model(example)
     torch.jit.trace(model, example)

The fix is safe: the first call would have built the same thing. A model in training mode is called in
evaluation mode, so its running statistics do not see the example. A state that changes at every call is not
repaired; `graphs-differ` shows it.
"""

from __future__ import annotations

import ast

from portnb.rules import Editor, Evidence, Findings, on_error
from portnb.rules.tracing import _errors, _examples, _graphs, _reads, _trials
from portnb.source import tree

SIGN = "`forward` assigns to an attribute under an `if`, and tracing the same model a second time succeeds."
MESSAGES = (r"Graphs differed across invocations", _errors.UNKNOWN_LAYER)
SOURCES = ("https://github.com/ultralytics/yolov5/issues/2284",)


@on_error(
    f"TracingCheckError|{_errors.NEEDS_GRAD}|{_errors.UNKNOWN_LAYER}",
    needs="torch",
    phase="general",
    after="randomness-frozen-in-trace",
)
def state_built_in_forward(evidence: Evidence) -> Findings:
    tracing = _errors.failed(evidence, "trace", "graph")
    if not tracing or not _examples.stands_alone(tracing):
        return
    divergence = _graphs.of_failed_check(tracing)
    stores = [node for node in tracing.source if _is_store(node)]
    # A random choice may pass a second time by chance.
    if (not divergence or _reads.watch(tracing).draws) and not stores:
        return
    trial = _trials.run(tracing, lambda tracing: _trials.trace(tracing, check=True))
    if not trial.passed:
        return
    edit = Editor(evidence)
    _examples.warm_up(edit, tracing, "builds what the model keeps from its first call")
    near = [
        node
        for node in stores
        if divergence and divergence.line and tree.function_of(node) is tree.function_of(divergence.line)
    ]
    store = next(iter(near or stores), None)
    built = f"`{tree.brief(store)}`" if store else "part of itself"
    cause = f"{tracing.name} builds {built} on its first call and reuses it afterwards. "
    cause += (
        divergence.sentence if divergence else "The tracer listed the model's weights before that was there."
    )
    fix = edit.fix("Call the model once before tracing it.", **trial.fix_arguments())
    graphs = _graphs.comparison(divergence.graphs if divergence else (), trial)
    yield evidence.finding(store or tracing.node, "The first call builds state", cause, fix, graphs)


def _is_store(node: ast.AST) -> bool:
    """An assignment to the model or to a cache, which happens only under a condition."""
    stored = isinstance(node, (ast.Attribute, ast.Subscript)) and isinstance(node.ctx, ast.Store)
    return (stored or tree.method_name(node) == "register_buffer") and bool(tree.enclosing(node, ast.If))
