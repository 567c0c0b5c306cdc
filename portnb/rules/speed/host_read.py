"""A value is read in the middle of a step, so the device computes it once for the read and again at the sync.

`.item()`, `float(loss)`, printing a tensor and giving one to a progress bar all make XLA run the graph so
far, while the host waits. After the sync the value is simply there.

    -history.append(loss.item())
     loss.backward()
     optimizer.step()
     torch_xla.sync()
    +history.append(loss.item())

What has to be computed for the read, or would change before the sync, is kept in a variable first. The fix
is safe: a statement moves only if it does no more than print, log or accumulate, and if all that it passes is
known not to use it, change what it uses, print, or leave the loop. Any other read stays, as a NaN guard must.
It is named once the run has shown that it costs an execution in each step.
"""

from __future__ import annotations

import ast

from portnb.facts import placement, training
from portnb.facts.profile import Profile
from portnb.fixes.deferral import Deferral
from portnb.rules import Editor, Evidence, Findings, on_loop, on_source
from portnb.rules.speed import _syncs
from portnb.source import edits, flow, tree

SOURCES = ("https://github.com/pytorch/xla/pull/2770",)
_TITLE = "A value is read before the step ends"
_SYNCS = ("torch_xla.sync", "torch_xla.core.xla_model.mark_step", training.OPTIMIZER_STEP)
_HIDDEN_READS = {
    "one_hot": "Without `num_classes`, `one_hot` reads the largest label.",
    "distributions": "A distribution checks its arguments on the host, unless it has `validate_args=False`.",
    "allclose": "`allclose` returns a Python bool.",
}


@on_source(phase="reads")
def read_before_sync(evidence: Evidence) -> Findings:
    return _reads_before(evidence, evidence.program.calls(*_SYNCS))


@on_loop()
def read_that_a_fix_added(evidence: Evidence, profile: Profile) -> Findings:
    """`boolean-mask` may just have put `.cpu()` into the step. Between two iterations, its statements can move."""
    program, key = evidence.program, tree.cell_of(profile.loop).key
    for loop in program.nodes(ast.For, ast.While) if "boolean-mask" in profile.explained else ():
        if tree.cell_of(loop).key == key and edits.follow(profile.loop, tree.cell_of(loop)) is loop:
            own = set(flow.each_iteration(program, tree.blocks(loop)[0]))
            yield from _reads_before(evidence, [call for call in program.calls(*_SYNCS) if call in own])


def _reads_before(evidence: Evidence, syncs: list[ast.Call]) -> Findings:
    program = evidence.program
    for call in syncs:
        sync = tree.statement_of(call)
        unit = next(iter(tree.loops_around(sync)), None) or tree.function_of(sync)
        if not (unit and isinstance(sync, ast.Expr) and training.is_sync(program, sync.value)):
            continue
        if program.has_run(sync) or not placement.uses_xla(evidence):
            continue
        deferral = Deferral(evidence, _since_last_sync(evidence, sync), sync)
        if not deferral.moved or not _syncs.on_device(evidence, unit):
            continue
        read = deferral.reads[deferral.moved[0]][0].node
        cause = (
            f"`{tree.brief(read)}` needs a value before `{tree.brief(call)}`, so in each step the device "
            "runs one graph for the read and another for the step, and the host waits between them."
        )
        deferral.apply(edit := Editor(evidence), sync)
        yield evidence.finding(read, _TITLE, cause, edit.fix("Read it after the sync."))


def _since_last_sync(evidence: Evidence, sync: ast.stmt) -> list[ast.stmt]:
    block = tree.block_of(sync)
    start = end = block.index(sync)
    while start:
        nodes = (*tree.walk(block[start - 1]), *flow.each_iteration(evidence.program, [block[start - 1]]))
        if any(training.is_sync(evidence.program, node) for node in nodes):
            break
        start -= 1
    return block[start:end]


@on_loop(phase="general", after="missing-sync")
def measured_read(evidence: Evidence, profile: Profile) -> Findings:
    if "tensor-branch" in profile.explained or len(profile.samples) < 2:
        return
    statements = list(profile.statements())
    end = max((index for index, (_, cost) in enumerate(statements) if cost.syncs), default=0)
    if statements[end][0] is profile.loop:  # a device loader ends the step
        return
    for statement, cost in statements[:end]:
        each_time = all(s.costs.get(statement) and s.costs[statement].executions for s in profile.samples)
        if each_time and not cost.syncs and not cost.fallbacks:
            shown = tree.brief(getattr(statement, "test", statement))
            called = " ".join(evidence.program.called(node) for node in tree.header(statement))
            hint = next((f" {text}" for word, text in _HIDDEN_READS.items() if word in called), "")
            cause = (
                f"`{shown}` makes the host wait for the device in the middle of each step, which runs "
                f"{profile.samples[-1].cost.executions} graphs where one would do.{hint}"
            )
            yield evidence.finding(statement, _TITLE, cause)
