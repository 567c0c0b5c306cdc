"""The code saves a Cambricon offline model, which only the MLU's tools can write.

After `save_as_cambricon`, the next fused run writes a `.cambricon` file. XLA has no such step. The nearest
thing is a `torch.export` file, which Cambricon's runtime cannot load.

    -ct.save_as_cambricon("net")
    +# Not on XLA: the offline model "net". The nearest is torch.export.save.

The fix is offered, because the file is then no longer written.
"""

from __future__ import annotations

from portnb.rules import Editor, Evidence, Findings, on_error, on_source
from portnb.rules.accelerators import _vendors
from portnb.source import tree

MESSAGES = ()
SOURCES = ("https://github.com/Cambricon/catch",)


@on_source(phase="versions")
@on_error(_vendors.FAILURE, on_cpu_too=True)
def offline_model(evidence: Evidence) -> Findings:
    for use in _vendors.uses(evidence.program):
        if use.dotted != _vendors.OFFLINE or not _vendors.is_behind(evidence, use):
            continue
        edit, fix = Editor(evidence), None
        name = tree.argument(use.call, 0, "model_name") if use.call else None
        if (statement := use.statement) and name:
            if tree.constant(name) == "":  # this only turns the saving off again
                edit.remove(statement)
            else:
                note = (
                    f"# Not on XLA: the offline model {tree.brief(name)}. The nearest is torch.export.save."
                )
                edit.replace(statement, f"pass  {note}" if len(tree.block_of(statement)) == 1 else note)
            fix = edit.offer("Go on without the offline model.", "No `.cambricon` file is written.")
        cause = (
            f"`{tree.brief(use.call or use.node)}` is part of saving an offline model for Cambricon's "
            "runtime, and XLA has no counterpart. The nearest is "
            "`torch.export.save(torch.export.export(model, inputs), path)`."
        )
        yield evidence.finding(use.node, "An offline model cannot be saved on XLA", cause, fix)
