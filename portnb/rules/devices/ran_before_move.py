"""An earlier cell ran on the CPU, before a fix moved its model to XLA.

It ran well then. From the top of the ported notebook it would hand CPU tensors to a model on XLA, or an XLA
tensor to NumPy.

    -before = model(features).detach().numpy()
    +before = model(features.to(device)).cpu().detach().numpy()

The cell is not run again. One that hands the model to a function of yours that knows no device is only named:
run it under `%%port_tpu`, which can watch that function. So is one that trains the model. It also gets the
corrections of XLA's kernels that the ported cell has needed.

The fix is safe: the code around the model gets the same values, on the CPU as before.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator
from dataclasses import replace

from portnb.facts import dataflow, placement, training
from portnb.fixes import kernels
from portnb.live import objects
from portnb.rules import Editor, Evidence, Findings, on_stop
from portnb.source import flow, tree
from portnb.source.cell import Cell
from portnb.source.program import Program

_TITLE = "This cell ran before its model moved to XLA"
_GIVE_SEVERAL = ("torch.nn.RNNBase", "torch.nn.MultiheadAttention", "transformers.PreTrainedModel")
_TENSOR_ATTRIBUTES = ("shape", "dtype", "data", "T")


@on_stop()
def ran_before_move(evidence: Evidence) -> Findings:
    cells = list(_ran_before_an_edit(evidence.program))
    if cells:
        evidence = placement.of_every_cell(evidence)
    for cell in cells:
        calls = [node for node in tree.walk(cell.tree) if isinstance(node, ast.Call)]
        edit, places = Editor(evidence), []
        forwards = [
            call for call in calls if _is_moved_model(evidence, call.func) and _is_cpu_call(evidence, call)
        ]
        for call in forwards:
            for given in tree.arguments(call):
                if _is_tensor(evidence, given):
                    edit.append(given, f".to({edit.device(call)})")
            if _gives_one_tensor(evidence, call):
                edit.append(call, ".cpu()")
            places.append(call)
        for call in calls:
            if tree.method_name(call) == "numpy" and _is_placed(evidence, tree.receiver(call), forwards):
                edit.append(tree.receiver(call), ".cpu()")
                places.append(call)
        if edit.edits:
            cause = f"`{tree.brief(places[0])}` relies on the CPU, and would fail in the ported notebook."
            yield evidence.finding(places[0], _TITLE, cause, edit.fix("Copy to and from the device there."))
        for call in calls:
            if _hands_model_to_cpu_code(evidence, call):
                cause = (
                    f"`{tree.brief(call)}` has run only on the CPU, and may fail in the ported notebook. "
                    "Run that cell under `%%port_tpu`."
                )
                yield evidence.finding(call, _TITLE, cause)
        yield from _trained_unwatched(evidence, cell)


def _trained_unwatched(evidence: Evidence, cell: Cell) -> Findings:
    program = evidence.program
    if cell.original.text.strip() == program.cell.original.text.strip():
        return  # this cell, before it got its magic
    for top in (s for s in cell.tree.body if not isinstance(s, tree.SCOPES)):
        names = (node for node in flow.runs(program, [top]) if isinstance(node, ast.Name))
        if training.runs_backward(program, [top]) and any(_is_moved_model(evidence, n, top) for n in names):
            own, needed = kernels.written_in(program, cell), kernels.written_in(program, program.cell)
            kernels.write(edit := Editor(evidence), [name for name in needed if name not in own], top)
            cause = (
                f"`{tree.brief(top)}` has trained only on the CPU. In the ported notebook it does so on XLA, "
                "where it may be slow or give other values. Run that cell under `%%port_tpu`."
            )
            fix = edit.fix("Correct XLA's kernels there too.") if edit.edits else None
            yield evidence.finding(top, _TITLE, cause, fix)
            return


def _ran_before_an_edit(program: Program) -> Iterator[Cell]:
    """The earlier cells, from the first that this run has edited. Versions are numbered in order of time."""
    return itertools.dropwhile(lambda cell: cell.version <= program.cell.key, program.cells[:-1])


def _is_moved_model(evidence: Evidence, node: ast.expr, at: ast.AST | None = None) -> bool:
    """Whether a name holds a module that is on XLA when it is read, and was not before this run's fixes."""
    if not isinstance(node, ast.Name) or not objects.is_module(evidence.value(node)):
        return False
    program = evidence.program
    names = [node, *(value for value in program.values(node) if isinstance(value, ast.Name))]  # `net = model`
    values = [value for name in names for value in program.values(name)]
    if "xla" in objects.devices_of(evidence.value(node)):  # a helper need not place it for every caller
        values += [part for value in values for n in ast.walk(value) for part in _returned_by(program, n)]
    made = set(itertools.chain.from_iterable(map(ast.walk, values)))
    answers = []
    for call in (c for c in program.nodes(ast.Call) if program.order(c) < program.order(at or node)):
        if placement.is_pasted_move(program, call) and len(call.args) > 1:
            moved, device = call.args[:2]
        elif tree.method_name(call) in ("to", "cpu"):
            moved, device = tree.receiver(call), placement.device_argument(program, call) or call
        else:
            continue
        is_named = any(tree.same(moved, name) for name in names)
        if not (call in made or (is_named and not tree.function_of(call))):
            continue
        if placement.is_xla(evidence, device):
            parts = call, *placement.device_origins(program, device)
            answers.append(any(_is_new(program, part) for part in parts))
        elif tree.method_name(call) == "cpu" or placement.device_kinds(program, device) == {"cpu"}:
            answers.clear()
    return answers[:1] == [True]


