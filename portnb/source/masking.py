"""Make a cell with IPython lines parse as Python, without moving any other character."""

from __future__ import annotations

import re

# Cell magics whose body is Python that runs in the user's namespace.
PYTHON_CELL_MAGICS = ("time", "capture", "prun")

_ESCAPED = re.compile(r"[ \t]*(?:[!%?]|[\w.,()\[\] ]+?=\s*[!%]\s*[\w./~$'\"{]|[\w.*]+\?\??\s*$)")
_TOKEN = re.compile(r"""\\.|#|'''|\"\"\"|['"()\[\]{}]""", re.DOTALL)
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")


def split_lines(text: str) -> list[str]:
    """Lines with their endings, broken only where Python breaks them (`str.splitlines` breaks at more)."""
    return _LINE.findall(text)


def mask(text: str) -> tuple[str, dict[int, str]]:
    """The text with a placeholder over each IPython statement, and those statements by line index.

    A leading `%%time` or the like becomes a comment. Raises SyntaxError under any other cell magic.
    """
    lines = split_lines(text)
    escaped: dict[int, str] = {}
    depth, quote, continued, started = 0, "", False, False
    inside: int | None = None  # the IPython statement that a backslash continues
    for index, line in enumerate(lines):
        body = line.rstrip("\r\n")
        ending = line[len(body) :]
        if inside is not None:
            escaped[inside] += "\n" + body
            lines[index] = " " * len(body) + ending
        elif not started and body.lstrip().startswith("%%"):
            if (body.lstrip()[2:].split() or [""])[0] not in PYTHON_CELL_MAGICS:
                raise SyntaxError("the body of this cell magic is not Python")
            lines[index] = "#" * len(body) + ending
            continue
        elif not (depth or quote or continued) and _ESCAPED.match(body):
            inside = index
            escaped[index] = body.lstrip()
            indent = body[: len(body) - len(body.lstrip())]
            lines[index] = (indent + "0").ljust(len(body)) + ending
        else:
            depth, quote, continued = _scan(body, depth, quote)
        started = started or bool(body.strip())
        if not body.endswith("\\"):
            inside = None
    return "".join(lines), escaped


def _scan(line: str, depth: int, quote: str) -> tuple[int, str, bool]:
    """The bracket depth and open quote after a line of Python, and whether a backslash continues it."""
    position = 0
    while match := _TOKEN.search(line, position):
        token, position = match.group(), match.end()
        if quote:
            if token.startswith(quote):
                quote, position = "", match.start() + len(quote)
        elif token == "#":
            return depth, "", False
        elif token[0] in "'\"":
            quote = token
        elif token in "([{":
            depth += 1
        elif token in ")]}":
            depth = max(depth - 1, 0)
    continued = line.endswith("\\")
    return depth, quote if len(quote) == 3 or continued else "", continued
