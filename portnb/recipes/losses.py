"""Losses that lack a second derivative or a kernel on the device."""

import torch


def reduce_losses(
    losses: torch.Tensor, reduction: str, size_average: bool | None = None, reduce: bool | None = None
) -> torch.Tensor:
    """Apply a loss's `reduction`, or the older arguments that override it."""
    if size_average is not None or reduce is not None:
        reduction = "none" if reduce is False else "sum" if size_average is False else "mean"
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"{reduction!r} is not a valid value for reduction")
    return losses if reduction == "none" else losses.mean() if reduction == "mean" else losses.sum()


def huber_loss_by_where(
    input: torch.Tensor,
    target: torch.Tensor,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: torch.Tensor | None = None,
) -> torch.Tensor:
    """`F.huber_loss`, on the device."""
    if delta <= 0:
        raise ValueError(f"huber_loss needs a positive delta, not {delta}")
    error = input - target
    size = error * error.detach().sign()
    losses = torch.where(size < delta, error * error / 2, delta * (size - delta / 2))
    return reduce_losses(losses if weight is None else losses * weight, reduction)


class HuberLossByWhere(torch.nn.HuberLoss):
    """`nn.HuberLoss`, on the device."""

    def forward(self, input: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return huber_loss_by_where(input, target, self.reduction, self.delta)


def smooth_l1_loss_by_where(
    input: torch.Tensor,
    target: torch.Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> torch.Tensor:
    """`F.smooth_l1_loss` from elementary ops."""
    losses = huber_loss_by_where(input, target, "none", beta) / beta if beta else (input - target).abs()
    return reduce_losses(losses, reduction, size_average, reduce)


class SmoothL1LossByWhere(torch.nn.SmoothL1Loss):
    """`nn.SmoothL1Loss` from elementary ops."""

    def forward(self, input: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return smooth_l1_loss_by_where(input, target, reduction=self.reduction, beta=self.beta)


def multi_margin_loss_by_gather(
    input: torch.Tensor,
    target: torch.Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: torch.Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> torch.Tensor:
    """`F.multi_margin_loss`, on the device and with a second derivative."""
    label = target.reshape(*input.shape[:-1], 1)
    shortfall = margin - input.gather(-1, label) + input
    counted = (shortfall > 0) & (torch.arange(input.shape[-1], device=input.device) != label)
    losses = torch.where(counted, shortfall, 0).pow(p).mean(-1, keepdim=True)
    losses = losses if weight is None else losses * weight[label]
    return reduce_losses(losses.reshape(target.shape), reduction, size_average, reduce)


class MultiMarginLossByGather(torch.nn.MultiMarginLoss):
    """`nn.MultiMarginLoss`, on the device and with a second derivative."""

    def forward(self, input: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return multi_margin_loss_by_gather(
            input, target, self.p, self.margin, self.weight, reduction=self.reduction
        )


def multilabel_margin_loss_by_pairs(
    input: torch.Tensor,
    target: torch.Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> torch.Tensor:
    """`F.multilabel_margin_loss` with a second derivative; holds every pair of classes."""
    listed = ((target < 0).long().cumsum(-1) == 0)[..., None]  # the labels end at the first -1
    is_label = listed & (target[..., None] == torch.arange(input.shape[-1], device=input.device))
    shortfall = 1 - input.gather(-1, target.clamp(min=0))[..., None] + input[..., None, :]
    counted = listed & ~is_label.any(-2, keepdim=True) & (shortfall > 0)
    return reduce_losses(torch.where(counted, shortfall, 0).sum(-2).mean(-1), reduction, size_average, reduce)


class MultiLabelMarginLossByPairs(torch.nn.MultiLabelMarginLoss):
    """`nn.MultiLabelMarginLoss` with a second derivative."""

    def forward(self, input: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return multilabel_margin_loss_by_pairs(input, target, reduction=self.reduction)
