"""A training step has no end, so XLA compiles a new and larger graph at each one.

XLA records operations, and runs them only at `torch_xla.sync()` or when a value is read. Without a sync,
each `.item()` compiles everything since the first step, and without any read the graph grows until memory
runs out.

     optimizer.step()
    +torch_xla.sync()

The fix is safe: it changes when the work is done, and not what is computed.
"""

from __future__ import annotations

import ast

from portnb.rules import Editor, Evidence, Findings, on_source, placement, training
from portnb.source import flow, tree

_TIDYING = ("step", "zero_grad", "update")


@on_source(rank=20)  # last, so that it sees the device that other rules chose
def unsynced_step(evidence: Evidence) -> Findings:
    program = evidence.program
    last_steps: dict[ast.AST, ast.Call] = {}
    for step in training.optimizer_steps(evidence):
        if (unit := _unit(evidence, step)) and not placement.is_managed(program, step):
            last_steps[unit] = step
    for unit, step in last_steps.items():
        if not placement.uses_xla(evidence) or _is_synced(evidence, unit):
            continue
        body: list[ast.stmt] = unit.body  # type: ignore[attr-defined]
        index = next(index for index, statement in enumerate(body) if tree.contains(statement, step))
        while index + 1 < len(body) and tree.method_name(getattr(body[index + 1], "value", None)) in _TIDYING:
            index += 1
        edit = Editor(evidence)
        edit.after(body[index], f"{edit.name('torch_xla.sync', step)}()  # ends the step: XLA runs it here")
        cause = (
            f"XLA only records operations until a step ends. Nothing ends one after `{tree.brief(step)}`, so "
            "each turn adds to one graph, which is compiled anew whenever a value is read."
        )
        yield evidence.finding(
            step, "The training step never ends", cause, edit.safe("End each step with a sync.")
        )


def _unit(evidence: Evidence, step: ast.Call) -> ast.AST | None:
    """The loop or function of which one turn or call is one step."""
    loops = tree.loops_around(step)
    for loop in loops:
        if any(tree.method_name(node) == "backward" for node in flow.runs(evidence.program, loop.body)):
            return loop
    return loops[0] if loops else tree.function_of(step)


def _is_synced(evidence: Evidence, unit: ast.AST) -> bool:
    program = evidence.program
    units = [unit]
    if isinstance(unit, tree.FUNCTIONS):
        units += [loop for call in flow.callers(program, unit) for loop in tree.loops_around(call)[:1]]
    if any(training.is_sync(program, node) for node in flow.runs(program, units)):
        return True
    sources = (
        o
        for loop in units
        if isinstance(loop, ast.For)
        for n in ast.walk(loop.iter)
        if isinstance(n, ast.expr)
        for o in flow.origins(program, n)
    )
    return any(
        "parallel_loader" in program.called(o) or tree.method_name(o) == "per_device_loader" for o in sources
    )
