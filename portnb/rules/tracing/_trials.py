"""Trying a fix before it is made: trace as the fixed code would, and compare with the eager model."""

from __future__ import annotations

import ast
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from portnb.live import moves, objects
from portnb.model import Check, Undo
from portnb.rules.tracing._calls import Tracing
from portnb.source import tree

Inputs = tuple[tuple[Any, ...], dict[str, Any]]
FAILED: Any = object()  # in place of the result of a run that raised
# Each makes another input from a tensor and noise of its shape. Together they reach both sides of most tests.
_FLOATS: list[Callable[[Any, Any], Any]] = [
    lambda x, noise: x + noise,
    lambda x, noise: noise.abs() * 20 + 2,
    lambda x, noise: -noise.abs() * 20 - 2,
    lambda x, noise: noise * 0,
    lambda x, noise: noise * 1e-3,
]
EVERY_PROBE = len(_FLOATS)
STATISTICS = "statistics before a trace"  # in `Evidence.memory`: for each call, buffers and their copies


def mapped(change: Callable[[Any], Any], inputs: Any) -> Any:
    torch = sys.modules["torch"]
    return torch.utils._pytree.tree_map_only(torch.Tensor, change, inputs)


def example(tracing: Tracing) -> Inputs:
    return fresh((tracing.arguments, tracing.keywords))


def fresh(inputs: Inputs) -> Inputs:
    """A copy, since a model may write to its input."""
    return mapped(lambda tensor: tensor.detach().clone(), inputs)


def probes(tracing: Tracing, count: int = 1) -> list[Inputs]:
    """Inputs of the example's shapes with other values. Integers stay in range, as they may be indices."""
    torch = sys.modules["torch"]
    generator = torch.Generator().manual_seed(0)

    def other(tensor: Any, turn: int) -> Any:
        host = tensor.detach().cpu()
        if host.layout != torch.strided or not host.numel():
            return tensor
        noise = torch.randn(host.shape, generator=generator, device="cpu")
        if host.is_floating_point() or host.is_complex():
            host = _FLOATS[turn](host, noise)
        elif host.dtype == torch.bool:
            host = [~host if not host.dim() else host.roll(1, 0), noise < 9, noise > 0, noise > 9, ~host][
                turn
            ]
        elif not host.dim():
            host = host + turn + 1
        elif turn == 3:
            host = host.clamp(max=0)
        else:
            host = host.flatten()[noise.flatten().argsort()].view(host.shape)
        return host.to(tensor.device, tensor.dtype)

    given = tracing.arguments, tracing.keywords
    return [mapped(lambda tensor, turn=turn: other(tensor, turn), given) for turn in range(count)]  # type: ignore[misc]


def results(tracing: Tracing, function: Any, inputs: Sequence[Inputs]) -> list[Any]:
    """What a function gives for each input, from the same state and random streams."""
    torch, found = sys.modules["torch"], []
    for arguments, keywords in map(fresh, inputs):
        try:
            with tracing.untouched(), torch.no_grad(), torch.jit.optimized_execution(False):
                buffers = objects.tensors_in(list(function.buffers())) if objects.is_module(function) else []
                kept = [buffer.clone() for buffer in buffers]
                found.append(mapped(lambda tensor: tensor.cpu().clone(), function(*arguments, **keywords)))
                for buffer, value in zip(buffers, kept, strict=True):
                    buffer.copy_(value)
        except Exception:
            found.append(FAILED)
    return found


def output(tracing: Tracing) -> Any:
    """What the eager model gives for the example."""
    return results(tracing, tracing.function, [example(tracing)])[0]


