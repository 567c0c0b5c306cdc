"""A trace keeps the branch, or the number, that its example gave, and is wrong for other inputs.

The tracer records ops and not Python. `if peak > 1:` and `x.max().item()` are settled once, by the example,
and torch only warns.

    -shipped = torch.jit.trace(limiter, example)
    +shipped = torch.jit.script(limiter)

The fix is safe: a script keeps the control flow, and it is first compared with the eager model on several
inputs. Where the model cannot be scripted, the fixes are those of `captured-branch` and `captured-item`. A
test of a shape, a check that only raises or prints, and a drawing made by `add_graph` are left alone.
"""

from __future__ import annotations

import ast
from typing import Any

from portnb.rules import Editor, Findings
from portnb.rules.tracing import (
    _branches,
    _calls,
    _examples,
    _graphs,
    _lines,
    _numbers,
    _probes,
    _reads,
    _rewrites,
    _successful_trace,
    _trials,
)
from portnb.rules.tracing._calls import Tracing
from portnb.source import tree

MESSAGES = (r"Converting a tensor to a (Python \w+|NumPy array) might cause the trace to be incorrect",)
SIGN = "The line that the warning names uses a tensor's values, and not only its shape."
SOURCES = ("https://github.com/pytorch/pytorch/pull/10841",)
_MAY_READ = {"item", "tolist", "numpy", "float", "int", "bool", "max", "min", "range", "array", "asarray"}


@_successful_trace.on_tracing(needs="torch", after="convolution-traced-on-xla")
def trace_keeps_one_path(tracing: Tracing) -> Findings:
    if tracing.kind != "trace" or not any(map(_may_read, tracing.source)):
        return
    seen = _reads.watch(tracing)
    reads = [read for read in seen.of("branch", "number", "array") if read.from_input]
    reads = [read for read in reads if read.kind != "branch" or _changes_result(tracing, read)]
    if not any(read.kind == "branch" for read in reads):
        plain = _trials.run(tracing, count=_probes.EVERY_PROBE) if reads else None
        if not plain or plain.check.outcome != "differed":
            return
    node = _reads.tested_by(reads[0]) or reads[0].node
    assert node is not None
    if isinstance(node, _reads.TESTS):
        title = "The trace keeps only one branch"
        kept = "keeps the answer that the example gave, and takes that branch for every input"
    else:
        title, kept = "The trace freezes a value", "keeps the example's value as a constant for every input"
    cause = f"`{_lines.headline(node)}` depends on the input's values. The trace of {tracing.name} {kept}."
    repair = _examples.by_script(tracing, "which keeps the control flow") or _by_rewrite(tracing, reads, seen)
    fix, trial = repair or (None, None)
    graphs = _graphs.comparison(_rewrites.as_it_stands(tracing, [node]), trial)
    yield tracing.evidence.finding(node, title, cause, fix, graphs)


def _may_read(node: ast.AST) -> bool:
    return tree.last_name(node) in _MAY_READ or isinstance(node, (ast.If, ast.IfExp, ast.While))


def _changes_result(tracing: Tracing, read: _reads.Read) -> bool:
    """Whether the other answer to a test gives another result on some input, and not an error."""

    def flipped(*arguments: Any, **keywords: Any) -> Any:
        with _reads.listening(tracing, _reads.Watch(), flipped=read.node):
            return tracing.function(*arguments, **keywords)

    inputs = [_probes.example(tracing), *_probes.probes(tracing, 3)]
    usual, other = (_probes.results(tracing, function, inputs) for function in (tracing.function, flipped))
    pairs = [pair for pair in zip(other, usual, strict=True) if all(r is not _probes.FAILED for r in pair)]
    return not all(_probes.agree(*pair) for pair in pairs)


def _by_rewrite(tracing: Tracing, reads: list[_reads.Read], seen: _reads.Watch) -> _examples.Repair | None:
    edit = Editor(tracing.evidence)
    replaced: list[ast.AST] = []
    for read in reads:
        if read.node is None or any(tree.contains(done, read.node) for done in replaced):
            continue
        with tracing.untouched():
            nodes = _branches.rewrite(edit, read, tracing)
        if not nodes and not (read.kind == "number" and _numbers.rewrite(edit, read)):
            return None
        replaced += nodes
    trial = _rewrites.tried(tracing, edit, seen, _trials.trace)
    if not trial or not trial.passed:
        return None

    def rebuild() -> Any:
        with _rewrites.in_effect(tracing, edit):
            return _trials.trace(tracing)

    fix_arguments = trial.fix_arguments(rebuild if tracing.api == _calls.TRACE else None)
    return edit.fix("Compute it with tensors, which the tracer records.", **fix_arguments), trial
