"""A library would have picked the GPU by itself, and on a TPU runtime picks the CPU.

    -model = AutoModelForCausalLM.from_pretrained(name, device_map="auto")
    +model = AutoModelForCausalLM.from_pretrained(name, device_map="xla")
    -classify = pipeline("sentiment-analysis")
    +classify = pipeline("sentiment-analysis", device="xla")

sentence-transformers does the same. A pipeline even takes a model that is on XLA back to the CPU. A device that
is given as the CPU stays.

The fix is safe: results change only by the device's own rounding. A map that names several devices is
only offered, since the whole model must then fit on one.
"""

from __future__ import annotations

import ast
from functools import partial
from typing import Any

from portnb.facts import library_objects, placement
from portnb.fixes import wrapping
from portnb.live import moves, objects
from portnb.model import Undo
from portnb.rules import MISSING, Editor, Evidence, Findings, on_source
from portnb.source import flow, tree

_AUTOMATIC = ("auto", "balanced", "balanced_low_0", "sequential")


@on_source(phase="device", after="device-choice")
def chosen_by_a_library(evidence: Evidence) -> Findings:
    for call in library_objects.constructions(evidence, "model", "diffusion", "pipeline", "encoder"):
        kind, mapped = library_objects.made_by(evidence, call), tree.keyword(call, "device_map")
        given = tree.argument(call, 2 if kind == "encoder" else None, "device")
        picks = kind in ("pipeline", "encoder") and not (given or mapped or tree.unpacks_keywords(call))
        chosen = mapped.value if mapped else given if kind == "pipeline" else None
        devices = _devices(evidence, chosen) if chosen else set()
        is_taken_back = kind == "pipeline" and mapped and "xla" in devices
        if not (picks or is_taken_back or devices - {"cpu", "disk", "xla", ""}):
            continue
        edit = Editor(evidence)
        edit.name("torch_xla.device", call)  # the name "xla" works once torch_xla is imported
        _choose_xla(edit, call, mapped)
        value = wrapping.made(evidence, call)
        live = None if value is MISSING else partial(_move, value)
        summary = "Choose the XLA device."
        if any(
            isinstance(o, ast.Dict) and len(set(map(ast.dump, o.values))) > 1
            for o in _origins(evidence, chosen)
        ):
            fix = edit.offer(summary, "The whole model must fit on one device.", live=live)
        else:
            fix = edit.fix(summary, live=live)
        cause = f"`{tree.brief(call)}` looks for a GPU and does not know XLA, so it would run on the CPU."
        yield evidence.finding(call, "The TPU would stay idle", cause, fix)


def _origins(evidence: Evidence, node: ast.expr | None) -> list[ast.expr]:
    return flow.origins(evidence.program, node) if node else []


def _devices(evidence: Evidence, node: ast.expr) -> set[str]:
    """The kinds of device that a `device_map` or a `device` may name. One that is not known is ""."""
    found = placement.device_kinds(evidence.program, node)
    for origin in _origins(evidence, node):
        value = evidence.known_value(origin)
        if isinstance(origin, ast.Dict):
            found |= {kind for part in origin.values for kind in _devices(evidence, part)}
        elif (
            value in _AUTOMATIC if isinstance(value, str) else type(value) is int and value >= 0
        ) or evidence.program.called(origin) == "torch.cuda.current_device":
            found.add("cuda")
    return found


def _choose_xla(edit: Editor, call: ast.Call, mapped: ast.keyword | None) -> None:
    evidence = edit.evidence
    kind = library_objects.made_by(evidence, call)
    if mapped and any(
        "diffusers." in c for c in library_objects.lineage(evidence, library_objects.maker(call))
    ):
        edit.drop_arguments(call, mapped)
        edit.append(call, '.to("xla")')
    elif mapped:
        edit.replace(mapped, 'device="xla"' if kind == "pipeline" else 'device_map="xla"')
    else:
        edit.set_keyword(call, "device", '"xla"')
    model = tree.argument(call, 1, "model") if kind == "pipeline" else None
    if (
        model
        and "model" in library_objects.of(evidence, model)
        and not placement.on_device(evidence, model).value
    ):
        # The pipeline's own move would part tied weights, and the model from its optimizer.
        edit.wrap(model, f"{edit.recipe('placement.move_in_place', call)}(", ', "xla")')


def _move(value: Any) -> Undo:
    models = filter(objects.is_module, (value, *vars(value).values()))
    undos = [moves.in_place(model, "xla") for model in models]
    if library_objects.of_value(value) == "pipeline":
        undos.append(moves.Variable.attribute(value, "device").set(value.model.device))
    return moves.together(undos)
