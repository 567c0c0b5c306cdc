"""Pairs the cells of a port with those of its original, which it may have split, joined or added to."""

from __future__ import annotations

import re
from collections.abc import Sequence

_LEAST = 0.3  # of their words, for two cells to be versions of each other


def same_ends(ported: Sequence[str], original: Sequence[str]) -> dict[int, int]:
    """By the port's cell, the original's after which both notebooks have done the same work."""
    pairs = _pairs(ported, original)
    ends = {ours: theirs for ours, theirs in pairs if (ours + 1, theirs + 1) in pairs}
    return ends | ({len(ported) - 1: len(original) - 1} if ported and original else {})


def _pairs(ported: Sequence[str], original: Sequence[str]) -> set[tuple[int, int]]:
    """The pairing in order that has the most likeness in all."""
    ours, theirs = ([set(re.findall(r"\w+", text)) for text in cells] for cells in (ported, original))
    best: list[tuple[float, tuple[tuple[int, int], ...]]] = [(0, ())] * (len(theirs) + 1)
    for row, words in enumerate(ours):
        above, best = best, best[:1]
        for column, others in enumerate(theirs):
            likeness = len(words & others) / max(len(words | others), 1)
            score, pairs = above[column]
            paired = [(score + likeness, (*pairs, (row, column)))] if likeness >= _LEAST else []
            best.append(max([best[-1], above[column + 1], *paired]))
    return set(best[-1][1])
