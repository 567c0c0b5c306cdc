"""A DataLoader's worker processes touch XLA tensors, and hang.

A forked worker has a copy of the XLA runtime without its threads. If the data set holds XLA tensors, or moves
its items to the device, the first batch never comes.

    -loader = DataLoader(on_device, batch_size=64, num_workers=2)
    +loader = DataLoader(on_device, batch_size=64, num_workers=0)

It is faster still to keep the data set on the CPU and move each batch. Workers that stay on the CPU are left
alone.

The fix is safe: the batches are the same, loaded in the kernel's own process.
"""

from __future__ import annotations

import ast
from functools import partial

from portnb.facts import placement
from portnb.live import moves, objects
from portnb.live.moves import Variable
from portnb.model import Undo
from portnb.rules import MISSING, Editor, Evidence, Findings, on_reach, on_source
from portnb.source import flow, tree
from portnb.source.program import Program

MESSAGES = (r"DataLoader timed out after",)
SIGN = "The data set holds XLA tensors, or makes them."
SOURCES = ("https://docs.pytorch.org/docs/stable/data.html#multi-process-data-loading",)
_WITHOUT_WORKERS = {"num_workers": 0, "persistent_workers": False, "prefetch_factor": None, "timeout": 0}


def _loaders(program: Program) -> list[ast.Call]:
    calls = program.calls("torch.utils.data.DataLoader", "torch.utils.data.dataloader.DataLoader")
    return [c for c in calls if (count := tree.argument(c, 5, "num_workers")) and tree.constant(count) != 0]


@on_source()
def built_earlier(evidence: Evidence) -> Findings:
    for call in _loaders(evidence.program):
        if evidence.namespace is None or evidence.program.has_run(call):
            yield from about_to_be_built(evidence, call)


@on_reach(_loaders)
def about_to_be_built(evidence: Evidence, call: ast.Call) -> Findings:
    count, data = tree.argument(call, 5, "num_workers"), tree.argument(call, 0, "dataset")
    loader = evidence.made_by(call)
    if count is None or data is None or evidence.value(count) == 0:
        return
    held = getattr(loader, "dataset", evidence.value(data))
    is_built_here = held is MISSING and evidence.program.called(data) == "torch.utils.data.TensorDataset"
    parts = [evidence.value(part) for part in data.args] if is_built_here else [held]  # type: ignore[attr-defined]
    tensors = (
        value for _, value in objects.survey({"data": parts}, depth=4, limit=300) if objects.is_tensor(value)
    )
    if not any(tensor.device.type == "xla" for tensor in tensors) and not _moves_items(evidence, call, data):
        return
    edit = Editor(evidence)
    edit.replace(count, "0")
    edit.discard(count)
    if needing := [
        word for word in call.keywords if word.arg in _WITHOUT_WORKERS and word.value is not count
    ]:
        edit.drop_arguments(call, *needing)
    is_alive = objects.is_instance(loader, "torch.utils.data.DataLoader")
    cause = (
        f"The batches of `{tree.brief(data)}` are made of XLA tensors, and a worker process that touches "
        "one hangs."
    )
    fix = edit.fix("Load in this process.", live=partial(_turn_workers_off, loader) if is_alive else None)
    yield evidence.finding(call, "The loader's workers would hang", cause, fix)


def _moves_items(evidence: Evidence, call: ast.Call, data: ast.expr) -> bool:
    """Whether the user's `__getitem__` or `collate_fn` puts something on XLA."""
    program, collate = evidence.program, tree.argument(call, 6, "collate_fn")
    classes = flow.classes_of(program, data)
    code: list[ast.AST] = [
        f for f in flow.methods_named(program, "__getitem__", "__iter__") if tree.parent(f) in classes
    ]
    code += flow.definitions(program, collate) if collate else []
    devices = (
        placement.device_argument(program, n) for n in flow.runs(program, code) if isinstance(n, ast.Call)
    )
    return any(device and placement.is_xla(evidence, device) for device in devices)


def _turn_workers_off(loader: object) -> Undo:
    return moves.together(
        Variable.item(vars(loader), name).set(value) for name, value in _WITHOUT_WORKERS.items()
    )
