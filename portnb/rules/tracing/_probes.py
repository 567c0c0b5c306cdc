"""Running a model or its trace on the example and on inputs like it, and comparing the results."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

from portnb.live import objects
from portnb.rules.tracing._calls import Tracing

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

    def other(tensor: Any, variant: int) -> Any:
        host = tensor.detach().cpu()
        if host.layout != torch.strided or not host.numel():
            return tensor
        noise = torch.randn(host.shape, generator=generator, device="cpu")
        if host.is_floating_point() or host.is_complex():
            host = _FLOATS[variant](host, noise)
        elif host.dtype == torch.bool:
            host = [~host if not host.dim() else host.roll(1, 0), noise < 9, noise > 0, noise > 9, ~host][
                variant
            ]
        elif not host.dim():
            host = host + variant + 1
        elif variant == 3:
            host = host.clamp(max=0)
        else:
            host = host.flatten()[noise.flatten().argsort()].view(host.shape)
        return host.to(tensor.device, tensor.dtype)

    given = tracing.arguments, tracing.keywords
    return [mapped(lambda tensor, variant=variant: other(tensor, variant), given) for variant in range(count)]  # type: ignore[misc]


def results(tracing: Tracing, function: Any, inputs: Sequence[Inputs]) -> list[Any]:
    """What a function gives for each input, and what it leaves of it, from the same state and random streams."""
    if not tracing.can_run_again:
        return [FAILED] * len(inputs)
    torch, found = sys.modules["torch"], []
    for arguments, keywords in map(fresh, inputs):
        try:
            with tracing.untouched(), torch.no_grad(), torch.jit.optimized_execution(False):
                buffers = objects.tensors_in(list(function.buffers())) if objects.is_module(function) else []
                kept = [buffer.clone() for buffer in buffers]
                given = objects.tensors_in([arguments, keywords])
                result = function(*arguments, **keywords), given
                found.append(mapped(lambda tensor: tensor.cpu().clone(), result))
                for buffer, value in zip(buffers, kept, strict=True):
                    buffer.copy_(value)
        except Exception:
            found.append(FAILED)
    return found


def output(tracing: Tracing) -> Any:
    """What the eager model gives for the example."""
    result = results(tracing, tracing.function, [example(tracing)])[0]
    return result if result is FAILED else result[0]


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
