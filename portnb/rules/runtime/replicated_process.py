"""With several chips, Accelerate takes one process for one of as many workers.

The Trainer is built on it. On Kaggle's eight chips the notebook then gets an eighth of the batches, and the kernel
dies when it waits for the other workers' gradients. Under SPMD the chips count as one device.

    +xr.use_spmd()
     accelerator = Accelerator()

The fix is safe: the process sees all the data, in batches of the size that was set. It is made where several
chips are in sight, and nothing starts a process for each. SPMD must be on before the device is used, so after that
the cell stops, and asks for a restart.
"""

from __future__ import annotations

import ast
import re

from portnb.facts import placement
from portnb.rules import Editor, Evidence, Findings, on_source
from portnb.source import flow, tree
from portnb.source.program import Program
from portnb.targets import xla_host, xla_metrics

SOURCES = ("https://github.com/huggingface/transformers/issues/29935",)
_TITLE = "One process would stand for several"
_STARTS_ACCELERATE = re.compile(
    r"accelerate\.(\w+\.)?(Accelerator|PartialState)|(transformers|sentence_transformers)\..*(Trainer|TrainingArguments)"
    r"|trl\.\w+(Trainer|Config)"
)


def _starts(evidence: Evidence) -> list[ast.Call]:
    program = evidence.program
    calls = [call for call in program.nodes(ast.Call) if _STARTS_ACCELERATE.fullmatch(program.called(call))]
    flags = (tree.argument(call, None, name) for call in calls for name in ("cpu", "use_cpu"))
    return (
        [] if any(flag and evidence.known_value(flag) for flag in flags) else sorted(calls, key=program.order)
    )


@on_source(phase="placement")
def several_chips(evidence: Evidence) -> Findings:
    program = evidence.program
    if evidence.namespace is None or not program.mentioning("accelerate|transformers|trl"):
        return
    if not (calls := _starts(evidence)) or (chips := xla_host.visible_chips()) < 2 or xla_metrics.is_spmd():
        return
    everything = placement.of_every_cell(evidence).program
    if everything.calls("torch_xla.runtime.use_spmd", *placement.LAUNCHERS):
        return
    call = calls[0]
    in_cell = tree.cell_of(call).key == program.cell.key
    if tree.function_of(call) and in_cell and not _is_run(program, call):
        return  # a later cell may give the function to a launcher
    at = tree.top_statement(call) if in_cell else program.cell.tree.body[0]
    edit = Editor(evidence)
    edit.before(at, f"{edit.name('torch_xla.runtime.use_spmd', at)}()")
    cause = (
        f"`{tree.brief(call.func)}` would take this process for one of {chips} workers, give it that share of the "
        "batches, and abort when it waits for the others."
    )
    yield evidence.finding(call, _TITLE, cause, edit.fix("Treat the chips as one device."))


def _is_run(program: Program, call: ast.Call) -> bool:
    statements = [s for s in program.cell.tree.body if not isinstance(s, tree.SCOPES)]
    return call in flow.runs(program, statements)