def agree(got: Any, wanted: Any, on_cpu: bool = True) -> bool:
    """Whether two results are equal but for rounding, which is coarser on a TPU."""
    torch = sys.modules["torch"]
    if got is FAILED or wanted is FAILED:
        return wanted is FAILED
    ours, theirs = (torch.utils._pytree.tree_leaves(result) for result in (got, wanted))
    if len(ours) != len(theirs):
        return False
    for a, b in zip(ours, theirs, strict=True):
        if not (torch.is_tensor(a) and torch.is_tensor(b)):
            if torch.is_tensor(a) or torch.is_tensor(b) or (isinstance(b, (int, float, str)) and a != b):
                return False
        elif a.shape != b.shape or a.dtype != b.dtype:
            return False
        elif a.numel():
            tolerance = 2e-4 if on_cpu and b.element_size() > 2 else 2e-2
            a, b = (t.to_dense().to(torch.cdouble if t.is_complex() else torch.double) for t in (a, b))
            scale = b.abs().nan_to_num(0, 0, 0).max().item()
            if not torch.allclose(a, b, rtol=tolerance, atol=tolerance * scale + 1e-7, equal_nan=True):
                return False
    return True


def all_agree(tracing: Tracing, got: list[Any], wanted: list[Any]) -> bool:
    on_cpu = objects.devices_of([tracing.arguments, tracing.keywords]) <= {"cpu"}
    return all(agree(a, b, on_cpu) for a, b in zip(got, wanted, strict=True))


def trace(tracing: Tracing, check: bool = False) -> Any:
    """Trace as the user's call does. Use it inside `tracing.untouched()`."""
    torch = sys.modules["torch"]
    arguments, keywords = example(tracing)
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
    return torch.export.export(module, *example(tracing))


def script(tracing: Tracing) -> Any:
    return sys.modules["torch"].jit.script(tracing.subject)


def attempt(tracing: Tracing, build: Callable[[Tracing], Any]) -> Any:
    """What `build` makes, or None if it raises."""
    try:
        with tracing.untouched():
            return build(tracing)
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

    def going_on(self, rebuild: Callable[[], Any] | None = None, then: Any = None) -> dict[str, Any]:
        """The arguments of `Editor.safe` for a fix that this trial stands for.

        `rebuild` makes what the fixed call returns, if its statement has run. `then` is a live action.
        """
        tracing, evidence = self.tracing, self.tracing.evidence
        target = moves.target_of(tracing.node) if tracing.done and rebuild else None
        variable = evidence.variable(target) if target else None
        path = _saved_to(tracing) if tracing.done and rebuild else None

        def live() -> Undo:
            checks = evidence.memory.setdefault("checks", [])
            if self.made is not None:
                checks[:] = [*(check for check in checks if check.item != self.check.item), self.check]
            # A trace that failed in training mode has already counted its example in the running statistics.
            for buffer, value in evidence.memory.get(STATISTICS, {}).get(tracing.key, ()):
                if evidence.error or tracing.done:
                    buffer.copy_(value)
            if path and rebuild:
                rebuild().save(os.fspath(path))
            replaced = variable.set(rebuild()) if variable and rebuild else None
            return moves.together([replaced, then and then()])

        return {"live": live, "retry": tracing.retry, "replay": tracing.done and not (variable or path)}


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
    inputs = probes(tracing, count)
    wanted = results(tracing, tracing.function, inputs) if wanted is None else wanted
    runnable = made.module() if objects.is_instance(made, "torch.export.ExportedProgram") else made
    example_values = mapped(lambda tensor: tensor.cpu(), example(tracing))
    compared = sum(
        result is not FAILED and not agree(mapped(lambda tensor: tensor.cpu(), given), example_values)
        for given, result in zip(inputs, wanted, strict=True)
    )
    devices = ", ".join(sorted(objects.devices_of([tracing.arguments, tracing.keywords])))
    detail = f"Built as the fix builds it, and run on {devices} with {compared} "
    detail += f"input{'s' * (compared != 1)} of the example's shape and other values."
    if not all_agree(tracing, results(tracing, runnable, inputs), wanted):
        return Trial(tracing, made, Check(item, "differed", detail))
    if not compared:
        return Trial(tracing, made, Check(item, "not checked", "No other valid input could be made."))
    return Trial(tracing, made, Check(item, "matched", detail))
