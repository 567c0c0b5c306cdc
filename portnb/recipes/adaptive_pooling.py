"""Adaptive pooling that stays on the device when the sizes do not divide."""

import typing

import torch


def adaptive_windows(input: torch.Tensor, axis: int, count: int | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Each window's positions along an axis, short ones repeating their last, and which are not repeats."""
    size = input.shape[axis]
    count = size if count is None else count
    at = torch.arange(count, device="cpu")[:, None]
    start, end = at * size // count, ((at + 1) * size + count - 1) // count
    index = start + torch.arange(int((end - start).max()), device="cpu")
    return index.minimum(end - 1).to(input.device), (index < end).to(input.device)


def adaptive_mean_by_windows(input: torch.Tensor, output_size: typing.Any, axes: int) -> torch.Tensor:
    """Adaptive average pooling over the last `axes` axes."""
    counts = output_size if isinstance(output_size, list | tuple) else [output_size] * axes
    for axis, count in zip(range(-axes, 0), counts, strict=True):
        index, real = adaptive_windows(input, axis, count)
        windows = input.movedim(axis, -1).index_select(-1, index.flatten()).unflatten(-1, index.shape)
        input = (torch.where(real, windows, 0).sum(-1) / real.sum(-1)).movedim(-1, axis)
    return input


def adaptive_max_by_windows(
    input: torch.Tensor, output_size: typing.Any, axes: int, return_indices: bool
) -> typing.Any:
    """Adaptive max pooling over the last `axes` axes; the first of equal values wins."""
    counts = output_size if isinstance(output_size, list | tuple) else [output_size] * axes
    plane = input.shape[-axes:]
    origin = torch.arange(plane.numel(), device=input.device).reshape(plane).expand(input.shape)
    for axis, count in zip(range(-1, -axes - 1, -1), reversed(counts), strict=True):
        index, _ = adaptive_windows(input, axis, count)
        input, origin = (
            x.movedim(axis, -1).index_select(-1, index.flatten()).unflatten(-1, index.shape)
            for x in (input, origin)
        )
        best = input.argmax(-1, keepdim=True)
        input, origin = (x.gather(-1, best).squeeze(-1).movedim(-1, axis) for x in (input, origin))
    return (input, origin) if return_indices else input


def adaptive_avg_pool1d_by_windows(input: torch.Tensor, output_size: typing.Any) -> torch.Tensor:
    """`F.adaptive_avg_pool1d`, on the device for any size."""
    return adaptive_mean_by_windows(input, output_size, 1)


class AdaptiveAvgPool1dByWindows(torch.nn.AdaptiveAvgPool1d):
    """`nn.AdaptiveAvgPool1d`, on the device for any size."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return adaptive_mean_by_windows(input, self.output_size, 1)


def adaptive_max_pool1d_by_windows(
    input: torch.Tensor, output_size: typing.Any, return_indices: bool = False
) -> typing.Any:
    """`F.adaptive_max_pool1d`, on the device for any size."""
    return adaptive_max_by_windows(input, output_size, 1, return_indices)


class AdaptiveMaxPool1dByWindows(torch.nn.AdaptiveMaxPool1d):
    """`nn.AdaptiveMaxPool1d`, on the device for any size."""

    def forward(self, input: torch.Tensor) -> typing.Any:
        return adaptive_max_by_windows(input, self.output_size, 1, self.return_indices)


def adaptive_avg_pool2d_by_windows(input: torch.Tensor, output_size: typing.Any) -> torch.Tensor:
    """`F.adaptive_avg_pool2d`, on the device for any size."""
    return adaptive_mean_by_windows(input, output_size, 2)


class AdaptiveAvgPool2dByWindows(torch.nn.AdaptiveAvgPool2d):
    """`nn.AdaptiveAvgPool2d`, on the device for any size."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return adaptive_mean_by_windows(input, self.output_size, 2)


def adaptive_max_pool2d_by_windows(
    input: torch.Tensor, output_size: typing.Any, return_indices: bool = False
) -> typing.Any:
    """`F.adaptive_max_pool2d`, on the device for any size."""
    return adaptive_max_by_windows(input, output_size, 2, return_indices)


class AdaptiveMaxPool2dByWindows(torch.nn.AdaptiveMaxPool2d):
    """`nn.AdaptiveMaxPool2d`, on the device for any size."""

    def forward(self, input: torch.Tensor) -> typing.Any:
        return adaptive_max_by_windows(input, self.output_size, 2, self.return_indices)


def adaptive_avg_pool3d_by_windows(input: torch.Tensor, output_size: typing.Any) -> torch.Tensor:
    """`F.adaptive_avg_pool3d`, on the device for any size."""
    return adaptive_mean_by_windows(input, output_size, 3)


class AdaptiveAvgPool3dByWindows(torch.nn.AdaptiveAvgPool3d):
    """`nn.AdaptiveAvgPool3d`, on the device for any size."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return adaptive_mean_by_windows(input, self.output_size, 3)


def adaptive_max_pool3d_by_windows(
    input: torch.Tensor, output_size: typing.Any, return_indices: bool = False
) -> typing.Any:
    """`F.adaptive_max_pool3d`, on the device for any size."""
    return adaptive_max_by_windows(input, output_size, 3, return_indices)


class AdaptiveMaxPool3dByWindows(torch.nn.AdaptiveMaxPool3d):
    """`nn.AdaptiveMaxPool3d`, on the device for any size."""

    def forward(self, input: torch.Tensor) -> typing.Any:
        return adaptive_max_by_windows(input, self.output_size, 3, self.return_indices)
