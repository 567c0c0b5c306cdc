"""Putting a loaded checkpoint on a device."""

import typing

import torch


def on_device(loaded: typing.Any, device: torch.device | str) -> typing.Any:
    """What `map_location=device` would give. Each tensor is moved in place, so tied weights stay tied."""
    parts, seen = [loaded], set()
    for part in parts:
        if id(part) in seen:
            continue
        seen.add(id(part))
        if isinstance(part, torch.Tensor):
            torch._C._swap_tensor_impl(part, part.detach().to(device).requires_grad_(part.requires_grad))
        elif isinstance(part, torch.jit.ScriptModule):
            part.to(device)
        elif isinstance(part, (torch.nn.Module, torch.optim.Optimizer)):
            parts += vars(part).values()
        elif isinstance(part, (dict, list, tuple)):
            parts += part.values() if isinstance(part, dict) else part
    return loaded
