"""Forms of the ops for which XLA would give another value, gradient or dtype than the CPU."""

import copy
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


def correct_right_shift() -> None:
    """XLA's `>>` divides, and so rounds a negative number up. This registers a real shift."""

    def shift(x: torch.Tensor, bits: typing.Any) -> torch.Tensor:
        return x.bitwise_right_shift(bits).to(torch.result_type(x, bits))

    for name in ("aten::__rshift__.Scalar", "aten::__rshift__.Tensor"):
        if not torch._C._dispatch_has_kernel_for_dispatch_key(name, "AutogradXLA"):
            torch.library.impl(name, "AutogradXLA", shift)
            torch.library.impl(name.replace("__r", "__ir"), "AutogradXLA", lambda x, n: x.copy_(shift(x, n)))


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
    if layer.weight is None or layer.weight.device == inputs[0].device:
        return output
    layer = copy.copy(layer)
    layer._buffers = layer._buffers | {"weight": layer.weight.to(inputs[0].device)}
    return layer.forward(*inputs)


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
