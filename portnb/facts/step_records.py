"""How things stood when each statement of a step last began, so that the step can be done again."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field
from typing import Any

from portnb.live.step_state import BatchCounts, Gradients, RandomState


@dataclass
class StepRecord:
    random: RandomState | None = None
    variables: dict[str, Any] = field(
        default_factory=dict
    )  # that come from outside the step, which rebinds them
    attributes: list[tuple[Any, str, Any]] = field(
        default_factory=list
    )  # state that a module carries: owner, name, value
    gradients: Gradients | None = None  # for a statement with a backward pass
    batches: BatchCounts | None = None


@dataclass
class FirstTry:
    """A statement's record from before it failed, for a retry that reuses its finished parts."""

    random: RandomState | None  # if those parts have drawn numbers
    attributes: list[tuple[Any, str, Any]]
    assigned: frozenset[Any]  # which of the attributes they have assigned


class StepRecords(dict[ast.stmt, StepRecord]):
    """By statement, in the latest version of its cell."""

    def __init__(self) -> None:
        self.first_tries: dict[ast.stmt, FirstTry] = {}

    def join_first_try(self, statement: ast.stmt) -> None:
        """Make the record of a retry say how things stood before the reused parts ran."""
        if first := self.first_tries.pop(statement, None):
            record = self[statement]
            now = {
                (id(o), name): v for o, name, v in record.attributes if (id(o), name) not in first.assigned
            }
            record.attributes = [(o, name, now.get((id(o), name), v)) for o, name, v in first.attributes]
            record.random = first.random or record.random
