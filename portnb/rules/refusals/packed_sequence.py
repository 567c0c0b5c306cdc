"""Packing a sequence that is on XLA gives a broken result, or kills the kernel.

The batch sizes of such a `PackedSequence` cannot be read, so the LSTM or `pad_packed_sequence` that gets it
says "its data is not allocated yet". With the lengths on XLA too and `enforce_sorted=False`, the process
aborts. The pasted function works out the order on the CPU, and leaves the data and its gradient on the
device:

    -packed = pack_padded_sequence(vectors, lengths, batch_first=True)
    +packed = pack_padded_on_device(vectors, lengths, batch_first=True)

`pack_sequence` is ported in the same way. Packing on the CPU, as in a `collate_fn`, is left alone.

The fix is safe: the packed values are the same. XLA still compiles once for each new set of lengths.
"""

from __future__ import annotations

import ast
from dataclasses import replace

from portnb.facts import placement
from portnb.live import objects
from portnb.model import Finding
from portnb.rules import MISSING, Editor, Evidence, Findings, on_reach, on_source
from portnb.rules.refusals._shared import is_inside
from portnb.source import flow, tree
from portnb.source.program import Program

MESSAGES = ("its data is not allocated yet",)
SIGN = "The tensors went through `pack_padded_sequence` or `pack_sequence` on XLA."
SOURCES = ("https://github.com/pytorch/xla/issues/1522",)
RECIPES = {
    "torch.nn.utils.rnn.pack_padded_sequence": "pack_padded_on_device",
    "torch.nn.utils.rnn.pack_sequence": "pack_list_on_device",
}


def _packings(program: Program) -> list[ast.Call]:
    """A `try` is no reason to leave one alone: it cannot catch an abort."""
    calls = (call for call in program.calls(*RECIPES) if not is_inside(call, "pack_padded_on_device"))
    return [
        call for call in calls if (data := _data(call)) and tree.method_name(program.value(data)) != "cpu"
    ]


def _data(call: ast.Call) -> ast.expr | None:
    return tree.argument(call, 0, "input") or tree.argument(call, None, "sequences")


@on_source()
def in_a_model(evidence: Evidence) -> Findings:
    program = evidence.program
    for call in _packings(program):
        owner = tree.enclosing(call, ast.ClassDef)
        in_model = owner is not None and any(
            tree.parent(f) is owner for f in flow.methods_named(program, "forward")
        )
        if (
            not program.has_run(call)
            and placement.uses_xla(evidence)
            and (in_model or placement.on_device(evidence, _data(call) or call).value)
        ):
            yield _finding(evidence, call)


@on_reach(_packings, times=3)
def about_to_pack(evidence: Evidence, call: ast.Call) -> Findings:
    data = _data(call)
    assert data is not None
    value = evidence.value(data)
    parts = [evidence.value(node) for node in tree.all_nodes(data)] if value is MISSING else [value]
    devices = {device for part in parts for device in objects.devices_of(part)}
    if "xla" in devices or (value is MISSING and not devices and placement.uses_xla(evidence)):
        unsorted = evidence.value(tree.argument(call, 3, "enforce_sorted")) is False
        yield replace(_finding(evidence, call), halts=unsorted)


def _finding(evidence: Evidence, call: ast.Call) -> Finding:
    edit = Editor(evidence)
    edit.replace(call.func, edit.recipe(f"packing.{RECIPES[evidence.program.called(call)]}", call))
    cause = (
        f"On XLA `{tree.brief(call.func)}` gives batch sizes that cannot be read, and with unsorted lengths "
        "on the device it kills the kernel."
    )
    fix = edit.fix("Work out the order on the CPU, and keep the data on the device.")
    return evidence.finding(call, "XLA cannot pack a sequence", cause, fix)
