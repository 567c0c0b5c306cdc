"""Plot the time of each step, with the steps that compiled marked."""

from __future__ import annotations

import math
from collections.abc import Sequence

from portnb.model import Step
from portnb.views.canvas import AMBER, BLUE, GREEN, MUTED, Canvas, Picture, plain_style
from portnb.views.wording import count, duration

_WIDTH, _HEIGHT = 630, 168
_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 614, 38, 142
_MOST_BARS = 70
_SHORTEST = 1e-6  # seconds; the scale is logarithmic


def draw(steps: Sequence[Step]) -> Picture:
    """A bar for each step. In a long run, a bar stands for several and shows the slowest."""
    stride = math.ceil(len(steps) / _MOST_BARS)
    groups = [steps[start : start + stride] for start in range(0, len(steps), stride)]
    powers = [math.log10(max(_SHORTEST, *(step.seconds for step in group))) for group in groups]
    low, high = math.floor(min(powers) - 0.15), math.ceil(max(powers))
    pitch = (_RIGHT - _LEFT) / len(groups)
    width = min(pitch * 0.72, 22)

    def level(power: float) -> float:
        return _BOTTOM - (power - low) / (high - low) * (_BOTTOM - _TOP)

    with plain_style():
        canvas = Canvas(_WIDTH, _HEIGHT)
        for decade in range(low, high + 1):
            canvas.line([(_LEFT, level(decade)), (_RIGHT, level(decade))], ec="#dde2e9", lw=1)
            canvas.text((_LEFT - 8, level(decade) + 3.5), duration(10.0**decade), 10.5, MUTED, align="right")
        for number, (group, power) in enumerate(zip(groups, powers, strict=True)):
            x, y = _LEFT + pitch * (number + 0.5), level(power)
            compiled = any(step.compiles for step in group)
            canvas.box((x - width / 2, y), width, _BOTTOM - y, 0, fc="#eda23b" if compiled else BLUE, lw=0)
            if compiled:
                _compile_mark(canvas, x, y - 3)
            if number % math.ceil(len(groups) / 10) == 0:
                canvas.text((x, _BOTTOM + 15), str(group[0].index), 10.5, MUTED, align="center")
        canvas.text((_LEFT - 8, _BOTTOM + 15), "step", 10.5, MUTED, align="right")
        fixed = next((i for i, step in enumerate(steps) if step.after_fix), None)
        if fixed:
            _fix_mark(canvas, _LEFT + pitch * fixed / stride)
        what = "Log scale" if stride == 1 else f"Log scale; a bar is the slowest of {stride:,} steps"
        canvas.text((_LEFT, 18), what, 11, MUTED)
        _compile_mark(canvas, _RIGHT - 56, 18)
        canvas.text((_RIGHT - 48, 18), "compiled", 11, MUTED)
        compiles = count(sum(step.compiles for step in steps), "compile")
        return canvas.picture(f"Time for each of {count(len(steps), 'step')}, with {compiles} marked.")


def _compile_mark(canvas: Canvas, x: float, y: float) -> None:
    canvas.polygon([(x - 3.5, y - 7), (x + 3.5, y - 7), (x, y)], AMBER)


def _fix_mark(canvas: Canvas, x: float) -> None:
    canvas.line([(x, _TOP - 12), (x, _BOTTOM + 4)], ec=GREEN, lw=1.4, ls=(0, (3, 2)))
    offset, align = (6, "left") if x < _RIGHT - 80 else (-6, "right")
    canvas.text((x + offset, _TOP - 4), "fix applied", 11, GREEN, align=align, bold=True)
