"""Place a cropped graph's nodes in rows, top to bottom."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from fast_sugiyama import from_edges

from portnb.views.crop import Edge

Point = tuple[float, float]

_ROW_GAP, _GAP = 22, 14
_SWEEPS = 6


@dataclass(frozen=True)
class Layout:
    centres: list[Point]
    bends: dict[Edge, list[Point]]  # where an edge enters and leaves each row that it passes
    width: float
    height: float


def arrange(sizes: Sequence[Point], edges: Sequence[Edge]) -> Layout:
    """Lay out one connected graph whose nodes have these widths and heights."""
    rows, routes = _rows(len(sizes), edges)
    widths: dict[int, float] = defaultdict(float, {i: width for i, (width, _) in enumerate(sizes)})
    width = max(sum(widths[i] + _GAP for i in row) - _GAP for row in rows)
    xs = _columns(rows, list(routes.values()), widths, width)
    spans: dict[int, Point] = {}
    top = 0.0
    for row in rows:
        bottom = top + max((sizes[i][1] for i in row if i < len(sizes)), default=0)
        spans.update(dict.fromkeys(row, (top, bottom)))
        top = bottom + _ROW_GAP
    return Layout(
        [(xs[i], fmean(spans[i])) for i in range(len(sizes))],
        {edge: [(xs[i], y) for i in route[1:-1] for y in spans[i]] for edge, route in routes.items()},
        width,
        top - _ROW_GAP,
    )


def _rows(count: int, edges: Sequence[Edge]) -> tuple[list[list[int]], dict[Edge, list[int]]]:
    """Each row from left to right, and each edge's route. Ids from `count` up are places where edges pass."""
    if not edges:
        return [[0]], {}
    # fast-sugiyama numbers those places in a way that is unambiguous only for one connected graph.
    positions, _, _, links = from_edges([(e.source, e.target) for e in edges], dummy_vertices=True)[0]
    levels: dict[float, list[int]] = defaultdict(list)
    for node, (_, y) in sorted(positions, key=lambda position: position[1]):
        levels[y].append(int(node))
    below: dict[int, list[int]] = defaultdict(list)
    for source, target in links or ():
        below[int(source)].append(int(target))
    routes = {}
    for source in range(count):
        for first in below[source]:
            route = [source, first]
            while route[-1] >= count:
                route.append(below[route[-1]][0])
            routes[source, route[-1]] = route
    rows = [levels[y] for y in sorted(levels, reverse=True)]
    return rows, {edge: routes[edge.source, edge.target] for edge in edges}


def _columns(
    rows: list[list[int]], routes: list[list[int]], widths: dict[int, float], width: float
) -> dict[int, float]:
    """Pull each node towards its neighbours, within `width`. The library knows no node's width."""
    neighbours = defaultdict(list)
    for route in routes:
        for source, target in pairwise(route):
            neighbours[source].append(target)
            neighbours[target].append(source)
    xs = {i: width / 2 for row in rows for i in row}
    for row in (rows + rows[::-1]) * _SWEEPS:
        wanted = [fmean([xs[near] for near in neighbours[i]] or [xs[i]]) for i in row]
        xs.update(zip(row, _separate(wanted, [widths[i] for i in row], width), strict=True))
    return xs


def _separate(wanted: list[float], widths: list[float], width: float) -> list[float]:
    """The centres nearest to `wanted` at which boxes keep their order, stay apart and lie within `width`."""
    packed = [sum(widths[:i]) + _GAP * i + own / 2 for i, own in enumerate(widths)]
    slack = width - packed[-1] - widths[-1] / 2
    groups: list[list[float]] = []  # boxes that touch move together, by the mean of their shifts
    for want, least in zip(wanted, packed, strict=True):
        groups.append([want - least])
        while len(groups) > 1 and fmean(groups[-2]) > fmean(groups[-1]):
            groups[-2:] = [groups[-2] + groups[-1]]
    shifts = [min(max(fmean(group), 0), slack) for group in groups for _ in group]
    return [least + shift for least, shift in zip(packed, shifts, strict=True)]
