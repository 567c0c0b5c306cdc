"""Text from users' files, made fit for a terminal."""

from __future__ import annotations

import contextlib
from typing import TextIO


def say(line: str, stream: TextIO, end: str = "\n") -> None:
    with contextlib.suppress(OSError):  # the terminal has gone, and the work must still be saved
        print(printable(line), end=end, file=stream, flush=True)


def printable(text: str) -> str:
    """The text with its control characters spelled out, other than line breaks and tabs."""
    return "".join(
        char if char.isprintable() or char in "\n\t\u3000\xa0" else ascii(char)[1:-1]
        for char in text.replace("\r\n", "\n")
    )
