"""Forms of the ops for which XLA would give another value, gradient or dtype than the CPU."""

import typing

import torch


def widened(input: typing.Any) -> typing.Any:
    """Booleans and small integers as int64, in which the CPU sums them. XLA would keep their dtype."""
    is_whole = isinstance(input, torch.Tensor) and not (input.is_floating_point() or input.is_complex())
    return input.long() if is_whole else input


def elu_by_where(input: torch.Tensor, alpha: float = 1.0, inplace: bool = False) -> torch.Tensor:
    """`F.elu`, whose gradient is wrong on XLA unless it works in place."""
    if inplace:
        return torch.nn.functional.elu(input, alpha, True)
    return torch.where(input > 0, input, alpha * input.clamp(max=0).expm1())


def celu_by_where(input: torch.Tensor, alpha: float = 1.0, inplace: bool = False) -> torch.Tensor:
    """`F.celu`, whose gradient is wrong on XLA unless it works in place."""
    if inplace:
        return torch.celu_(input, alpha)
    return torch.where(input > 0, input, alpha * (input.clamp(max=0) / alpha).expm1())


def selu_by_where(input: torch.Tensor, inplace: bool = False) -> torch.Tensor:
    """`F.selu`, whose gradient is wrong on XLA unless it works in place."""
    return torch.selu_(input) if inplace else 1.0507009873554805 * elu_by_where(input, 1.6732632423543772)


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


def hook_layers(model: torch.nn.Module, kinds: typing.Any, hook: typing.Callable) -> None:
    """Give each layer of these classes a forward hook, once."""
    for layer in model.modules():
        names = [getattr(other, "__name__", "") for other in layer._forward_hooks.values()]
        if isinstance(layer, kinds) and hook.__name__ not in names:
            layer.register_forward_hook(hook, prepend=True)


def unbiased_variance(layer: torch.nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
    """XLA's BatchNorm tracks the variance over n values, and torch's over n - 1. This adds the difference."""
    if not torch.jit.is_scripting():
        x, norm = inputs[0].detach(), typing.cast(typing.Any, layer)
        n = x.numel() // x.shape[1]
        if x.is_xla and norm.training and norm.track_running_stats and 1 < n < 10_000:
            rate = 1 / norm.num_batches_tracked if norm.momentum is None else norm.momentum
            variance = x.transpose(0, 1).flatten(1).float().var(1, correction=0)
            norm.running_var.data.add_(rate * variance / (n - 1))


def elu_gradient(layer: torch.nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
    """On XLA the gradient of ELU, SELU and CELU is right only if they work in place, so they do, on a copy."""
    if not torch.jit.is_scripting():
        name = type(layer).forward.__qualname__.partition(".")[0].lower()  # a subclass may have its own
        if output.is_xla and not layer.inplace and name in ("elu", "selu", "celu"):
            alpha = [layer.alpha] if hasattr(layer, "alpha") else []
            output = getattr(torch.nn.functional, name)(inputs[0].clone(), *alpha, inplace=True).clone()
    return output


def computed_on_cpu(
    layer: torch.nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor
) -> torch.Tensor:
    """XLA applies a pool's `divisor_override`, and a `scale_factor` that gives no whole size, in its own way."""
    if not torch.jit.is_scripting():
        factors = torch.tensor(getattr(layer, "scale_factor", None) or 1.0, dtype=torch.float64, device="cpu")
        sizes = torch.tensor(inputs[0].shape[2:], device="cpu") * factors
        if output.is_xla and (getattr(layer, "divisor_override", None) or sizes.frac().any()):
            output = layer.forward(inputs[0].cpu()).to(output.device)
    return output
