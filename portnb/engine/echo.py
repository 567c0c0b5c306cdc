"""Keeps a replay from printing again what the failed attempt has printed."""

from __future__ import annotations

import sys
from typing import Any

_MOST = 100_000  # characters remembered


class Echo:
    """Listens to standard output from a checkpoint on."""

    def __init__(self) -> None:
        self._stream: Any = sys.stdout
        self._had_own = "write" in getattr(self._stream, "__dict__", ())
        self._write = self._stream.write
        self._printed = ""
        self._lines_to_skip = 0
        self._open = True
        self.complete = hasattr(self._stream, "__dict__")
        if self.complete:
            self._stream.write = self._heard  # type: ignore[method-assign]

    def _heard(self, text: str) -> Any:
        if not self._open or not isinstance(text, str):
            return self._write(text)
        rest = text
        while self._lines_to_skip and rest:  # by lines, since a time or a loss in them may differ
            _, ending, rest = rest.partition("\n")
            self._lines_to_skip -= len(ending)
        self.complete = self.complete and len(self._printed) < _MOST
        if rest:
            self._printed += rest if self.complete else ""
            self._write(rest)
        return len(text)

    def rewind(self) -> None:
        self._lines_to_skip = self._printed.count("\n")

    def close(self) -> None:
        self._open = False
        if getattr(self._stream, "write", None) == self._heard:
            if self._had_own:
                self._stream.write = self._write
            else:
                del self._stream.write
