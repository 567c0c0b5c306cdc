"""Figures as self-contained <img> tags. matplotlib is imported only when one is drawn."""

from __future__ import annotations

import weakref
from base64 import b64encode
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from portnb.model import Comparison, Step
from portnb.views.markup import div, escape

if TYPE_CHECKING:
    from portnb.views.canvas import Picture

_SMALLEST_SCALE = 0.72  # below this a figure scrolls sideways, to stay legible

# By identity, because hashing a Comparison would visit each of its nodes. An entry goes with its Comparison.
_drawn: dict[int, str] = {}


def comparison(graphs: Comparison) -> str:
    """The before/after figure, drawn once for each Comparison."""

    def draw() -> Picture:
        from portnb.views import figure

        return figure.draw(graphs)

    if id(graphs) not in _drawn:
        _drawn[id(graphs)] = _embed(draw)
        weakref.finalize(graphs, _drawn.pop, id(graphs), None)
    return _drawn[id(graphs)]


def steps(measured: Sequence[Step]) -> str:
    """The plot of time for each step."""

    def draw() -> Picture:
        from portnb.views import timeline

        return timeline.draw(measured)

    return _embed(draw)


def losses(curves_by_run: dict[str, list[float]]) -> str:
    """The plot of two runs' losses."""

    def draw() -> Picture:
        from portnb.views import curves

        return curves.draw(curves_by_run)

    return _embed(draw)


def _embed(draw: Callable[[], Picture]) -> str:
    try:
        picture = draw()
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in the layout library, which is Rust, is not an Exception
        return div("muted", escape(f"The figure could not be drawn ({type(error).__name__}: {error})."))
    data = b64encode(picture.svg.encode()).decode()
    return div(
        "figure",
        f'<img src="data:image/svg+xml;base64,{data}" alt="{escape(picture.description)}" '
        f'width="{picture.width}" style="max-width:100%;min-width:{picture.width * _SMALLEST_SCALE:.0f}px">',
    )
