"""Kaggle's environment describes one process, so starting one for each chip fails.

Kaggle sets `TPU_PROCESS_ADDRESSES=local` and `CLOUD_TPU_TASK_ID`, and torch-xla works out each worker's own only
where they are not set.

    +os.environ.pop("TPU_PROCESS_ADDRESSES", None)
    +os.environ.pop("CLOUD_TPU_TASK_ID", None)
     xmp.spawn(worker, start_method="fork")

The fix is safe: the workers could not start. It is made only where the variable is set, and is harmless elsewhere.
"""

from __future__ import annotations

import ast

from portnb.facts.placement import LAUNCHERS
from portnb.rules import Editor, Evidence, Findings, on_reach
from portnb.source import tree
from portnb.source.program import Program
from portnb.targets import xla_host

MESSAGES = (r"Expected \d+ worker addresses, got \d+",)
SOURCES = ("https://github.com/Kaggle/docker-python/tree/main/tpu",)
_VARIABLES = ("TPU_PROCESS_ADDRESSES", "CLOUD_TPU_TASK_ID")
_ONE_PROCESS = ((2, "nprocs"), (2, "num_processes"), (3, "debug_single_process"))  # as in `LAUNCHERS`


def _launches(program: Program) -> list[ast.Call]:
    return program.calls(*LAUNCHERS)


@on_reach(_launches, after="spawn-options")
def one_address(evidence: Evidence, call: ast.Call) -> Findings:
    size = tree.argument(call, *_ONE_PROCESS[LAUNCHERS.index(evidence.program.called(call))])
    if not xla_host.has_one_worker_address() or (size and evidence.known_value(size) == 1):
        return
    edit = Editor(evidence)
    edit.before(
        call, "\n".join(f'{edit.name("os.environ", call)}.pop("{name}", None)' for name in _VARIABLES)
    )
    cause = (
        f"`{_VARIABLES[0]}` gives one address, as Kaggle sets it, and "
        f"`{tree.brief(call.func)}` needs one for each chip."
    )
    fix = edit.fix("Let torch-xla work the addresses out.")
    yield evidence.finding(call, "The workers would have no addresses", cause, fix)
