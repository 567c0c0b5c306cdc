"""A trace cannot hold Python code, so activation checkpointing breaks it, and an `autograd.Function` cannot be saved.

Both get a plain call for as long as the tracer runs.

    -hidden = checkpoint(self.block, rows)
    +hidden = (self.block(rows) if torch.jit.is_tracing() else checkpoint(self.block, rows))
    -gated = Gate.apply(x)
    +gated = (Gate.forward(NoContext(), x) if torch.jit.is_tracing() else Gate.apply(x))

The first fix is safe. The second is only offered: the trace then has autograd's gradient, and not the class's own.
"""

from __future__ import annotations

import ast

from portnb.rules import Editor, Evidence, Findings, on_error, on_source
from portnb.rules.tracing import _calls, _errors
from portnb.source import flow, pasting, tree

MESSAGES = (r"(unordered_map|_Map_base)::at", "Could not export Python function call")
SOURCES = (
    "https://github.com/pytorch/pytorch/issues/40912",
    "https://github.com/lukemelas/EfficientNet-PyTorch/issues/89",
)
_CHECKPOINTS = ("checkpoint", "checkpoint_on_xla")
_OWN_OPTIONS = (
    "use_reentrant",
    "preserve_rng_state",
    "context_fn",
    "determinism_check",
    "debug",
    "early_stop",
)


def _is_open(call: ast.Call) -> bool:
    around = tree.parent(call)
    return not (
        pasting.is_pasted(call) or (isinstance(around, ast.IfExp) and "is_tracing" in tree.text(around.test))
    )


def _while_tracing(edit: Editor, call: ast.Call, function: str, arguments: list[str]) -> None:
    edit.wrap(
        call, f"({function}({', '.join(arguments)}) if {edit.name('torch.jit.is_tracing', call)}() else ", ")"
    )


@on_error(f"{MESSAGES[0]}|TracingCheckError", needs="torch", phase="general")
def checkpointed(evidence: Evidence) -> Findings:
    tracing, program = _errors.failed(evidence, "trace", "graph"), evidence.program
    nodes = (node for node in (tracing.source if tracing else ()) if isinstance(node, ast.Call) and node.args)
    calls = [c for c in nodes if (program.callee(c) or tree.last_name(c)) in _CHECKPOINTS and _is_open(c)]
    if tracing and calls:
        edit = Editor(evidence)
        for call in calls:
            given = [*call.args[1:], *(word for word in call.keywords if word.arg not in _OWN_OPTIONS)]
            _while_tracing(edit, call, tree.operand(call.args[0]), list(map(tree.text, given)))
        cause = f"`{tree.brief(calls[0])}` runs its layers in Python code that the tracer cannot record."
        fix = edit.fix("Call the layers plainly while tracing.", retry=tracing.retry)
        yield evidence.finding(calls[0], "A checkpoint cannot be traced", cause, fix)


@on_source(needs="torch")
def own_function(evidence: Evidence) -> Findings:
    program = evidence.program
    traces = program.calls(_calls.TRACE, _calls.TRACE_MODULE)
    saved = (
        [
            *map(tree.receiver, program.methods("save")),
            *(c.args[0] for c in program.calls("torch.jit.save") if c.args),
        ]
        if traces
        else []
    )
    if not any(o in traces and not program.has_run(o) for node in saved for o in flow.origins(program, node)):
        return
    edit, places = Editor(evidence), []
    for call in filter(_is_open, program.methods("apply")):
        for owner in flow.definitions(program, tree.receiver(call))[:1]:
            if any(
                program.qualified(base).endswith("autograd.Function") for base in getattr(owner, "bases", ())
            ):
                has_context = not any(getattr(member, "name", "") == "setup_context" for member in owner.body)
                context = [f"{edit.recipe('tracing.NoContext', call)}()"] if has_context else []
                _while_tracing(
                    edit,
                    call,
                    f"{tree.text(tree.receiver(call))}.forward",
                    [*context, *map(tree.text, call.args)],
                )
                places.append(call)
    if places:
        cause = f"`{tree.brief(places[0])}` stays a call of Python in the trace, and a saved file cannot hold that."
        fix = edit.offer(
            "Trace its `forward`.", "The trace then has autograd's gradient, and not the class's own."
        )
        yield evidence.finding(places[0], "The trace could not be saved", cause, fix)
