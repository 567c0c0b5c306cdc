"""A value is read in the middle of a step, so the device computes it once for the read and again at the sync.

`.item()`, `float(loss)`, printing a tensor and giving one to a progress bar all make XLA run the graph so
far, while the host waits. After the sync the value is simply there.

    -history.append(loss.item())
     loss.backward()
     optimizer.step()
     torch_xla.sync()
    +history.append(loss.item())

What has to be computed for the read, or would change before the sync, is kept in a variable first. The fix
is safe: a statement moves only if nothing that it passes uses it or changes what it uses, and output keeps
its order. A read that cannot move is named, once the run has shown that it costs an execution in each step.
"""

from __future__ import annotations

import ast

from portnb.facts import placement, training
from portnb.facts.profile import Profile
from portnb.rules import Editor, Evidence, Findings, on_loop, on_source
from portnb.rules.speed import _steps
from portnb.rules.speed._deferral import Deferral, Planner, is_computed
from portnb.rules.speed._text import with_variables
from portnb.rules.speed._values import Read, may_read, path
from portnb.source import edits, flow, layout, tree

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
    """`boolean-mask` may just have put `.cpu()` into the step. Between two turns, its statements can move."""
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
        block = tree.block_of(sync)
        if program.has_run(sync) or not may_read(
            program, flow.each_iteration(program, block[: block.index(sync)])
        ):
            continue
        updates = program.called(call) == training.OPTIMIZER_STEP
        planner = Planner(evidence, _since_last_sync(evidence, sync), updates)
        plan = planner.plan()
        if not plan.moved or not placement.uses_xla(evidence) or not _steps.on_device(evidence, unit):
            continue
        read = planner.values.reads[plan.moved[0]][0].node
        cause = (
            f"`{tree.brief(read)}` needs a value before `{tree.brief(call)}`, so in each step the device "
            "runs one graph for the read and another for the step, and the host waits between them."
        )
        edit = _deferred(evidence, plan, sync)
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


def _deferred(evidence: Evidence, plan: Deferral, sync: ast.stmt) -> Editor:
    edit, below, taken = Editor(evidence), [], set[str]()
    for statement in plan.moved:
        names, kept = {}, []
        for read in plan.kept[statement]:
            one_line = read.tensor.lineno == read.tensor.end_lineno
            text = tree.text(read.tensor) if one_line else ast.unparse(read.tensor)
            name = names[read.tensor] = _name_for(edit, statement, read, taken)
            kept.append(f"{name} = {text}" + ("" if is_computed(read) else ".detach().clone()"))
        code = with_variables(statement, names)
        comment = tree.cell_of(statement).text[tree.span(statement)[1] : layout.line_end(statement)]
        if kept:
            edit.replace(statement, "\n".join(kept))
        else:
            edit.remove(statement)
        below.append(code if kept or "#" not in comment else code + comment.lstrip(";"))
    edit.after(sync, "\n".join(below))
    return edit


def _name_for(edit: Editor, statement: ast.stmt, read: Read, taken: set[str]) -> str:
    target = getattr(statement, "target", None) or getattr(statement, "targets", [None])[0]
    value = getattr(statement, "value", None)
    about = target or (value if value and tree.method_name(value) else read.tensor)
    name = f"step_{path(about).rpartition('.')[2] or 'value'}"
    number = 1
    while (fresh := edit.fresh(name if number == 1 else f"{name}_{number}", statement)) in taken:
        number += 1
    taken.add(fresh)
    return fresh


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
