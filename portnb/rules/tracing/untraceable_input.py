"""The example holds `None`, a Python number or a string, or is a dict of keyword arguments.

The tracer takes only tensors, in tuples, lists and dicts, and passes a dict as one argument.

    -traced = torch.jit.trace(model, (tokens, 0.5, None))
    +traced = torch.jit.trace(model, (tokens, torch.tensor(0.5)))

These fixes are safe: leaving out last arguments that equal their defaults, passing a dict as
`example_kwarg_inputs`, passing a number as a tensor where the trace then follows other values of it,
scripting the model, and giving `add_graph` a wrapper. For `torch.jit.trace` the wrapper is offered, since it
fixes the arguments that are not tensors for good.
"""

from __future__ import annotations

import ast
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from portnb.live import moves, objects
from portnb.rules import Editor, Evidence, Findings, on_error
from portnb.rules.tracing import _calls, _errors, _examples, _graphs, _probes, _trials
from portnb.rules.tracing._calls import Tracing
from portnb.source import tree

MESSAGES = (r"Type '.*' cannot be traced", r"Tracer cannot infer type of")
SIGN = "The example holds something other than tensors."
SOURCES = ("https://pytorch.org/docs/stable/generated/torch.jit.trace",)
_TITLE = "The tracer refuses the example"
_RISK = "The trace takes only the tensors, one after another. The other arguments keep the example's values."


@on_error("|".join(MESSAGES), needs="torch", phase="general")
def untraceable_input(evidence: Evidence) -> Findings:
    if not (tracing := _errors.failed(evidence, "trace", "graph")):
        return
    leaves = objects.lookup("torch.utils._pytree.tree_leaves")((tracing.arguments, tracing.keywords))
    others = [leaf for leaf in leaves if not objects.is_tensor(leaf)]
    if not others and "Tracer cannot infer type of (" not in evidence.message:
        return
    if not others and _trials.attempt(tracing, _takes_example) is not None:
        return
    shown = [
        f"`{leaf!r}`" if leaf is None or isinstance(leaf, (int, float)) else f"a `{type(leaf).__name__}`"
        for leaf in others
    ]
    cause = (
        f"The example for {tracing.name} holds {shown[0] if shown else 'a container of mixed items'}, "
        "and the tracer takes only tensors."
    )
    repair = (
        _examples.by_script(tracing, "which takes other arguments too") if not _drops_all(tracing) else None
    )
    fix, trial = repair or _as_tensors(tracing) or _examples.by_wrapper(tracing, _RISK) or (None, None)
    yield evidence.finding(tracing.node, _TITLE, cause, fix, _graphs.comparison((), trial))


@on_error(r"^(Type|Attribute|Runtime|Key|Index)Error", needs="torch")
def keyword_arguments_in_a_dict(evidence: Evidence) -> Findings:
    tracing = _errors.failed(evidence, "trace", "graph")
    if not tracing or not isinstance(tracing.example, Mapping) or not (example := tracing.example_node):
        return
    by_name = replace(tracing, example=None, keywords=dict(tracing.example))
    if _probes.output(tracing) is not _probes.FAILED or _probes.output(by_name) is _probes.FAILED:
        return
    trial = _trials.run(by_name)
    is_last = example is tracing.call.args[-1] if len(tracing.call.args) == 2 else False
    if tracing.api == _calls.TRACE and is_last and all(map(objects.is_tensor, by_name.keywords.values())):
        edit, is_dict = Editor(evidence), isinstance(tracing.example, dict)
        edit.wrap(example, "example_kwarg_inputs=" + ("" if is_dict else "dict("), "" if is_dict else ")")
        repair: Any = edit.fix("Pass the dict as keyword arguments.", **trial.fix_arguments()), trial
    else:
        repair = _examples.by_wrapper(tracing, _RISK, stars="**") or (None, None)
    cause = f"The tracer passes `{tree.brief(example)}` whole, and {tracing.name} wants its items by name."
    yield evidence.finding(tracing.node, _TITLE, cause, repair[0], _graphs.comparison((), repair[1]))


def _takes_example(tracing: Tracing) -> Any:
    """Traces a function that only takes the example, to tell a refused input from a refused output."""
    first = objects.tensors_in(tracing.arguments)[0]
    return objects.lookup("torch.jit.trace")(
        lambda *given: first.clone(), tracing.arguments, check_trace=False
    )


def _needed(tracing: Tracing) -> list[Any]:
    """The example's arguments, without the last ones that only repeat their defaults."""
    values, parameters = list(tracing.arguments), _examples.parameters(tracing)
    while 1 < len(values) <= len(parameters):
        value, default = values[-1], parameters[len(values) - 1].default
        if objects.is_tensor(value) or type(value) is not type(default) or value != default:
            break
        values.pop()
    return values


def _drops_all(tracing: Tracing) -> bool:
    return all(map(objects.is_tensor, _needed(tracing)))


def _as_tensors(tracing: Tracing) -> _examples.Repair | None:
    example, values = tracing.example_node, _needed(tracing)
    if not isinstance(example, (ast.Tuple, ast.List)) or not tree.contains(tracing.node, example):
        return None
    numbers = [index for index, value in enumerate(values) if isinstance(value, (int, float))]
    tensors = [objects.lookup("torch.tensor")(v) if i in numbers else v for i, v in enumerate(values)]
    if len(example.elts) != len(tracing.arguments) or (not numbers and len(values) == len(example.elts)):
        return None
    changed = replace(tracing, example=tuple(tensors))
    trial = _trials.run(changed, count=_probes.EVERY_PROBE)
    if not _probes.all_agree(tracing, [_probes.output(changed)], [_probes.output(tracing)]):
        return None
    if trial.check.outcome == "differed" or not all(map(objects.tensors_in, tensors)):
        return None
    edit = Editor(tracing.evidence)
    for items in [example.elts, *(call.args for call in _uses(tracing))]:
        _retype(edit, items, numbers, example.elts[len(values) :], len(values))
    if (
        len(values) == 1
        and isinstance(example, ast.Tuple)
        and not tree.text(example).rstrip(") \n").endswith(",")
    ):
        edit.splice(example, tree.span(example)[1] - 1, tree.span(example)[1] - 1, ",")
    steps = ["pass numbers as tensors"] * bool(numbers)
    steps += ["leave out the arguments that repeat their defaults"] * (len(values) < len(example.elts))
    return edit.fix(f"{', and '.join(steps).capitalize()}.", **trial.fix_arguments()), trial


def _uses(tracing: Tracing) -> list[ast.Call]:
    """The calls of the trace in this cell."""
    target, program = moves.target_of(tracing.node), tracing.evidence.program
    named = [call for call in program.nodes(ast.Call) if target and tree.same(call.func, target)]
    return [call for call in named if program.values(call.func) == [tracing.node]]


def _retype(
    edit: Editor, items: list[ast.expr], numbers: list[int], defaults: list[ast.expr], kept: int
) -> None:
    for item in (items[index] for index in numbers if index < len(items)):
        is_literal = isinstance(tree.constant(item), (int, float))
        edit.wrap(item, f"{edit.name('torch.tensor' if is_literal else 'torch.as_tensor', item)}(", ")")
    extra = items[kept:]
    if extra and len(extra) <= len(defaults) and all(map(tree.same, extra, defaults)):
        edit.splice(items[0], tree.span(items[kept - 1])[1], tree.span(items[-1])[1], "")
