"""Ops that only rearrange an image, written with indexing that the device has."""

import typing

import torch


def patch_positions(
    size: typing.Any, kernel_size: typing.Any, dilation: typing.Any, padding: typing.Any, stride: typing.Any
) -> tuple[torch.Tensor, list[int], list[int]]:
    """Where each entry of each patch lies in the flat padded image; that image's size; the padding."""
    size, kernel, gap, pad, step = (
        torch.as_tensor(pair, device="cpu").expand(2).tolist()
        for pair in (size, kernel_size, dilation, padding, stride)
    )
    padded = [n + 2 * p for n, p in zip(size, pad, strict=True)]
    rows, columns = (
        torch.arange(n, device="cpu").unfold(0, g * (k - 1) + 1, s)[:, ::g].T
        for n, k, g, s in zip(padded, kernel, gap, step, strict=True)
    )
    index = rows[:, None, :, None] * padded[1] + columns[None, :, None, :]
    return index.reshape(kernel[0] * kernel[1], -1), padded, pad


def unfold_by_gather(
    input: torch.Tensor,
    kernel_size: typing.Any,
    dilation: typing.Any = 1,
    padding: typing.Any = 0,
    stride: typing.Any = 1,
) -> torch.Tensor:
    """`F.unfold`, on the device."""
    index, _, (top, left) = patch_positions(input.shape[-2:], kernel_size, dilation, padding, stride)
    pixels = torch.nn.functional.pad(input, (left, left, top, top)).flatten(-2)
    patches = pixels.index_select(-1, index.flatten().to(input.device))
    return patches.unflatten(-1, index.shape).flatten(-3, -2)


class UnfoldByGather(torch.nn.Unfold):
    """`nn.Unfold`, on the device."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return unfold_by_gather(input, self.kernel_size, self.dilation, self.padding, self.stride)


def fold_by_scatter(
    input: torch.Tensor,
    output_size: typing.Any,
    kernel_size: typing.Any,
    dilation: typing.Any = 1,
    padding: typing.Any = 0,
    stride: typing.Any = 1,
) -> torch.Tensor:
    """`F.fold`, on the device."""
    index, (height, width), (top, left) = patch_positions(output_size, kernel_size, dilation, padding, stride)
    if input.shape[-1] != index.shape[1]:
        raise ValueError(f"fold expected {index.shape[1]} patches, not {input.shape[-1]}")
    patches = input.unflatten(-2, (-1, len(index))).flatten(-2)
    pixels = patches.new_zeros(*patches.shape[:-1], height * width)
    pixels = pixels.index_add(pixels.dim() - 1, index.flatten().to(input.device), patches)
    return pixels.unflatten(-1, (height, width))[..., top : height - top, left : width - left].contiguous()


class FoldByScatter(torch.nn.Fold):
    """`nn.Fold`, on the device."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return fold_by_scatter(
            input, self.output_size, self.kernel_size, self.dilation, self.padding, self.stride
        )


def tensor_unfold_by_gather(input: torch.Tensor, dimension: int, size: int, step: int) -> torch.Tensor:
    """`Tensor.unfold`, on the device; a copy, so writing to it does not change `input`."""
    axis = dimension % input.dim()
    index = torch.arange(input.shape[axis], device="cpu").unfold(0, size, step)
    windows = input.index_select(axis, index.flatten().to(input.device))
    return windows.unflatten(axis, index.shape).movedim(axis + 1, -1)


def channel_shuffle_by_transpose(input: torch.Tensor, groups: int) -> torch.Tensor:
    """`F.channel_shuffle`, on the device."""
    return input.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)


class ChannelShuffleByTranspose(torch.nn.ChannelShuffle):
    """`nn.ChannelShuffle`, on the device."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return channel_shuffle_by_transpose(input, self.groups)
