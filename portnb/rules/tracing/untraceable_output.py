"""The model returns a dict, `None` or a Python number, and the tracer takes only tensors and tuples of them.

    -writer.add_graph(model, rows)
    +writer.add_graph(model, rows, use_strict_trace=False)

A dict of tensors needs only `strict=False`, which is safe: the trace returns the same dict. For other values,
`add_graph` gets a wrapper that returns the tensors alone, and `torch.jit.trace` becomes `torch.jit.script`;
both are safe. Where the model cannot be scripted, the wrapper is offered, since the trace then returns less.
The model itself is never changed.
"""

from __future__ import annotations

from dataclasses import replace

from portnb.live import objects
from portnb.rules import Editor, Evidence, Findings, on_error
from portnb.rules.tracing import _errors, _examples, _graphs, _probes, _trials
from portnb.rules.tracing._calls import Tracing

MESSAGES = (
    r"Encountering a dict at the output of the tracer",
    r"Only tensors, lists, tuples of tensors, or dictionary of tensors can be output",
    r"Tracer cannot infer type of",
)
SIGN = "`forward` returns something other than tensors in tuples or lists."
SOURCES = ("https://github.com/microsoft/nni/issues/4568",)


@on_error(
    "|".join([*MESSAGES, "did not have observable data dependence"]),
    needs="torch",
    phase="general",
    after="untraceable-input",
)
def untraceable_output(evidence: Evidence) -> Findings:
    tracing = _errors.failed(evidence, "trace", "graph")
    if not tracing or (output := _probes.output(tracing)) is _probes.FAILED:
        return
    others = [
        leaf
        for leaf in objects.lookup("torch.utils._pytree.tree_leaves")(output)
        if not objects.is_tensor(leaf)
    ]
    if others:
        what = "`None`" if others[0] is None else f"a Python `{type(others[0]).__name__}`"
    elif "dict" in evidence.message.lower():
        what = "a dict"
    else:
        return
    risk = "The trace returns only the tensors, in a flat tuple."
    repair = (not others and _not_strict(tracing)) or _examples.by_script(tracing, "which can return it")
    fix, trial = repair or _examples.by_wrapper(tracing, risk) or (None, None)
    cause = f"What {tracing.name} returns holds {what}, which the tracer does not take as an output."
    title = "The tracer refuses the model's output"
    yield evidence.finding(tracing.node, title, cause, fix, _graphs.comparison((), trial))


def _not_strict(tracing: Tracing) -> _examples.Repair | None:
    trial = _trials.run(replace(tracing, strict=False))
    if not tracing.api or not tracing.strict or trial.made is None:
        return None
    edit = Editor(tracing.evidence)
    edit.set_keyword(tracing.call, "use_strict_trace" if tracing.kind == "graph" else "strict", "False")
    return edit.fix("Let the trace return a dict with the example's keys.", **trial.fix_arguments()), trial
