"""What a rehearsal's kernel is told, and tells back. Both pass through files, so a dead kernel loses nothing."""

from __future__ import annotations

import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Plan:
    folder: Path  # of this run; the runs of one command lie side by side
    steps: int
    cells: int
    recorded: bool = False
    on_cpu: bool = False  # every other device is read as the CPU
    leads: bool = False  # its records are kept, for another run to follow
    leader: Path | None = None
    # The leader's cell that ends where each of ours does.
    same_cells: dict[int, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Difference:
    cell: int
    item: str
    name: str
    gap: float
    step: int | None = None  # None for a variable at the cell's end
    their_cell: int = 0

    @property
    def key(self) -> tuple[str, int]:
        """The same for every run that follows one leader."""
        return self.name, -1 - self.their_cell if self.step is None else self.step


@dataclass
class CellOutcome:
    cuts: set[int] = field(default_factory=set)  # the lines of the cell's statements in which a loop was cut
    skipped: dict[str, str] = field(default_factory=dict)  # each statement, with the reason
    swallowed: str = ""  # an error that `%%time` or `%%capture` only showed, as "Type: message"
    failed_at: int = 0  # a line of the cell
    used_xla: bool = False
    steps: int = 0
    steps_on_xla: int = 0
    tensors: int = 0  # that were compared within steps
    variables: int = 0  # that were compared at its end
    results: int = 0  # those of them that it computed while it used XLA
    worst: float = 0.0


@dataclass
class Outcome:
    cells: list[CellOutcome] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)  # of each step
    differences: list[Difference] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    untrained: bool = False  # there is an optimizer, and loops were cut before any update
    fault: str = ""  # an error in the recording itself


def save(path: Path, value: Any) -> None:
    (draft := path.with_suffix(".part")).write_bytes(pickle.dumps(value))
    draft.replace(path)


def load(path: Path) -> Any:
    return pickle.loads(path.read_bytes()) if path.exists() else None
