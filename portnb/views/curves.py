"""Plot the loss of each step in two runs."""

from __future__ import annotations

import math

from portnb.views.canvas import AMBER, BLUE, MUTED, Canvas, Picture, plain_style

_WIDTH, _HEIGHT = 630, 168
_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 614, 38, 142
_LOOKS = (
    {"ec": BLUE, "lw": 4, "alpha": 0.45},
    {"ec": AMBER, "lw": 1.5},
)  # so that one shows through the other


def draw(losses: dict[str, list[float]]) -> Picture:
    finite = [loss for curve in losses.values() for loss in curve if math.isfinite(loss)]
    low, high, steps = min(finite), max(finite), max(map(len, losses.values()))

    def point(step: int, loss: float) -> tuple[float, float]:
        x = _LEFT + (_RIGHT - _LEFT) * step / max(steps - 1, 1)
        return x, _BOTTOM - (loss - low) / (high - low or 1) * (_BOTTOM - _TOP)

    with plain_style():
        canvas = Canvas(_WIDTH, _HEIGHT)
        for loss in (low, high):
            y = point(0, loss)[1]
            canvas.line([(_LEFT, y), (_RIGHT, y)], ec="#dde2e9", lw=1)
            canvas.text((_LEFT - 8, y + 3.5), f"{loss:.3g}", 10.5, MUTED, align="right")
        for step in range(0, steps, math.ceil(steps / 10)):
            canvas.text((point(step, low)[0], _BOTTOM + 15), str(step + 1), 10.5, MUTED, align="center")
        canvas.text((_LEFT, 18), "Loss in each step", 11, MUTED)
        for (name, curve), look, x in zip(losses.items(), _LOOKS, (350, 520), strict=True):
            if points := [point(step, loss) for step, loss in enumerate(curve) if math.isfinite(loss)]:
                canvas.line(points, **look)
                canvas.dot(points[-1], 3, str(look["ec"]))
            canvas.line([(x, 14), (x + 22, 14)], **look)
            canvas.text((x + 28, 18), name, 11, MUTED)
        return canvas.picture(f"The loss of {' and of '.join(losses)} in each step.")
