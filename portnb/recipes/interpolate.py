"""Resizing one axis at a time, so that both passes stay on the device."""

import math
import typing

import torch


def rounds_its_own_way(input: torch.Tensor, scale_factor: typing.Any, mode: str) -> bool:
    """No formula matches torch when it blends integers, or repeats pixels by a fractional factor."""
    if not mode.startswith("nearest"):
        return not input.is_floating_point()
    factors = scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor or 1]
    return mode == "nearest" and any(factor > 1 and factor % 1 for factor in factors)


def interpolate_by_gather(
    input: torch.Tensor,
    size: typing.Any = None,
    scale_factor: typing.Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> torch.Tensor:
    """`F.interpolate` in 1-D to 3-D, for every mode."""
    if (size is None) == (scale_factor is None):
        raise ValueError("interpolate needs either size or scale_factor")
    if rounds_its_own_way(input, scale_factor, mode):
        options = mode, align_corners, recompute_scale_factor, antialias
        return torch.nn.functional.interpolate(input, size, scale_factor, *options)
    given = scale_factor if size is None else size
    given = given if isinstance(given, list | tuple) else [given] * (input.dim() - 2)
    for axis, amount in zip(range(2, input.dim()), given, strict=True):
        old = input.shape[axis]
        new = math.floor(old * amount) if size is None else int(amount)
        step = 1 / amount if size is None and not recompute_scale_factor else old / new
        if mode.startswith("nearest"):
            centres = torch.arange(new, device="cpu") + (0.5 if mode == "nearest-exact" else 0.0)
            input = input.index_select(axis, (centres * step).long().clamp(max=old - 1).to(input.device))
            continue
        index, weights = interpolation_taps(old, new, step, mode, bool(align_corners), antialias)
        taps = input.index_select(axis, index.flatten().to(input.device)).unflatten(axis, index.shape)
        weights = weights.reshape(*index.shape, *[1] * (input.dim() - 1 - axis))
        input = (taps * weights.to(input.dtype).to(input.device)).sum(axis + 1)
    return input


def interpolation_taps(
    old: int, new: int, step: float, mode: str, align_corners: bool, antialias: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each new position along an axis, the old positions that it reads and their weights."""
    if mode not in ("linear", "bilinear", "trilinear", "bicubic", "area"):
        raise ValueError(f"interpolate has no mode {mode!r}")
    at = torch.arange(new, dtype=torch.float64, device="cpu")[:, None]
    if mode == "area":
        start, end = (at * old / new).floor(), ((at + 1) * old / new).ceil()
        index = start + torch.arange(int((end - start).max()), device="cpu")
        return index.minimum(end - 1).long(), (index < end) / (end - start)
    if align_corners:
        step = (old - 1) / (new - 1) if new > 1 else 0
    elif old == new and mode != "bicubic" and not antialias:
        step = 1
    centre = at * step if align_corners and not antialias else (at + 0.5) * step - 0.5
    stretch = max(step, 1) if antialias else 1
    reach = math.ceil(stretch * (2 if mode == "bicubic" else 1))
    index = centre.floor() + torch.arange(1 - reach, reach + 1, device="cpu")
    d = (index - centre).abs() / stretch
    weights = (1 - d).clamp(min=0)
    if mode == "bicubic":
        a = -0.5 if antialias else -0.75
        weights = torch.where(
            d < 1, ((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4) * (d < 2)
        )
    if antialias:
        weights = weights * ((index >= 0) & (index < old))
        weights = weights / weights.sum(1, keepdim=True)
    return index.clamp(0, old - 1).long(), weights


def resize_by_neighbours(
    input: torch.Tensor,
    size: typing.Any = None,
    scale_factor: typing.Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> torch.Tensor:
    """`F.interpolate` in the nearest and linear modes. The CPU works out where each new position reads."""
    if rounds_its_own_way(input, scale_factor, mode):
        return torch.nn.functional.interpolate(input, size, scale_factor, mode, align_corners)
    for axis in range(2, input.dim()):
        new, scale = (
            each[axis - 2] if isinstance(each, list | tuple) else each for each in (size, scale_factor)
        )
        old = torch.arange(input.shape[axis], dtype=torch.float64, device="cpu").view(1, 1, -1)
        line = "linear" if "linear" in mode else mode
        at = torch.nn.functional.interpolate(old, new, scale, line, align_corners)[0, 0]
        low, high = (input.index_select(axis, i.long().to(input.device)) for i in (at.floor(), at.ceil()))
        share = at.frac().view(-1, *[1] * (input.dim() - 1 - axis)).to(input.dtype).to(input.device)
        input = low + (high - low) * share if line == "linear" else low
    return input


class UpsampleByNeighbours(torch.nn.Upsample):
    """`nn.Upsample` in the nearest and linear modes, with both passes on the device."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return resize_by_neighbours(input, self.size, self.scale_factor, self.mode, self.align_corners)


class UpsampleByGather(torch.nn.Upsample):
    """`nn.Upsample`, with both passes on the device."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return interpolate_by_gather(
            input, self.size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor
        )
