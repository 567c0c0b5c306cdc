"""Edits to the model and the example that a tracer's call is given."""

from __future__ import annotations

import ast
import inspect
from dataclasses import replace
from typing import Any

from portnb.facts import effects
from portnb.model import Fix
from portnb.rules import Editor
from portnb.rules.tracing import _probes, _trials
from portnb.rules.tracing._calls import TRACE, TRACE_MODULE, Tracing
from portnb.source import tree

Repair = tuple[Fix, _trials.Trial]


def stands_alone(tracing: Tracing) -> bool:
    """Whether the call's arguments can be named in a line above it."""
    inner = tree.enclosing(tracing.node, (ast.Lambda, ast.IfExp, *tree.COMPREHENSIONS, ast.stmt))
    return isinstance(inner, ast.stmt) and bool(tracing.subject_node and tracing.example_node)


def named(edit: Editor, tracing: Tracing, node: ast.expr, name: str, lines: list[str]) -> str:
    """Code for an argument. One that calls something gets a variable, whose line joins `lines`."""
    calls = any(isinstance(part, ast.Call) for part in ast.walk(node))
    if not calls and effects.of(edit.evidence, node).only().is_yes:
        return tree.operand(node) if not isinstance(node, ast.Tuple) else ast.unparse(node)
    if not tree.contains(tracing.node, node):  # it stands in a dict that is already made
        return f"{tree.operand(tree.argument(tracing.call, 1, 'inputs') or node)}[{tracing.method!r}]"
    name = edit.fresh(name, tracing.node)
    lines.append(f"{name} = {ast.unparse(node)}")
    edit.replace(node, name)
    return name


def spread(tracing: Tracing, example: str) -> str:
    """The example as the arguments of a call."""
    if not isinstance(tracing.example, (tuple, list)):
        return example
    return (
        example[1:-1].rstrip(",")
        if isinstance(tracing.example_node, ast.Tuple) and example[0] == "("
        else f"*{example}"
    )


def warm_up(edit: Editor, tracing: Tracing, reason: str) -> None:
    """Call the model once above the tracer, in a way that leaves its mode and statistics as they are."""
    assert tracing.subject_node and tracing.example_node
    lines: list[str] = []
    model = named(edit, tracing, tracing.subject_node, "model_to_trace", lines)
    arguments = spread(tracing, named(edit, tracing, tracing.example_node, "example", lines))
    blocks = [f"{edit.name('torch.no_grad', tracing.node)}()"]
    if tracing.model is tracing.subject and any(layer.training for layer in tracing.layers):
        blocks.insert(0, f"{edit.recipe('tracing.in_eval_mode', tracing.node)}({model})")
    callee = model if tracing.method == "forward" else f"{model}.{tracing.method}"
    lines += [f"with {', '.join(blocks)}:", f"    {callee}({arguments})  # {reason}"]
    edit.before(tracing.node, "\n".join(lines))


def by_wrapper(tracing: Tracing, risk: str, stars: str = "") -> Repair | None:
    """Give the tracer the model inside a `TensorsOnly`. For a drawing there is no `risk`."""
    from portnb.recipes.tracing import TensorsOnly

    model, example = tracing.subject_node, tracing.example_node
    if not (model and example and stands_alone(tracing)) or tracing.api == TRACE_MODULE:
        return None
    inside = (
        TensorsOnly(tracing.subject, **tracing.example)
        if stars
        else TensorsOnly(tracing.subject, *tracing.arguments)
    )
    trial = _trials.run(replace(tracing, subject=inside, example=inside.example))
    if not inside.example or _probes.output(trial.tracing) is _probes.FAILED:
        return None
    edit = Editor(tracing.evidence)
    wrapper, name = edit.recipe("tracing.TensorsOnly", tracing.node), edit.fresh("wrapped", tracing.node)
    text = (
        ast.unparse(example)
        if isinstance(example, ast.Tuple) or tree.is_atom(example)
        else tree.operand(example)
    )
    arguments = stars + text if stars else spread(tracing, text)
    edit.before(tracing.node, f"{name} = {wrapper}({ast.unparse(model)}, {arguments})")
    edit.replace(model, name)
    edit.replace(example, f"{name}.example")
    summary = "Give the tracer a wrapper that takes and returns only tensors."
    if tracing.kind == "graph":
        return edit.fix(summary, **trial.fix_arguments()), trial
    return edit.offer(summary, risk, **trial.fix_arguments()), trial


def by_script(tracing: Tracing, reason: str) -> Repair | None:
    """Call `torch.jit.script` instead, if the model can be scripted and then gives the same results."""
    if (
        tracing.api != TRACE
        or not (trial := _trials.run(tracing, _trials.script, _probes.EVERY_PROBE)).passed
    ):
        return None
    edit, call, kept = Editor(tracing.evidence), tracing.call, tracing.subject_node
    edit.replace(call.func, edit.name("torch.jit.script", call))
    if word := tree.keyword(call, "func"):
        edit.splice(call, tree.span(word)[0], tree.span(word.value)[0], "")
    dropped = [node for node in tree.arguments(call) if node is not kept]
    edit.drop_arguments(call, *dropped)
    for node in dropped:
        edit.keep_effects(node)
    fix_arguments = trial.fix_arguments(lambda: _trials.script(tracing))
    return edit.fix(f"Use `torch.jit.script`, {reason}.", **fix_arguments), trial


def parameters(tracing: Tracing) -> list[Any]:
    """The `inspect.Parameter`s of the traced function."""
    function = getattr(tracing.model, tracing.method) if tracing.model is not None else tracing.subject
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return []
