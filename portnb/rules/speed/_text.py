"""The text of code that a fix moves."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping

from portnb.source import layout


def with_variables(statement: ast.stmt, names: Mapping[ast.expr, str]) -> str:
    """A statement as code for `Editor`, with variables in place of some of its expressions."""
    code = layout.dedented(statement)
    lines = code.encode().splitlines(keepends=True)
    twins = zip(ast.walk(statement), ast.walk(ast.parse(code).body[0]), strict=True)
    spans = []
    for node, twin in twins:
        if isinstance(node, ast.expr) and isinstance(twin, ast.expr) and node in names:
            start = sum(map(len, lines[: twin.lineno - 1])) + twin.col_offset
            end = sum(map(len, lines[: (twin.end_lineno or 1) - 1])) + (twin.end_col_offset or 0)
            spans.append((start, end, names[node]))
    text = code.encode()
    for start, end, name in sorted(spans, reverse=True):
        if re.search(rb"(^|[^\w)\]])\($", text[:start]) and text[end:].startswith(b")"):
            start, end = start - 1, end + 1  # brackets that a name does not need
        text = text[:start] + name.encode() + text[end:]
    return text.decode()
