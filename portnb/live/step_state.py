"""What a step changes that can be put back exactly: random state, gradients and running statistics."""

from __future__ import annotations

import random
import sys
import weakref
from collections.abc import Iterable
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


def skip_statistics(layers: Iterable[Any], once: bool) -> list[Any]:
    """Stop the next call of these layers, or all, from counting a batch again. Returns the handles of hooks."""
    return [handle for layer in set(layers) if layer.training for handle in _skip_statistics(layer, once)]


def _skip_statistics(layer: Any, once: bool) -> list[Any]:
    kept: dict[str, Any] = {}

    def before(layer: Any, inputs: Any) -> None:  # in training mode the output does not depend on these
        kept.update(layer._buffers)
        layer._buffers.update({name: b if b is None else b.clone() for name, b in kept.items()})

    def after(layer: Any, inputs: Any, output: Any) -> None:
        layer._buffers.update(kept)
        for handle in handles if once else ():
            handle.remove()

    handles = [layer.register_forward_pre_hook(before), layer.register_forward_hook(after, always_call=True)]
    return handles
