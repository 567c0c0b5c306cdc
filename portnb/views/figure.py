"""Draw a Comparison: what ran before a fix, beside what ran after it."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass

from portnb.model import Comparison, Graph
from portnb.views import nodes
from portnb.views.canvas import (
    BLUE,
    GREEN,
    INK,
    LINE,
    MUTED,
    RED,
    Canvas,
    Picture,
    Point,
    plain_style,
    shorten,
    text_width,
)
from portnb.views.crop import Crop, crop_all
from portnb.views.layout import Layout, arrange
from portnb.views.wording import count

_WIDTH, _TALLEST = 940, 400  # pixels that the graphs should fit in
_STRETCH = 1.35  # how far past that the change itself may go
_NARROWEST = 300
_MARGIN, _PADDING = 10, 16
_HEADING, _LEGEND = 62, 34
_NOTE_SIZE, _NOTE_LINE, _MOST_NOTE_LINES = 11, 15, 8


@dataclass(frozen=True)
class _Column:
    """One graph, or the place of a missing one."""

    side: str
    note: str
    graph: Graph | None = None
    crop: Crop | None = None
    layout: Layout | None = None

    @property
    def width(self) -> float:
        title = min(text_width(self.graph.title, 10.5) + 100, _WIDTH / 3) if self.graph else 0
        return max(_NARROWEST, title, self.layout.width + 2 * _PADDING if self.layout else 0)

    @property
    def hidden(self) -> str:
        if not self.crop or not self.crop.hidden:
            return ""
        marks = ", ".join(f"{number:,} {mark}" for mark, number in sorted(self.crop.hidden.items()) if mark)
        return f"{count(self.crop.hidden.total(), 'node')} hidden" + (f" ({marks})" if marks else "")

    @property
    def remarks(self) -> list[str]:
        """The lines below the graph, or in its place."""
        note = self.note.replace("`", "") or ("" if self.crop else "There is no graph for this side.")
        lines = _wrap(note, self.width - 2 * _PADDING)
        return _wrap(self.hidden, self.width - 2 * _PADDING) + lines

    @property
    def height(self) -> float:
        return _HEADING + (self.layout.height if self.layout else 20) + 26 + _NOTE_LINE * len(self.remarks)


def draw(comparison: Comparison) -> Picture:
    """The figure, cropped to the change. The user's matplotlib settings are neither used nor changed."""
    columns = _columns(comparison)
    height = max(column.height for column in columns)
    width = sum(column.width + _MARGIN for column in columns) + _MARGIN
    crops = [column.crop for column in columns if column.crop]
    with plain_style():
        canvas = Canvas(width, _MARGIN + height + _LEGEND)
        left: float = _MARGIN
        for column in columns:
            _draw_column(canvas, column, left, height)
            left += column.width + _MARGIN
        nodes.legend(
            canvas,
            (_MARGIN + _PADDING, _MARGIN + height + 23),
            {node.kind for crop in crops for node in crop.nodes},
            any(crop.hidden for crop in crops),
        )
        return canvas.picture(" ".join(map(_describe, columns)))


def _columns(comparison: Comparison) -> list[_Column]:
    sides = [
        ("Before", [graph for graph in comparison.before if graph.nodes], comparison.before_note),
        ("After", [graph for graph in comparison.after if graph.nodes], comparison.after_note),
    ]
    graphs = [graph for _, own, _ in sides for graph in own]
    empty = sum(not own for _, own, _ in sides)
    room = (_WIDTH - empty * _NARROWEST) / max(len(graphs), 1) - 2 * _PADDING

    def fits(part: Crop, only_change: bool) -> bool:
        layout, stretch = _arrange(part), _STRETCH if only_change else 1
        return layout.width <= room * stretch and layout.height <= _TALLEST * stretch

    parts = iter(crop_all(graphs, fits))
    columns = []
    for side, own, note in sides:
        for number, graph in enumerate(own):
            part = next(parts)
            columns.append(_Column(side, "" if number else note, graph, part, _arrange(part)))
        if not own:
            columns.append(_Column(side, note))
    return columns


