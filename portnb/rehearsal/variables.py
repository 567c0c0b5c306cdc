"""The numbers that a notebook's variables hold at a cell's end, and how far they are from another run's."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch

from portnb.live import objects
from portnb.verify import comparison, copies
from portnb.verify.record import Tensors
from portnb.verify.recorder import is_readable

_MOST_ELEMENTS = 2**20  # of one tensor; a larger one is sampled at even distances
_MOST_ITEMS = 10_000  # of a list of numbers
_ZERO = 1e-3  # a value below this may be all rounding, as the error of an exact result is
_NUMBER = re.compile(r"-?\d*\.?\d+(?:e-?\d+)?")
# A whole number with such a name describes the machine, and a port is meant to change it.
_HARDWARE = re.compile(
    r"(?i)gpu|cuda|device|(?<![a-z])(tpus?|xla|cores?|rank)(?![a-z])|worker|world|ordinal|compil"
)


def over_parameters(text: str) -> set[str]:
    """The variables of loops over a model's parameters. What one holds after its loop is of no account."""
    return set(re.findall(r"for (?:\w+, *)?(\w+) in [^\n]*parameters\(", text))


def read(namespace: Mapping[str, Any], left_over: Container[str] = ()) -> Tensors:
    found = {
        name: value
        for name, value in _values(namespace)
        if not (name in left_over and isinstance(value, torch.nn.Parameter))
    }
    with torch.no_grad():
        values = copies.to_host([_sampled(tensor) for tensor in found.values()])
    return dict(zip(found, values, strict=True))


def _sampled(tensor: Any) -> Any:
    stride = tensor.numel() // _MOST_ELEMENTS
    return tensor.reshape(-1)[:: stride + 1] if stride else tensor


def _values(namespace: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each variable is surveyed by itself, so that two names for one object do not hide each other."""
    for variable, root in sorted(objects.user_variables(namespace), key=lambda pair: pair[0]):
        if variable == "_" or isinstance(root, type):
            continue
        for path, value in [(variable, root), *objects.survey({variable: root}, limit=500)]:
            if objects.is_module(value):
                state = (*value.named_parameters(prefix=path), *value.named_buffers(prefix=path))
                yield from ((name, tensor) for name, tensor in state if is_readable(tensor))
            elif (tensor := _as_tensor(path, value)) is not None:
                yield path, tensor
            for name, number in _numbers_in(path, value):
                if (tensor := _as_tensor(name, number)) is not None:
                    yield name, tensor


def _numbers_in(path: str, value: Any) -> list[tuple[str, Any]]:
    """The survey leaves plain numbers out."""
    if isinstance(value, dict):
        parts = [
            (f"{path}[{key!r}]", part) for key, part in list(value.items())[:200] if type(key) in (str, int)
        ]
    elif objects.is_users(type(value)) and not objects.is_module(value):
        parts = [(f"{path}.{name}", part) for name, part in getattr(value, "__dict__", {}).items()]
    else:
        return []
    return [(name, part) for name, part in parts if type(part) in (int, float)]


def _as_tensor(name: str, value: Any) -> Any:
    if torch.is_tensor(value):
        return value if is_readable(value) else None
    if type(value) is int and (_HARDWARE.search(name) or abs(value) >= 2**63):
        return None
    if type(value) in (int, float):
        return torch.tensor(value, dtype=torch.int64 if type(value) is int else torch.float64)
    if objects.is_instance(value, "numpy.ndarray", "numpy.generic"):
        if value.dtype.kind not in "biuf":
            return None
        part = value.flat[:: value.size // _MOST_ELEMENTS + 1] if value.size >= _MOST_ELEMENTS else value
        return torch.as_tensor(part.astype("float64" if value.dtype.kind == "f" else "int64"))
    if isinstance(value, (list, tuple, deque)):
        items = list(value)[:_MOST_ITEMS]
        if all(isinstance(item, (int, float)) for item in items):
            return torch.tensor(items, dtype=torch.float64)
    return None


def is_result(value: Any, earlier: Any, text: str) -> bool:
    """Whether a value is new, and no counter or setting that the cell's text spells out."""
    if earlier is not None and not comparison.gap(earlier, value):
        return False
    if value.dim() or value.dtype not in (torch.int64, torch.float64):
        return bool(value.numel())
    return value.is_floating_point() and value.item() not in map(float, _NUMBER.findall(text))


def gaps(ours: Tensors, theirs: Tensors) -> dict[str, float]:
    """For the variables that both runs have."""
    return {name: _gap(ours[name], tensor) for name, tensor in theirs.items() if name in ours}


def _gap(ours: Any, theirs: Any) -> float:
    if ours.numel() == theirs.numel() == 1:
        ours = ours.reshape(theirs.shape)
    elif ours.dim() == theirs.dim() and theirs.numel():  # a port may pad, at the end of any axis
        ours = ours[tuple(map(slice, theirs.shape))]
    distance = comparison.gap(ours, theirs, _ZERO)
    is_exact = not any(tensor.is_floating_point() or tensor.is_complex() for tensor in (ours, theirs))
    return max(distance, 1.0) if distance and is_exact else distance
