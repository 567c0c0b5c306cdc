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


class StepRecords(dict[ast.stmt, StepRecord]):
    """By statement, in the latest version of its cell."""

    def __init__(self) -> None:
        # For a retry that reuses finished parts: the state that those parts have changed, as it was before them.
        self.first_tries: dict[ast.stmt, StepRecord] = {}

    def join_first_try(self, statement: ast.stmt) -> None:
        """Make a record that was just taken say how things stood before the statement's first try."""
        if first := self.first_tries.pop(statement, None):
            record, earlier = self[statement], {(id(owner), name) for owner, name, _ in first.attributes}
            record.random = first.random or record.random
            others = [
                (o, name, value) for o, name, value in record.attributes if (id(o), name) not in earlier
            ]
            record.attributes = first.attributes + others
