"""What one training step did, as tensors on the CPU."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

Tensors = dict[str, Any]


@dataclass
class Record:
    """Everything from the end of the last update to the end of this one. A run's last record may have no update."""

    outputs: Tensors = field(default_factory=dict)  # by module and call, in the order that they finished
    learning: set[str] = field(default_factory=set)  # those of them on the way to a backward pass
    losses: Tensors = field(default_factory=dict)
    gradients: Tensors = field(default_factory=dict)
    before: Tensors = field(default_factory=dict)  # the weights, in their optimizer's order
    after: Tensors = field(default_factory=dict)
    buffers: Tensors = field(default_factory=dict)
    slack: dict[str, float] = field(default_factory=dict)  # how far a buffer may be off besides rounding
    held: set[str] = field(default_factory=set)  # the weights of the optimizer that took the step
    # The CPU's, at the first call of a layer that learns (True) and of one that does not.
    random_states: dict[bool, Any] = field(default_factory=dict)
    stepped: bool = False
    evaluations: int = 0  # of the optimizer's closure
    dtypes: set[str] = field(default_factory=set)
    devices: set[str] = field(default_factory=set)
    cell: int = 0  # the index of the notebook's cell in which it ended
    cells: dict[str, int] = field(default_factory=dict)  # and that of each output and loss
