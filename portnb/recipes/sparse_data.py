"""Sparse data that stays on the CPU, and sends only what one batch needs to the device."""

import typing

import torch


def dense_batch(samples: list[typing.Any]) -> typing.Any:
    """The default `collate_fn`, with the sparse tensors or SciPy rows of this batch made dense."""

    def dense(part: typing.Any) -> typing.Any:
        if isinstance(part, torch.Tensor):
            return part.to_dense()
        if hasattr(part, "toarray"):  # SciPy's rows have shape (1, n), and hold float64 or counts
            return torch.as_tensor(part.toarray(), dtype=torch.get_default_dtype()).squeeze(0)
        if isinstance(part, dict):
            return {key: dense(item) for key, item in part.items()}
        if isinstance(part, list | tuple):
            return getattr(part, "_make", list)(map(dense, part))
        return part

    return torch.utils.data.default_collate(dense(samples))


class EmbeddingBagOnHost(torch.nn.EmbeddingBag):
    """`nn.EmbeddingBag` whose table and sparse gradient stay on the CPU; bags go to the device of the ids."""

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        extras = [None if extra is None else extra.cpu() for extra in (offsets, per_sample_weights)]
        return torch.nn.EmbeddingBag.forward(self, input.cpu(), *extras).to(input.device)

    def _apply(self, fn: typing.Any, recurse: bool = True) -> typing.Any:
        sample = fn(self.weight.new_empty(0))  # `model.to(...)` may change the dtype, not the device
        return torch.nn.EmbeddingBag._apply(self, lambda tensor: tensor.to(sample.dtype).cpu(), recurse)
