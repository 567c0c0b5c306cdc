"""The traced code uses a tensor that needs gradients and is neither an input nor a weight of the traced
model.

This happens when a function or a `lambda` that calls a model is traced instead of the model, and when a
learnable tensor is not an `nn.Parameter`. The finding names the tensor or the model, and the line that uses
it.

There is no fix: detaching the tensor would freeze it, and which module should own it is the author's choice.
"""

from __future__ import annotations

import ast

from portnb.live import objects
from portnb.rules import Evidence, Findings, on_error
from portnb.rules.tracing import _errors, _graphs
from portnb.source import tree

SIGN = "A plain function is traced, or the model keeps a learnable tensor as a plain attribute."
SOURCES = ("https://pytorch.org/docs/stable/generated/torch.jit.trace",)


@on_error(f"{_errors.NEEDS_GRAD}|{_errors.UNKNOWN_LAYER}", needs="torch", phase="explanation")
def weights_outside_the_trace(evidence: Evidence) -> Findings:
    if not (tracing := _errors.failed(evidence, "trace", "graph")):
        return
    own = set(map(id, [*objects.tensors_in(tracing.model), *objects.tensors_in(tracing.arguments)]))
    for site in reversed(evidence.stack[[site.node for site in evidence.stack].index(tracing.node) + 1 :]):
        for node in (node for node in ast.walk(site.node) if isinstance(node, (ast.Name, ast.Attribute))):
            value = evidence.value(node)
            if any(t.requires_grad and t.is_leaf and id(t) not in own for t in objects.tensors_in(value)):
                advice = (
                    "a submodule of the module that is traced"
                    if objects.is_module(value)
                    else "an `nn.Parameter` or an input"
                )
                cause = (
                    f"`{tree.brief(node)}` needs gradients but is not part of {tracing.name}, so the "
                    f"tracer could only keep it as a constant. Make it {advice}."
                )
                yield evidence.finding(
                    node, "Weights lie outside the trace", cause, None, _graphs.comparison(())
                )
                return
