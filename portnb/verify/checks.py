"""Turns the records of two runs of a step into the report's checks: matched, differed or not checked."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import zip_longest

from portnb.model import Check
from portnb.verify import comparison
from portnb.verify.comparison import ITEMS, UPDATES
from portnb.verify.record import Record

_ABSENT = (
    "No module was called.",
    "There is no `backward()`.",
    "Nothing got a gradient.",
    "Nothing updated a weight.",
)
_MARGIN = 3  # times what rounding does to the original
_WORST_FIRST = ("differed", "not checked", "matched")

Run = Sequence[Record]


def compare(ported: Run, original: Run, allowed: float, nudged: Sequence[Run] = ()) -> list[Check]:
    """`nudged` are runs of the original from weights that are off by a rounding error."""
    own = [_gaps(run, original, allowed) for run in nudged]
    checks = []
    for item, gaps in _gaps(ported, original, allowed).items():
        noise = max((gap for other in own for gap in other[item].values() if gap < math.inf), default=0.0)
        checks.append(_check(item, gaps, allowed, 0.0 if item == UPDATES else noise))
    gradients, updates = checks[-2:]
    if (
        gradients.outcome == "not checked"
        and updates.outcome == "differed"
        and any(r.gradients for r in original)
    ):
        checks[-1] = Check(
            UPDATES, "not checked", "The gradients that they follow from could not be checked."
        )
    if idle := next(filter(None, map(comparison.idle_weight, ported)), ""):
        detail = f"`{idle}` has a gradient, and the step changed neither it nor any other."
        checks[-1] = Check(UPDATES, "differed", detail)
    return checks


def _gaps(ours: Run, theirs: Run, allowed: float) -> comparison.Gaps:
    merged: comparison.Gaps = {item: {} for item in ITEMS}
    for index, (mine, wanted) in enumerate(zip_longest(ours, theirs, fillvalue=Record())):
        for item, gaps in comparison.gaps(mine, wanted, allowed).items():
            merged[item] |= {name + f" (update {index + 1})" * bool(index): gap for name, gap in gaps.items()}
    return merged


def _check(item: str, gaps: dict[str, float], allowed: float, noise: float) -> Check:
    """`noise` is how far rounding alone moves the original."""
    if not gaps:
        return Check(item, "not checked", _ABSENT[ITEMS.index(item)])
    worst, limit = max(gaps.values()), f"{allowed:g} is allowed"
    if allowed < worst and allowed < _MARGIN * noise:
        allowed = _MARGIN * noise
        limit = f"{allowed:.2g} is allowed, since rounding alone moves the original by {noise:.2g}"
    if worst > allowed:
        name, gap = next(pair for pair in gaps.items() if pair[1] > allowed)
        detail = f"`{name}` is the first that differs, {comparison.size_of(gap)}. {limit}."
        return Check(item, "differed", detail)
    if worst > comparison.NEAR:
        return Check(item, "not checked", f"Rounding alone moves the original by {noise:.2g} of its size.")
    detail = f"{len(gaps)} compared. The largest difference is {worst:.1g} of the size, and {limit}."
    return Check(item, "matched", detail)


def combine(steps: dict[int, list[Check]]) -> list[Check]:
    """One list of checks from those of several steps, which are given by their lines."""
    if len(steps) == 1:
        return next(iter(steps.values()))
    combined = []
    for index, item in enumerate(ITEMS):
        checks = {line: own[index] for line, own in steps.items()}
        outcome = min((check.outcome for check in checks.values()), key=_WORST_FIRST.index)
        details = (
            f"Line {line}: {check.detail}" for line, check in checks.items() if check.outcome == outcome
        )
        combined.append(Check(item, outcome, " ".join(details)))
    return combined


def unchecked(reason: str) -> list[Check]:
    return [Check(item, "not checked", f"{reason[0].upper()}{reason[1:]}.") for item in ITEMS]
