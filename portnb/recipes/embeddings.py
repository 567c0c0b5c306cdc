"""Embedding lookups for devices that lack bags, `padding_idx` or sparse gradients."""

import typing

import torch


def embedding_bag_by_scatter(
    input: torch.Tensor,
    weight: torch.Tensor,
    offsets: torch.Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: torch.Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> torch.Tensor:
    """`F.embedding_bag` with a second derivative; refuses `max_norm`, `scale_grad_by_freq` and `sparse`."""
    if max_norm is not None or scale_grad_by_freq or sparse:
        raise NotImplementedError("embedding_bag_by_scatter has no max_norm, scale_grad_by_freq or sparse")
    if mode not in ("sum", "mean", "max") or (input.dim() == 1) == (offsets is None):
        raise ValueError("embedding_bag needs mode sum, mean or max, and offsets for 1-D input only")
    if offsets is None:
        offsets, include_last_offset = torch.arange(len(input), device=input.device) * input.shape[1], False
    ids, bags = input.flatten().long(), len(offsets) - include_last_offset
    starts = ids.new_zeros(len(ids) + 1).index_add(0, offsets, torch.ones_like(offsets, dtype=torch.long))
    bag = starts.cumsum(0)[:-1] - 1
    if padding_idx is not None:
        bag = bag.masked_fill(ids == padding_idx % len(weight), bags)  # a spare bag, dropped below
    rows = weight.index_select(0, ids)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.reshape(-1, 1)
    result = rows.new_zeros(bags + 1, weight.shape[1])
    if mode == "max":  # keep only the first row that holds each maximum
        index, order = bag[:, None].expand_as(rows), torch.arange(len(ids), device=ids.device)[:, None]
        top = (result - torch.inf).scatter_reduce(0, index, rows.detach(), "amax")
        place = torch.where(rows < top.index_select(0, bag), len(ids), order)
        first = place.new_full(result.shape, len(ids)).scatter_reduce(0, index, place, "amin")
        rows = torch.where(order == first.index_select(0, bag), rows, 0)
    result = result.index_add(0, bag, rows)
    if mode == "mean":
        result = (
            result / bag.new_zeros(bags + 1).index_add(0, bag, torch.ones_like(bag)).clamp(min=1)[:, None]
        )
    return result[:bags]


class EmbeddingBagByScatter(torch.nn.EmbeddingBag):
    """`nn.EmbeddingBag` on the device; refuses `max_norm`, `scale_grad_by_freq` and `sparse`."""

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return embedding_bag_by_scatter(
            input,
            self.weight,
            offsets,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.mode,
            self.sparse,
            per_sample_weights,
            self.include_last_offset,
            self.padding_idx,
        )


def embedding_with_frozen_padding(
    input: torch.Tensor,
    weight: torch.Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> torch.Tensor:
    """`F.embedding` that stops the padding row's gradient itself; refuses `sparse` with `padding_idx`."""
    if sparse and padding_idx is not None:
        raise NotImplementedError("embedding_with_frozen_padding cannot leave a row out of a sparse gradient")
    rows = torch.nn.functional.embedding(input, weight, None, max_norm, norm_type, scale_grad_by_freq, sparse)
    if padding_idx is None:
        return rows
    return torch.where((input == padding_idx % len(weight))[..., None], rows.detach(), rows)


class EmbeddingWithFrozenPadding(torch.nn.Embedding):
    """`nn.Embedding` that stops the padding row's gradient itself; refuses `sparse` with `padding_idx`."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return embedding_with_frozen_padding(
            input,
            self.weight,
            self.padding_idx,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.sparse,
        )


class EmbeddingOnHost(torch.nn.Embedding):
    """`nn.Embedding` whose table and sparse gradient stay on the CPU; rows go to the device of the ids."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return torch.nn.Embedding.forward(self, input.cpu()).to(input.device)

    def _apply(self, fn: typing.Any, recurse: bool = True) -> typing.Any:
        dtype = fn(self.weight.new_zeros(1)).dtype  # `model.to(...)` may change the dtype, not the device
        return torch.nn.Embedding._apply(self, lambda tensor: tensor.to("cpu", dtype), recurse)
