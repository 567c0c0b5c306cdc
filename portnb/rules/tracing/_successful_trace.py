"""The `Tracing` of a call that raises nothing, for the faults that a trace hides."""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any

from portnb.live import objects
from portnb.rules import MISSING, Evidence, Findings, on_leave, on_reach
from portnb.rules.registry import After, Needs
from portnb.rules.tracing import _state
from portnb.rules.tracing._calls import (
    ADD_GRAPH,
    GENERATORS,
    PARAMETERS,
    TRACE_MODULE,
    Tracing,
    api_of,
    calls,
)
from portnb.source import tree

# Calls that may be made ahead of their statement, to learn the example.
_FACTORY = re.compile(
    r"torch\.((zeros|ones|full|rand|randn|randint)(_like)?|arange|linspace|tensor|eye|device)"
)
_VIEWS = {"to", "cpu", "float", "long", "bool", "view", "reshape", "unsqueeze", "clone", "detach", "abs"}


class _Asked(set[Any]):
    """The rules that have been asked, each with the tracing."""


def on_tracing(*, needs: Needs, after: After = ()) -> Callable[[Callable[[Tracing], Findings]], Any]:
    """Call `rule(tracing)` once: before the statement if the example is known by then, and else after it."""

    def decorate(rule: Callable[[Tracing], Findings]) -> Any:
        @wraps(rule)
        def reaching(evidence: Evidence, call: ast.Call) -> Findings:
            asked = evidence.observations.of(_Asked)
            for tracing in _tracings(evidence, call):
                if (rule, tracing.key, tracing.method) not in asked and not tracing.is_lazy:
                    asked.add((rule, tracing.key, tracing.method))
                    yield from rule(tracing)

        @wraps(rule)
        def leaving(evidence: Evidence, call: ast.Call) -> Findings:
            return reaching(evidence, call)

        on_leave(calls, needs=needs, phase="general", after=after)(leaving)
        return on_reach(calls, needs=needs, phase="general", after=after)(reaching)

    return decorate


def _tracings(evidence: Evidence, call: ast.Call) -> list[Tracing]:
    """What a call is about to trace, or has traced: one for each method. None while a part is not known."""
    if not (api := api_of(evidence.program, call)):  # another rule has just replaced the tracer
        return []
    names = PARAMETERS[api]
    subject, example = (_known(evidence, tree.argument(call, i, name)) for i, name in enumerate(names))
    keywords = _known(evidence, tree.argument(call, None, "example_kwarg_inputs")) or {}
    if (
        not callable(subject)
        or example is MISSING
        or keywords is MISSING
        or (example is None and not keywords)
    ):
        return []
    if objects.is_instance(subject, "torch.jit.ScriptModule", "torch.jit.ScriptFunction"):
        return []
    strict = _known(evidence, tree.argument(call, None, "use_strict_trace" if api == ADD_GRAPH else "strict"))
    tracing = Tracing(
        evidence,
        "graph" if api == ADD_GRAPH else "trace",
        call,
        subject,
        example,
        keywords,
        strict=strict is not False,
        checked=_known(evidence, tree.argument(call, 3, "check_trace")) in (None, True),
        done=call in evidence.site.values,
    )
    if api != TRACE_MODULE:
        return [tracing]
    methods = example.items() if isinstance(example, dict) else ()
    return [replace(tracing, method=name, example=given) for name, given in methods if hasattr(subject, name)]


def _known(evidence: Evidence, node: ast.expr | None) -> Any:
    """An argument's value, None if it is not given, or MISSING. `torch.zeros(1, 3)` and the like are made."""
    if node is None:
        return None
    if (value := evidence.value(node)) is not MISSING:
        return value
    for part in ast.walk(node):
        if isinstance(part, (ast.NamedExpr, ast.Await, ast.Starred, *tree.COMPREHENSIONS)):
            return MISSING
        if isinstance(part, ast.Name) and tree.enclosing(part, (ast.Lambda, ast.stmt)) is tree.statement_of(
            node
        ):
            value = evidence.value(part)
            if value is MISSING or objects.is_module(value) or objects.is_instance(value, *GENERATORS):
                return MISSING
        is_factory = _FACTORY.fullmatch(evidence.program.called(part))
        if isinstance(part, ast.Call) and not is_factory and tree.method_name(part) not in _VIEWS:
            return MISSING
        if isinstance(part, ast.Subscript) and not isinstance(evidence.value(part.value), _indexable()):
            return MISSING
        if isinstance(part, ast.Attribute) and objects.is_module(evidence.value(part)):
            return MISSING
    if isinstance(node, ast.Lambda):  # it would have no source to point to
        return MISSING
    with _state.untouched(()), contextlib.suppress(Exception):
        return eval(ast.unparse(node), dict(evidence.site.variables))
    return MISSING


def _indexable() -> tuple[type, ...]:
    return list, tuple, dict, objects.lookup("torch.Tensor") or list
