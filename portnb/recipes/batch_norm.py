"""Torch's BatchNorm for XLA, whose own differs from it in three ways."""

import typing

import torch


def correct_batch_norm() -> None:
    """XLA's BatchNorm tracks too small a variance, fails far from zero, and has no gradient in evaluation mode."""

    def batch_norm(x: torch.Tensor, *args: typing.Any) -> torch.Tensor:
        weight, bias, mean, variance, training, rate, eps, _ = args
        shape, axes = (-1,) + (1,) * (x.dim() - 2), [0, *range(2, x.dim())]
        if not training:
            y = torch._batch_norm_impl_index(x, *args)[0]
            if not y.requires_grad:
                return y
            z = (x - mean.view(shape)) * (variance + eps).rsqrt().view(shape)
            z = z if weight is None else z * weight.view(shape)
            return (z if bias is None else z + bias.view(shape)).to(y.dtype)
        # XLA takes mean(x²) - mean(x)² for the variance. Unlike pixels, features and signals may be far from zero.
        centre = x.detach().mean(axes) if x.dim() < 4 else None
        x = x if centre is None else x - centre.view(shape)
        y, rest, scale, *_ = torch._batch_norm_impl_index(x, weight, bias, None, None, *args[4:])
        if mean is not None and (n := x.numel() // x.shape[1]):
            mean.lerp_((rest.detach() + (0 if centre is None else centre)).to(mean.dtype), rate)
            variance.lerp_((scale.detach().to(mean.dtype) ** -2 - eps).relu() * (n / (n - 1)), rate)
        return y

    if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::batch_norm", "AutogradXLA"):
        torch.library.impl("aten::batch_norm", "AutogradXLA", batch_norm)
