"""Activations and other pointwise ops that lack a derivative or a kernel on the device."""

import typing

import torch


def glu_by_halves(input: torch.Tensor, dim: int = -1) -> torch.Tensor:
    """`F.glu`, with a backward pass that stays on the device."""
    if input.shape[dim] % 2:
        raise ValueError(f"glu needs an even size along dimension {dim}, not {input.shape[dim]}")
    value, gate = input.chunk(2, dim)
    return value * gate.sigmoid()


class GLUByHalves(torch.nn.GLU):
    """`nn.GLU`, with a backward pass that stays on the device."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return glu_by_halves(input, self.dim)


def hardsigmoid_by_clamp(input: torch.Tensor, inplace: bool = False) -> torch.Tensor:
    """`F.hardsigmoid` with a second derivative."""
    line = (input + 3) / 6
    result = torch.where((line > 0) & (line < 1), line, line.detach().clamp(0, 1))
    return input.copy_(result) if inplace else result


class HardsigmoidByClamp(torch.nn.Hardsigmoid):
    """`nn.Hardsigmoid` with a second derivative."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return hardsigmoid_by_clamp(input, self.inplace)


def mish_by_softplus(input: torch.Tensor, inplace: bool = False) -> torch.Tensor:
    """`F.mish` from softplus and tanh."""
    x = input.clone() if inplace else input
    result = x * torch.nn.functional.softplus(x).tanh()
    return input.copy_(result) if inplace else result


class MishBySoftplus(torch.nn.Mish):
    """`nn.Mish` from softplus and tanh."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return mish_by_softplus(input, self.inplace)


def logit_by_log(input: torch.Tensor, eps: float | None = None) -> torch.Tensor:
    """`torch.logit`, with a backward pass that stays on the device."""
    x = input if eps is None else input.clamp(eps, 1 - eps)
    return x.log() - (1 - x).log()


def sinc_by_sin(input: torch.Tensor) -> torch.Tensor:
    """`torch.sinc` on the device, with finite derivatives at zero."""
    angle = torch.pi * input
    zero = input == 0
    return torch.where(zero, 1 - angle * angle / 6, angle.sin() / angle.masked_fill(zero, 1))


def floor_divide_with_gradient(input: torch.Tensor | float, other: torch.Tensor | float) -> torch.Tensor:
    """`input // other`, with its true derivative of zero; one of the two must be a tensor."""
    return torch.div(input, other, rounding_mode="floor")


def heaviside_with_gradient(input: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`torch.heaviside`, with its true derivative of zero in `input`."""
    step = torch.where(input > 0, input.sign(), 0)
    return torch.where(input == 0, values, step)


def complex_abs_by_parts(input: torch.Tensor) -> torch.Tensor:
    """`torch.abs` that is real for complex input on XLA too; the square of the result must fit the dtype."""
    if not input.is_complex():
        return input.abs()
    squared = torch.view_as_real(input.resolve_conj()).square().sum(-1)
    zero = squared == 0  # the root's gradient is infinite there
    return squared.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


def floor_divided(left: typing.Any, right: typing.Any) -> typing.Any:
    """`left // right`, which for tensors has a derivative only in this form."""
    has_tensor = torch.is_tensor(left) or torch.is_tensor(right)
    return torch.div(left, right, rounding_mode="floor") if has_tensor else left // right
