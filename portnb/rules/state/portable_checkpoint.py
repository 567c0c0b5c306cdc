"""A checkpoint saved from XLA will not open on a machine without torch-xla.

`torch.save` records each tensor's device, and `torch.load` then needs that device, whatever `map_location` says.

    -torch.save(model.state_dict(), "model.pt")
    +xm.save(model.state_dict(), "model.pt")

`xm.save` writes CPU copies. For a whole module, or with further options, the value is wrapped in `to_cpu`, a
short function pasted above it.

The fix is safe: the file holds the same values, and the model stays on the device.
"""

from __future__ import annotations

import ast

from portnb.live import objects
from portnb.model import Finding
from portnb.rules import Editor, Evidence, Findings, on_reach, on_source, placement, training
from portnb.source import flow, tree
from portnb.source.program import Program

MESSAGES = (r"Could not run 'aten::empty_strided' with arguments from the 'XLA' backend",)
SIGN = "It is raised by `torch.load`, on a machine without torch-xla."


def _saves(program: Program) -> list[ast.Call]:
    return program.calls("torch.save")


@on_source(rank=12)
def saved_state(evidence: Evidence) -> Findings:
    program = evidence.program
    for call in _saves(program):
        saved = tree.argument(call, 0, "obj")
        if saved is None or not placement.uses_xla(evidence) or _is_moved(program, saved):
            continue
        parts = [node for origin in flow.origins(program, saved) for node in ast.walk(origin)]
        owners = [tree.receiver(node) for node in parts if tree.method_name(node) == "state_dict"]
        models = [owner for owner in owners if not training.is_optimizer(evidence, owner)]
        if any(
            placement.is_on_xla(evidence, model) is not False for model in models if not _is_scheduler(model)
        ):
            yield _finding(evidence, call, saved, plain=True)


@on_reach(_saves)
def saved_value(evidence: Evidence, call: ast.Call) -> Findings:
    saved = tree.argument(call, 0, "obj")
    if saved is None or _is_moved(evidence.program, saved):
        return
    parts = [node for node in ast.walk(saved) if isinstance(node, (ast.Name, ast.Attribute))]
    whole = [
        p
        for p in parts
        if not isinstance(around := tree.parent(p), ast.Attribute)
        or around.attr in ("state_dict", "detach", "clone")
    ]
    values = [value for part in whole if "xla" in objects.devices_of(value := evidence.value(part))]
    if values:
        nested = [value for value in values if objects.is_module(value) or not objects.is_tensor(value)]
        yield _finding(evidence, call, saved, plain=not nested or "state_dict" in tree.text(saved))


def _is_scheduler(node: ast.expr) -> bool:
    return any(word in tree.text(node).lower() for word in ("sched", "scaler"))


def _is_moved(program: Program, saved: ast.expr) -> bool:
    parts = [node for origin in (saved, *flow.origins(program, saved)) for node in ast.walk(origin)]
    return any(tree.method_name(n) == "cpu" or (isinstance(n, ast.Name) and n.id == "to_cpu") for n in parts)


def _finding(evidence: Evidence, call: ast.Call, saved: ast.expr, plain: bool) -> Finding:
    edit = Editor(evidence)
    if (
        plain
        and len([*call.args, *call.keywords]) == 2
        and all(word.arg in ("obj", "f") for word in call.keywords)
    ):
        for word in call.keywords:
            start = tree.span(word)[0]
            edit.splice(
                word, start, start + len(word.arg or ""), "data" if word.arg == "obj" else "file_or_path"
            )
        edit.replace(call.func, edit.name("torch_xla.core.xla_model.save", call))
    else:
        edit.wrap(saved, f"{edit.recipe('placement.to_cpu', call)}(", ")")
    cause = f"`{tree.brief(saved)}` holds XLA tensors, and a file of those opens only where torch-xla is installed."
    return evidence.finding(
        call, "The checkpoint would open only on XLA", cause, edit.safe("Save CPU copies.")
    )
