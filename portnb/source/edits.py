"""Span edits as data: carrying them to a later version, applying them, and showing them as a diff."""

from __future__ import annotations

import ast
import difflib
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace

from portnb.model import Edit
from portnb.source import tree
from portnb.source.cell import Cell

_MARGIN = 3  # lines
_LONG = 300  # lines, past which a diff does not align on common ones such as blank lines


class Conflict(Exception):
    """The text that an edit was made for has changed, or the edited cell would not parse."""


def _carry(start: int, end: int, edits: Sequence[Edit]) -> tuple[int, int] | None:
    """Where a span stands after `edits`, or None if one of them reaches across either of its ends."""
    new_start, new_end = start, end
    for edit in edits:
        growth = len(edit.text) - (edit.end - edit.start)
        if edit.end <= start:
            new_start, new_end = new_start + growth, new_end + growth
        elif edit.start >= end:
            break
        elif start <= edit.start and edit.end <= end:
            new_end += growth
        else:
            return None
    return new_start, new_end


def rebase(edit: Edit, cell: Cell) -> Edit:
    """The same edit for a later version of its cell."""
    chain = cell.since(edit.version)
    if chain is None:
        raise Conflict("the cell has changed")
    start, end = edit.start, edit.end
    for version in chain:
        # Two insertions at one place have no order that is right for all, so the second is found afresh.
        if any(e.start < end and start < e.end or e.start == e.end == start == end for e in version.edits):
            raise Conflict("another fix changed the same code")
        moved = _carry(start, end, version.edits)
        assert moved is not None
        start, end = moved
    return replace(edit, version=cell.version, start=start, end=end)


def carry_position(position: int, version: int, cell: Cell) -> int:
    """Where a position of an earlier version stands in this one. Inside replaced text, at its start."""
    for later in cell.since(version) or ():
        position = min([position, *(e.start for e in later.edits if e.start < position < e.end)])
        position += sum(len(e.text) - (e.end - e.start) for e in later.edits if e.end <= position)
    return position


def _ordered(cell: Cell, edits: Iterable[Edit]) -> list[Edit]:
    return sorted(dict.fromkeys(rebase(edit, cell) for edit in edits), key=lambda e: (e.start, e.end))


def apply(cell: Cell, edits: Iterable[Edit]) -> Cell:
    """The version that `edits` make of a cell. It is certain to parse."""
    ordered = _ordered(cell, edits)
    if any(first.end > second.start for first, second in zip(ordered, ordered[1:], strict=False)):
        raise Conflict("its edits overlap")
    edited = cell.edited(ordered)
    if not edited.parses:
        raise Conflict("the edited code would not parse")
    return edited


def excerpt(cell: Cell, edits: Iterable[Edit]) -> tuple[Cell, Cell]:
    """Only the lines around some edits, before and after them: enough for a diff."""
    ordered = _ordered(cell, edits)
    first = max(cell.line_at(ordered[0].start) - _MARGIN, cell.offset + 1)
    start, end = cell.position(first), cell.position(cell.line_at(ordered[-1].end) + _MARGIN)
    part = Cell(cell.text[start:end], cell.count, offset=first - 1, path=cell.path)
    return part, part.edited([replace(e, start=e.start - start, end=e.end - start) for e in ordered])


def follow(node: ast.AST, cell: Cell) -> ast.AST | None:
    """The node of a later version that this one became, if it is still there."""
    old = tree.cell_of(node)
    chain = cell.since(old.version)
    if not chain:
        return node if chain is not None else None
    place: tuple[int, int] | None = tree.span(node)
    for version in chain:
        place = place and _carry(*place, version.edits)
    if place is None:
        return None
    start, end = place
    lines = dict.fromkeys([cell.line_at(start), cell.line_at(end)])
    alike = [n for line in lines for n in tree.on_line(cell, line) if type(n) is type(node)]
    # Text inserted at a statement's edge becomes part of it, so one matching end is enough.
    alike = [n for n in alike if tree.span(n)[0] == start or tree.span(n)[1] == end]
    return min(alike, key=lambda n: abs(tree.span(n)[0] - start) + abs(tree.span(n)[1] - end), default=None)


def label(cell: Cell) -> str:
    return cell.path or (f"In [{cell.count}]" if cell.count is not None else "cell")


def diff(before: Cell, after: Cell, context: int = 1) -> str:
    """A unified diff, with lines numbered as the editor numbers them."""
    old, new = ([line.rstrip("\r\n") for line in cell.lines] for cell in (before, after))
    # Matching is slow, so it is spared the lines at either end that are the same.
    head = max(len(os.path.commonprefix([old, new])) - _MARGIN - context, 0)
    tail = max(len(os.path.commonprefix([old[head:][::-1], new[head:][::-1]])) - _MARGIN - context, 0)
    old, new = old[head : len(old) - tail], new[head : len(new) - tail]
    lines = []
    for group in difflib.SequenceMatcher(None, old, new, len(new) > _LONG).get_grouped_opcodes(context):
        (_, i, _, j, _), (_, _, i_end, _, j_end) = group[0], group[-1]
        first, second = head + i + 1 + before.offset, head + j + 1 + after.offset
        lines.append(f"@@ -{first},{i_end - i} +{second},{j_end - j} @@")
        for tag, i, i_end, j, j_end in group:
            lines += [(" " if tag == "equal" else "-") + line for line in old[i:i_end]]
            lines += [] if tag == "equal" else ["+" + line for line in new[j:j_end]]
    return "\n".join([f"--- {label(before)}", f"+++ {label(after)}", *lines, ""]) if lines else ""
