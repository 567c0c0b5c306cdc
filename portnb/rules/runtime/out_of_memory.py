"""A step needs more memory than the device has.

A step runs after its sync has returned, so the error comes at a later line, or would come in a later cell. portnb
waits for a cell's last step. It names what filled the memory and what the failed step destroyed, and refills those
tensors, since reading one would kill the kernel.

The remedies, in their order:

1. Do without a tensor that is larger than all the rest, or compute it in parts.
2. Take smaller batches, and accumulate gradients over several to keep the step's size.
3. Run the forward pass under `torch.autocast("xla", torch.bfloat16)`.
4. Checkpoint activations, with `torch_xla.utils.checkpoint`.
5. Where the weights and the optimizer's state fill it: freeze layers, take a smaller model or an optimizer with
   less state, or shard the model over several chips.

Halving the batch is offered, since it changes the steps that training takes.

    -loader = DataLoader(rows, batch_size=64)
    +loader = DataLoader(rows, batch_size=32)
"""

from __future__ import annotations

import ast
import re
from collections import Counter

from portnb.facts import training
from portnb.live.device_memory import FailedStep, Holding
from portnb.model import Fix
from portnb.rules import Editor, Evidence, Findings, on_failed_step
from portnb.source import tree
from portnb.targets import xla

SOURCES = ("https://github.com/pytorch/xla/blob/r2.9/docs/source/learn/troubleshoot.md",)
_LARGEST = 3  # tensors that are named
_BATCH_SIZES = ("batch_size", "per_device_train_batch_size", "per_device_eval_batch_size")
_FOR_ACTIVATIONS = [
    "take smaller batches",
    'use `torch.autocast("xla", torch.bfloat16)`',
    "checkpoint activations",
]
_FOR_WEIGHTS = "freeze layers, or take a smaller model or an optimizer with less state"


@on_failed_step(xla.OUT_OF_MEMORY)
def out_of_memory(evidence: Evidence, failure: FailedStep) -> Findings:
    program, sizes = evidence.program, Counter[str]()
    for holding in failure.holdings:
        sizes[holding.role] += holding.size
    others = (holding for holding in failure.holdings if holding.role == "other tensors" and holding.size)
    largest = sorted(others, key=lambda holding: -holding.size)[:_LARGEST]
    culprit = largest[0] if largest and 2 * largest[0].size > sizes.total() else None
    sentences = ["A step needed more memory than the device has."]
    if sizes := +sizes:
        shares = ", ".join(f"{role} {_amount(size)}" for role, size in sizes.most_common())
        sentences.append(f"Besides what a step needs only while it runs, it was to hold: {shares}.")
    if largest:
        sentences.append(f"The largest tensors: {', '.join(_described(evidence, h) for h in largest)}.")
    if lost := list(dict.fromkeys(map(_variable, failure.lost))):
        sentences.append(f"Lost, and to be made or loaded again: {', '.join(f'`{n}`' for n in lost[:6])}.")
    remedies = [*([f"shrink `{culprit.path}`"] if culprit else []), *_FOR_ACTIVATIONS, _FOR_WEIGHTS]
    sentences.append(f"In this order: {'; '.join(remedies)}.")
    places = [_made_at(evidence, culprit) if culprit else None, *training.steps(evidence).values()]
    at = next(filter(None, places), program.cell.tree.body[-1])
    yield evidence.finding(
        at, "The device ran out of memory", " ".join(sentences), _smaller_batches(evidence)
    )


def _amount(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"


def _variable(path: str) -> str:
    return re.split(r"[.\[]", path)[0]


def _made_at(evidence: Evidence, holding: Holding) -> ast.AST | None:
    names = (name for name in evidence.program.nodes(ast.Name) if name.id == _variable(holding.path))
    return max((n for n in names if isinstance(n.ctx, ast.Store)), key=evidence.program.order, default=None)


def _described(evidence: Evidence, holding: Holding) -> str:
    at = _made_at(evidence, holding)
    place = f"; {evidence.finding(at, '', '').place}" if at else ""
    return f"`{holding.path}` ({_amount(holding.size)}{place})"


def _smaller_batches(evidence: Evidence) -> Fix | None:
    """Only for loaders that running this cell again would make again."""
    program, edit = evidence.program, Editor(evidence)
    for call in program.nodes(ast.Call):
        name = program.called(call)
        if not name.endswith(("DataLoader", "TrainingArguments")) or program.has_run(call):
            continue
        for word in _BATCH_SIZES:
            given = tree.argument(call, 1 if word == "batch_size" and "DataLoader" in name else None, word)
            if given and type(size := evidence.known_value(given)) is int and size > 1:
                is_literal = isinstance(given, ast.Constant)
                edit.replace(given, str(size // 2) if is_literal else f"{tree.operand(given)} // 2")
    risk = "Each step then learns from half as many rows, and an epoch has twice the steps."
    return edit.offer("Halve the batch size.", risk) if edit.edits else None
