"""Putting a loaded checkpoint on a device."""

import typing

import torch


def on_device(value: typing.Any, device: torch.device | str) -> typing.Any:
    """What `map_location=device` would give: every tensor and module inside `value`, moved."""
    import copy

    if isinstance(value, torch.Tensor):
        moved = value.detach().to(device).requires_grad_(value.requires_grad)
        return torch.nn.Parameter(moved, value.requires_grad) if type(value) is torch.nn.Parameter else moved
    if isinstance(value, torch.nn.Module):
        return value.to(device)
    if isinstance(value, dict):
        value = copy.copy(value)  # keeps a state dict's metadata
        for key in value:
            value[key] = on_device(value[key], device)
    elif type(value) in (list, tuple):
        return type(value)(on_device(part, device) for part in value)
    return value
