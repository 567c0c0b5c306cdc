"""A `backward()` on the CPU, before XLA was first used, breaks every later one on XLA.

Autograd makes its queues, one for each device, at the first backward pass of the process. If the XLA device
did not exist by then it never gets one, and torch stops at `device_ready_queues_ ... INTERNAL ASSERT FAILED`.

    +torch.autograd.set_multithreading_enabled(False)
     loss.backward()

The fix is safe: backward then runs in the calling thread, and gives the same gradients. In a fresh kernel,
calling `torch_xla.device()` before the first backward pass prevents the fault too.
"""

from __future__ import annotations

from portnb.live import objects
from portnb.model import Undo
from portnb.rules import Editor, Evidence, Findings, on_error
from portnb.source import tree

SOURCES = ("https://github.com/pytorch/xla/issues/4174",)


@on_error(r"device_ready_queues_.*INTERNAL ASSERT FAILED")
def missing_queue(evidence: Evidence) -> Findings:
    failed, top = evidence.site.node, tree.top_statement(evidence.stack[0].node)
    edit = Editor(evidence)
    setter = edit.name("torch.autograd.set_multithreading_enabled", top)
    edit.before(top, f"{setter}(False)  # autograd started before XLA did, and has no thread for it")
    cause = (
        "An earlier `backward()` ran on the CPU before the XLA device existed, so autograd has no queue for that "
        f"device and `{tree.brief(failed)}` cannot start."
    )
    # The pass fails as it queues its first XLA node, before any gradient has been added.
    fix = edit.fix("Run backward passes in the calling thread.", live=_single_threaded, retry=-1)
    yield evidence.finding(failed, "Autograd started before the XLA device", cause, fix)


def _single_threaded() -> Undo:
    setter = objects.lookup("torch.autograd.set_multithreading_enabled")
    setter(False)
    return lambda: setter(True) and None
