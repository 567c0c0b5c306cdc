"""Max pooling by way of its indices: without them XLA drops the second derivative, with no error."""

import typing

import torch


def max_pool1d_by_indices(
    input: torch.Tensor,
    kernel_size: typing.Any,
    stride: typing.Any = None,
    padding: typing.Any = 0,
    dilation: typing.Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> typing.Any:
    """`F.max_pool1d` with the right second derivative on XLA."""
    pooled = torch.nn.functional.max_pool1d_with_indices(
        input, kernel_size, stride, padding, dilation, ceil_mode
    )
    return pooled if return_indices else pooled[0]


class MaxPool1dByIndices(torch.nn.MaxPool1d):
    """`nn.MaxPool1d` with the right second derivative on XLA."""

    def forward(self, input: torch.Tensor) -> typing.Any:
        return max_pool1d_by_indices(
            input,
            self.kernel_size,
            self.stride,
            self.padding,
            self.dilation,
            self.ceil_mode,
            self.return_indices,
        )


def max_pool2d_by_indices(
    input: torch.Tensor,
    kernel_size: typing.Any,
    stride: typing.Any = None,
    padding: typing.Any = 0,
    dilation: typing.Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> typing.Any:
    """`F.max_pool2d` with the right second derivative on XLA."""
    pooled = torch.nn.functional.max_pool2d_with_indices(
        input, kernel_size, stride, padding, dilation, ceil_mode
    )
    return pooled if return_indices else pooled[0]


class MaxPool2dByIndices(torch.nn.MaxPool2d):
    """`nn.MaxPool2d` with the right second derivative on XLA."""

    def forward(self, input: torch.Tensor) -> typing.Any:
        return max_pool2d_by_indices(
            input,
            self.kernel_size,
            self.stride,
            self.padding,
            self.dilation,
            self.ceil_mode,
            self.return_indices,
        )


def max_pool3d_by_indices(
    input: torch.Tensor,
    kernel_size: typing.Any,
    stride: typing.Any = None,
    padding: typing.Any = 0,
    dilation: typing.Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> typing.Any:
    """`F.max_pool3d` with the right second derivative on XLA."""
    pooled = torch.nn.functional.max_pool3d_with_indices(
        input, kernel_size, stride, padding, dilation, ceil_mode
    )
    return pooled if return_indices else pooled[0]


class MaxPool3dByIndices(torch.nn.MaxPool3d):
    """`nn.MaxPool3d` with the right second derivative on XLA."""

    def forward(self, input: torch.Tensor) -> typing.Any:
        return max_pool3d_by_indices(
            input,
            self.kernel_size,
            self.stride,
            self.padding,
            self.dilation,
            self.ceil_mode,
            self.return_indices,
        )
