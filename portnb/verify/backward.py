"""Backward passes, for which torch has no global hook. `backward()` and `autograd.grad` meet in one function."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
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
        if not is_running():
            pairs = () if result is None else zip(inputs, result, strict=False)
            given = {tensor: gradient for tensor, gradient in pairs if torch.is_tensor(tensor)}
            listener(list(filter(torch.is_tensor, roots)), given, create)
        return result

    with patch.object(torch.autograd, "_engine_run_backward", run):
        yield


def is_running() -> bool:
    return torch._C._current_graph_task_id() != -1


def leaves(roots: list[Any]) -> list[Any]:
    """The tensors that a pass from these roots gives a gradient to."""
    pending, seen, found = [root.grad_fn for root in roots], set(), []
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable"):
            found.append(node.variable)
        pending += (following for following, _ in reversed(node.next_functions))
    return found
