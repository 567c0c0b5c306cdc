"""The notebook has a setting for its device, knows of a GPU, and has the setting at `"cpu"`.

    -config = {"device": "cpu"}  # or "cuda"
    +config = {"device": "xla"}  # or "cuda"

It is found where a model that an optimizer trains is moved by that setting, and either a comment on its line
or the choice that it overrides speaks of a GPU. A plain `"cpu"` is taken to be deliberate, and so is one in a
notebook that already trains something on XLA.

The fix is unsafe only in that it guesses intent: results change by the device's own rounding.
"""

from __future__ import annotations

import ast
import re

from portnb.facts import placement, training
from portnb.rules import Editor, Evidence, Findings, on_source
from portnb.rules.devices._bring_along import bring_along
from portnb.source import flow, scopes, tree
from portnb.source.program import Program

_GPU = re.compile(r"(?i)#.*(cuda|gpu)")


@on_source(phase="device", after="device-choice")
def set_to_cpu(evidence: Evidence) -> Findings:
    program = evidence.program
    for setting, model in _settings(program).items() if training.optimizer_steps(evidence) else ():
        edit = Editor(evidence)
        edit.name("torch_xla.device", setting)  # the name "xla" works once torch_xla is imported
        edit.replace(setting, '"xla"')
        live = bring_along(edit, [setting])
        cause = f"This setting puts `{tree.brief(model, 40)}` on the CPU, so it is trained there."
        fix = edit.offer("Choose the XLA device.", "The CPU may have been chosen on purpose.", live=live)
        yield evidence.finding(setting, "The TPU would stay idle", cause, fix)


def _settings(program: Program) -> dict[ast.expr, ast.expr]:
    """Each such `"cpu"`, with a model that it places. None if a trained model goes anywhere else."""
    owners = map(tree.receiver, program.methods("parameters", "named_parameters"))
    trained = [o for o in owners if any(training.builds_optimizer(program, a) for a in tree.ancestors(o))]
    made = {origin for model in trained for origin in flow.origins(program, model)}
    found = {}
    for call in program.methods("to"):
        model, device = tree.receiver(call), placement.device_argument(program, call)
        if device is None or not (call in made or made.intersection(flow.origins(program, model))):
            continue
        if placement.device_kinds(program, device) != {"cpu"}:
            return {}
        for origin in placement.device_origins(program, device):
            is_setting = placement.device_text(origin) == "cpu" and not tree.contains(call, origin)
            if is_setting and _knows_of_a_gpu(program, origin):
                found[origin] = model
    return found


def _knows_of_a_gpu(program: Program, setting: ast.expr) -> bool:
    cell, statement = tree.cell_of(setting), tree.statement_of(setting)
    if _GPU.search(cell.text[tree.span(setting)[1] :].partition("\n")[0]):
        return True
    target = statement.targets[0] if isinstance(statement, ast.Assign) else None
    earlier = program.bindings(target.id, statement) if isinstance(target, ast.Name) else []
    values = filter(None, map(scopes.assigned, earlier))
    return any(placement.device_kinds(program, value) - {"cpu"} for value in values)
