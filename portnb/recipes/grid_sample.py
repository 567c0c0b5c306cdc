"""Sampling at a grid of points by gathering, which has a second derivative and stays on the device."""

import itertools

import torch


def grid_sample_by_gather(
    input: torch.Tensor,
    grid: torch.Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> torch.Tensor:
    """`F.grid_sample` in 2-D and 3-D, for every mode and padding; the grid must be finite."""
    if mode not in ("bilinear", "nearest", "bicubic") or padding_mode not in (
        "zeros",
        "border",
        "reflection",
    ):
        raise ValueError(f"grid_sample has no mode {mode!r} with padding {padding_mode!r}")
    sizes, pixels = input.shape[2:], input.flatten(2)
    points = grid.flatten(1, -2)[:, None].unbind(-1)[::-1]  # the grid lists x first
    axes = [
        grid_neighbours(point, size, mode, padding_mode, bool(align_corners))
        for point, size in zip(points, sizes, strict=True)
    ]
    result = input.new_zeros(())
    for corner in itertools.product(*axes):
        index, weight = torch.zeros_like(points[0], dtype=torch.long), torch.ones_like(points[0])
        inside = torch.ones_like(index, dtype=torch.bool)
        for (position, share), size in zip(corner, sizes, strict=True):
            index = index * size + position.long().clamp(0, size - 1)
            weight, inside = weight * share, inside & (position >= 0) & (position < size)
        found = pixels.gather(2, index.expand(-1, input.shape[1], -1))
        result = result + torch.where(inside, found, 0) * weight
    return result.reshape(*input.shape[:2], *grid.shape[1:-1])


def grid_neighbours(
    point: torch.Tensor, size: int, mode: str, padding_mode: str, align_corners: bool
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """The positions along one axis that each point reads, with their weights."""
    x = (point + 1) / 2 * (size - 1) if align_corners else ((point + 1) * size - 1) / 2
    if mode != "bicubic":
        x = grid_move_inside(x, size, padding_mode, align_corners)
    if mode == "nearest":
        return [(x.detach().round(), 1 + 0 * x)]
    low = x.detach().floor()
    t = x - low
    if mode == "bilinear":
        return [(low, 1 - t), (low + 1, t)]
    near = [(1.25 * d - 2.25) * d * d + 1 for d in (t, 1 - t)]
    far = [((-0.75 * d + 3.75) * d - 6) * d + 3 for d in (t + 1, 2 - t)]
    weights = enumerate([far[0], *near, far[1]], -1)
    return [(grid_move_inside(low + step, size, padding_mode, align_corners), w) for step, w in weights]


def grid_move_inside(x: torch.Tensor, size: int, padding_mode: str, align_corners: bool) -> torch.Tensor:
    """Reflect or clamp positions into the image; as in torch, the edge itself has no gradient."""
    if padding_mode == "zeros":
        return x
    if padding_mode == "reflection" and size > 1:
        start, span = (0, size - 1) if align_corners else (-0.5, size)
        x = torch.where(x < start, start - x, x - start)
        flips = (x.detach() / span).floor()
        x = x - flips * span
        x = start + torch.where(flips % 2 == 0, x, span - x)
    return torch.where((x > 0) & (x < size - 1), x, x.detach().clamp(0, size - 1))
