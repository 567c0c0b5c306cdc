"""Makes a run on XLA and a run on the CPU comparable: one random stream, and GPU calls read as the CPU."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules.module import (
    register_module_forward_hook,
    register_module_forward_pre_hook,
    register_module_parameter_registration_hook,
)
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from portnb.facts.placement import ACCELERATORS
from portnb.live import objects

_MASKS = re.compile(r"(feature_)?dropout([123]d)?")
_RANDOM = re.compile(
    r"\w*dropout\w*|rand(n|int|perm)?(_like)?|normal|bernoulli|multinomial|poisson|binomial|gumbel_softmax"
    r"|rrelu|_standard_gamma|_sample_dirichlet"
)
_RANDOM_IN_PLACE = re.compile(r"(\w*normal|\w*uniform|bernoulli|exponential|random|cauchy|geometric)_")
_ELSEWHERE = re.compile(rf"({'|'.join(ACCELERATORS)}|xla)(:\d+)?")


class Comparable(TorchFunctionMode):
    """Draws every random number on the CPU, so that both runs get the same. May keep everything there."""

    def __init__(self, on_cpu: bool):
        super().__init__()
        self.on_cpu = on_cpu
        self.drew = False
        self.silenced = False  # dropout inside a fused layer was switched off

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        # A port may run a layer's weights without calling it, so a layer is also seen as it is made.
        made = register_module_parameter_registration_hook(self._silence)
        with self, made, register_module_forward_pre_hook(self._silence):
            yield

    def _silence(self, layer: Any, *ignored: Any) -> None:
        if isinstance(layer, (torch.nn.MultiheadAttention, torch.nn.RNNBase)) and vars(layer).get("dropout"):
            layer.dropout, self.silenced = 0.0, True

    @contextlib.contextmanager
    def _differentiating(self) -> Iterator[None]:
        """A mode is off in a backward pass, where a checkpointed layer draws its numbers a second time."""

        def enter(*ignored: Any) -> None:
            self.__enter__()

        def leave(*ignored: Any) -> None:
            self.__exit__(None, None, None)

        with register_module_forward_pre_hook(enter), register_module_forward_hook(leave, always_call=True):
            yield

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "backward" or function is torch.autograd.grad:
            with self._differentiating():
                return function(*args, **kwargs)
        if self.on_cpu:
            if name in ("cuda", "pin_memory"):
                return args[0]
            args = tuple(map(to_cpu, args)) if name in ("to", "_parse_to") else args
            if "device" in kwargs:
                kwargs["device"] = "cpu" if type(kwargs["device"]) is int else to_cpu(kwargs["device"])
            kwargs.pop("pin_memory", None)
        if name == "scaled_dot_product_attention" and (kwargs.pop("dropout_p", 0) or any(args[4:5])):
            args, self.silenced = (*args[:4], 0.0, *args[5:])[: len(args)], True
        if _RANDOM_IN_PLACE.fullmatch(name):
            return self._fill(function, args, kwargs)
        if not _RANDOM.fullmatch(name) or torch.jit.is_tracing():
            return function(*args, **kwargs)
        if _MASKS.fullmatch(name) and args:
            return self._mask(function, args, kwargs)
        self.drew, tensors = True, objects.tensors_in([args, kwargs])
        device = kwargs.pop("device", None) or next((tensor.device for tensor in tensors), "cpu")
        learns, target = kwargs.pop("requires_grad", False), kwargs.pop("out", None)
        target = args[0] if kwargs.pop("inplace", False) else target
        moved, kwargs = tree_map(_drawable, (args, kwargs))
        result = function(*moved, **kwargs).to(device)
        result = result.requires_grad_() if learns else result
        return result if target is None else target.copy_(result)

    def _fill(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensor = args[0] if args else kwargs.pop("tensor")  # `nn.init` passes it by name
        if tensor.is_meta:
            return tensor
        self.drew, blank = True, torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        rest, kwargs = tree_map(_drawable, (args[1:], kwargs))
        with torch.no_grad():
            return tensor.copy_(function(blank, *rest, **kwargs))

    def _mask(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Only the mask is made on the CPU, so the device's graph stays whole."""
        tensor, in_place = args[0], kwargs.pop("inplace", False)
        ones, state = torch.ones(tensor.shape, device="cpu"), torch.get_rng_state()
        if (mask := function(ones, *args[1:], **kwargs)) is ones:
            return tensor
        if function.__name__ == "dropout":
            torch.set_rng_state(state)
            mask = _mask_by_position(mask.shape, args[1] if args[1:] else kwargs.get("p", 0.5))
        self.drew, mask = True, mask.to(tensor.dtype).to(tensor.device)
        return tensor.mul_(mask) if in_place else tensor * mask


def _mask_by_position(shape: Any, rate: float) -> Any:
    """A dropout mask that a port which pads its batches gets too, and that takes as much of the random stream."""
    seed, total = int(torch.randint(2**31, (), device="cpu")), torch.zeros(shape, device="cpu")
    for axis, size in enumerate(shape):
        shifts = torch.rand(size, generator=torch.Generator().manual_seed(seed + axis), device="cpu")
        total += shifts.view(-1, *[1] * (len(shape) - 1 - axis))
    return (total.frac() >= rate) / max(1 - rate, 1e-30)


def _drawable(value: Any) -> Any:
    """Numbers are drawn in the order of memory, and only the CPU has tensors that are not contiguous."""
    return value.cpu().contiguous() if torch.is_tensor(value) else value


def to_cpu(value: Any) -> Any:
    return "cpu" if isinstance(value, (str, torch.device)) and _ELSEWHERE.fullmatch(str(value)) else value
