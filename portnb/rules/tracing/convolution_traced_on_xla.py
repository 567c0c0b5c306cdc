"""The tracer cannot see a convolution that runs on XLA, and takes its result for a constant.

With gradients on, it stops at "Cannot insert a Tensor that requires grad as a constant". Under
`torch.no_grad()` it succeeds, and the trace gives the same answer for every input.

    -traced = torch.jit.trace(model, images)
    +traced = trace_on_cpu(model, images)

The fix is safe. A copy of the model is traced on the CPU, and the trace is given the model's own weights, so
it runs on XLA and trains as a trace should. The model does not move, so its optimizer keeps hold of it.
`add_graph` gets a CPU copy. Where the CPU's trace does not run on XLA, the model is scripted instead.
"""

from __future__ import annotations

import ast
import copy
from dataclasses import replace
from typing import Any

from portnb.fixes import copies
from portnb.live import objects, script_graphs
from portnb.rules import Editor, Evidence, Findings, on_error
from portnb.rules.tracing import (
    _calls,
    _errors,
    _examples,
    _graphs,
    _probes,
    _reads,
    _successful_trace,
    _trials,
)
from portnb.rules.tracing._calls import Tracing
from portnb.source import tree

SIGN = "The model is on XLA and holds a convolution, and the same call works on the CPU."
SOURCES = ("https://github.com/pytorch/xla/issues/7606",)


@on_error(
    f"{_errors.NEEDS_GRAD}|did not have observable data dependence",
    phase="general",
    after="untraceable-output",
)
def convolution_stops_the_tracer(evidence: Evidence) -> Findings:
    if tracing := _errors.failed(evidence, "trace", "graph"):
        yield from _findings(tracing)


@_successful_trace.on_tracing(needs="xla")
def convolution_becomes_constant(tracing: Tracing) -> Findings:
    yield from _findings(tracing)


def _findings(tracing: Tracing) -> Findings:
    if "xla" not in objects.devices_of([tracing.arguments, tracing.keywords]):
        return
    if not (convolutions := _reads.watch(tracing).convolutions):
        return
    with objects.lookup("torch.no_grad")():
        made = _trials.attempt(tracing, _trials.trace)
    before = _graphs.blamed(
        tracing, made, lambda node, line: node.op == script_graphs.CONSTANT and node.shape != "[]"
    )
    if before and any("conv" in node.op for node in before[0].nodes):
        return
    which = f"the convolution in `{tree.brief(convolutions[0])}`" if convolutions[0] else "its convolutions"
    cause = (
        f"{tracing.name} is on XLA, where the tracer cannot see {which}. It takes the result for a "
        "constant, so the graph would ignore its input."
    )
    repair = _draw_a_copy(tracing) if tracing.kind == "graph" else _trace_a_copy(tracing)
    fix, trial = repair or _examples.by_script(tracing, "which reads the source instead") or (None, None)
    title = "A convolution traced on XLA becomes a constant"
    yield tracing.evidence.finding(tracing.node, title, cause, fix, _graphs.comparison(before, trial))


def _draw_a_copy(tracing: Tracing) -> _examples.Repair | None:
    model, example = tracing.subject_node, tracing.example_node
    on_cpu = _trials.attempt(tracing, _on_cpu)
    if not (model and example and on_cpu) or _probes.output(on_cpu) is _probes.FAILED:
        return None
    edit, trial = Editor(tracing.evidence), _trials.run(on_cpu)
    edit.wrap(model, f"{edit.name('copy.deepcopy', model)}(", ").cpu()")
    if objects.is_tensor(tracing.example):
        copies.to_host(edit, example)
    elif isinstance(example, (ast.Tuple, ast.List)) and all(map(objects.is_tensor, tracing.example)):
        for item in example.elts:
            copies.to_host(edit, item)
    else:
        tensor = edit.name("torch.Tensor", example)
        edit.wrap(
            example,
            f"{edit.name('torch.utils._pytree.tree_map_only', example)}({tensor}, {tensor}.cpu, ",
            ")",
        )
    return edit.fix("Draw a CPU copy of the model.", **trial.fix_arguments()), trial


def _on_cpu(tracing: Tracing) -> Tracing:
    example = _probes.mapped(lambda tensor: tensor.cpu(), tracing.example)
    return replace(tracing, subject=copy.deepcopy(tracing.subject).cpu(), example=example)


def _trace_a_copy(tracing: Tracing) -> _examples.Repair | None:
    from portnb.recipes.tracing import trace_on_cpu

    def build(tracing: Tracing) -> Any:
        return trace_on_cpu(tracing.subject, tracing.arguments, check_trace=False, strict=tracing.strict)

    if tracing.api != _calls.TRACE or len(tracing.call.args) > 2 or not tracing.call.args or tracing.keywords:
        return None
    if not (trial := _trials.run(tracing, build)).passed and tracing.can_run_again:
        return None
    edit = Editor(tracing.evidence)
    edit.replace(tracing.call.func, edit.recipe("tracing.trace_on_cpu", tracing.node))
    summary = "Trace a CPU copy, and give the trace the model's own weights."
    return edit.fix(summary, **trial.fix_arguments(lambda: build(tracing))), trial
