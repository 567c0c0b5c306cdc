"""The closing summary as text and as HTML."""

from __future__ import annotations

import math
import textwrap
from itertools import zip_longest

from portnb.views import images
from portnb.views.markup import ROOT_CLASSES, div, escape, prose
from portnb.views.summary import Row, Summary

_HEADS = ("cell", "ran on", "compiles", "against the CPU", "open")
_WIDTH, _NARROWEST = 120, 40  # characters of a line, and of its last column
_BARS = "▁▂▃▄▅▆▇█"


def _columns(row: Row) -> list[str]:
    return [f"In [{row.cell}]", *(value or "-" for value in (row.device, row.compiles, row.agreement))]


def text(summary: Summary) -> str:
    parts = (_grid(summary.rows), _curves(summary.losses), [f"Note: {note}" for note in summary.notes])
    return "\n\n".join("\n".join(lines) for lines in (*parts, [summary.verdict]) if lines)


def _grid(rows: list[Row]) -> list[str]:
    if not rows:
        return []
    table = [(list(_HEADS[:-1]), [_HEADS[-1]]), *((_columns(row), row.items) for row in rows)]
    widths = [max(len(columns[index]) for columns, _ in table) + 2 for index in range(len(_HEADS) - 1)]
    room, lines = max(_WIDTH - sum(widths), _NARROWEST), []
    for columns, items in table:
        start = "".join(map(str.ljust, columns, widths))
        wrapped = [line for item in items for line in textwrap.wrap(item, room, subsequent_indent="  ")]
        pairs = zip_longest([start], wrapped, fillvalue="")
        lines += [(left.ljust(len(start)) + right).rstrip() for left, right in pairs]
    return lines


def _curves(losses: dict[str, list[float]]) -> list[str]:
    """Both on one scale."""
    finite = [loss for curve in losses.values() for loss in curve if math.isfinite(loss)]
    if not finite:
        return []
    low, span, width = min(finite), (max(finite) - min(finite)) or 1, max(map(len, losses))
    stride, lines = math.ceil(max(map(len, losses.values())) / 60), []
    for name, curve in losses.items():
        bars = (_BARS[round((x - low) / span * 7)] if math.isfinite(x) else "?" for x in curve[::stride])
        ends = f"  {curve[0]:.5g} to {curve[-1]:.5g}" if curve else "no step"
        lines.append(f"Loss of {name.ljust(width)}  {''.join(bars)}{ends}")
    return lines


def html(summary: Summary) -> str:
    heads = "".join(f"<th>{head}</th>" for head in _HEADS)
    rows = "".join(
        f"<tr>{''.join(f'<td>{escape(value)}</td>' for value in _columns(row))}"
        f"<td>{'<br>'.join(map(prose, row.items))}</td></tr>"
        for row in summary.rows
    )
    has_curves = any(map(math.isfinite, (loss for curve in summary.losses.values() for loss in curve)))
    parts = (
        div("section", rows and f'<table class="pn-table"><tr>{heads}</tr>{rows}</table>'),
        div("section", images.losses(summary.losses) if has_curves else ""),
        div("section", "".join(div("aside", f"<b>Note:</b> {prose(note)}") for note in summary.notes)),
        div("header", f'<b class="pn-headline">{prose(summary.verdict)}</b>'),
    )
    return (
        f'<div class="{ROOT_CLASSES} pn-card pn-{"good" if summary.ready else "bad"}">{"".join(parts)}</div>'
    )
