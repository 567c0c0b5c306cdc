"""`--write`: put the ported code into the running cell. Never call it from a button, or the front end
overwrites whichever cell the user runs next.
"""

from __future__ import annotations

import re
from typing import Any

from portnb.model import Report
from portnb.notebook import files, locate
from portnb.notebook.executions import Execution
from portnb.source.header import split_header

_MAGIC_LINE = re.compile(r"^[ \t]*%%port_tpu.*\n", re.MULTILINE)


def is_possible(shell: Any) -> bool:
    return not type(shell).__module__.startswith("google.colab")


def write(shell: Any, entry: Execution, body: str, report: Report) -> list[str]:
    """`entry` is the running cell, of which `body` was ported. Returns sentences on what is left undone."""
    raw = entry.raw
    header, left = split_header(raw), []
    if report.source.strip() != body.strip():
        if (header.body if header else raw).split() != body.split():
            left.append("`--write` wrote nothing, because the ported code is only a part of this cell.")
        elif not is_possible(shell):
            left.append("Colab does not let `--write` change a cell. Copy the ported code instead.")
        elif _was_edited(entry):
            left.append("`--write` wrote nothing, because you have edited the cell since it started.")
        else:
            shell.set_next_input(_with_magic(raw, report.source).rstrip(), replace=True)
    if names := ", ".join([*(f"In [{count}]" for count, _ in report.earlier), *dict(report.files)]):
        left.append(f"`--write` cannot reach {names}. Copy the code from here, or use `%port_tpu export`.")
    return left


def _was_edited(entry: Execution) -> bool:
    """As far as the saved notebook shows."""
    try:
        document = locate.current()
    except files.FileError:
        return False
    own = (cell for cell in files.code_cells(document.book) if locate.cell_id(cell) == (entry.cell_id or ""))
    return document.saved_at > entry.started and any(
        files.source(c).strip() != entry.raw.strip() for c in own
    )


def _with_magic(raw: str, source: str) -> str:
    """The source, with the cell's `%%port_tpu` line where it stood."""
    line = _MAGIC_LINE.search(raw) if split_header(raw) else None
    if line is None:
        return source
    above = raw[: line.start()]
    return above + line[0] + source[len(above) :] if source.startswith(above) else line[0] + source
