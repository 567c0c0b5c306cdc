"""Reductions over a boolean mask with fixed shapes. NaN outside the mask reaches no value or gradient."""

import copy
import typing

import torch


def zero_outside_mask(input: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """`input` with zeros for what `input[mask]` leaves out."""
    if mask.dtype != torch.bool or mask.shape != input.shape[: mask.dim()]:
        raise IndexError(f"expected a boolean mask over the leading axes of {tuple(input.shape)}")
    return input.masked_fill(
        ~mask.to(input.device).reshape(mask.shape + (1,) * (input.dim() - mask.dim())), 0
    )


def sum_where(input: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """`input[mask].sum()` with fixed shapes; the mask must be boolean."""
    return zero_outside_mask(input, mask).sum()


def mean_where(input: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """`input[mask].mean()` with fixed shapes; the mask must be boolean."""
    return sum_where(input, mask) / (mask.to(input.device).sum() * input.shape[mask.dim() :].numel())


def write_where(input: torch.Tensor, mask: torch.Tensor, values: torch.Tensor) -> None:
    """`input[mask] = values[mask]` with fixed shapes; the mask must be boolean."""
    chosen = mask.to(input.device).reshape(mask.shape + (1,) * (input.dim() - mask.dim()))
    input.copy_(torch.where(chosen, values, input))


def loss_where(
    loss: typing.Any, input: torch.Tensor, target: torch.Tensor, mask: torch.Tensor, **options: typing.Any
) -> torch.Tensor:
    """`loss(input[mask], target[mask], **options)` for torch's own losses; refuses reduction="none"."""
    is_module = isinstance(loss, torch.nn.Module)
    settings = vars(loss) if is_module else options
    reduction = settings.get("reduction", "mean")
    if reduction not in ("mean", "sum", "batchmean") or {"size_average", "reduce"} & set(options):
        raise NotImplementedError("loss_where needs reduction='mean', 'sum' or 'batchmean'")
    input, target = (zero_outside_mask(x, mask).flatten(0, mask.dim() - 1) for x in (input, target))
    mask = mask.flatten().to(input.device)
    by_class = isinstance(loss, (torch.nn.CrossEntropyLoss, torch.nn.NLLLoss)) or loss in (
        torch.nn.functional.cross_entropy,
        torch.nn.functional.nll_loss,
    )
    if by_class and not target.is_floating_point():  # their mean counts class weights and ignored labels
        left_out = ~mask.reshape(-1, *[1] * (target.dim() - 1))
        return loss(input, target.masked_fill(left_out, settings.get("ignore_index", -100)), **options)
    if is_module:
        loss = copy.copy(loss)
        loss.reduction = "none"
    losses = loss(input, target, **(options if is_module else options | {"reduction": "none"}))
    if reduction == "mean":
        return mean_where(losses, mask)
    return sum_where(losses, mask) / (mask.sum() if reduction == "batchmean" else 1)