def _arrange(part: Crop) -> Layout:
    return arrange([nodes.size(node) for node in part.nodes], part.edges)


def _draw_column(canvas: Canvas, column: _Column, left: float, height: float) -> None:
    canvas.box((left, _MARGIN), column.width, height, 8, fc="white", ec="#dde2e9", lw=1)
    x, y, room = left + _PADDING, _MARGIN + 23, column.width - 2 * _PADDING
    canvas.text((x, y), column.side.upper(), 11.5, RED if column.side == "Before" else GREEN, bold=True)
    if column.graph:
        canvas.text((x, y + 17), shorten(column.graph.title.replace("`", ""), 10.2, room), 12, INK)
        if column.graph.derived:
            canvas.box((x + room - 104, y - 13), 104, 18, 9, fc="#e8eefc", lw=0)
            canvas.text((x + room - 52, y), "derived, not run", 11, BLUE, align="center", bold=True)
    remarks = column.remarks
    if column.crop and column.layout:
        corner = (left + (column.width - column.layout.width) / 2, _MARGIN + _HEADING)
        _draw_graph(canvas, column.crop, column.layout, corner)
        first = _MARGIN + height + 3 - _NOTE_LINE * len(remarks)
    else:
        first = _MARGIN + 20 + (height - _NOTE_LINE * len(remarks)) / 2
    for number, line in enumerate(remarks):
        canvas.text(
            (left + column.width / 2, first + _NOTE_LINE * number), line, _NOTE_SIZE, MUTED, align="center"
        )


def _draw_graph(canvas: Canvas, crop: Crop, layout: Layout, corner: Point) -> None:
    def moved(point: Point) -> Point:
        return corner[0] + point[0], corner[1] + point[1]

    def port(index: int, towards: float, side: int) -> Point:
        """On a node's top (-1) or bottom (1), shifted to where the edge goes so that arrows stay apart."""
        (x, y), (width, height) = layout.centres[index], nodes.size(crop.nodes[index])
        return moved((x + max(-width / 3, min(width / 3, (towards - x) * 0.4)), y + side * height / 2))

    for edge in crop.edges:
        if edge.kind == "order":
            continue
        route = [layout.centres[edge.source], *layout.bends[edge], layout.centres[edge.target]]
        x, y = port(edge.target, route[-2][0], -1)
        points = [port(edge.source, route[1][0], 1), *map(moved, route[1:-1]), (x, y - 5.5)]
        canvas.curve(points, ec=LINE, lw=1.2, ls="solid" if edge.kind == "direct" else nodes.DOTTED)
        if edge.kind == "through hidden":
            canvas.text((x + 8, y - 8), "• • •", 9, MUTED)
        canvas.polygon([(x - 3.2, y - 6.5), (x + 3.2, y - 6.5), (x, y - 0.5)], LINE)
    for side, cut in ((-1, crop.cut_above), (1, crop.cut_below)):
        for index in cut:
            x, y = port(index, layout.centres[index][0], side)
            canvas.line([(x, y), (x, y + side * 11)], ec=LINE, lw=1.2, ls=nodes.DOTTED)
    for node, centre in zip(crop.nodes, layout.centres, strict=True):
        nodes.draw(canvas, node, moved(centre))


def _wrap(text: str, width: float) -> list[str]:
    if not text:
        return []
    letter = text_width(text, _NOTE_SIZE) / len(text) * (0.86 if text.isascii() else 1)
    return textwrap.wrap(text, int(width / letter), max_lines=_MOST_NOTE_LINES, placeholder=" …")


def _describe(column: _Column) -> str:
    if not column.graph or not column.crop:
        return f"{column.side}: {' '.join(column.remarks)}"
    title = column.graph.title + (" (derived, not run)" if column.graph.derived else "")
    marks = dict.fromkeys(f"{node.op} {node.mark}" for node in column.crop.nodes if node.mark)
    return f"{column.side}: {', '.join(part for part in (title, *marks, column.hidden) if part)}."
