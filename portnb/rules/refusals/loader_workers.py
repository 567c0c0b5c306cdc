"""A DataLoader's worker processes touch XLA tensors, and hang.

A forked worker has a copy of the XLA runtime without its threads. If the data set holds XLA tensors, or moves
its items to the device, the first batch never comes.

    -loader = DataLoader(on_device, batch_size=64, num_workers=2)
    +loader = DataLoader(on_device, batch_size=64, num_workers=0)

It is faster still to keep the data set on the CPU and move each batch. Workers that stay on the CPU are left
alone.

The fix is safe: the batches are the same, loaded in the kernel's own process. It is only offered where the workers
matter: they know their own number, several of them read one stream, or their code changes the data set. A worker
changes a copy, which is thrown away after each epoch.
"""

from __future__ import annotations

import ast
from dataclasses import replace
from functools import partial

from portnb.facts import effects, placement
from portnb.facts.answer import Answer, no, yes
from portnb.facts.values import EARLIER, RANDOM_STATE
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


def _uses(program: Program) -> dict[ast.AST, ast.Call]:
    """The variables that hold a loader of an earlier cell, where they are read."""
    earlier = [call for call in _loaders(program) if program.has_run(call)]
    calls = {name: call for call in earlier for name in tree.names_written(tree.statement_of(call))}
    names = program.nodes(ast.Name) if calls else []
    return {name: calls[name.id] for name in names if name.id in calls and isinstance(name.ctx, ast.Load)}


@on_reach(_uses)
def about_to_be_used(evidence: Evidence, name: ast.Name) -> Findings:
    """With its workers still on, because the fix waits."""
    if (call := _uses(evidence.program).get(name)) and evidence.value(name) is evidence.made_by(call):
        yield from about_to_be_built(evidence, call, name)


@on_reach(_loaders)
def about_to_be_built(evidence: Evidence, call: ast.Call, use: ast.Name | None = None) -> Findings:
    count, data = tree.argument(call, 5, "num_workers"), tree.argument(call, 0, "dataset")
    loader = evidence.made_by(call)
    if count is None or data is None or 0 in (evidence.value(count), getattr(loader, "num_workers", 1)):
        return
    held = getattr(loader, "dataset", evidence.value(data))
    is_built_here = held is MISSING and evidence.program.called(data) == "torch.utils.data.TensorDataset"
    parts = [evidence.value(part) for part in data.args] if is_built_here else [held]  # type: ignore[attr-defined]
    tensors = (
        value for _, value in objects.survey({"data": parts}, depth=4, limit=300) if objects.is_tensor(value)
    )
    code = _workers_code(evidence, call, data)
    if not any(tensor.device.type == "xla" for tensor in tensors) and not _moves_items(evidence, code):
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
    edit.require(_gives_the_same_batches(evidence, code, count))
    fix = edit.fix("Load in this process.", live=partial(_turn_workers_off, loader) if is_alive else None)
    yield replace(evidence.finding(use or call, "The loader's workers would hang", cause, fix), halts=True)


def _gives_the_same_batches(evidence: Evidence, code: list[tree.Function], count: ast.expr) -> Answer:
    program = evidence.program
    if any(program.callee(node) == "get_worker_info" for node in flow.runs(program, code)):
        return no("the workers ask for their own number")
    if any(function.name == "__iter__" for function in code) and evidence.known_value(count) != 1:
        return no("each worker reads the whole stream")
    for function in code:
        done = effects.of(evidence, *function.body).apart_from_variables_of([function])
        # What a library has just given it, such as an array from a file, is taken for its own.
        own = {RANDOM_STATE, EARLIER, *ast.walk(function)}
        writes = [write for write in done.of_kind("write") if write.memory - own]
        changes = effects.Effects((*done.of_kind("read", "bind", "store"), *writes))
        if (repeats := effects.can_repeat(changes)).is_no:
            return no(f"a worker changes only its own copy, and without one {repeats.reason}")
    return yes()


def _workers_code(evidence: Evidence, call: ast.Call, data: ast.expr) -> list[tree.Function]:
    """The user's functions that a worker runs, also of a data set that torch has split or joined."""
    program = evidence.program
    parts = [part for part in ast.walk(data) if isinstance(part, (ast.Name, ast.Call, ast.Attribute))]
    classes: list[ast.AST | None] = [kind for part in parts for kind in flow.classes_of(program, part)]
    sets = list(map(evidence.value, parts))
    for one in sets:
        if objects.is_instance(one, "torch.utils.data.Dataset"):
            classes += map(evidence.definition, type(one).__mro__)
        if objects.is_instance(one, "torch.utils.data.Subset"):
            sets.append(one.dataset)
        elif objects.is_instance(one, "torch.utils.data.ConcatDataset"):
            sets += one.datasets
    given = tree.argument(call, 6, "collate_fn"), tree.argument(call, 10, "worker_init_fn")
    functions = [found for node in given if node for found in flow.definitions(program, node)]
    methods = flow.methods_named(program, "__getitem__", "__iter__")
    return [m for m in methods if tree.parent(m) in classes] + [
        function for function in functions if isinstance(function, tree.FUNCTIONS)
    ]


def _moves_items(evidence: Evidence, code: list[tree.Function]) -> bool:
    calls = (node for node in flow.runs(evidence.program, code) if isinstance(node, ast.Call))
    devices = (placement.device_argument(evidence.program, call) for call in calls)
    return any(device and placement.is_xla(evidence, device) for device in devices)


def _turn_workers_off(loader: object) -> Undo:
    return moves.together(
        Variable.item(vars(loader), name).set(value) for name, value in _WITHOUT_WORKERS.items()
    )
