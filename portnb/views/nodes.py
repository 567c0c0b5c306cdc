"""How one node of a graph looks, and the legend that explains it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from portnb.model import Node
from portnb.views.canvas import AMBER, BLUE, GREEN, INK, LINE, MUTED, RED, Canvas, Point, shorten, text_width

_OP_SIZE, _DETAIL_SIZE = 11.5, 10
_PADDING, _NARROWEST, _WIDEST_TEXT = 11, 84, 240
_LINE_HEIGHT = 13
DOTTED = (0, (1.2, 2.4))


@dataclass(frozen=True)
class _Look:
    fill: str
    edge: str
    weight: float = 1
    dashes: Any = "solid"
    sign: str = ""


# A sign and an outline tell the marks apart without colour.
_LOOKS = {
    "failing": _Look("#ffebe9", RED, 2.4, sign="!"),
    "removed": _Look("#fff4e0", AMBER, 1.3, (0, (3.5, 2)), sign="−"),
    "added": _Look("#e2f8e8", GREEN, 1.3, sign="+"),
    "op": _Look("#ffffff", "#b9c2ce"),
    "input": _Look("#eef1f5", "#d3d9e1"),
    "boundary": _Look("#e8eefc", "#7d93c9"),
}


def _labels(node: Node) -> tuple[str, str, str, str]:
    """The op, shape, device and source line as they are written. Only a marked node names its line."""
    return (
        shorten(node.op, _OP_SIZE, _WIDEST_TEXT),
        shorten(node.shape, _DETAIL_SIZE, _WIDEST_TEXT - 80),
        shorten(node.device, _DETAIL_SIZE, 80),
        shorten(node.where, _DETAIL_SIZE, _WIDEST_TEXT - 30) if node.mark else "",
    )


def size(node: Node) -> Point:
    op, shape, device, where = _labels(node)
    details = [line for line in (f"{shape} {device}".strip(), where) if line]
    widest = max([text_width(op, _OP_SIZE), *(text_width(line, _DETAIL_SIZE) for line in details)])
    return max(widest + 2 * _PADDING, _NARROWEST), 24 + _LINE_HEIGHT * len(details)


def draw(canvas: Canvas, node: Node, centre: Point) -> None:
    op, shape, device, where = _labels(node)
    width, height = size(node)
    x, top = centre[0], centre[1] - height / 2
    _outline(canvas, (x - width / 2, top), (width, height), node.mark or node.kind, node.kind)
    y = top + 16
    canvas.text((x, y), op, _OP_SIZE, INK, align="center", bold=bool(node.mark), mono=True)
    if shape or device:
        y += _LINE_HEIGHT
        half = text_width(f"{shape} {device}".strip(), _DETAIL_SIZE) / 2
        on_xla = device.startswith("xla")
        canvas.text((x - half, y), shape, _DETAIL_SIZE, MUTED, mono=True)
        color = BLUE if on_xla else INK
        canvas.text((x + half, y), device, _DETAIL_SIZE, color, align="right", bold=on_xla, mono=True)
    canvas.text((x, y + _LINE_HEIGHT), where, _DETAIL_SIZE, MUTED, align="center")


def _outline(canvas: Canvas, corner: Point, extent: Point, name: str, kind: str) -> None:
    look = _LOOKS[name]
    (x, y), (width, height) = corner, extent
    radius = {"op": min(6, height / 4), "input": min(14, height / 2), "boundary": 0}[kind]
    canvas.box(corner, width, height, radius, fc=look.fill, ec=look.edge, lw=look.weight, ls=look.dashes)
    if kind == "boundary":
        canvas.box((x, y + height - 2.5), width, 3.5, 0, fc=look.edge, lw=0)
    if look.sign:
        canvas.dot((x + 1, y + 1), 7, look.edge)
        canvas.text((x + 1, y + 4.9), look.sign, 11.5, "white", align="center", bold=True)


def legend(canvas: Canvas, at: Point, kinds: Collection[str], through_hidden: bool) -> None:
    """One row from `at`: the three marks, and whichever other signs the figure uses."""
    x, y = at
    entries = [(mark, "op", mark) for mark in ("failing", "removed", "added")]
    entries += [(k, k, label) for k, label in (("input", "input"), ("boundary", "step ends")) if k in kinds]
    for name, kind, label in entries:
        _outline(canvas, (x, y - 11), (26, 14), name, kind)
        canvas.text((x + 32, y), label, 11, MUTED)
        x += 54 + text_width(label, 9.5)
    if through_hidden:
        canvas.line([(x, y - 4), (x + 26, y - 4)], ec=LINE, lw=1.3, ls=DOTTED)
        canvas.text((x + 32, y), "hidden ops", 11, MUTED)
