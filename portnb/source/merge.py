"""Carry fixes over to a cell that the user has edited elsewhere."""

from __future__ import annotations

from difflib import SequenceMatcher

from portnb.model import Edit
from portnb.source import layout
from portnb.source.cell import Cell


def _lines(cell: Cell) -> list[str]:
    return [line.rstrip() for line in cell.lines]


def same_lines(old: Cell, new: Cell) -> dict[int, int]:
    """For the index of each line that an edit has left alone, its index afterwards."""
    blocks = SequenceMatcher(None, _lines(old), _lines(new), autojunk=False).get_matching_blocks()
    return {i + n: j + n for i, j, size in blocks for n in range(size)}


def carried(base: Cell, fixed: Cell, onto: Cell) -> list[Edit] | None:
    """The edits of `onto` that do what turned `base` into `fixed`. None if one of their lines has changed too."""
    old, new = _lines(base), _lines(fixed)
    places = same_lines(base, onto) | {-1: -1, len(old): len(onto.lines)}
    edits = []
    for tag, start, end, first, last in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if tag == "equal":
            continue
        # New lines belong between their two neighbours.
        anchors = [places.get(i) for i in (range(start, end) if end > start else (start - 1, start))]
        if anchors[0] is None or anchors != list(range(anchors[0], anchors[0] + len(anchors))):
            return None
        at = anchors[0] + (end == start) + 1 + onto.offset
        text = "".join(line.rstrip("\r\n") + "\n" for line in fixed.lines[first:last])
        ends_open = onto.position(at) == len(onto.text) and not onto.text.endswith("\n")
        edits.append(
            layout.edit(onto, onto.position(at), onto.position(at + end - start), "\n" * ends_open + text)
        )
    return edits if onto.edited(edits).parses else None
