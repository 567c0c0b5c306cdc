"""What a table's conditions can ask of a call: its arguments by name, and measures worked out from them."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

from portnb.live import objects


class Facts(Mapping[str, Any]):
    """Each is worked out when it is asked for. `context` holds those that only the caller can tell."""

    def __init__(
        self,
        function: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Any,
        context: Mapping[str, Callable[[], Any]],
    ):
        self.args, self.kwargs, self.result, self._context = args, kwargs, result, context
        names, defaults = _parameters(function)
        self._arguments = defaults | dict(zip(names, args, strict=False)) | kwargs

    def __getitem__(self, name: str) -> Any:
        if name in self._context:
            return self._context[name]()
        return MEASURES[name](self) if name in MEASURES else self._arguments[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arguments)

    def __len__(self) -> int:
        return len(self._arguments)


@cache
def _parameters(function: Any) -> tuple[tuple[str, ...], dict[str, Any]]:
    """Native functions have no signature, but torch keeps a stand-in with one for each."""
    stand_ins = sys.modules["torch"].overrides.get_testing_overrides()
    try:
        described = function if inspect.isfunction(function) else stand_ins[function]
    except KeyError:
        return (), {}
    parameters = inspect.signature(described).parameters
    return tuple(parameters), {name: p.default for name, p in parameters.items() if p.default is not p.empty}


def _group_channels(facts: Facts) -> int:
    outputs, inputs = facts["weight"].shape[:2]
    return max(inputs, outputs // facts["groups"])


def _has_mask(facts: Facts) -> bool:
    indices = objects.tensors_in([facts.args[1:], facts.kwargs])
    return any(str(index.dtype) == "torch.bool" and index.dim() for index in indices)


def _states_correction(facts: Facts) -> bool:
    by_position = any(isinstance(argument, bool) for argument in facts.args)
    return by_position or not facts.kwargs.keys().isdisjoint({"unbiased", "correction"})


MEASURES: dict[str, Callable[[Facts], Any]] = {
    "inputs": lambda facts: len(facts["tensors"]),
    "group_channels": _group_channels,
    "output_width": lambda facts: facts.result.shape[-1],
    "has_mask": _has_mask,
    "states_correction": _states_correction,
    "dtype": lambda facts: str(objects.tensors_in(facts.args)[0].dtype).removeprefix("torch."),
}
