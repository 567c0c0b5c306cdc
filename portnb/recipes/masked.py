"""Reductions over a boolean mask with fixed shapes. NaN outside the mask reaches no value or gradient.

Any other index, or input, is handled as the code that they replace handled it.
"""

import typing

import torch


def zero_outside_mask(input: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """`input` with zeros for what `input[mask]` leaves out."""
    if mask.dtype != torch.bool or mask.shape != input.shape[: mask.dim()]:
        raise IndexError(f"expected a boolean mask over the leading axes of {tuple(input.shape)}")
    return input.masked_fill(
        ~mask.to(input.device).reshape(mask.shape + (1,) * (input.dim() - mask.dim())), 0
    )


def is_mask(mask: typing.Any, *inputs: typing.Any) -> bool:
    """Whether an index is a boolean tensor over the leading axes of some tensors."""
    if not all(isinstance(x, torch.Tensor) for x in (mask, *inputs)) or mask.dtype != torch.bool:
        return False
    return mask.dim() > 0 and all(x.shape[: mask.dim()] == mask.shape for x in inputs)


def sum_where(input: typing.Any, mask: typing.Any) -> typing.Any:
    """`input[mask].sum()`, with fixed shapes for a boolean mask."""
    return zero_outside_mask(input, mask).sum() if is_mask(mask, input) else input[mask].sum()


def mean_where(input: typing.Any, mask: typing.Any) -> typing.Any:
    """`input[mask].mean()`, with fixed shapes for a boolean mask."""
    if not is_mask(mask, input):
        return input[mask].mean()
    total = zero_outside_mask(input, mask).sum(dtype=torch.promote_types(input.dtype, torch.float32))
    return (total / (mask.to(input.device).sum() * input.shape[mask.dim() :].numel())).to(input.dtype)


def fits_mask(mask: typing.Any, inputs: typing.Any, numbers: dict[str, typing.Any]) -> bool:
    """Whether a formula that works element by element can be applied before a mask is."""
    alike = is_mask(mask, *inputs) and all(x.shape == inputs[0].shape for x in inputs)
    return alike and all(
        isinstance(n, (int, float)) or (torch.is_tensor(n) and not n.dim()) for n in numbers.values()
    )


def apply_where(formula: typing.Any, mask: torch.Tensor, inputs: tuple, numbers: dict) -> torch.Tensor:
    """A formula on every element. Those outside the mask give no gradient, also not to a number that learns."""
    for name, number in list(numbers.items()):
        if torch.is_tensor(number) and number.requires_grad:
            each = number.to(inputs[0].device, (inputs[0] * number).dtype).expand(inputs[0].shape)
            numbers = numbers | {name: zero_outside_mask(each, mask)}
    return formula(*(zero_outside_mask(x, mask) for x in inputs), **numbers)


def reduce_where(
    how: str, formula: typing.Any, mask: typing.Any, /, *inputs: typing.Any, **numbers: typing.Any
) -> typing.Any:
    """The "sum" or "mean" of `formula(a[mask], b[mask], ...)`, with fixed shapes for a boolean mask."""
    if not fits_mask(mask, inputs, numbers):
        return getattr(formula(*(x[mask] for x in inputs), **numbers), how)()
    values = apply_where(formula, mask, inputs, numbers)
    return sum_where(values, mask) if how == "sum" else mean_where(values, mask)


def write_where(input: torch.Tensor, mask: torch.Tensor, values: torch.Tensor) -> None:
    """`input[mask] = values[mask]` with fixed shapes; the mask must be boolean."""
    chosen = mask.to(input.device).reshape(mask.shape + (1,) * (input.dim() - mask.dim()))
    input.copy_(torch.where(chosen, values, input))


def update_where(
    formula: typing.Any, mask: typing.Any, /, *inputs: typing.Any, **numbers: typing.Any
) -> None:
    """`a[mask] = formula(a[mask], b[mask], ...)`, with fixed shapes for a boolean mask."""
    if fits_mask(mask, inputs, numbers):
        write_where(inputs[0], mask, apply_where(formula, mask, inputs, numbers))
    else:
        inputs[0][mask] = formula(*(x[mask] for x in inputs), **numbers)


def fill_where(input: typing.Any, mask: typing.Any, value: typing.Any) -> None:
    """`input[mask] = value`, with fixed shapes for a boolean mask and a number."""
    if is_mask(mask, input) and isinstance(value, int | float):
        input.masked_fill_(mask.to(input.device)[(..., *[None] * (input.dim() - mask.dim()))], value)
    else:
        input[mask] = value


def loss_where(
    loss: typing.Any, input: typing.Any, target: typing.Any, mask: typing.Any, **options: typing.Any
) -> typing.Any:
    """`loss(input[mask], target[mask], **options)`, with fixed shapes for a boolean mask and torch's usual losses."""
    nn, F = torch.nn, torch.nn.functional
    functions = {
        nn.CrossEntropyLoss: F.cross_entropy,
        nn.NLLLoss: F.nll_loss,
        nn.MSELoss: F.mse_loss,
        nn.L1Loss: F.l1_loss,
        nn.SmoothL1Loss: F.smooth_l1_loss,
        nn.HuberLoss: F.huber_loss,
        nn.KLDivLoss: F.kl_div,
        nn.BCELoss: F.binary_cross_entropy,
        nn.BCEWithLogitsLoss: F.binary_cross_entropy_with_logits,
    }
    function, settings = loss, options
    if type(loss) in functions and not (options or loss._forward_hooks or loss._forward_pre_hooks):
        names = [
            "reduction",
            "weight",
            "pos_weight",
            "ignore_index",
            "label_smoothing",
            "beta",
            "delta",
            "log_target",
        ]
        function, settings = functions[type(loss)], {n: getattr(loss, n) for n in names if hasattr(loss, n)}
    by_class = function in (F.cross_entropy, F.nll_loss)
    pointwise = not by_class and function in list(functions.values())
    reduction, weights = (
        settings.get("reduction", "mean"),
        (settings.get("weight"), settings.get("pos_weight")),
    )
    is_plain = reduction != "none" and "size_average" not in options and "reduce" not in options
    pointwise = pointwise and weights[0] is None and (weights[1] is None or weights[1].numel() == 1)
    if not (
        is_plain and is_mask(mask, input, target) and (by_class or pointwise and input.shape == target.shape)
    ):
        return loss(input[mask], target[mask], **options)
    input, target = (zero_outside_mask(x, mask).flatten(0, mask.dim() - 1) for x in (input, target))
    mask = mask.flatten().to(input.device)
    if by_class and not target.is_floating_point():  # their mean counts class weights and ignored labels
        left_out = ~mask.reshape(-1, *[1] * (target.dim() - 1))
        return function(input, target.masked_fill(left_out, settings.get("ignore_index", -100)), **settings)
    losses = function(input, target, **{**settings, "reduction": "none"})
    if reduction == "mean":
        return mean_where(losses, mask)
    return sum_where(losses, mask) / (mask.sum() if reduction == "batchmean" else 1)
