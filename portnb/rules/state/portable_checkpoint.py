"""A checkpoint saved from XLA will not open on a machine without torch-xla.

`torch.save` records each tensor's device, and `torch.load` then needs that device, whatever `map_location` says.

    -torch.save(model.state_dict(), "model.pt")
    +torch.save(model.state_dict(), "model.pt", pickle_module=cpu_pickle())

That short function is pasted above it. It changes how each tensor is written, wherever that lies, and nothing else. So
types, ties and attributes stay, and a plain `torch.load` reads the file. `xm.save` would turn each tuple into a list,
drop the layers' versions from a state dict, and write in only one of several processes.

A helper file that needs no other fix is only named, since the notebook would then need a fixed copy of it.

The fix is safe: the file holds the same values, and the model stays on the device.
"""

from __future__ import annotations

import ast

from portnb.facts import placement, training
from portnb.live import objects
from portnb.model import Finding
from portnb.rules import Editor, Evidence, Findings, on_reach, on_source
from portnb.source import flow, pasting, tree
from portnb.source.program import Program

MESSAGES = (r"Could not run 'aten::empty_strided' with arguments from the 'XLA' backend",)
SIGN = "It is raised by `torch.load`, on a machine without torch-xla."
_RECIPE = "cpu_pickle"


def _saves(program: Program) -> list[ast.Call]:
    return [c for c in program.calls("torch.save") if pasting.name_called(_pickle_module(c)) != _RECIPE]


def _pickle_module(save: ast.Call) -> ast.expr | None:
    return tree.argument(save, 2, "pickle_module")


@on_source()
def saved_state(evidence: Evidence) -> Findings:
    program = evidence.program
    for call in _saves(program):
        saved = tree.argument(call, 0, "obj")
        if saved is None or not placement.uses_xla(evidence):
            continue
        parts = [node for part in _not_moved(program, saved) for node in ast.walk(part)]
        owners = [tree.receiver(node) for node in parts if tree.method_name(node) == "state_dict"]
        models = [owner for owner in owners if not training.is_optimizer(evidence, owner)]
        models = [model for model in models if not _is_scheduler(model)]
        if any(not placement.on_device(evidence, model).is_no for model in models):
            yield _finding(evidence, call, saved)


@on_reach(_saves)
def saved_value(evidence: Evidence, call: ast.Call) -> Findings:
    saved = tree.argument(call, 0, "obj")
    if saved is None:
        return
    left = [part for part in _saved_parts(saved) if _not_moved(evidence.program, part)]
    parts = [node for part in left for node in ast.walk(part) if isinstance(node, (ast.Name, ast.Attribute))]
    whole = [
        p
        for p in parts
        if not isinstance(around := tree.parent(p), ast.Attribute)
        or around.attr in ("state_dict", "detach", "clone")
    ]
    if any("xla" in objects.devices_of(evidence.value(part)) for part in whole):
        yield _finding(evidence, call, saved)


def _saved_parts(saved: ast.expr) -> list[ast.expr]:
    """What is saved, taken apart where it is written out as a dict, list or tuple."""
    parts = saved.values if isinstance(saved, ast.Dict) else getattr(saved, "elts", None)
    return [saved] if parts is None else [inner for part in parts for inner in _saved_parts(part)]


def _is_scheduler(node: ast.expr) -> bool:
    return any(word in tree.text(node).lower() for word in ("sched", "scaler"))


def _not_moved(program: Program, saved: ast.expr) -> list[ast.expr]:
    """The parts of what is saved whose code copies nothing to the CPU."""
    is_copy = isinstance(saved, ast.Call) and placement.copies_to_cpu(program, saved)
    origins = [] if is_copy else flow.origins(program, saved)
    return [p for origin in origins for p in _saved_parts(origin) if not placement.copies_to_cpu(program, p)]


def _finding(evidence: Evidence, call: ast.Call, saved: ast.expr) -> Finding:
    cause = f"`{tree.brief(saved)}` holds XLA tensors, and a file of those opens only where torch-xla is installed."
    title, cell = "The checkpoint would open only on XLA", tree.cell_of(call)
    if cell.path and not cell.previous:
        return evidence.finding(call, title, f"{cause} In `{cell.path}`, save CPU copies.")
    edit = Editor(evidence)
    recipe = edit.recipe(f"saving.{_RECIPE}", call)
    if own := _pickle_module(call):
        edit.wrap(own, f"{recipe}(", ")")
    else:
        edit.add_argument(call, f"pickle_module={recipe}()")
    return evidence.finding(call, title, cause, edit.fix("Write them as CPU tensors."))
