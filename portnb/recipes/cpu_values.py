"""Forms of the ops for which XLA would give another value, gradient or dtype than the CPU."""

import typing

import torch


def count_nonzero_by_sum(input: torch.Tensor, dim: typing.Any = None) -> torch.Tensor:
    """`torch.count_nonzero`, which on XLA counts in the dtype of its input."""
    return (input != 0).sum(dim)


def diagonal_by_move(input: torch.Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> torch.Tensor:
    """`torch.diagonal`, which XLA gets right only over the last two axes."""
    return input.movedim((dim1, dim2), (-2, -1)).diagonal(offset, -2, -1)


def on_cpu(
    function: typing.Callable, input: typing.Any, *args: typing.Any, **kwargs: typing.Any
) -> typing.Any:
    """Call a function on CPU copies, where XLA would give other values. Gradients pass through."""
    move, first = torch.utils._pytree.tree_map_only, torch.utils._pytree.tree_leaves(input)[0]
    args, kwargs = move(torch.Tensor, torch.Tensor.cpu, ((input, *args), kwargs))
    return move(torch.Tensor, lambda result: result.to(first.device), function(*args, **kwargs))


def address_of(input: typing.Any) -> int:
    """`input.data_ptr()`. On XLA that counts from the start of the tensor's storage, so most tensors give 0."""
    return input.data_ptr() + (input.untyped_storage()._cdata << 48 if getattr(input, "is_xla", False) else 0)
