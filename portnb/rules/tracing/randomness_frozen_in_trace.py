"""Random numbers from NumPy or Python are drawn once, while tracing, and become constants of the graph.

The tracer's check sees that the constants differ. `check_trace=False` only hides that every call of the trace
gets the same draw.

    -noise = torch.from_numpy(np.random.standard_normal((500, 4)).astype("float32"))
    +noise = torch.randn((500, 4))

The fix is unsafe: the distribution is the same, but the numbers come from torch's stream, which a NumPy or
Python seed does not set. Normal, uniform and integer draws and permutations are covered; other draws are
explained.
"""

from __future__ import annotations

import ast
import re

from portnb.live import objects
from portnb.rules import Editor, Evidence, Findings, on_error
from portnb.rules.tracing import (
    _calls,
    _draws,
    _errors,
    _graphs,
    _probes,
    _rewrites,
    _successful_trace,
    _trials,
)
from portnb.rules.tracing._calls import Tracing
from portnb.source import tree

MESSAGES = (r"Tensor-valued Constant nodes differed", r"Graphs differed across invocations")
SIGN = "The traced code calls `np.random` or `random`."
SOURCES = ("https://github.com/pytorch/pytorch/pull/10841",)
_NOT_A_DRAW = re.compile(r".*(seed|state|default_rng|Random|Generator).*")


@on_error(_errors.CHECK_FAILED, needs="torch", phase="general", after="traced-in-training-mode")
def draws_differ(evidence: Evidence) -> Findings:
    tracing = _errors.failed(evidence, "trace", "graph")
    if tracing and (draws := _found(tracing)) and (divergence := _graphs.of_failed_check(tracing)):
        yield from _finding(tracing, draws, divergence)


@_successful_trace.on_tracing(needs="torch", after="traced-in-training-mode")
def draw_is_hidden(tracing: Tracing) -> Findings:
    if tracing.checked or not (draws := _found(tracing)):
        return
    pair = _trials.attempt(tracing, lambda tracing: [_trials.trace(tracing) for _ in range(2)])
    divergence = pair and _graphs.part(
        tracing, [made.graph for made in pair], ("Trace", "Second trace"), True
    )
    if divergence and divergence.ops:
        yield from _finding(tracing, draws, divergence)


def _found(tracing: Tracing) -> dict[ast.Call, str]:
    """The draws in the traced code, each with its library."""
    evidence, found = tracing.evidence, {}
    held = {name: value for layer in tracing.layers for name, value in vars(layer).items()}
    for call in (node for node in tracing.source if isinstance(node, ast.Call)):
        module, _, name = evidence.program.called(call).rpartition(".")
        if not module and (name := tree.method_name(call)):
            owner = tree.receiver(call)
            generator = held.get(owner.attr) if isinstance(owner, ast.Attribute) else evidence.value(owner)
            module = "random" if objects.is_instance(generator, "random.Random") else ""
            module = "numpy.random" if objects.is_instance(generator, *_calls.GENERATORS[:2]) else module
        if module in ("random", "numpy.random") and not _NOT_A_DRAW.fullmatch(name):
            found[call] = module
    return found


def _finding(tracing: Tracing, draws: dict[ast.Call, str], divergence: _graphs.GraphDivergence) -> Findings:
    first, edit = next(iter(draws)), Editor(tracing.evidence)
    fix, trial = None, None
    if all(_draws.rewrite(edit, call, module) for call, module in draws.items()):
        old = _probes.output(tracing)
        with _rewrites.in_effect(tracing, edit):
            if _layout(_probes.output(tracing)) == _layout(old):
                trial = _trials.run(tracing)
    if trial and trial.check.outcome != "differed":
        risk = "The numbers then come from torch's random stream, which a NumPy or Python seed does not set."
        fix = edit.offer("Draw with torch, which the tracer records.", risk, **trial.fix_arguments())
    cause = (
        f"The tracer cannot see `{tree.brief(first)}`, so every call of the trace would reuse one draw. "
        f"{divergence.sentence}"
    )
    graphs = _graphs.comparison(divergence.graphs, trial if fix else None)
    yield tracing.evidence.finding(first, "A random draw is frozen into the trace", cause, fix, graphs)


def _layout(output: object) -> list[tuple[object, object]]:
    return [(tensor.shape, tensor.dtype) for tensor in objects.tensors_in(output)]
