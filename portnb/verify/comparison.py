"""Turns two records of one step into checks: matched, differed or not checked."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from portnb.model import Check

if TYPE_CHECKING:
    from portnb.verify.trial import Record

ITEMS = ("outputs", "loss", "gradients", "weights after a step")
# The largest difference that is allowed, as a share of the largest value in the tensor.
_BY_DTYPE = {"torch.bfloat16": 5e-2, "torch.float16": 1e-2, "torch.float32": 1e-3, "torch.complex64": 1e-3}
_ABSENT = (
    "No module was called.",
    "There is no `backward()`.",
    "Nothing got a gradient.",
    "Nothing updated a weight.",
)
_MARGIN = 3  # times what rounding does to the original
_MOST_EXCUSED = 0.2  # a larger difference is never called a match
_WORST_FIRST = ("differed", "not checked", "matched")
_FLOAT64 = 1e-7
_ON_A_TPU = 3e-2  # it multiplies float32 matrices in bfloat16 by default
_SMALL = 1e-2  # a tensor this far below the others of its kind holds mostly their rounding


def tolerance(ported: Record, original: Record, on_tpu: bool) -> float:
    by_dtype = max(
        (_BY_DTYPE.get(str(dtype), _FLOAT64) for dtype in ported.dtypes | original.dtypes), default=_FLOAT64
    )
    return max(by_dtype, _ON_A_TPU if on_tpu and "xla" in ported.devices else 0)


def compare(ported: Record, original: Record, allowed: float, nudged: Sequence[Record] = ()) -> list[Check]:
    """`nudged` are runs of the original from weights that are off by a rounding error."""
    own = [_gaps(record, original, allowed) for record in nudged]
    checks = []
    for item, gaps in _gaps(ported, original, allowed).items():
        noise = max((gap for other in own for gap in other[item].values() if gap < math.inf), default=0.0)
        checks.append(_check(item, gaps, allowed * 10 if item == ITEMS[3] else allowed, noise))
    if idle := _idle_weight(ported, original):
        detail = f"`{idle}` has a gradient, and the step changed neither it nor any other."
        checks[3] = Check(ITEMS[3], "differed", detail)
    return checks


def _gaps(ours: Record, theirs: Record, allowed: float) -> dict[str, dict[str, float]]:
    """For each item, how far each tensor is from the original's."""
    outputs = _numbered(ours.outputs), _numbered(theirs.outputs)
    common = {
        name: tensor for name, tensor in outputs[1].items() if name in outputs[0]
    }  # a fix may replace a layer
    losses = [
        {f"loss {index + 1}" if index else "the loss": loss for index, loss in enumerate(r.losses)}
        for r in (ours, theirs)
    ]
    gradients = dict(reversed(theirs.gradients.items()))  # in the order that a backward pass reaches them
    rows = [
        (outputs[0], common, 0.0),
        (losses[0], losses[1], 0.0),
        (
            ours.gradients,
            gradients if theirs.losses else {},
            _floor(gradients.values()),
        ),  # else they are copies
        _updates(ours, theirs, allowed),
    ]
    return {
        item: {name: _gap(mine.get(name), tensor, floor) for name, tensor in wanted.items()}
        for item, (mine, wanted, floor) in zip(ITEMS, rows, strict=True)
    }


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
    if ours is None or ours.shape != theirs.shape or not ours.isfinite().equal(theirs.isfinite()):
        return math.inf
    difference = ours - theirs if theirs.is_complex() else ours.double() - theirs.double()
    return _largest(difference) / max(_largest(theirs), floor, 1e-30)


def _check(item: str, gaps: dict[str, float], allowed: float, noise: float) -> Check:
    """`noise` is how far rounding alone moves the original."""
    if not gaps:
        return Check(item, "not checked", _ABSENT[ITEMS.index(item)])
    worst, usual, limit = max(gaps.values()), allowed, f"{allowed:g} is allowed"
    if allowed < worst and allowed < _MARGIN * noise:
        allowed = _MARGIN * noise
        limit = f"{allowed:.2g} is allowed, since rounding alone moves the original by {noise:.2g}"
    if worst > allowed:
        name, gap = next(pair for pair in gaps.items() if pair[1] > allowed)
        size = (
            "in shape, in where it is NaN, or by its absence"
            if gap == math.inf
            else f"by {gap:.2g} of its size"
        )
        return Check(item, "differed", f"`{name}` is the first that differs, {size}. {limit}.")
    if worst > max(_MOST_EXCUSED, usual):
        return Check(item, "not checked", f"Rounding alone moves the original by {noise:.2g} of its size.")
    detail = f"{len(gaps)} compared. The largest difference is {worst:.1g} of the size, and {limit}."
    return Check(item, "matched", detail)


def _idle_weight(ported: Record, original: Record) -> str:
    """A weight that should have learned, if none did. An optimizer's rate of zero, as in a warm-up, is no fault."""
    learning = [name for name, gradient in ported.gradients.items() if _largest(gradient) > 0]
    if not (ported.stepped or original.stepped) or any(name in ported.held for name in learning):
        return ""
    return learning[0] if learning and all(ported.after[n].equal(ported.before[n]) for n in learning) else ""


def _updates(
    ported: Record, original: Record, allowed: float
) -> tuple[dict[str, Any], dict[str, Any], float]:
    """What the step added to each weight, since the weights themselves barely change in one step."""
    floor = _floor(original.gradients.values())
    ours, theirs = {}, {}
    for name, after in original.after.items() if ported.stepped or original.stepped else ():
        # Adam and its kind make a full step of a gradient's sign, which for one near zero is rounding.
        gradient = original.gradients.get(name)
        clear = 1 if gradient is None else gradient.abs() > 10 * allowed * max(_largest(gradient), floor)
        theirs[name] = (after - original.before.get(name, 0)) * clear
        if name in ported.after and ported.after[name].shape == after.shape:
            ours[name] = (ported.after[name] - ported.before.get(name, 0)) * clear
    # A small update is rounded to the precision of the weight that it is added to.
    rounding = 4e-7 / allowed * max(map(_largest, original.before.values()), default=0.0)
    updates = (update for name, update in theirs.items() if name in original.before)
    return ours, theirs, max(_floor(updates), rounding)
