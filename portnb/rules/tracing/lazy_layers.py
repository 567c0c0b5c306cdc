"""A lazy layer has no weights until its first call, and the tracer needs them before it starts.

    +with in_eval_mode(net), torch.no_grad():
    +    net(example)
     writer.add_graph(net, example)

The fix is safe: the layers get the shapes that the example gives them. The call runs in evaluation mode, so
no running statistics see the example, and each layer then has the mode that it had. It serves `torch.export`
too.
"""

from __future__ import annotations

import copy
from dataclasses import replace

from portnb.live import objects
from portnb.rules import Editor, Evidence, Findings, on_error
from portnb.rules.tracing import _calls, _errors, _examples, _graphs, _probes, _trials

SIGN = "The model holds a layer such as `nn.LazyLinear` and has never been called."


@on_error(r"has uninitialized (parameters|buffers)|use an uninitialized parameter", needs="torch")
def lazy_layers(evidence: Evidence) -> Findings:
    tracing = _errors.failed(evidence, "trace", "graph", "export")
    if not tracing or not tracing.is_lazy:
        return
    is_lazy = objects.lookup("torch.nn.parameter.is_lazy")
    weights = [*tracing.model.named_parameters(), *tracing.model.named_buffers()]
    path = next(name for name, tensor in weights if is_lazy(tensor)).rpartition(".")[0]
    kind = type(tracing.model.get_submodule(path)).__name__
    layer = f"The `{kind}` at `{path}` in {tracing.name}" if path else tracing.name
    cause = f"{layer} gets its weights at its first call, and has not been called yet."
    fix, trial = None, None
    ready = _trials.attempt(tracing, _initialized_copy)
    if ready and not ready.is_lazy and not tracing.keywords and _examples.stands_alone(tracing):
        trial = _trials.run(ready, _trials.export if tracing.kind == "export" else _trials.trace)
        edit = Editor(evidence)
        _examples.warm_up(edit, tracing, "gives the lazy layers their weights")
        fix = edit.fix("Call the model once before tracing it.", **trial.fix_arguments())
    elif ready and ready.is_lazy:
        cause += " The example does not reach every lazy layer, so call those, or give them their sizes."
    yield evidence.finding(
        tracing.node, "A lazy layer has no weights yet", cause, fix, _graphs.comparison((), trial)
    )


def _initialized_copy(tracing: _calls.Tracing) -> _calls.Tracing:
    is_lazy = objects.lookup("torch.nn.parameter.is_lazy")
    # `deepcopy` cannot copy a lazy buffer, such as the statistics of `LazyBatchNorm2d`.
    copies = {id(b): type(b)(device=b.device, dtype=b.dtype) for b in tracing.model.buffers() if is_lazy(b)}
    ready = replace(tracing, subject=copy.deepcopy(tracing.model, copies).eval())
    arguments, keywords = _probes.example(ready)
    ready.function(*arguments, **keywords)
    return ready
