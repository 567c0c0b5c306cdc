"""Finding the `%%port_tpu` line of a cell."""

from __future__ import annotations

import re
from dataclasses import dataclass

# Comments may stand above the magic, as Colab's `#@title` does, and so may `%%time` and its kind.
_HEADER = re.compile(
    r"((?:[ \t]*(?:#.*|%%(?:time|capture|prun)\b.*)?\r?\n)*+)[ \t]*%%port_tpu(?![\w-])(.*?)(?:\r?\n|\Z)"
)


@dataclass(frozen=True)
class Header:
    options: str
    body: str  # the cell without that line
    offset: int = 1


def body_of(cell: str) -> str:
    header = split_header(cell)
    return header.body if header else cell


def split_header(cell: str) -> Header | None:
    match = _HEADER.match(cell)
    if match is None:
        return None
    above = match[1]
    if above.strip():
        return Header(match[2].strip(), above + cell[match.end() :])
    return Header(match[2].strip(), cell[match.end() :], above.count("\n") + 1)
