"""A diffusers scheduler that has served in training compiles a graph for each time step that it samples.

`add_noise` leaves the scheduler's table on the device. `step` then picks one entry from it, and XLA builds each new
position into the graph. Entries of a table on the host reach the graph as data.

     for t in scheduler.timesteps:
    +    scheduler.alphas_cumprod = scheduler.alphas_cumprod.cpu()
         x = scheduler.step(model(x, t).sample, t, x).prev_sample

The fix is safe: the values are the same, a new scheduler has its table on the host too, and `add_noise` moves it back.
"""

from __future__ import annotations

import ast

from portnb.facts import library_objects
from portnb.live import objects
from portnb.rules import Editor, Evidence, Findings, on_reach
from portnb.source import tree
from portnb.source.program import Program

SOURCES = ("https://github.com/huggingface/diffusers/blob/main/src/diffusers/schedulers/scheduling_ddpm.py",)
_TABLE = "alphas_cumprod"


def _steps(program: Program) -> list[ast.Call]:
    return [call for call in program.methods("step") if library_objects.are_used(program) and call.args]


@on_reach(_steps, times=2)
def table_on_device(evidence: Evidence, call: ast.Call) -> Findings:
    scheduler = evidence.value(tree.receiver(call))
    if not library_objects.is_from(scheduler, "diffusers.SchedulerMixin"):
        return
    table, text = vars(scheduler).get(_TABLE), f"{tree.operand(tree.receiver(call))}.{_TABLE}"
    is_read = any(node.attr == _TABLE for node in evidence.program.nodes(ast.Attribute))
    if objects.devices_of(table) == {"xla"} and not is_read:
        (edit := Editor(evidence)).before(call, f"{text} = {text}.cpu()")
        cause = f"`{text}` is on the device, and `{tree.brief(call)}` reads another entry of it each time."
        yield evidence.finding(
            call, "Each time step compiles anew", cause, edit.fix("Keep the table on the host.")
        )
