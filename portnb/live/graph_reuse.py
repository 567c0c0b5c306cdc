"""Says whether XLA is about to run an earlier graph in the place of this one.

Its key for a compiled graph covers the ops and shapes, and not which operands are the same tensor
(https://github.com/pytorch/xla/issues/8353). So `(a - b) / b` may run as `(a - b) / a`. The graph's text shows that.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any

from portnb.targets import xla

_LOOKS = 8  # at one key from one place, and then at each power of two: a look costs as much as tracing a step
_texts: dict[tuple[str, bytes], int] = {}  # for as long as XLA keeps its graphs


def is_taken_for_another(kind: str, tensors: Iterable[Any], looks: Counter[Any]) -> bool:
    """XLA keeps the graphs of a read and of a sync apart, so each is a `kind` of its own."""
    if not (pending := sorted({x for x in tensors if xla.needs_graph(x)}, key=xla.number_of)):
        return False
    key = kind, xla.graph_key(pending)
    looks[place := (key, _call_path())] += 1
    if looks[place] > _LOOKS and looks[place].bit_count() > 1:
        return False
    text = hash(xla.graph_text(pending))
    return _texts.setdefault(key, text) != text


def _call_path() -> int:
    frame, path = sys._getframe(), 0
    while frame.f_back:
        frame, path = frame.f_back, hash((path, frame.f_lasti))
    return path
