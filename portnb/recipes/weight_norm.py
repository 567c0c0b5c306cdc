"""Weight normalization that stays on the device."""

import functools

import torch


def weight_from_norm(g: torch.Tensor, v: torch.Tensor, dim: int = 0) -> torch.Tensor:
    """The weight with length `g` and direction `v`; as in torch, `dim=-1` means the whole tensor."""
    axes = [axis for axis in range(v.dim()) if dim == -1 or axis != dim % v.dim()]
    return v * (g / (v.square().sum(axes, keepdim=True) if axes else v.square()).sqrt())


def weight_from_norm_of(module: torch.nn.Module, name: str, dim: int) -> torch.Tensor:
    """The weight of a module that `nn.utils.weight_norm` has split in two."""
    return weight_from_norm(getattr(module, name + "_g"), getattr(module, name + "_v"), dim)


def weight_norm_on_device(model: torch.nn.Module) -> torch.nn.Module:
    """Make each weight norm in `model`, of either API, stay on the device; parameters and keys are kept."""
    for module in model.modules():
        if isinstance(module, torch.nn.utils.parametrizations._WeightNorm):
            vars(module)["forward"] = functools.partial(weight_from_norm, dim=module.dim)
        for hook in module._forward_pre_hooks.values():
            if type(hook).__module__ == "torch.nn.utils.weight_norm":
                state = vars(hook)
                state["compute_weight"] = functools.partial(
                    weight_from_norm_of, name=state["name"], dim=state["dim"]
                )
    return model
