"""Hears the calls of XLA's faulty kernels, at torch's dispatcher, so that a library's calls count too."""

from __future__ import annotations

import importlib
import warnings
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from types import FunctionType
from typing import Any

from portnb.live.kernel_faults import is_faulty
from portnb.live.objects import lookup

_LOOKS, _MOST_LOOKS = 2, 32  # at the values of one shape, and of all
_BY_VALUE = ("correct_layer_norm", "correct_floor_division")
_corrected: set[str] = set()  # a kernel stays for as long as the process


def _recipes() -> Any:
    return importlib.import_module("portnb.recipes.kernels")  # it imports torch


@cache
def _kernels_of(name: str) -> dict[Any, Callable[..., Any]]:
    """What a recipe would register, by op."""
    found: dict[Any, Callable[..., Any]] = {}
    variables = vars(_recipes()) | {"register_for_xla": found.__setitem__}
    recipe, *arguments = name.split()
    FunctionType(variables[recipe].__code__, variables)(*arguments)
    return found


def _is_replaced(op: Any) -> bool:
    return lookup("torch._C")._dispatch_has_kernel_for_dispatch_key(op.name(), "AutogradXLA")


class KernelWatch:
    def __init__(self) -> None:
        self._library: Any = None
        self._heard: set[str] = set()
        self._looks: Counter[Any] = Counter()

    def start(
        self, names: dict[str, bool], heard: Callable[[str, str], None], guard: Callable[[Any], Any]
    ) -> None:
        """`names` says of each recipe whether the notebook has it.

        `heard` gets the recipe and the op, just before the first call that needs the one for the other.
        """
        native, original_of = lookup("torch._C"), _recipes().original_of
        # Unlike `torch.library`, this may stand in front of a kernel that an earlier cell has registered.
        self._library = native._dispatch_library("IMPL", "aten", "AutogradXLA", __file__, 0)
        with warnings.catch_warnings(action="ignore"):
            for name, is_pasted in names.items():
                if any(_is_replaced(op) for op in _kernels_of(name)):
                    if not (is_pasted or name in _corrected):
                        continue  # the user has a kernel of their own
                    _corrected.add(name)
                for op, kernel in _kernels_of(name).items():
                    hear = partial(
                        self._hear, heard, name, op.overloadpacket.__name__, kernel, original_of(op)
                    )
                    self._library.impl(op.name(), native.DispatchKey.AutogradXLA, guard(hear), False)

    def _hear(
        self, heard: Any, name: str, op: str, kernel: Any, original: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if name not in self._heard and self._may_look(name, args) and is_faulty(name, op, args, kwargs):
            self._heard.add(name)
            heard(name, op)
        return kernel(original, *args, **kwargs) if name in _corrected else original(*args, **kwargs)

    def _may_look(self, name: str, args: tuple[Any, ...]) -> bool:
        if name not in _BY_VALUE:
            return True
        key = name, getattr(args[0], "shape", None), getattr(args[0], "dtype", None)
        self._looks[key] += 1
        return self._looks[key] <= _LOOKS and len(self._looks) <= _MOST_LOOKS

    def correct(self, name: str) -> None:
        """Do what a call of this recipe would, if the watch did not hold its place."""
        self._heard.add(name)
        _corrected.add(name)
        if self._library is None:
            self.stop()

    def stop(self) -> None:
        if self._library is not None:
            self._library.reset()
            self._library = None
        for recipe, *arguments in map(str.split, _corrected):
            getattr(_recipes(), recipe)(*arguments)
