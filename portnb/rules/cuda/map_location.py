"""`torch.load` cannot restore tensors to XLA, nor to a GPU that is not there.

That is so whether `map_location` names the device, or the file was saved from a GPU and names it itself.

    -model.load_state_dict(torch.load(path, map_location=device))
    -extras = torch.load(other, map_location="cuda:0")
    +model.load_state_dict(torch.load(path, map_location="cpu"))
    +extras = on_device(torch.load(other, map_location="cpu"), device)

`load_state_dict` copies to the device by itself. Where what was loaded is used in any other way, the pasted
`on_device` moves it as `map_location` would have.

The fix is safe: the same values are loaded. A tensor and a view of it no longer share their memory once moved.
"""

from __future__ import annotations

import ast

from portnb.facts import gpu, placement
from portnb.rules import Editor, Evidence, Findings, on_error, on_source
from portnb.rules.cuda import _gpu, _moves
from portnb.source import flow, tree
from portnb.source.program import Program

MESSAGES = (
    r"Attempting to deserialize object on (a )?(CUDA|NPU|MLU)",
    r"don't know how to restore data location of .* \(tagged with (xla|npu|mlu)",
    r"supported devices include CPU, CUDA.* however got XLA",
)
SOURCES = ("https://github.com/huggingface/transformers/issues/7976",)
_POSITIONS = {
    "torch.load": 1,
    "torch.jit.load": 1,
    "torch.hub.load_state_dict_from_url": 2,
    "torch.utils.model_zoo.load_url": 2,
}
_TITLE = "The checkpoint cannot be restored to that device"


@on_source(phase="device", after="device-choice")
def mapped_to_device(evidence: Evidence) -> Findings:
    program = evidence.program
    for call in (*program.calls(*_POSITIONS), *program.methods("load_from_checkpoint")):
        given = _location(program, call)
        if given and _names_accelerator(evidence, given) and gpu.is_reached(program, call):
            cause = f"`{tree.brief(given)}` is not a place to which torch can load on a TPU runtime."
            edit = _through_cpu(evidence, call, given)
            yield evidence.finding(call, _TITLE, cause, edit.fix(_summary(edit)))


@on_error("|".join(MESSAGES), on_cpu_too=True)
def refused_location(evidence: Evidence) -> Findings:
    program, call = evidence.program, evidence.site.node
    if not isinstance(call, ast.Call):
        return
    if program.called(call) not in _POSITIONS and tree.method_name(call) != "load_from_checkpoint":
        return
    given = _location(program, call)
    if given and evidence.value(given) is not None:
        edit = _through_cpu(evidence, call, given)
        cause = f"`{tree.brief(given)}` is not a place to which torch can load on a TPU runtime."
    else:
        edit = Editor(evidence)
        if given:
            edit.replace(given, '"cpu"')
        else:
            edit.set_keyword(call, "map_location", '"cpu"')
        cause = f"The file that `{tree.brief(call)}` reads was saved from a device that is not here."
    yield evidence.finding(call, _TITLE, cause, edit.fix(_summary(edit)))


def _location(program: Program, call: ast.Call) -> ast.expr | None:
    return tree.argument(call, _POSITIONS.get(program.called(call)), "map_location")


def _names_accelerator(evidence: Evidence, given: ast.expr) -> bool:
    program = evidence.program
    if placement.device_kinds(program, given) & {*gpu.KINDS} or placement.is_xla(evidence, given):
        return True
    for origin in flow.origins(program, given):
        if isinstance(origin, ast.Lambda) and tree.method_name(origin.body) in gpu.KINDS:
            return True
        if isinstance(origin, ast.Dict) and any(placement.device_text(v) in gpu.KINDS for v in origin.values):
            return True
    return False


def _through_cpu(evidence: Evidence, call: ast.Call, given: ast.expr) -> Editor:
    edit = _moves.editor(evidence)
    edit.replace(given, '"cpu"')
    if not _is_placed_later(evidence.program, call):
        variable = isinstance(given, (ast.Name, ast.Attribute)) and placement.is_xla(evidence, given)
        device = tree.text(given) if variable else _moves.device(edit, call)
        edit.wrap(call, f"{edit.recipe('loading.on_device', call)}(", f", {device})")
    return edit


def _summary(edit: Editor) -> str:
    return "Load to the CPU, then move." if len(edit.edits) > 1 else "Load to the CPU."


def _is_placed_later(program: Program, node: ast.AST, follow: bool = True) -> bool:
    """Whether all that is done with a loaded value is to move it, or to copy it into a model or optimizer."""
    while isinstance(around := tree.parent(node), ast.Subscript) and around.value is node:
        node = around
    if isinstance(around, ast.Expr):  # nothing is done with it
        return True
    if tree.method_name(around) == "load_state_dict" or _gpu.chained(node)[:1] in (["to"], ["cuda"], ["cpu"]):
        return True
    if not (follow and isinstance(around, ast.Assign) and isinstance(target := around.targets[0], ast.Name)):
        return False
    named = (name for name in program.nodes(ast.Name) if name.id == target.id and name is not target)
    reads = [name for name in named if target in program.bindings(name.id, name)]
    return bool(reads) and all(_is_placed_later(program, read, follow=False) for read in reads)
