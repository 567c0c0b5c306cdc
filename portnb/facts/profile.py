"""What was measured of a running loop, as `on_loop` rules get it. It holds no tensor and no frame."""

from __future__ import annotations

import ast
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from portnb.live import objects
from portnb.model import Step
from portnb.source import pasting

WARM_UP = 2  # iterations that may compile: the first, and the first that finds the optimizer's state made
LONG_GRAPH = 32  # iterations in which nothing runs, after which a loop is shown to the rules


@dataclass(frozen=True)
class Cost:
    compiles: int = 0
    executions: int = 0
    syncs: int = 0
    tensors: int = 0  # XLA tensors made
    fallbacks: Mapping[str, int] = field(default_factory=dict)  # by counter, without `aten::`

    def __add__(self, other: Cost) -> Cost:
        names = {**self.fallbacks, **other.fallbacks}
        return Cost(
            self.compiles + other.compiles,
            self.executions + other.executions,
            self.syncs + other.syncs,
            self.tensors + other.tensors,
            {name: self.fallbacks.get(name, 0) + other.fallbacks.get(name, 0) for name in names},
        )


@dataclass(frozen=True)
class TensorFact:
    shape: tuple[int, ...]
    dtype: str  # such as "float32"
    on_xla: bool
    requires_grad: bool


@dataclass(frozen=True)
class ModuleFact:
    kind: str  # the dotted name of its class
    settings: Mapping[str, object]  # `reduction`, and a `TensorFact` for each of its own buffers


Fact = TensorFact | ModuleFact | int | float


def fact_of(value: Any) -> Fact | None:
    if type(value) in (int, float):
        return value
    if objects.is_tensor(value):
        if value.is_nested or objects.is_instance(value, "torch.nn.parameter.UninitializedTensorMixin"):
            return None
        dtype = str(value.dtype).removeprefix("torch.")
        return TensorFact(tuple(value.shape), dtype, value.is_xla, value.requires_grad)
    if objects.is_module(value):
        fields = vars(value)
        buffers = fields.get("_buffers")
        settings = (
            {name: fact_of(tensor) for name, tensor in buffers.items()} if type(buffers) is dict else {}
        )
        kind = f"{type(value).__module__}.{type(value).__name__}"
        return ModuleFact(kind, {**settings, "reduction": fields.get("reduction")})
    if objects.is_instance(value, "numpy.integer", "numpy.floating"):
        return value.item()
    return None


@dataclass
class Sample:
    """One iteration, statement by statement. A statement that ran several times is seen at its first."""

    cost: Cost = Cost()
    nodes: int = 0  # in the graphs that ran
    costs: dict[ast.stmt, Cost] = field(
        default_factory=dict
    )  # in the order they began; each without its body
    facts: dict[ast.AST, Fact] = field(default_factory=dict)  # in the order they became known
    graphs: dict[ast.stmt, bytes] = field(default_factory=dict)  # hashes of the work that each left pending


@dataclass
class Profile:
    """A loop since it began, or since the last fix. Iterations that hold a whole loop of steps are left out."""

    loop: ast.stmt
    iterations: int = 0
    recent: deque[Cost] = field(default_factory=lambda: deque(maxlen=20))
    samples: deque[Sample] = field(default_factory=lambda: deque(maxlen=8))
    pending_iterations: int = 0  # how many in a row have added to the graph while nothing ran
    last_batches: list[tuple[int, ...]] = field(
        default_factory=list
    )  # shapes of final iterations that compiled
    ended: bool = False
    explained: set[str] = field(default_factory=set)  # the rules that have found something here

    @property
    def settled(self) -> list[Cost]:
        """The recent iterations after the warm-up."""
        return list(self.recent)[max(0, WARM_UP - (self.iterations - len(self.recent))) :]

    def fact(self, node: ast.AST | None) -> Fact | None:
        known = self.facts(node)
        return known[-1] if known else None

    def facts(self, node: ast.AST | None) -> list[Fact]:
        return [sample.facts[node] for sample in self.samples if node in sample.facts]

    def tensor(self, node: ast.AST | None) -> TensorFact | None:
        """What an expression held, if that was a tensor on the XLA device."""
        fact = self.fact(node)
        return fact if isinstance(fact, TensorFact) and fact.on_xla else None

    def moves(self, node: ast.AST | None) -> bool:
        """Whether an expression was a Python number that changed, between iterations that each compiled."""
        seen = [s.facts.get(node) for s in self.samples if s.cost.compiles and node is not None]
        return len({value for value in seen if isinstance(value, (int, float))}) > 1

    def statements(self) -> Iterator[tuple[ast.stmt, Cost]]:
        """The user's statements in the latest sample. A recipe costs what it is meant to."""
        costs = self.samples[-1].costs.items() if self.samples else ()
        return ((statement, cost) for statement, cost in costs if not pasting.is_pasted(statement))


@dataclass
class LibrarySteps:
    """The cell's optimizer steps, whoever wrote their loop. Of the later ones, only those that compiled are kept."""

    count: int = 0
    steps: list[Step] = field(default_factory=list)
