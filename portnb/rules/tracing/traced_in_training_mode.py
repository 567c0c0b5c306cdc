"""A model is traced in training mode, and the trace keeps that mode for good.

`eval()` has no effect on a trace. Dropout goes on dropping, batch normalisation goes on using each batch's
own statistics, and a layer that is skipped at random in training makes the tracer's two graphs differ.

    +with in_eval_mode(model):
         traced = torch.jit.trace(model, example)

The fix is unsafe, since the trace then computes what the model does in evaluation mode. Each layer gets its
mode back. A trace that the cell goes on to train, or that is made with `check_trace=False`, is left alone.
"""

from __future__ import annotations

import ast
from typing import Any

from portnb.live import objects
from portnb.rules import Editor, Evidence, Findings, on_error, on_leave, on_reach
from portnb.rules.tracing import _calls, _errors, _examples, _graphs, _reads, _successful_trace, _trials
from portnb.rules.tracing._calls import Tracing
from portnb.source import flow, tree

MESSAGES = (r"Graphs differed across invocations", r"Trace had nondeterministic nodes")
SIGN = "The model is in training mode, and tracing it after `eval()` succeeds."
SOURCES = ("https://pytorch.org/docs/stable/generated/torch.jit.trace",)
_TITLE = "The model is traced in training mode"


@on_reach(_calls.calls, needs="torch")
def keep_statistics(evidence: Evidence, call: ast.Call) -> Findings:
    """Copy the running statistics, so that a trace which is made again counts its example only once."""
    model = evidence.value(tree.argument(call, 0))
    layers = (
        model.modules() if objects.is_module(model) and tree.method_name(call) != _calls.ADD_GRAPH else ()
    )
    is_lazy = objects.lookup("torch.nn.parameter.is_lazy")
    buffers = [buffer for layer in layers if _counts_batches(layer) for buffer in layer.buffers()]
    copies = [(buffer, buffer.clone()) for buffer in buffers if not is_lazy(buffer)]
    evidence.observations.of(_trials.Statistics)[_calls.key_of(call)] = copies
    yield from ()


@on_leave(_calls.calls, needs="torch", phase="explanation")
def forget_statistics(evidence: Evidence, call: ast.Call) -> Findings:
    evidence.observations.forget(_trials.Statistics)
    yield from ()


@on_error(_errors.CHECK_FAILED, needs="torch", phase="general", after="convolution-traced-on-xla")
def differs_only_in_training(evidence: Evidence) -> Findings:
    tracing = _errors.failed(evidence, "trace")
    if not tracing or not any(layer.training for layer in tracing.layers) or not _can_wrap(tracing):
        return
    reads_mode = any(isinstance(node, ast.Attribute) and node.attr == "training" for node in tracing.source)
    divergence = _graphs.of_failed_check(tracing)
    if not divergence or (divergence.line and not reads_mode):
        return
    # What a first call builds is there by now, and then training mode passes too.
    if _trials.attempt(tracing, _checked_trace) is not None and not _reads.watch(tracing).draws:
        return
    if (trial := _in_eval_mode(tracing, _checked_trace)).passed:
        cause = f"{tracing.name} does something else at each call while it is training. {divergence.sentence}"
        graphs = _graphs.comparison(divergence.graphs, trial)
        yield evidence.finding(tracing.node, _TITLE, cause, _fix(tracing, trial), graphs)


@_successful_trace.on_tracing(needs="torch", after="trace-keeps-one-path")
def keeps_training_behaviour(tracing: Tracing) -> Findings:
    if tracing.kind != "trace" or not tracing.checked or not _can_wrap(tracing):
        return
    program = tracing.evidence.program
    later = [
        s
        for s in program.cell.tree.body
        if program.order(s) >= program.order(tracing.evidence.stack[0].statement)
    ]
    methods = {tree.method_name(node) for node in flow.runs(program, later)}
    layers = {name: layer for name, layer in tracing.model.named_modules() if layer.training}
    culprits = [
        name
        for name, layer in layers.items()
        if _drops(layer) or ("save" in methods and _counts_batches(layer))
    ]
    if not culprits or methods & {"backward", "parameters"}:
        return
    trial = _in_eval_mode(tracing, _trials.trace)
    cause = (
        f"{tracing.name} is in training mode, so its trace will always run `{culprits[0] or 'it'}` "
        f"(`{type(layers[culprits[0]]).__name__}`) as in training, even after `eval()`."
    )
    made = _trials.attempt(tracing, _trials.trace)
    before = _graphs.blamed(tracing, made, lambda node, line: "dropout" in node.op or node.op == "batch_norm")
    yield tracing.evidence.finding(
        tracing.node, _TITLE, cause, _fix(tracing, trial), _graphs.comparison(before, trial)
    )


def _counts_batches(layer: Any) -> bool:
    return bool(layer.training and getattr(layer, "track_running_stats", False))


def _drops(layer: Any) -> bool:
    return objects.is_instance(layer, "torch.nn.modules.dropout._DropoutNd") and layer.p > 0


def _can_wrap(tracing: Tracing) -> bool:
    chosen = tree.method_name(tracing.subject_node) == "train"
    return tracing.model is tracing.subject and _examples.stands_alone(tracing) and not chosen


def _checked_trace(tracing: Tracing) -> Any:
    return _trials.trace(tracing, check=True)


def _in_eval_mode(tracing: Tracing, build: Any) -> _trials.Trial:
    with tracing.untouched():
        tracing.model.eval()
        return _trials.run(tracing, build)


def _fix(tracing: Tracing, trial: _trials.Trial) -> Any:
    edit, model = Editor(tracing.evidence), tracing.subject_node
    assert model is not None
    if any(isinstance(node, ast.Call) for node in ast.walk(model)):
        edit.append(model, ".eval()")
    else:
        block = f"with {edit.recipe('tracing.in_eval_mode', tracing.node)}({tree.text(model)}):"
        edit.nest([tree.statement_of(tracing.node)], block)

    def rebuild() -> Any:
        from portnb.recipes.tracing import in_eval_mode

        with in_eval_mode(tracing.model):
            return _trials.trace(tracing)

    risk = "The trace then computes what the model does in evaluation mode."
    fix_arguments = trial.fix_arguments(rebuild if tracing.api == _calls.TRACE else None)
    return edit.offer("Trace the model in evaluation mode.", risk, **fix_arguments)
