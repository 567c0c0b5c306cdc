"""Reads a paste whatever a terminal, a browser or a chat has done to it.

Lines may be broken anywhere, even inside a word, so text and patterns are compared without their white space.
"""

from __future__ import annotations

import html
import re
import unicodedata
from functools import cache

_ESCAPE = r"(?:\x1b|\\x1b|\\u001b|\\033|\^\[|[\u241b\ufffd\u2190])"
_ANSI = re.compile(rf"{_ESCAPE}\[[0-9;?]{{0,30}}[A-Za-z]|\[[0-9][0-9;]{{0,30}}m")
_INVISIBLE = re.compile(r"[\x00-\x08\x0e-\x1f\x7f\u200b-\u200f\ufeff\ud800-\udfff]")
# What quoting, rich's boxes, pytest and torchrun put at the edges of each line.
_MARGINS = re.compile(r"^(?:> |>$|\u2502 ?|E {3}|\[rank\d+\]:)+|\u2502$", re.MULTILINE)
_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_TOKEN = re.compile(r"(\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\(\?.|.)([*+?]|\{\d*,?\d*\})?(\??)", re.DOTALL)
_ERROR_TYPE = re.compile(r"(^|\|)\^?\w+Error: (?=[^|]{12})")
_LONGEST_GAP = 1500  # characters for a pattern's `.*`; unbounded ones take minutes on a repetitive log
_LONGEST_RUN = 120  # for its other repeats
_QUOTED = 240  # characters of the message to show


def cleaned(paste: str) -> str:
    """A paste without colour codes, margins, escapes and full-width punctuation."""
    text = _ANSI.sub("", paste).replace("\\n", "\n").replace("\\'", "'").replace('\\"', '"')
    text = re.sub(r"&(?:lt|gt|amp|quot|#39|#x27);", lambda entity: html.unescape(entity[0]), text)
    text = unicodedata.normalize("NFKC", text).translate(_QUOTES)
    return _MARGINS.sub("", "\n".join(_INVISIBLE.sub("", text).splitlines()))


@cache
def loosened(pattern: str) -> re.Pattern[str]:
    """A rule's pattern, for text that has no white space and may lack the error's type."""

    def loosen(token: re.Match[str]) -> str:
        atom, repeat, lazy = token[1], token[2] or "", token[3]
        if atom in (" ", r"\ ", "\n", r"\n", r"\s", r"\b", "^", "$"):
            return ""
        if repeat in ("*", "+"):
            repeat = f"{{{int(repeat == '+')},{_LONGEST_GAP if atom == '.' else _LONGEST_RUN}}}"
            lazy = "?" if atom == "." else lazy
        return atom + repeat + lazy

    return re.compile(_TOKEN.sub(loosen, _ERROR_TYPE.sub(r"\1", pattern)))


class Paste:
    def __init__(self, paste: str):
        self.text = cleaned(paste)
        self._offsets = [index for index, character in enumerate(self.text) if not character.isspace()]
        self._dense = "".join(self.text[index] for index in self._offsets)

    def __bool__(self) -> bool:
        return bool(self._dense)

    def find(self, pattern: str) -> tuple[int, int] | None:
        """The span of the lines of `text` in which a pattern last matches, as a traceback's message does."""
        matches = [match for match in loosened(pattern).finditer(self._dense) if match[0]]
        if not matches:
            return None
        found = matches[-1]
        start, end = self._offsets[found.start()], self._offsets[found.end() - 1]
        line_end = self.text.find("\n", end)
        return (
            max(self.text.rfind("\n", 0, start) + 1, start - _QUOTED // 3),
            min(len(self.text) if line_end < 0 else line_end, end + _QUOTED),
        )

    def quote(self, start: int, end: int) -> str:
        words = " ".join(self.text[start:end].split())
        return words if len(words) <= _QUOTED else words[: _QUOTED - 1] + "…"
