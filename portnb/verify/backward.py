"""Backward passes, for which torch has no global hook. `backward()` and `autograd.grad` meet in one function."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch

Listener = Callable[[list[Any], Mapping[Any, Any], bool], None]


@contextlib.contextmanager
def watched(listener: Listener) -> Iterator[None]:
    """After each pass, `listener` gets its roots, what `autograd.grad` gives by input, and `create_graph`."""
    real = torch.autograd._engine_run_backward

    def run(roots: Any, seeds: Any, retain: bool, create: bool, inputs: Any, *rest: Any, **named: Any) -> Any:
        result = real(roots, seeds, retain, create, inputs, *rest, **named)
        if not (is_running() or is_scanning()):
            pairs = () if result is None else zip(inputs, result, strict=False)
            given = {tensor: gradient for tensor, gradient in pairs if torch.is_tensor(tensor)}
            listener(list(filter(torch.is_tensor, roots)), given, create)
        return result

    with patch.object(torch.autograd, "_engine_run_backward", run):
        yield


def is_running() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_scanning() -> bool:
    """torch-xla's `scan` runs its step on placeholders, and reading one would kill the process."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") != "torch_xla.experimental.scan":
        frame = frame.f_back
    return frame is not None


def nodes(roots: list[Any]) -> list[Any]:
    pending, seen = [root.grad_fn for root in roots], dict[Any, None]()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen[node] = None
            pending += (following for following, _ in reversed(node.next_functions))
    return list(seen)


def leaves(roots: list[Any]) -> list[Any]:
    """The tensors that a pass from these roots gives a gradient to."""
    return [node.variable for node in nodes(roots) if hasattr(node, "variable")]
