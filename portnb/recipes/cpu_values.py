"""Forms of the ops for which XLA would give another value, gradient or dtype than the CPU."""

import typing

import torch


def widened(input: typing.Any) -> typing.Any:
    """Booleans and small integers as int64, in which the CPU sums them. XLA would keep their dtype."""
    is_whole = isinstance(input, torch.Tensor) and not (input.is_floating_point() or input.is_complex())
    return input.long() if is_whole else input


def on_one_device(
    function: typing.Callable, input: torch.Tensor, *args: typing.Any, **kwargs: typing.Any
) -> typing.Any:
    """Call a function with every tensor beside its input, where XLA would ignore one that is on the CPU."""
    args, kwargs = torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda t: t.to(input.device), (args, kwargs)
    )
    return function(input, *args, **kwargs)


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
