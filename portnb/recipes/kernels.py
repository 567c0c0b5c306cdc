"""Kernels for XLA tensors, in place of those that give other values than the CPU's. Each serves every caller."""

import functools
import typing

import torch


def register_for_xla(op: typing.Any, kernel: typing.Callable) -> None:
    """From now on, `op(*args)` of XLA tensors is `kernel(original, *args)`."""
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    key = getattr(torch._C.DispatchKey, "Autograd" if has("Autograd") else "CompositeImplicitAutograd")
    if not has("AutogradXLA"):
        original = functools.partial(op._op_dk, key)
        torch.library.impl(op.name(), "AutogradXLA", functools.partial(kernel, original))


def correct_batch_norm() -> None:
    """XLA's BatchNorm tracks too small a variance, fails far from zero, and has no gradient in evaluation mode."""

    def batch_norm(original: typing.Callable, x: torch.Tensor, *args: typing.Any) -> torch.Tensor:
        weight, bias, mean, variance, training, rate, eps, _ = args
        shape = (-1,) + (1,) * (x.dim() - 2)
        if not training:
            if not (y := original(x, *args)).requires_grad:
                return y
            z = (x - mean.view(shape)) * (variance + eps).rsqrt().view(shape)
            z = z if weight is None else z * weight.view(shape)
            return (z if bias is None else z + bias.view(shape)).to(y.dtype)
        # XLA's variance is mean(x²) - mean(x)². Unlike pixels, features and signals may be far from zero.
        centre = x.detach().mean([0, *range(2, x.dim())]) if x.dim() < 4 else None
        x = x if centre is None else x - centre.view(shape)
        y, rest, scale, *_ = torch._batch_norm_impl_index(x, weight, bias, None, None, *args[4:])
        if mean is not None and (n := x.numel() // x.shape[1]):
            mean.lerp_((rest if centre is None else rest + centre).detach().to(mean.dtype), rate)
            variance.lerp_((scale.detach().to(mean.dtype) ** -2 - eps).relu() * (n / (n - 1)), rate)
        return y

    register_for_xla(torch.ops.aten.batch_norm.default, batch_norm)


def correct_layer_norm() -> None:
    """XLA's variance is mean(x²) - mean(x)², which fails far from zero. This centres the input first."""

    def layer_norm(
        original: typing.Callable, x: torch.Tensor, shape: list[int], *args: typing.Any
    ) -> torch.Tensor:
        return original(x - x.detach().mean(list(range(-len(shape), 0)), True), shape, *args)

    def group_norm(
        original: typing.Callable, x: torch.Tensor, groups: int, *args: typing.Any
    ) -> torch.Tensor:
        parts = x.reshape(len(x), groups, -1)
        return original((parts - parts.detach().mean(2, True)).view(x.shape), groups, *args)

    register_for_xla(torch.ops.aten.layer_norm.default, layer_norm)
    register_for_xla(torch.ops.aten.group_norm.default, group_norm)


def correct_elu_gradient() -> None:
    """XLA's gradient of ELU, SELU and CELU is wrong for negative inputs. This registers torch's formula."""

    def backward(original: typing.Callable, grad: torch.Tensor, *args: typing.Any) -> torch.Tensor:
        alpha, scale, rate, is_result, x = args
        below = x + alpha * scale if is_result else alpha * scale * (x.clamp(max=0) * rate).exp()
        return torch.where(x > 0, grad * scale, grad * rate * below)

    register_for_xla(torch.ops.aten.elu_backward.default, backward)


def correct_right_shift() -> None:
    """XLA's `>>` divides, and so rounds a negative number up. This registers a real shift."""

    def shift(original: typing.Callable, x: torch.Tensor, bits: typing.Any) -> torch.Tensor:
        return x.bitwise_right_shift(bits).to(torch.result_type(x, bits))

    for kind in ("Scalar", "Tensor"):
        register_for_xla(getattr(torch.ops.aten.__rshift__, kind), shift)
        register_for_xla(getattr(torch.ops.aten.__irshift__, kind), lambda _, x, bits: x.copy_(x >> bits))


def correct_loss_weight() -> None:
    """XLA ignores the weight of `BCELoss` while that is on the CPU. This moves it in each call."""

    def loss(
        original: typing.Callable, p: torch.Tensor, y: torch.Tensor, weight: typing.Any = None, *args: int
    ) -> torch.Tensor:
        return original(p, y, None if weight is None else weight.to(p.device), *args)

    register_for_xla(torch.ops.aten.binary_cross_entropy.default, loss)


def correct_resampling() -> None:
    """XLA has its own idea of `divisor_override`, and of a `scale_factor` that gives no whole size."""

    def pool(original: typing.Callable, x: torch.Tensor, *args: typing.Any) -> torch.Tensor:
        return original(x.cpu(), *args).to(x.device) if any(args[5:]) else original(x, *args)

    def upsample(original: typing.Callable, x: torch.Tensor, *args: typing.Any) -> torch.Tensor:
        is_odd = any(size * factor % 1 for size, factor in zip(x.shape[2:], args[-1] or (), strict=False))
        return original(x.cpu(), *args).to(x.device) if is_odd else original(x, *args)

    for op in (torch.ops.aten.avg_pool2d, torch.ops.aten.avg_pool3d):
        register_for_xla(op.default, pool)
    for op in (torch.ops.aten.upsample_nearest2d, torch.ops.aten.upsample_bilinear2d):
        register_for_xla(op.vec, upsample)