def _returned_by(program: Program, value: ast.AST) -> Iterator[ast.expr]:
    """What a helper gives back, as in `model = place(Net())`."""
    for function in flow.callees(program, value) if isinstance(value, ast.Call) else ():
        for returned in flow.returned(function):
            yield from (returned, *program.values(returned))


def _is_new(program: Program, node: ast.AST) -> bool:
    cell = tree.cell_of(node)
    while cell.previous and cell.version > program.cell.key:
        cell = cell.previous
    return tree.text(node) not in cell.text


def _is_placed(evidence: Evidence, node: ast.expr, returned: list[ast.Call]) -> bool:
    """By the source, as the live values are from before the move. The calls in `returned` bring theirs back."""
    is_back = bool(returned) and not set(returned).isdisjoint(dataflow.upstream(evidence.program, node))
    return bool(placement.on_device(replace(evidence, namespace=None), node).value) and not is_back


def _is_cpu_call(evidence: Evidence, call: ast.Call) -> bool:
    """A `.cuda()` that is still in a cell that has finished is one that did not run."""
    program, by_source = evidence.program, replace(evidence, namespace=None)
    for given in tree.arguments(call):
        placed = placement.on_device(by_source, given)
        behind = flow.runs(program, dataflow.upstream(program, given)) if placed.value else ()
        if placed.is_yes or (placed.value and "cuda" not in map(tree.method_name, behind)):
            return False
    return True


def _is_tensor(evidence: Evidence, node: ast.expr) -> bool:
    root = tree.root_name(node)
    from_torch = (
        root is not None and evidence.program.qualified(root) == "torch" and isinstance(node, ast.Call)
    )
    parts = (part for part in ast.walk(node) if isinstance(part, ast.expr))
    return not isinstance(node, (ast.Starred, ast.Tuple, ast.List, ast.Dict)) and (
        from_torch or any(objects.is_tensor(evidence.value(part)) for part in parts)
    )


def _gives_one_tensor(evidence: Evidence, call: ast.Call) -> bool:
    if objects.is_instance(evidence.value(call.func), *_GIVE_SEVERAL):
        return False
    around = tree.parent(call)
    if isinstance(around, ast.Attribute):
        return around.attr != "cpu" and (
            tree.call_of(around) is not None or around.attr in _TENSOR_ATTRIBUTES
        )
    is_unpacked = isinstance(around, ast.Assign) and isinstance(around.targets[0], (ast.Tuple, ast.List))
    returns = (value for forward in flow.callees(evidence.program, call) for value in flow.returned(forward))
    return not is_unpacked and not any(
        isinstance(value, (ast.Tuple, ast.List, ast.Dict)) for value in returns
    )


def _hands_model_to_cpu_code(evidence: Evidence, call: ast.Call) -> bool:
    if not flow.definitions(evidence.program, call.func) or placement.is_pasted_move(evidence.program, call):
        return False
    if not any(_is_moved_model(evidence, given) for given in tree.arguments(call)):
        return False
    functions = [f for f in flow.callees(evidence.program, call) if f.name != "__init__"]
    inner = [node for function in functions for node in ast.walk(function) if isinstance(node, ast.Call)]
    parameters = {parameter.arg for function in functions for parameter in function.args.args}
    calls_it = any(isinstance(node.func, ast.Name) and node.func.id in parameters for node in inner)
    return calls_it and not any(tree.method_name(node) == "to" for node in inner)
