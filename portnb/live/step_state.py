"""What a step changes that can be put back exactly: random state, gradients and running statistics."""

from __future__ import annotations

import random
import sys
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from portnb.targets import xla


class RandomState:
    """Of torch's generators. With `everything`, of Python's and NumPy's too, which takes longer to read."""

    __slots__ = ("_host", "_device", "_python", "_numpy")

    def __init__(self, everything: bool = True):
        generator = getattr(sys.modules.get("torch"), "default_generator", None)
        self._host, self._device = generator and generator.get_state(), xla.random_state()
        self._python = random.getstate() if everything else None
        self._numpy = (
            sys.modules["numpy.random"].get_state() if everything and "numpy.random" in sys.modules else None
        )

    def restore(self) -> None:
        if self._host is not None:
            sys.modules["torch"].default_generator.set_state(self._host)
        if self._device != xla.random_state():  # setting it also changes the seeds of later steps
            xla.set_random_state(self._device)
        if self._python:
            random.setstate(self._python)
        if self._numpy:
            sys.modules["numpy.random"].set_state(self._numpy)


class Gradients:
    """Which gradient each leaf had before a backward pass. It holds no tensor, and copies none."""

    def __init__(self, leaves: Iterable[Any]):
        self._lasting = [weakref.ref(leaf) for leaf in leaves]
        self._leaves: list[weakref.ref[Any]] = []
        self._marks: list[tuple[int, int] | None] = []

    def record(self, made: Iterable[Any] = ()) -> None:
        """`made` are leaves that the step makes anew."""
        self._leaves = [*self._lasting, *map(weakref.ref, made)]
        gradients = (getattr(reference(), "grad", None) for reference in self._leaves)
        self._marks = [None if grad is None else (id(grad), grad._version) for grad in gradients]

    def unrecorded(self, leaves: Iterable[Any]) -> list[Any]:
        known = {id(reference()) for reference in self._leaves}
        return [leaf for leaf in leaves if id(leaf) not in known and leaf.grad is not None]

    def reached(self) -> list[tuple[Any, bool]]:
        """The leaves that have had a gradient since, each with whether it was added to an earlier one."""
        pairs = {reference(): mark for reference, mark in zip(self._leaves, self._marks, strict=True)}.items()
        return [
            (leaf, mark is not None)
            for leaf, mark in pairs
            if leaf is not None and leaf.grad is not None and mark != (id(leaf.grad), leaf.grad._version)
        ]

    def restore(self) -> list[Any]:
        """Have the same pass count once. Returns the handles of hooks.

        A pass hands a leaf its whole gradient or none. So where that was added to an earlier one, and cannot
        be taken out again, the next pass adds nothing.
        """
        handles = []
        for leaf, was_added in self.reached():
            if was_added:
                handles.append(_skip_one_gradient(leaf))
            else:
                leaf.grad = None
        return handles


def _skip_one_gradient(leaf: Any) -> Any:
    def nothing(gradient: Any) -> Any:
        handle.remove()
        return gradient.new_zeros(gradient.shape)

    handle = leaf.register_hook(nothing)
    return handle


class BatchCounts:
    """How many batches some BatchNorm layers had counted. It reads the versions of their counters, and no values."""

    def __init__(self, layers: Iterable[Any]):
        self._layers = [weakref.ref(layer) for layer in layers]
        self._marks: list[tuple[int, int]] = []

    def record(self) -> BatchCounts:
        self._marks = [_mark(reference()) for reference in self._layers]
        return self

    def since(self) -> dict[Any, int]:
        """For each layer, its calls in training mode since the record."""
        found = {}
        for reference, (counter, version) in zip(self._layers, self._marks, strict=True):
            if (layer := reference()) is not None:
                now = _mark(layer)
                found[layer] = now[1] - (version if now[0] == counter else 0)  # a move makes a new counter
        return found


def _mark(layer: Any) -> tuple[int, int]:
    counter = None if layer is None else layer._buffers.get("num_batches_tracked")
    return (0, 0) if counter is None or counter.is_inference() else (id(counter), counter._version)


def uncount(layer: Any) -> None:
    """BatchNorm counts a batch before it computes, so a call that has failed has been counted."""
    layer.num_batches_tracked = layer.num_batches_tracked - 1


def skip_statistics(calls: Mapping[Any, float]) -> list[Any]:
    """Stop so many calls of each layer from counting a batch again. Returns the handles of hooks."""
    wanted = ((layer, count) for layer, count in calls.items() if count and layer.training)
    return [handle for layer, count in wanted for handle in _skip_statistics(layer, count)]


def _skip_statistics(layer: Any, count: float) -> list[Any]:
    kept: dict[str, Any] = {}

    def before(layer: Any, inputs: Any) -> None:  # in training mode the output does not depend on these
        kept.update(layer._buffers)
        layer._buffers.update({name: b if b is None else b.clone() for name, b in kept.items()})

    def after(layer: Any, inputs: Any, output: Any) -> None:
        nonlocal count
        layer._buffers.update(kept)
        count -= 1
        for handle in () if count else handles:
            handle.remove()

    handles = [layer.register_forward_pre_hook(before), layer.register_forward_hook(after, always_call=True)]
    return handles
