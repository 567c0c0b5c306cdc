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
