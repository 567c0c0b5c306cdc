"""How far two records of a step are apart, and whether that is more than rounding."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from portnb.verify.names import UNNAMED
from portnb.verify.record import Record, Tensors

OUTPUTS, LOSS, GRADIENTS, UPDATES = ITEMS = ("outputs", "loss", "gradients", "weights after a step")
NEAR = 0.2  # a larger difference is never put down to rounding
# The largest difference that is allowed, as a share of the largest value in the tensor.
_BY_DTYPE = {"torch.bfloat16": 5e-2, "torch.float16": 1e-2, "torch.float32": 1e-3, "torch.complex64": 1e-3}
_FLOAT64 = 1e-7
_ON_A_TPU = 3e-2  # it multiplies float32 matrices in bfloat16 by default
_SMALL = 1e-2  # a tensor this far below the others of its kind holds mostly their rounding
_CALL = " (call "

Gaps = dict[str, dict[str, float]]  # by item and by tensor


def tolerance(dtypes: Iterable[str], on_tpu: bool = False) -> float:
    return max([_BY_DTYPE.get(dtype, _FLOAT64) for dtype in dtypes] + [_ON_A_TPU if on_tpu else _FLOAT64])


def call_suffix(number: int) -> str:
    return "" if number == 1 else f"{_CALL}{number})"


def gaps(ours: Record, theirs: Record, allowed: float) -> Gaps:
    """For each item, how far each tensor is from the original's, which is `theirs`."""
    ours = _renamed(ours, theirs)
    floors = _gradient_floors(theirs.gradients)
    gradients = {name: gap(ours.gradients.get(name), g, floors[name]) for name, g in theirs.gradients.items()}
    # A weight that learns only in the port.
    extra = (name for name, g in ours.gradients.items() if name not in gradients and largest(g))
    gradients |= {name: math.inf for name in extra if not name.startswith(UNNAMED)}
    return {
        OUTPUTS: {
            name: gap(ours.outputs[name], tensor)
            for name, tensor in theirs.outputs.items()
            if name in ours.outputs  # a fix may replace a layer
        },
        LOSS: {name: gap(ours.losses.get(name), loss) for name, loss in theirs.losses.items()},
        GRADIENTS: dict(reversed(gradients.items())),  # about the order in which a backward pass reaches them
        UPDATES: _update_gaps(ours, theirs, allowed) | _buffer_gaps(ours, theirs),
    }


def unlike_outputs(ours: Record, theirs: Record) -> set[str]:
    """The outputs of modules that one run calls more often, or on other shapes, as a port that pads does."""
    calls = [Counter(name.partition(_CALL)[0] for name in record.outputs) for record in (ours, theirs)]
    return {
        name
        for name, tensor in theirs.outputs.items()
        if calls[0][(module := name.partition(_CALL)[0])] != calls[1][module]
        or (name in ours.outputs and ours.outputs[name].shape != tensor.shape)
    }


def idle_weight(record: Record) -> str:
    """A weight that has a gradient, if the optimizer that took the step holds none that has."""
    learning = [name for name, gradient in record.gradients.items() if largest(gradient)]
    if not (record.stepped and learning) or record.held:
        return ""
    return learning[0] if all(record.after[name].equal(record.before[name]) for name in learning) else ""


def near_gradients(ours: Record, theirs: Record) -> Tensors:
    """The gradients of `theirs` that are near ours, by our names."""
    gradients = _renamed(theirs, ours).gradients
    floors = _gradient_floors(gradients)
    return {
        name: g for name, g in gradients.items() if gap(ours.gradients.get(name), g, floors[name]) <= NEAR
    }


def is_near(ours: Any, theirs: Any) -> bool:
    return 0 < gap(ours, theirs) <= NEAR and theirs.is_floating_point()


def largest(tensor: Any) -> float:
    if not tensor.numel():
        return 0.0
    sizes = (tensor if tensor.is_complex() or tensor.is_floating_point() else tensor.double()).abs()
    return float(sizes.nan_to_num(0, 0, 0).max())


def gap(ours: Any, theirs: Any, floor: float = 0.0) -> float:
    """The largest difference, as a share of the largest value in `theirs`, or of `floor` if that is more."""
    if ours is None or ours.shape != theirs.shape or not ours.isfinite().equal(theirs.isfinite()):
        return math.inf
    difference = ours - theirs if theirs.is_complex() else ours.double() - theirs.double()
    return largest(difference) / max(largest(theirs), floor, 1e-30)


def size_of(distance: float) -> str:
    if distance == math.inf:
        return "in shape, in where it is NaN, or by its absence"
    return f"by {distance:.2g} of its size"


def _renamed(record: Record, model: Record) -> Record:
    """Weights that the two runs name differently are paired by their order."""
    if record.before.keys() == model.before.keys() or len(record.before) != len(model.before):
        return record
    names = dict(zip(record.before, model.before, strict=True))
    before, after, gradients = (
        {names[name]: tensor for name, tensor in group.items()}
        for group in (record.before, record.after, record.gradients)
    )
    return replace(record, before=before, after=after, gradients=gradients)


def _gradient_floors(gradients: Tensors) -> dict[str, float]:
    """A layer's gradients are sums of the same terms, and share their rounding. In a bias the terms may cancel."""
    sizes, layers = {name: largest(gradient) for name, gradient in gradients.items()}, dict[str, float]()
    overall = _SMALL * max(sizes.values(), default=0.0)
    layer_of = {name: name.rpartition(".")[0] or name for name in sizes}
    for name, size in sizes.items():
        layers[layer_of[name]] = max(layers.get(layer_of[name], overall), size)
    return {name: layers[layer_of[name]] if "bias" in name else overall for name in sizes}


def _update_gaps(ours: Record, theirs: Record, allowed: float) -> dict[str, float]:
    """What the step added to each weight, since the weights themselves barely change in one step."""
    if not (ours.stepped or theirs.stepped):
        return {}
    mine, wanted = (
        {
            name: after - record.before[name] if after.shape == record.before[name].shape else after
            for name, after in record.after.items()
        }
        for record in (ours, theirs)
    )
    floor = _SMALL * max(map(largest, wanted.values()), default=0.0)
    share = 10 if theirs.evaluations > 1 else 1  # a line search's later gradients are each run's own
    return {
        # A small update is rounded to the precision of the weight that it is added to.
        name: gap(mine.get(name), update, max(floor, 4e-7 / allowed * largest(theirs.before[name]))) / share
        for name, update in wanted.items()
    }


def _buffer_gaps(ours: Record, theirs: Record) -> dict[str, float]:
    return {
        name: max(0.0, gap(ours.buffers[name], buffer, _SMALL) - theirs.slack.get(name, 0))
        for name, buffer in theirs.buffers.items()
        if name in ours.buffers
    }
