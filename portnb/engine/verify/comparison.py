"""Turns two records of one step into checks: matched, differed or not checked."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from portnb.model import Check

if TYPE_CHECKING:
    from portnb.engine.verify.trial import Record

ITEMS = ("outputs", "loss", "gradients", "weights after a step")
# The largest difference that is allowed, as a share of the largest value in the tensor.
_BY_DTYPE = {"torch.bfloat16": 5e-2, "torch.float16": 1e-2, "torch.float32": 1e-3, "torch.complex64": 1e-3}
_WORST_FIRST = ("differed", "not checked", "matched")
_FLOAT64 = 1e-7
_ON_A_TPU = 3e-2  # it multiplies float32 matrices in bfloat16 by default
_SMALL = 1e-2  # a tensor this far below the others of its kind holds mostly their rounding


def tolerance(ported: Record, original: Record, on_tpu: bool) -> float:
    by_dtype = max(
        (_BY_DTYPE.get(str(dtype), _FLOAT64) for dtype in ported.dtypes | original.dtypes), default=_FLOAT64
    )
    return max(by_dtype, _ON_A_TPU if on_tpu and "xla" in ported.devices else 0)


def compare(ported: Record, original: Record, allowed: float) -> list[Check]:
    outputs = _numbered(ported.outputs), _numbered(original.outputs)
    losses = [
        {f"loss {index + 1}" if index else "the loss": loss for index, loss in enumerate(r.losses)}
        for r in (ported, original)
    ]
    gradients = dict(reversed(original.gradients.items()))  # in the order that a backward pass reaches them
    return [
        _check("outputs", *outputs, allowed, "no module was called", both=True),
        _check("loss", losses[0], losses[1], allowed, "there is no `backward()`"),
        _check(
            "gradients",
            ported.gradients,
            gradients,
            allowed,
            "nothing got a gradient",
            _floor(gradients.values()),
        ),
        _weights(ported, original, allowed),
    ]


def combine(steps: dict[int, list[Check]]) -> list[Check]:
    """One list of checks from those of several steps, which are given by their lines."""
    if len(steps) == 1:
        return next(iter(steps.values()))
    combined = []
    for index, item in enumerate(ITEMS):
        checks = {line: own[index] for line, own in steps.items()}
        outcome = min((check.outcome for check in checks.values()), key=_WORST_FIRST.index)
        details = (
            f"Line {line}: {check.detail}" for line, check in checks.items() if check.outcome == outcome
        )
        combined.append(Check(item, outcome, " ".join(details)))
    return combined


def unchecked(reason: str) -> list[Check]:
    return [Check(item, "not checked", f"{reason[0].upper()}{reason[1:]}.") for item in ITEMS]


def _numbered(outputs: list[tuple[str, Any]]) -> dict[str, Any]:
    calls: Counter[str] = Counter()
    named = {}
    for name, tensor in outputs:
        calls[name] += 1
        named[name if calls[name] == 1 else f"{name} (call {calls[name]})"] = tensor
    return named


def _largest(tensor: Any) -> float:
    finite = tensor[tensor.isfinite()]
    return float((finite if finite.is_complex() else finite.double()).abs().max()) if finite.numel() else 0.0


def _floor(tensors: Iterable[Any]) -> float:
    return _SMALL * max(map(_largest, tensors), default=0.0)


def _gap(ours: Any, theirs: Any, floor: float) -> float:
    if ours.shape != theirs.shape or not ours.isfinite().equal(theirs.isfinite()):
        return float("inf")
    difference = ours - theirs if theirs.is_complex() else ours.double() - theirs.double()
    return _largest(difference) / max(_largest(theirs), floor, 1e-30)


def _check(
    item: str,
    ours: dict[str, Any],
    theirs: dict[str, Any],
    allowed: float,
    why_not: str,
    floor: float = 0.0,
    both: bool = False,
) -> Check:
    """With `both`, only what both runs have is compared: a fix may replace a layer."""
    names = [name for name in theirs if name in ours or not both]
    if not names:
        return Check(item, "not checked", f"{why_not[0].upper()}{why_not[1:]}.")
    worst = 0.0
    for name in names:
        if name not in ours:
            return Check(item, "differed", f"The ported code gives none for `{name}`.")
        worst = max(worst, gap := _gap(ours[name], theirs[name], floor))
        if gap > allowed:
            size = "in shape, or in where it is NaN" if gap == float("inf") else f"by {gap:.2g} of its size"
            return Check(
                item, "differed", f"`{name}` is the first that differs, {size}. {allowed:g} is allowed."
            )
    return Check(
        item,
        "matched",
        f"{len(names)} compared. The largest difference is {worst:.1g} of the size, and {allowed:g} is allowed.",
    )


def _weights(ported: Record, original: Record, allowed: float) -> Check:
    """Compares what the step added to each weight, since the weights themselves barely change in one step."""
    item = ITEMS[3]
    if not (ported.stepped or original.stepped):
        return Check(item, "not checked", "Nothing updated a weight.")
    floor = _floor(original.gradients.values())
    learning = [name for name, gradient in ported.gradients.items() if _largest(gradient) > 0]
    # A rate of zero, as at the start of a warm-up, changes nothing either.
    unheld = not any(name in ported.held for name in learning)
    if learning and unheld and all(ported.after[name].equal(ported.before[name]) for name in learning):
        return Check(
            item,
            "differed",
            f"`{learning[0]}` has a gradient, and the step changed neither it nor any other.",
        )
    ours, theirs = {}, {}
    for name, after in original.after.items():
        # Adam and its kind make a full step of a gradient's sign, which for one near zero is rounding.
        gradient = original.gradients.get(name)
        clear = 1 if gradient is None else gradient.abs() > 10 * allowed * max(_largest(gradient), floor)
        theirs[name] = (after - original.before.get(name, 0)) * clear
        if name in ported.after and ported.after[name].shape == after.shape:
            ours[name] = (ported.after[name] - ported.before.get(name, 0)) * clear
    # A small update is rounded to the precision of the weight that it is added to.
    rounding = 4e-7 / allowed * max(map(_largest, original.before.values()), default=0.0)
    updates = (update for name, update in theirs.items() if name in original.before)
    return _check(item, ours, theirs, allowed * 10, "no weights were found", max(_floor(updates), rounding))
