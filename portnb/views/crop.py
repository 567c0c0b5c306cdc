"""Choose the few nodes of a large graph that tell what changed."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise, permutations
from typing import Literal

from portnb.model import Graph, Node

_MOST_NODES = 14
_MOST_TRIED = 40
_FEW_MARKS = 7  # up to this many marked nodes are each a place to show, however far apart
_REACH = 4  # steps from such a place
_BRANCHES = 3  # neighbours followed each way from one node
_FAR = 25  # positions; a consumer further on than this is most likely in the backward pass


@dataclass(frozen=True)
class Edge:
    """Between two positions in `Crop.nodes`. An `order` edge is not drawn: it stacks separate parts."""

    source: int
    target: int
    kind: Literal["direct", "through hidden", "order"] = "direct"


@dataclass(frozen=True)
class Crop:
    nodes: tuple[Node, ...]
    edges: tuple[Edge, ...]  # these join all the nodes into one piece
    hidden: Counter[str]  # how many nodes are left out, by mark
    cut_above: frozenset[int]  # positions of the nodes that have inputs, none of them drawn
    cut_below: frozenset[int]  # the same for consumers


# Whether a crop can be drawn legibly. The flag says that it holds only the change itself, and may be larger.
Fits = Callable[[Crop, bool], bool]


def crop_all(graphs: Sequence[Graph], fits: Fits) -> list[Crop]:
    """Crop each graph. Where its own marks do not settle the place, it mirrors the most telling graph."""
    regions = [_Region(graph) for graph in graphs]
    if not regions:
        return []
    lead = max(regions, key=lambda region: max(map(_interest, region.nodes)))
    lead.choose(fits)
    for region in regions:
        if region is not lead:
            region.choose(fits, lead)
    for region, other in permutations(regions, 2):
        region.leave_out_what_is_hidden_in(other)
    return [region.crop(region.kept) for region in regions]


class _Region:
    """A graph, and the nodes kept of it. Nodes are known by their position in the graph."""

    def __init__(self, graph: Graph) -> None:
        self.nodes = graph.nodes
        self.kept: list[int] = []  # the most telling first
        self.marks = Counter[str](node.mark for node in graph.nodes)
        self.inputs: list[list[int]] = []
        self.consumers: list[list[int]] = [[] for _ in graph.nodes]
        positions: dict[int, int] = {}
        for position, node in enumerate(graph.nodes):
            self.inputs.append([positions[i] for i in dict.fromkeys(node.inputs) if i in positions])
            for source in self.inputs[-1]:
                self.consumers[source].append(position)
            positions[node.id] = position

    def choose(self, fits: Fits, lead: _Region | None = None) -> None:
        seeds = self._seeds()
        twins, few = self._twins(lead) if lead else [], 0 < len(self._marked()) <= _FEW_MARKS
        if not few and self._marked() and not any(self.nodes[i].mark for i in twins):
            twins = []
        if lead and 2 * len(twins) > len(lead.kept):
            own = [
                i for i in seeds if few or self.nodes[i].mark == "failing" or self.nodes[i].kind == "boundary"
            ]
            seeds = list(dict.fromkeys(own + twins))
            candidates = [
                i for i in self._spread(seeds) if i in seeds or not _alike(lead.nodes, self.nodes[i])
            ]
        else:
            seeds = seeds or twins[:1] or [len(self.nodes) - 1]
            candidates = self._spread(seeds)
        for position in candidates[:_MOST_TRIED]:
            seed = position in seeds
            near = self.inputs[position] + self.consumers[position]
            wanted = seed or len(self.nodes) <= _MOST_NODES or not set(near).isdisjoint(self.kept)
            if not self.kept or (wanted and fits(self.crop([*self.kept, position]), seed)):
                self.kept.append(position)
            if len(self.kept) == _MOST_NODES:
                break

    def leave_out_what_is_hidden_in(self, other: _Region) -> None:
        """Where two sides show much the same ops, one that only this side shows would look like a change."""
        twins = {position: other._twin(self, position) for position in self.kept}
        plain = [i for i in self.kept if not self.nodes[i].mark and self.nodes[i].kind != "boundary"]
        if 2 * sum(twin in other.kept for twin in twins.values()) > len(self.kept):
            self.kept = [i for i in self.kept if i not in plain or twins[i] in (None, *other.kept)]

    def _marked(self) -> list[int]:
        return [i for i, node in enumerate(self.nodes) if node.mark]

    def _seeds(self) -> list[int]:
        """The places to show: each mark, or among many, the failures, the step's end and the first change."""
        marked = sorted(self._marked(), key=lambda i: -_interest(self.nodes[i]))
        if 0 < len(marked) <= _FEW_MARKS:
            return marked
        failing = [i for i in marked if self.nodes[i].mark == "failing"][:2]
        ends = [i for i, node in enumerate(self.nodes) if node.kind == "boundary"]
        first = [i for i in marked if self.nodes[i].kind != "boundary"][:1]
        return list(dict.fromkeys(failing + sorted(ends, key=lambda i: not self.nodes[i].mark)[:1] + first))

    def _twins(self, lead: _Region) -> list[int]:
        """The nodes here that stand where those kept of `lead` do."""
        return [twin for position in lead.kept if (twin := self._twin(lead, position)) is not None]

    def _twin(self, other: _Region, position: int) -> int | None:
        """The same occurrence here of the op and shape at a position of another graph."""
        ours, theirs = (_alike(region.nodes, other.nodes[position]) for region in (self, other))
        return ours[min(theirs.index(position), len(ours) - 1)] if ours else None

    def _spread(self, seeds: list[int]) -> list[int]:
        """The seeds, then their neighbours: near before far, marked before plain, ops before inputs."""
        ranked: dict[int, None] = {}
        queue = [(0, 0, turn, seed) for turn, seed in enumerate(seeds)]
        whole = len(self.nodes) <= _MOST_NODES
        while queue:
            distance, _, turn, position = heapq.heappop(queue)
            if position in ranked:
                continue
            ranked[position] = None
            if distance < _REACH or whole:
                for side in self._branches(position):
                    for place, near in enumerate(side):
                        heapq.heappush(queue, (distance + 1 + place // 2, place, turn, near))
        if whole:
            ranked.update(dict.fromkeys(range(len(self.nodes))))
        return list(ranked)

    def _branches(self, position: int) -> list[list[int]]:
        """The inputs and the consumers worth following, the best first."""
        node = self.nodes[position]
        inputs, consumers = (
            sorted(side, key=lambda i: (-_interest(self.nodes[i]), abs(i - position)))[:_BRANCHES]
            for side in (self.inputs[position], self.consumers[position])
        )
        if node.kind == "boundary" and len(self.inputs[position]) > _BRANCHES:
            del inputs[1:]  # a step ends in one update for each parameter, and they are all alike
        if node.mark != "failing":
            consumers[1:] = [i for i in consumers[1:] if i - position <= _FAR]
        return [inputs, consumers]

    def crop(self, positions: list[int]) -> Crop:
        kept = sorted(positions)
        index = {position: i for i, position in enumerate(kept)}
        edges = [Edge(index[s], index[t]) for t in kept for s in self.inputs[t] if s in index]
        edges += self._links(index, edges)
        drawn = [edge for edge in edges if edge.kind != "order"]
        return Crop(
            tuple(self.nodes[position] for position in kept),
            tuple(edges),
            self.marks - Counter(self.nodes[position].mark for position in kept),
            frozenset(index[p] for p in kept if self.inputs[p]) - {edge.target for edge in drawn},
            frozenset(index[p] for p in kept if self.consumers[p]) - {edge.source for edge in drawn},
        )

    def _links(self, index: dict[int, int], direct: list[Edge]) -> list[Edge]:
        """The edges that make one piece of the shown nodes, and lead loose ends down to the step's end."""
        paths = self._hidden_paths(index)
        ends = [i for position, i in index.items() if self.nodes[position].kind == "boundary"]
        links = []
        for loose in sorted(set(index.values()) - {edge.source for edge in direct}):
            onward = [edge for edge in paths if edge.source == loose]
            links += (onward + [Edge(loose, end, "order") for end in ends if end > loose])[:1]
        part = list(range(len(index)))
        for edge in direct + links:
            _join(part, edge)
        stacked = [Edge(above, below, "order") for above, below in pairwise(range(len(index)))]
        return links + [edge for edge in paths + stacked if _join(part, edge)]

    def _hidden_paths(self, index: dict[int, int]) -> list[Edge]:
        """An edge for each pair of shown nodes that hidden ones lead between, closest first."""
        # For each node, a bit for each shown node that leads to it.
        reached: dict[int, int] = defaultdict(int)
        edges = []
        for position in range(min(index), max(index) + 1):
            for source in self.inputs[position]:
                reached[position] |= reached[source]
            if position in index:
                sources = (i for i in range(len(index)) if reached[position] >> i & 1)
                edges += [Edge(source, index[position], "through hidden") for source in sources]
                reached[position] = 1 << index[position]
        return sorted(edges, key=lambda edge: edge.target - edge.source)


def _interest(node: Node) -> int:
    if node.mark == "failing":
        return 6
    return 3 * bool(node.mark) + {"input": 0, "op": 1, "boundary": 2}[node.kind]


def _alike(nodes: Sequence[Node], like: Node) -> list[int]:
    return [i for i, node in enumerate(nodes) if node.op == like.op and node.shape == like.shape]


def _join(part: list[int], edge: Edge) -> bool:
    """Merge the parts that hold the ends of `edge`, and say whether they were apart."""
    old, new = part[edge.source], part[edge.target]
    part[:] = [new if label == old else label for label in part]
    return old != new
