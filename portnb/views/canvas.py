"""A matplotlib Figure to draw on in pixels, saved as SVG whose text is still text."""

from __future__ import annotations

import io
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.patches import Circle, FancyBboxPatch, PathPatch, Polygon
from matplotlib.path import Path
from matplotlib.text import Text
from matplotlib.transforms import Affine2D

from portnb.views.markup import printable

Point = tuple[float, float]

INK, MUTED, LINE, PAPER = "#1f2733", "#5d6878", "#8d98a8", "#f6f8fb"
RED, AMBER, GREEN, BLUE = "#cf222e", "#b35900", "#1a7f37", "#2459d6"
SANS = ["Segoe UI", "Helvetica Neue", "Roboto", "Arial", "sans-serif"]
MONO = ["Menlo", "DejaVu Sans Mono", "Consolas", "monospace"]


@dataclass(frozen=True)
class Picture:
    svg: str
    width: int  # pixels
    description: str  # for those who cannot see it


@contextmanager
def plain_style() -> Iterator[None]:
    """matplotlib's defaults in place of the user's style, until the block ends."""
    settings: dict[Any, Any] = {
        key: matplotlib.rcParamsDefault[key]
        for key in matplotlib.rcParamsDefault
        if "." in key and not key.startswith(("keymap.", "animation.", "date.", "webagg."))
    }
    settings |= {"svg.fonttype": "none", "svg.hashsalt": "portnb"}
    with matplotlib.rc_context(settings):
        yield


def text_width(text: str, size: float) -> float:
    """How wide `text` is in a monospaced font. Most text is narrower in any other."""
    return size * sum(1.0 if unicodedata.east_asian_width(c) in "WF" else 0.605 for c in text)


def shorten(text: str, size: float, width: float) -> str:
    """`text` on one line, with its middle cut out if it is wider than `width`."""
    text = " ".join(text.split())
    shown, kept = text, min(len(text), int(width))
    while kept > 1 and text_width(shown, size) > width:
        kept -= 1
        shown = f"{text[: (kept + 1) // 2]}…{text[len(text) - kept // 2 :]}"
    return shown


class _Label(Text):
    """A line that the browser sets. matplotlib never measures it, so needs no glyphs and parses no maths."""

    def draw(self, renderer: Any) -> None:
        pen = renderer.new_gc()
        pen.set_foreground(self.get_color())
        x, y = self.get_transform().transform(self.get_position())
        y = renderer.height - y  # SVG counts from the top
        renderer.draw_text(pen, x, y, self.get_text(), self.get_fontproperties(), 0, ismath=False, mtext=self)
        pen.restore()


class Canvas:
    """The origin is at the top left, and later shapes cover earlier ones. Use it inside `plain_style`."""

    def __init__(self, width: float, height: float) -> None:
        self.width = round(width)
        self._figure = Figure(figsize=(self.width / 72, height / 72), dpi=72, facecolor=PAPER)
        self._flip = Affine2D().scale(1, -1).translate(0, height)

    def _add(self, artist: Any) -> None:
        artist.set_transform(self._flip)
        artist.set_zorder(1)
        artist.set_clip_on(False)
        self._figure.add_artist(artist)

    def text(
        self,
        at: Point,
        text: str,
        size: float = 11,
        color: str = INK,
        *,
        align: str = "left",
        bold: bool = False,
        mono: bool = False,
    ) -> None:
        """Write `text` with its baseline at `at`."""
        if text:
            font = {"family": MONO if mono else SANS, "size": size, "weight": "bold" if bold else "normal"}
            self._add(_Label(*at, printable(text), color=color, ha=align, fontproperties=font))  # type: ignore[arg-type]

    def box(self, corner: Point, width: float, height: float, radius: float = 6, **look: Any) -> None:
        self._add(FancyBboxPatch(corner, width, height, f"round,pad=0,rounding_size={radius}", **look))

    def dot(self, centre: Point, radius: float, color: str) -> None:
        self._add(Circle(centre, radius, facecolor=color, edgecolor="white", linewidth=1))

    def polygon(self, points: Sequence[Point], color: str) -> None:
        self._add(Polygon(points, facecolor=color, linewidth=0))

    def line(self, points: Sequence[Point], **look: Any) -> None:
        self._add(PathPatch(Path(points), fill=False, **look))

    def curve(self, points: Sequence[Point], **look: Any) -> None:
        """A smooth line that passes through each point going straight down."""
        vertices = [points[0]]
        for (x0, y0), (x1, y1) in zip(points, points[1:], strict=False):
            middle = (y0 + y1) / 2
            vertices += [(x0, middle), (x1, middle), (x1, y1)]
        codes = [Path.MOVETO] + [Path.CURVE4] * (len(vertices) - 1)
        self._add(PathPatch(Path(vertices, codes), fill=False, **look))

    def picture(self, description: str) -> Picture:
        output = io.StringIO()
        FigureCanvasSVG(self._figure).print_svg(
            output, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
        svg = output.getvalue()
        return Picture(svg[svg.index("<svg") :], self.width, description)
