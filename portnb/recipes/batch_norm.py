"""BatchNorm in evaluation mode, in a form that XLA can differentiate."""

import torch


def frozen_batch_norm(layer: torch.nn.Module, inputs: tuple, output: torch.Tensor) -> torch.Tensor:
    """A forward hook: in evaluation mode, BatchNorm's output by its formula."""
    mean, variance, weight, bias = (
        getattr(layer, n) for n in ("running_mean", "running_var", "weight", "bias")
    )
    if layer.training or mean is None or not output.requires_grad:
        return output
    shape = (-1,) + (1,) * (output.dim() - 2)
    result = (inputs[0] - mean.view(shape)) * (variance + layer.eps).rsqrt().view(shape)
    return (result if weight is None else result * weight.view(shape) + bias.view(shape)).to(output.dtype)


def allow_frozen_batch_norm(model: torch.nn.Module) -> None:
    """XLA cannot run `backward()` through BatchNorm in evaluation mode. After this, it can."""
    for layer in model.modules():
        hooked = any(
            getattr(hook, "__name__", "") == "frozen_batch_norm" for hook in layer._forward_hooks.values()
        )
        if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm) and not hooked:
            layer.register_forward_hook(frozen_batch_norm, prepend=True)
