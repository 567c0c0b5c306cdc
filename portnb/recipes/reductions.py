"""Reductions and scans that the device lacks."""

import typing

import torch


def nansum_by_where(
    input: torch.Tensor, dim: typing.Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """`torch.nansum`, on the device."""
    axes = tuple(range(input.dim())) if dim is None else dim
    return input.masked_fill(input != input, 0).sum(axes, keepdim, dtype=dtype)


def nanmean_by_where(
    input: torch.Tensor, dim: typing.Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """`torch.nanmean`, on the device."""
    return nansum_by_where(input, dim, keepdim, dtype=dtype) / nansum_by_where(
        (input == input).long(), dim, keepdim
    )


def trace_by_diagonal(input: torch.Tensor) -> torch.Tensor:
    """`torch.trace` as the sum of the diagonal."""
    if input.dim() != 2:
        raise ValueError(f"trace needs a matrix, not {input.dim()} dimensions")
    return input.diagonal().sum()


def kthvalue_by_sort(input: torch.Tensor, k: int, dim: int = -1, keepdim: bool = False) -> typing.Any:
    """`torch.kthvalue` by sorting; among equal values it may pick another index than torch does."""
    if not 1 <= k <= input.shape[dim]:
        raise IndexError(f"kthvalue needs k from 1 to {input.shape[dim]}, not {k}")
    index = input.detach().sort(dim=dim, stable=True).indices.narrow(dim, k - 1, 1)
    value = input.gather(dim, index)
    return torch.return_types.kthvalue(
        (value, index) if keepdim else (value.squeeze(dim), index.squeeze(dim))
    )


def median_by_sort(input: typing.Any, dim: int | None = None, keepdim: bool = False) -> typing.Any:
    """`torch.median`, on the device. Anything but a tensor uses its own method."""
    if not isinstance(input, torch.Tensor):
        return input.median() if dim is None else input.median(dim)
    if dim is None:
        if input.numel() == 0:
            return input.sum() * torch.nan
        value = median_by_sort(input.detach().flatten(), 0).values
        if not input.requires_grad:
            return value
        tied = (input == value) | input.isnan()  # as in torch, equal values share the gradient
        shared = torch.where(tied, input, 0).sum() / tied.sum()
        return value + torch.where(shared.isfinite(), shared - shared.detach(), shared)
    middle = input.detach().sort(dim=dim, stable=True).indices.narrow(dim, (input.shape[dim] - 1) // 2, 1)
    missing = input != input  # XLA's isnan refuses integers
    index = torch.where(missing.any(dim, keepdim=True), missing.int().argmax(dim, keepdim=True), middle)
    value = input.gather(dim, index)
    return torch.return_types.median((value, index) if keepdim else (value.squeeze(dim), index.squeeze(dim)))


def logaddexp_by_shift(input: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """`torch.logaddexp`, on the device for real input."""
    if input.is_complex() or other.is_complex():
        return torch.logaddexp(input, other)
    shift = torch.maximum(input, other).detach()
    shift = shift.masked_fill(shift.isinf(), 0)
    total = (input - shift).exp() + (other - shift).exp()
    return (shift + total.masked_fill(total == 0, 1).log()).masked_fill(total == 0, -torch.inf)


def logcumsumexp_by_doubling(input: torch.Tensor, dim: int) -> torch.Tensor:
    """`torch.logcumsumexp`, on the device, in log2(length) steps."""
    x, reach = input.movedim(dim, -1), 1
    while reach < x.shape[-1]:
        x = torch.cat([x[..., :reach], logaddexp_by_shift(x[..., reach:], x[..., :-reach])], -1)
        reach *= 2
    return x.movedim(-1, dim)
