"""Exact rewrites that keep a model within the published limits of other accelerators."""

import typing

import torch


def gru_cell_by_gru(
    input: torch.Tensor,
    hx: torch.Tensor,
    w_ih: torch.Tensor,
    w_hh: torch.Tensor,
    b_ih: torch.Tensor | None = None,
    b_hh: torch.Tensor | None = None,
) -> torch.Tensor:
    """`torch.gru_cell` as one step of `torch.gru`; needs both biases or neither."""
    if (b_ih is None) != (b_hh is None):
        raise NotImplementedError("gru_cell_by_gru needs both biases or neither")
    weights = [weight for weight in (w_ih, w_hh, b_ih, b_hh) if weight is not None]
    train = torch.is_grad_enabled() and not torch.jit.is_tracing()  # a trace is checked under no_grad
    return torch.gru(input[None], hx[None], weights, b_ih is not None, 1, 0.0, train, False, False)[1][0]


class GRUCellByGRU(torch.nn.GRUCell):
    """`nn.GRUCell` as one step of a GRU, with the same checkpoint keys."""

    def forward(self, input: torch.Tensor, hx: torch.Tensor | None = None) -> torch.Tensor:
        batch = torch.atleast_2d(input)
        hidden = batch.new_zeros(batch.size(0), self.hidden_size) if hx is None else torch.atleast_2d(hx)
        hidden = gru_cell_by_gru(batch, hidden, self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)
        return hidden[0] if input.dim() == 1 else hidden


def cat_in_chunks(tensors: typing.Sequence[torch.Tensor], dim: int = 0, *, chunk: int = 128) -> torch.Tensor:
    """`torch.cat` that joins at most `chunk` tensors at once."""
    if chunk < 2:
        raise ValueError(f"cat_in_chunks needs chunk >= 2, not {chunk}")
    parts = list(tensors)
    while len(parts) > chunk:
        parts = [torch.cat(parts[at : at + chunk], dim) for at in range(0, len(parts), chunk)]
    return torch.cat(parts, dim)


def stack_in_chunks(
    tensors: typing.Sequence[torch.Tensor], dim: int = 0, *, chunk: int = 128
) -> torch.Tensor:
    """`torch.stack` that joins at most `chunk` tensors at once."""
    return cat_in_chunks([tensor.unsqueeze(dim) for tensor in tensors], dim, chunk=chunk)


def convolve_each_group(
    convolve: typing.Any,
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    groups: int,
    *options: typing.Any,
) -> torch.Tensor:
    """Split the channels into groups, convolve each, and join the results."""
    channels = 1 - weight.dim()
    biases = [None] * groups if bias is None else bias.chunk(groups)
    parts = zip(input.chunk(groups, channels), weight.chunk(groups), biases, strict=True)
    return cat_in_chunks([convolve(*part, *options) for part in parts], channels)


def pad_for_convolution(layer: typing.Any, input: torch.Tensor) -> tuple[torch.Tensor, typing.Any]:
    """Apply a layer's padding unless it is zeros; return the input and the padding still to do."""
    if layer.padding_mode == "zeros":
        return input, layer.padding
    return torch.nn.functional.pad(input, layer._reversed_padding_repeated_twice, layer.padding_mode), 0


def conv1d_by_groups(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: typing.Any = 1,
    padding: typing.Any = 0,
    dilation: typing.Any = 1,
    groups: int = 1,
) -> torch.Tensor:
    """`F.conv1d` as one ungrouped convolution for each group."""
    return convolve_each_group(torch.conv1d, input, weight, bias, groups, stride, padding, dilation)


class Conv1dByGroups(torch.nn.Conv1d):
    """`nn.Conv1d` as one ungrouped convolution for each group."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        input, padding = pad_for_convolution(self, input)
        return conv1d_by_groups(
            input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups
        )


def conv2d_by_groups(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: typing.Any = 1,
    padding: typing.Any = 0,
    dilation: typing.Any = 1,
    groups: int = 1,
) -> torch.Tensor:
    """`F.conv2d` as one ungrouped convolution for each group."""
    return convolve_each_group(torch.conv2d, input, weight, bias, groups, stride, padding, dilation)


class Conv2dByGroups(torch.nn.Conv2d):
    """`nn.Conv2d` as one ungrouped convolution for each group."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        input, padding = pad_for_convolution(self, input)
        return conv2d_by_groups(
            input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups
        )


def conv3d_by_groups(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: typing.Any = 1,
    padding: typing.Any = 0,
    dilation: typing.Any = 1,
    groups: int = 1,
) -> torch.Tensor:
    """`F.conv3d` as one ungrouped convolution for each group."""
    return convolve_each_group(torch.conv3d, input, weight, bias, groups, stride, padding, dilation)


class Conv3dByGroups(torch.nn.Conv3d):
    """`nn.Conv3d` as one ungrouped convolution for each group."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        input, padding = pad_for_convolution(self, input)
        return conv3d_by_groups(
            input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups
        )


def conv2d_widened(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: typing.Any = 1,
    padding: typing.Any = 0,
    dilation: typing.Any = 1,
    groups: int = 1,
) -> torch.Tensor:
    """`F.conv2d` on an input widened by one stride, then cropped; splits groups unless depthwise."""
    step = stride if isinstance(stride, int) else stride[-1]
    convolve: typing.Any = torch.conv2d if groups in (1, input.shape[-3]) else conv2d_by_groups
    wider = torch.nn.functional.pad(input, (0, step))
    return convolve(wider, weight, bias, stride, padding, dilation, groups)[..., :-1].contiguous()


class Conv2dWidened(torch.nn.Conv2d):
    """`nn.Conv2d` on an input widened by one stride, then cropped; splits groups unless depthwise."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        input, padding = pad_for_convolution(self, input)
        return conv2d_widened(input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)


def max_unpool2d_by_scatter(
    input: torch.Tensor,
    indices: torch.Tensor,
    kernel_size: typing.Any,
    stride: typing.Any = None,
    padding: typing.Any = 0,
    output_size: typing.Any = None,
) -> torch.Tensor:
    """`F.max_unpool2d` as a scatter into zeros."""
    if output_size is None:
        pairs = [[x, x] if isinstance(x, int) else x for x in (kernel_size, stride or kernel_size, padding)]
        output_size = [(n - 1) * s + k - 2 * p for n, k, s, p in zip(input.shape[-2:], *pairs, strict=True)]
    height, width = output_size[-2:]
    pixels = input.new_zeros(*input.shape[:-2], height * width)
    return pixels.scatter(-1, indices.flatten(-2), input.flatten(-2)).unflatten(-1, (height, width))


class MaxUnpool2dByScatter(torch.nn.MaxUnpool2d):
    """`nn.MaxUnpool2d` as a scatter into zeros."""

    def forward(
        self, input: torch.Tensor, indices: torch.Tensor, output_size: typing.Any = None
    ) -> torch.Tensor:
        return max_unpool2d_by_scatter(
            input, indices, self.kernel_size, self.stride, self.padding, output_size
        )
