"""Carry fixes over to a cell that the user has edited elsewhere."""

from __future__ import annotations

from difflib import SequenceMatcher

from portnb.model import Edit
from portnb.source import layout
from portnb.source.cell import Cell


def carried(base: Cell, fixed: Cell, onto: Cell) -> list[Edit] | None:
    """The edits of `onto` that do what turned `base` into `fixed`. None if one of their lines has changed too."""
    old, new, theirs = ([line.rstrip() for line in cell.lines] for cell in (base, fixed, onto))
    blocks = SequenceMatcher(None, old, theirs, autojunk=False).get_matching_blocks()
    places = {i + n: j + n for i, j, size in blocks for n in range(size)} | {-1: -1, len(old): len(theirs)}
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
