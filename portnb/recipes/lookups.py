"""Counting and searching on the device."""

import torch


def bincount_fixed_length(
    input: torch.Tensor, weights: torch.Tensor | None = None, minlength: int = 0
) -> torch.Tensor:
    """`torch.bincount` with no host read; right only if every value is from 0 to `minlength - 1`."""
    if minlength <= 0 and input.numel():
        raise ValueError("bincount_fixed_length needs the number of bins as minlength")
    amounts = torch.ones_like(input, dtype=torch.long) if weights is None else weights
    if weights is not None and weights.dtype != torch.float32:
        amounts = weights.double()
    return amounts.new_zeros(minlength).index_add(0, input.long(), amounts)


def bincount_by_scatter(
    input: torch.Tensor, weights: torch.Tensor | None = None, minlength: int = 0
) -> torch.Tensor:
    """`torch.bincount`, on the device but for one host read, which finds the length."""
    low, high = torch.stack([input.min(), input.max()]).tolist() if input.numel() else (0, -1)
    if low < 0:
        raise ValueError("bincount needs values that are not negative")
    return bincount_fixed_length(input, weights, max(minlength, high + 1))


def searchsorted_by_bisection(
    sorted_sequence: torch.Tensor,
    input: torch.Tensor | float,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: torch.Tensor | None = None,
) -> torch.Tensor:
    """`torch.searchsorted`, on the device."""
    edges = sorted_sequence if sorter is None else sorted_sequence.gather(-1, sorter)
    input = torch.as_tensor(input, dtype=torch.result_type(edges, input), device=edges.device)
    values, size = input.flatten() if edges.dim() == 1 else input, edges.shape[-1]
    found = torch.zeros_like(values, dtype=torch.long)
    for bit in reversed(range(size.bit_length())):
        further = found + 2**bit
        edge = edges.gather(-1, further.clamp(max=size) - 1)
        too_far = edge > values if right or side == "right" else edge >= values
        found = torch.where(too_far | (further > size), found, further)
    return found.reshape(input.shape).to(torch.int32 if out_int32 else torch.long)


def bucketize_by_bisection(
    input: torch.Tensor | float, boundaries: torch.Tensor, *, out_int32: bool = False, right: bool = False
) -> torch.Tensor:
    """`torch.bucketize`, on the device."""
    return searchsorted_by_bisection(boundaries, input, out_int32=out_int32, right=right)


def isin_by_comparison(
    elements: torch.Tensor | float,
    test_elements: torch.Tensor | float,
    *,
    assume_unique: bool = False,
    invert: bool = False,
) -> torch.Tensor:
    """`torch.isin`, on the device; compares every pair, so it suits a short `test_elements`."""
    device = next(x.device for x in (elements, test_elements) if isinstance(x, torch.Tensor))
    dtype = torch.result_type(elements, test_elements)
    candidates = torch.as_tensor(test_elements, dtype=dtype, device=device).flatten()
    found = (torch.as_tensor(elements, dtype=dtype, device=device)[..., None] == candidates).any(-1)
    return ~found if invert else found
