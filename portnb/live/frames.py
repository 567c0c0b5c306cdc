"""Reading and writing the variables of a running frame."""

from __future__ import annotations

import inspect
import itertools
import sys
from collections import ChainMap
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

from portnb.live.objects import HIDDEN

_WRITES_THROUGH = sys.version_info >= (3, 13)  # PEP 667


def is_function(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


def locals_of(frame: FrameType) -> dict[str, Any]:
    """A copy of a function frame's variables."""
    snapshot = frame.f_locals
    copy = dict(snapshot)
    _release(frame, snapshot)
    return copy


class _FunctionVariables(ChainMap[str, Any]):
    """Top-level code keeps its hidden variables among the globals, under the names that a function uses too."""

    def __getitem__(self, name: str) -> Any:
        return self.maps[0][name] if str(name).startswith(HIDDEN) else super().__getitem__(name)

    def __contains__(self, name: object) -> bool:
        return name in self.maps[0] if str(name).startswith(HIDDEN) else super().__contains__(name)

    def __iter__(self) -> Iterator[str]:
        return (name for name in super().__iter__() if name in self)


def variables(frame: FrameType) -> Mapping[str, Any]:
    """Every variable that a frame can see, except the built-in ones."""
    if is_function(frame):
        return _FunctionVariables(locals_of(frame), frame.f_globals)
    return ChainMap(frame.f_locals, frame.f_globals)


def write(frame: FrameType, values: Mapping[str, Any]) -> None:
    """Assign to a frame's variables. A name that its code does not know is kept, and `locals_of` gives it."""
    snapshot = frame.f_locals
    for name, value in values.items():
        snapshot[name] = value
    if is_function(frame) and not _WRITES_THROUGH:
        import ctypes

        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        _release(frame, snapshot)


def _release(frame: FrameType, snapshot: dict[str, Any]) -> None:
    """Before Python 3.13 `f_locals` is a copy kept on the frame, which would keep old tensors alive."""
    if is_function(frame) and not _WRITES_THROUGH:
        code = frame.f_code
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)


def position(code: CodeType, instruction: int) -> tuple[int | None, ...]:
    """Line, end line, column and end column of the instruction at `f_lasti` or `tb_lasti`."""
    return next(itertools.islice(code.co_positions(), max(instruction, 0) // 2, None), (None,) * 4)
