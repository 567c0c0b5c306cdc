"""The notebook asks for a GPU, or settles for the CPU without one.

A TPU runtime has no CUDA. `"cuda"` fails there, and `"cuda" if torch.cuda.is_available() else "cpu"` picks
the CPU without a word, so the TPU stays idle.

    -device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    +device = torch_xla.device()

A device that was a string stays one: `"xla"`. Models, tensors and optimizer state that earlier cells put on
the old device are moved with it. A plain `"cpu"`, a choice that already knows XLA, and one inside the user's
own `try` stay as they are.

The fix is safe: results change only by the device's own rounding and random numbers.
"""

from __future__ import annotations

import ast

from portnb.facts import placement
from portnb.facts.device_choices import choices
from portnb.fixes import added
from portnb.fixes.device_variable import DeviceEditor
from portnb.rules import Editor, Evidence, Findings, on_source
from portnb.rules.devices._bring_along import bring_along
from portnb.source import scopes, tree
from portnb.source.program import Program

MESSAGES = ("Torch not compiled with CUDA enabled", "Found no NVIDIA driver", "No CUDA GPUs are available")
SIGN = 'The failing line uses a device that was set to `"cuda"`.'
SOURCES = ("https://github.com/pytorch/xla",)


def _makes_device(program: Program, node: ast.AST) -> bool:
    if program.called(node) == "torch.accelerator.current_accelerator":
        return not isinstance(tree.parent(node), ast.Attribute)
    return program.called(node) == "torch.device"


@on_source(phase="device")
def chosen_device(evidence: Evidence) -> Findings:
    program = evidence.program
    for choice in choices(program):
        edit = DeviceEditor(evidence)
        device = f"{edit.name('torch_xla.device', choice.node)}()"
        if not any(_makes_device(program, node) for node in ast.walk(choice.value)):
            device = '"xla"'  # that name works once torch_xla is imported
        edit.replace(choice.node, choice.statement.replace("{}", device))
        for statement in choice.also:
            edit.supersede(statement, choice.settled)
        live = bring_along(edit, [choice.node, *choice.also])
        shown = tree.brief(choice.node.test if isinstance(choice.node, ast.If) else choice.node, 80)
        if choice.optional:
            title = "The TPU would stay idle"
            cause = f"There is no GPU on a TPU runtime, so `{shown}` sends the work to the CPU."
        else:
            title, cause = (
                "This runtime has no GPU",
                f"`{shown}` asks for a device that a TPU runtime does not have.",
            )
        summary = "Choose the XLA device" + (
            ", and move there what earlier cells had placed." if live else "."
        )
        yield evidence.finding(choice.node, title, cause, edit.fix(summary, live=live))


@on_source(phase="device")
def device_of_a_tensor(evidence: Evidence) -> Findings:
    """`"cuda" if x.is_cuda else "cpu"` means the device of `x`, and knows only two."""
    for node in evidence.program.nodes(ast.IfExp):
        if isinstance(node.test, ast.Attribute) and node.test.attr == "is_cuda":
            kinds = [placement.device_kinds(evidence.program, part) for part in (node.body, node.orelse)]
            if kinds == [{"cuda"}, {"cpu"}] and placement.uses_xla(evidence):
                edit, tensor = Editor(evidence), node.test.value
                edit.replace(
                    node, f"{tree.operand(tensor)}.device" + ".type" * isinstance(node.body, ast.Constant)
                )
                cause = f"On XLA `{tree.brief(node.test)}` is False, so this chooses the CPU."
                yield evidence.finding(
                    node, "The TPU would stay idle", cause, edit.fix("Use the tensor's own device.")
                )


@on_source(phase="placement")
def variable_reused(evidence: Evidence) -> Findings:
    """The functions in which fixes named their `device` variable, once the user's code takes that name."""
    program, added_name = evidence.program, added.device_variable(evidence.program)
    bindings = program.every_binding(added_name.id, added_name) if added_name else ()
    values = {binding: scopes.assigned(binding) for binding in bindings}
    taken = [
        b for b, value in values.items() if not value or placement.device_kinds(program, value) != {"xla"}
    ]
    if added_name and taken and (uses := added.uses_in_functions(program, added_name.id)):
        edit = Editor(evidence)
        for use in uses:
            edit.replace(use, f"{edit.name('torch_xla.device', use)}()")
        cause = f"An earlier fix keeps the XLA device in `{added_name.id}`, and this line assigns that name."
        fix = edit.fix("Have the functions ask for the device themselves.")
        yield evidence.finding(taken[0], "The device's variable is reused", cause, fix)
