"""Forms of the ops for which XLA would give another value, gradient or dtype than the CPU."""

import typing

import torch


def widened(input: typing.Any) -> typing.Any:
    """Booleans and small integers as int64, in which the CPU sums them. XLA would keep their dtype."""
    is_whole = isinstance(input, torch.Tensor) and not (input.is_floating_point() or input.is_complex())
    return input.long() if is_whole else input


def correct_elu_gradient() -> None:
    """XLA's gradient of ELU, SELU and CELU is wrong for negative inputs. This registers torch's formula."""

    def backward(
        grad: typing.Any, alpha: float, scale: float, rate: float, is_result: bool, x: typing.Any
    ) -> typing.Any:
        below = x + alpha * scale if is_result else alpha * scale * (x.clamp(max=0) * rate).exp()
        return torch.where(x > 0, grad * scale, grad * rate * below)

    if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::elu_backward", "AutogradXLA"):
        torch.library.impl("aten::elu_backward", "AutogradXLA", backward)


def unbiased_batch_norm(
    input: torch.Tensor,
    running_mean: typing.Any,
    running_var: typing.Any,
    weight: typing.Any = None,
    bias: typing.Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> torch.Tensor:
    """`F.batch_norm`, which on XLA tracks the variance over n values and not n - 1."""
    output = torch.nn.functional.batch_norm(
        input, running_mean, running_var, weight, bias, training, momentum, eps
    )
    if training and running_var is not None and input.device.type == "xla":
        values = input.detach().transpose(0, 1).flatten(1).float()
        running_var.data.add_(momentum * values.var(1) / values.shape[1])
    return output


def on_one_device(
    function: typing.Callable, input: torch.Tensor, *args: typing.Any, **kwargs: typing.Any
) -> typing.Any:
    """Call a function with every tensor beside its input, where XLA would ignore one that is on the CPU."""
    args, kwargs = torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda t: t.to(input.device), (args, kwargs)
    )
    return function(input, *args, **kwargs)


def with_its_weight(
    layer: typing.Any, inputs: tuple[torch.Tensor, torch.Tensor], output: torch.Tensor
) -> torch.Tensor:
    """The result of a `BCELoss`, wherever its weight is."""
    return on_one_device(
        torch.nn.functional.binary_cross_entropy, *inputs, layer.weight, reduction=layer.reduction
    )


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
    vars(hook)["only_for_xla"] = True
    for layer in (layer for layer in model.modules() if isinstance(layer, kinds)):
        for key, other in list(layer._forward_hooks.items()):
            if getattr(other, "__name__", "") == hook.__name__:
                del layer._forward_hooks[key]
        layer.register_forward_hook(hook, prepend=True)


def unbiased_variance(layer: torch.nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
    """XLA's BatchNorm tracks the variance over n values, and torch's over n - 1. This adds the difference."""
    if not torch.jit.is_scripting():
        x, norm = inputs[0], typing.cast(typing.Any, layer)
        if isinstance(layer, torch.nn.modules.instancenorm._InstanceNorm):
            axes, rate = list(range(1 - norm._get_no_batch_dim(), 0)), norm.momentum or 0.0
        else:
            axes, rate = [0] + list(range(2, x.dim())), norm.momentum
        n = torch.Size([x.shape[axis] for axis in axes]).numel()
        if x.device.type == "xla" and norm.training and norm.track_running_stats and n < 10_000:
            variance, _ = torch.var_mean(x.detach().float(), axes)  # XLA traces `var` alone more slowly
            rate = 1 / norm.num_batches_tracked if rate is None else rate
            norm.running_var.data.add_(rate / n * (variance.mean(0) if variance.dim() > 1 else variance))


def computed_on_cpu(
    layer: torch.nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor
) -> torch.Tensor:
    """XLA applies a pool's `divisor_override`, and a `scale_factor` that gives no whole size, in its own way."""
    if not torch.jit.is_scripting():
        factors = torch.tensor(getattr(layer, "scale_factor", None) or 1.0, dtype=torch.float64, device="cpu")
        sizes = torch.tensor(inputs[0].shape[2:], device="cpu") * factors
        if output.device.type == "xla" and (getattr(layer, "divisor_override", None) or sizes.frac().any()):
            output = layer.forward(inputs[0].cpu()).to(output.device)
    return output
