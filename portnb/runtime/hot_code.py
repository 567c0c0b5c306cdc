"""Lets loops and functions that run often, and have nothing to do with torch, go on as plain code."""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType

from portnb.runtime.functions import Functions
from portnb.runtime.torch_use import may_use_torch
from portnb.source import tree

HOT = 64  # iterations or calls before the first look. There is another each time that the count doubles.


@dataclass
class _Count:
    visits: int = 0
    is_plain: bool = False


class HotCode:
    """A region is a loop or a function. What is decided holds until `reset`, since the values may change.

    `is_needed` says whether a region has a statement that must run instrumented, such as one with a fix.
    """

    def __init__(self, functions: Functions, is_needed: Callable[[ast.stmt], bool]):
        self.counting: list[bool] = []  # for each region: call `count`
        self._functions, self._is_needed = functions, is_needed
        self._regions: list[ast.stmt] = []
        self._counts: dict[int, _Count] = {}

    def new_region(self, region: ast.stmt) -> int:
        self._regions.append(region)
        self.counting.append(True)
        return len(self._regions) - 1

    def count(self, number: int) -> bool:
        """Called at each iteration or call. Returns whether the rest of a loop runs plainly."""
        count = self._counts.get(number) or self._counts.setdefault(number, _Count())
        count.visits += 1
        if count.visits % HOT == 0:
            with suppress(Exception):  # such as a container that another thread changes
                self._review(number, count, sys._getframe(1))
        return count.is_plain

    def _review(self, number: int, count: _Count, frame: FrameType) -> None:
        region = self._regions[number]
        if (count.visits // HOT).bit_count() == 1:
            count.is_plain = self.counting[number] = False
            if not (may_use_torch(region, frame, self._functions.definition) or self._is_needed(region)):
                count.is_plain = self.counting[number] = True
        if count.is_plain and isinstance(region, tree.FUNCTIONS):
            self._functions.suspend(frame.f_code)

    def reset(self) -> None:
        while self._counts:
            self.counting[self._counts.popitem()[0]] = True
        self._functions.resume()

    def close(self) -> None:
        self.counting[:] = [False] * len(self.counting)
