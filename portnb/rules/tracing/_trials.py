"""Trying a fix before it is made: trace as the fixed code would, and compare with the eager model."""

from __future__ import annotations

import ast
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from portnb.live import moves, objects
from portnb.model import Check, Undo
from portnb.rules.tracing import _probes
from portnb.rules.tracing._calls import Tracing
from portnb.source import tree


class Statistics(dict[Any, list[tuple[Any, Any]]]):
    """For each call that traces, the running statistics with their copies from before it."""


def trace(tracing: Tracing, check: bool = False) -> Any:
    """Trace as the user's call does. Use it inside `tracing.untouched()`."""
    torch = sys.modules["torch"]
    arguments, keywords = _probes.example(tracing)
    options = {"check_trace": check, "strict": tracing.strict}
    if tracing.method != "forward":
        traced = torch.jit.trace_module(tracing.subject, {tracing.method: arguments}, **options)
        return _Method(traced, tracing.method)
    if keywords and not arguments:
        return torch.jit.trace(tracing.subject, example_kwarg_inputs=keywords, **options)
    return torch.jit.trace(tracing.subject, arguments, **options)


class _Method:
    """A traced method, which works only while its module is alive."""

    def __init__(self, module: Any, name: str):
        self.module, self.method = module, getattr(module, name)
        self.graph = self.method.graph

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.method(*arguments, **keywords)


def export(tracing: Tracing) -> Any:
    torch = sys.modules["torch"]

    class Function(torch.nn.Module):  # type: ignore[name-defined]
        def forward(self, *inputs: Any, **keywords: Any) -> Any:
            return tracing.subject(*inputs, **keywords)

    module = tracing.subject if objects.is_module(tracing.subject) else Function()
    return torch.export.export(module, *_probes.example(tracing))


def script(tracing: Tracing) -> Any:
    return sys.modules["torch"].jit.script(tracing.subject)


def attempt(tracing: Tracing, build: Callable[[Tracing], Any]) -> Any:
    """What `build` makes, or None if it raises or may not run."""
    try:
        with tracing.untouched():
            return build(tracing) if tracing.can_run_again else None
    except Exception:
        return None


@dataclass(frozen=True)
class Trial:
    tracing: Tracing
    made: Any  # the trace, script or exported program; None if it could not be made
    check: Check

    @property
    def passed(self) -> bool:
        return self.made is not None and self.check.outcome != "differed"

    def fix_arguments(self, rebuild: Callable[[], Any] | None = None, then: Any = None) -> dict[str, Any]:
        """The arguments of `Editor.fix` for a fix that this trial stands for.

        `rebuild` makes what the fixed call returns, if its statement has run. `then` is a live action.
        """
        tracing, evidence = self.tracing, self.tracing.evidence
        target = moves.target_of(tracing.node) if tracing.done and rebuild else None
        variable = evidence.variable(target) if target else None
        path = _saved_to(tracing) if tracing.done and rebuild else None

        def live() -> Undo:
            checks = evidence.observations.checks
            if self.made is not None:
                checks[:] = [*(check for check in checks if check.item != self.check.item), self.check]
            # A trace that failed in training mode has already counted its example in the running statistics.
            for buffer, value in evidence.observations.of(Statistics).get(tracing.key, ()):
                if evidence.error or tracing.done:
                    buffer.copy_(value)
            if path and rebuild:
                rebuild().save(os.fspath(path))
            replaced = variable.set(rebuild()) if variable and rebuild else None
            return moves.together([replaced, then and then()])

        return {"live": live, "retry": tracing.retry, "redo": tracing.done and not (variable or path)}


def _saved_to(tracing: Tracing) -> Any:
    """The file that `trace(...).save(path)` or `torch.jit.save(trace(...), path)` has just written."""
    around = tree.parent(tracing.node)
    call = tree.parent(around) if isinstance(around, ast.Attribute) else around
    if not isinstance(call, ast.Call) or tree.method_name(call) != "save" or call.keywords:
        return None
    path = tracing.evidence.value(call.args[-1]) if call.args else None
    is_torchs = isinstance(around, ast.Attribute) or tracing.evidence.program.called(call) == "torch.jit.save"
    return path if is_torchs and isinstance(path, (str, os.PathLike)) else None


def run(
    tracing: Tracing,
    build: Callable[[Tracing], Any] = trace,
    count: int = 1,
    wanted: list[Any] | None = None,
) -> Trial:
    """Build, and compare on `count` other inputs with the eager model, or with its `wanted` results."""
    item = f"The graph of {tracing.name} (line {tracing.key[1]}) against the eager code"
    made = attempt(tracing, build)
    if made is None:
        return Trial(tracing, None, Check(item, "not checked", "It could not be traced."))
    inputs = _probes.probes(tracing, count)
    wanted = _probes.results(tracing, tracing.function, inputs) if wanted is None else wanted
    runnable = made.module() if objects.is_instance(made, "torch.export.ExportedProgram") else made
    example_values = _probes.mapped(lambda tensor: tensor.cpu(), _probes.example(tracing))
    compared = sum(
        result is not _probes.FAILED
        and not _probes.agree(_probes.mapped(lambda tensor: tensor.cpu(), given), example_values)
        for given, result in zip(inputs, wanted, strict=True)
    )
    devices = ", ".join(sorted(objects.devices_of([tracing.arguments, tracing.keywords])))
    detail = f"Built as the fix builds it, and run on {devices} with {compared} "
    detail += f"input{'s' * (compared != 1)} of the example's shape and other values."
    if not _probes.all_agree(tracing, _probes.results(tracing, runnable, inputs), wanted):
        return Trial(tracing, made, Check(item, "differed", detail))
    if not compared:
        return Trial(tracing, made, Check(item, "not checked", "No other valid input could be made."))
    return Trial(tracing, made, Check(item, "matched", detail))
