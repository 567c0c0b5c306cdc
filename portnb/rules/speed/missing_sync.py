"""A step has no end, so XLA compiles a new and larger graph at each one.

XLA records operations, and runs them only at `torch_xla.sync()` or when a value is read. Without a sync,
each `.item()` compiles everything since the first step, and without any read the graph grows until memory
runs out.

     optimizer.step()
    +torch_xla.sync()

Training, gradient accumulation, manual updates, evaluation and generation each get one sync in each iteration, however
many optimizers step in it. None is added where a device loader, Lightning, the Hugging Face Trainer or
Accelerate makes one, to a loop that works on the CPU, or to an evaluation that reads all it computes. A
`continue`, `break` or `return` that would skip the sync gets its own.
A loop that reads each parameter's gradient gets a sync above it.

The fix is safe: it changes when the work is done, and not what is computed.
"""

from __future__ import annotations

import ast
from collections.abc import Callable

from portnb.facts import placement, training
from portnb.facts.models import in_forward, is_model
from portnb.facts.profile import LONG_GRAPH, Profile, TensorFact
from portnb.facts.reads import StepReads, is_in_place
from portnb.facts.training import Unit, is_backward
from portnb.fixes.deferral import Deferral
from portnb.live import objects
from portnb.rules import Editor, Evidence, Findings, on_loop, on_reach, on_source
from portnb.rules.speed import _syncs
from portnb.source import flow, tree
from portnb.targets import xla

SOURCES = ("https://github.com/pytorch/xla/issues/6948",)
_TIDYING = ("step", "zero_grad", "update", "update_parameters")
_EXITS = (ast.Return, ast.Break, ast.Continue, ast.Raise, ast.Yield, ast.YieldFrom, ast.Await)
_SUMMARY = "End each step with a sync."
Test = Callable[[ast.AST], bool]


@on_source(phase="syncs")
def unsynced_step(evidence: Evidence) -> Findings:
    program = evidence.program
    if (program.nodes(*tree.LOOPS) or program.methods("step")) and placement.uses_xla(evidence):
        yield from _unsynced(evidence)


def _unsynced(evidence: Evidence, running: ast.Call | None = None) -> Findings:
    program, steps = evidence.program, set(training.optimizer_steps(evidence))

    def trains(node: ast.AST) -> bool:
        return node in steps or is_backward(program, node)

    def infers(node: ast.AST) -> bool:
        return isinstance(node, ast.Call) and is_model(evidence, node.func)

    found: list[tuple[Unit, ast.AST, Test, str]] = [
        *((u, at, trains, "The training step never ends") for u, at in training.steps(evidence).items()),
        *((u, at, infers, "The loop builds one endless graph") for u, at in _syncs.inference_loops(evidence)),
    ]
    for unit, at, works, title in found:
        if (
            running not in (None, at)
            or program.has_run(unit.body[0])
            or _syncs.has_boundary(evidence, unit)
            or not (running or _syncs.on_device(evidence, unit))
        ):
            continue
        edit = Editor(evidence)
        if end := _end_block(evidence, edit, unit.body, works):
            _end_early_exits(evidence, edit, unit, works, end)
            cause = (
                f"XLA only records operations until a step ends. Nothing ends one after `{tree.brief(at)}`, "
                "so each iteration adds to one graph, which is compiled anew whenever a value is read."
            )
            yield evidence.finding(at, title, cause, edit.fix(_SUMMARY))


@on_reach(lambda program: program.methods("step"), phase="general")
def step_that_has_moved(evidence: Evidence, call: ast.Call) -> Findings:
    """A fix has put the step on the device only since the cell began, or only the live objects show it there."""
    optimizer = evidence.value(tree.receiver(call))
    if objects.is_optimizer(optimizer) and "xla" in objects.devices_of(optimizer):
        yield from _unsynced(evidence, call)


@on_source(phase="syncs")
def gradients_read_one_by_one(evidence: Evidence) -> Findings:
    program = evidence.program
    for call in training.backward_passes(program):
        statement = tree.statement_of(call)
        if not isinstance(statement, ast.Expr) or program.has_run(call) or not placement.uses_xla(evidence):
            continue
        block = tree.block_of(statement)
        for later in block[block.index(statement) + 1 :]:
            if any(training.is_sync(program, node) for node in flow.runs(program, [later])):
                break
            if (read := _read_of_each_gradient(later)) and placement.on_device(
                evidence, tree.receiver(call)
            ).value:
                (edit := Editor(evidence)).before(later, f"{edit.name('torch_xla.sync', later)}()")
                cause = (
                    f"`{tree.brief(read)}` compiles the backward pass again for each parameter that it reads."
                )
                fix = edit.fix("Compute all the gradients first, with a sync.")
                yield evidence.finding(read, "Each gradient compiles anew", cause, fix)
                break


def _read_of_each_gradient(statement: ast.stmt) -> ast.AST | None:
    """In a statement that is a loop or a comprehension over parameters, and runs whenever it is reached."""
    loops = (node for node in tree.header(statement) if isinstance(node, (ast.For, ast.comprehension)))
    if not any("parameters()" in tree.text(loop.iter) for loop in loops):
        return None
    reads = (
        n for n in tree.walk(statement) if tree.last_name(n) in ("item", "cpu", "tolist", "float", "print")
    )
    return next(
        (read for read in reads if any(getattr(n, "attr", "") == "grad" for n in ast.walk(read))), None
    )


@on_loop(phase="general", after="varying-rows")
def measured_without_sync(evidence: Evidence, profile: Profile) -> Findings:
    """For the loops that the source does not show to be steps."""
    loop = profile.loop
    if not isinstance(loop, tree.LOOPS):
        return
    if profile.explained - {"cpu-fallback"} or any(iteration.syncs for iteration in profile.recent):
        return
    sizes = [sample.nodes for sample in profile.samples if sample.cost.compiles][-3:]
    compiling = len(sizes) == 3 and sizes[0] < sizes[1] < sizes[2] and not _changes_shape(profile)
    silent = profile.pending_iterations == LONG_GRAPH and _carries_a_tensor(evidence, loop)
    if not (compiling or silent) or _within_a_step(evidence, loop):
        return
    # A sync under an `if`, as in an agent's update, does not help the iterations that have compiled without it.
    statements = [statement for statement in loop.body if not (compiling and isinstance(statement, ast.If))]
    if any(training.is_sync(evidence.program, node) for node in flow.runs(evidence.program, statements)):
        return
    edit = Editor(evidence)
    sync = f"{edit.name('torch_xla.sync', loop)}()  # ends the step: XLA runs it here"
    reading = (statement for statement, cost in profile.statements() if cost.executions)
    first = next((top for read in reading for top in loop.body if tree.contains(top, read)), None)
    if stop := next((top for top in loop.body if top is first or _may_leave(top)), None):
        edit.before(stop, sync)
    else:
        edit.after(loop.body[-1], sync)
    seen = "each has compiled a larger graph" if compiling else "nothing has run, while the graph has grown"
    cause = f"XLA only records operations until a step ends. None ended in {profile.iterations} iterations, and {seen}."
    yield evidence.finding(loop, "The loop builds one endless graph", cause, edit.fix(_SUMMARY))


def _carries_a_tensor(evidence: Evidence, loop: ast.stmt) -> bool:
    """Whether each iteration computes on the last one's result, which no later backward pass will need."""
    over = getattr(loop, "iter", None)
    if over and "range(" not in tree.text(over) and not training.takes_batches(loop):
        return False
    names = [
        node
        for statement in tree.blocks(loop)[0]
        for node in tree.walk(statement)
        if isinstance(node, ast.Name)
    ]
    written = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    for name in (name for name in names if name.id in written):
        bindings = evidence.program.bindings(name.id, name)
        reads = isinstance(name.ctx, ast.Load) or isinstance(tree.parent(name), ast.AugAssign)
        if reads and any(not tree.contains(loop, binding) for binding in bindings):
            value = evidence.value(name)
            if objects.is_tensor(value) and not value.requires_grad and xla.is_pending(value):
                return True
    return False


def _changes_shape(profile: Profile) -> bool:
    facts = (fact for sample in profile.samples for fact in sample.facts.items())
    shapes = {(node, fact.shape) for node, fact in facts if isinstance(fact, TensorFact) and fact.on_xla}
    return len(shapes) > len({node for node, _ in shapes})


def _within_a_step(evidence: Evidence, loop: ast.stmt) -> bool:
    """Whether a loop goes over layers, parameters or times, and so belongs to a larger graph."""
    program = evidence.program
    if isinstance(loop, ast.For) and "parameters()" in tree.text(loop.iter):
        return True
    if loop in training.steps(evidence):
        return False
    if training.is_part_of_step(evidence, loop) or placement.is_managed(program, loop):
        return True
    nodes = [loop, *(site.node for site in evidence.stack)]
    outer = [around for node in nodes for around in tree.loops_around(node)]
    return any(map(in_forward, nodes)) or any(_syncs.has_boundary(evidence, around) for around in outer)


def _end_block(evidence: Evidence, edit: Editor, block: list[ast.stmt], works: Test) -> ast.stmt | None:
    """Put a sync after the last work in a block, and before the reads that follow. Returns what it comes after."""
    working = [i for i, s in enumerate(block) if any(map(works, _runs(evidence, s)))]
    if not working or isinstance(last := block[working[-1]], ast.Return):
        return None
    sync = f"{edit.name('torch_xla.sync', last)}()"
    if isinstance(last, (ast.With, ast.Try, ast.If)) and _reads_after_work(evidence, block, last, works):
        if not isinstance(last, ast.If):
            return _end_block(evidence, edit, last.body, works)
        if not last.orelse and (inner := _end_block(evidence, edit, last.body, works)):
            edit.after(last, f"else:\n    {sync}")
            return inner
    end = block[_last_of_step(evidence, block, working[-1])]
    if any(training.is_sync(evidence.program, node) for node in tree.walk(end)):
        return None
    edit.after(end, f"{sync}  # ends the step: XLA runs it here")
    return end


def _runs(evidence: Evidence, statement: ast.stmt) -> list[ast.AST]:
    """What a statement does in this step: an inner loop of steps, or an evaluation, has its own."""
    if isinstance(statement, tree.SCOPES) or statement in training.steps(evidence):
        return []
    nodes = list(flow.each_iteration(evidence.program, [statement]))
    return nodes + list(tree.walk(statement)) if tree.blocks(statement) else nodes


def _reads_after_work(evidence: Evidence, block: list[ast.stmt], last: ast.stmt, works: Test) -> bool:
    body = tree.blocks(last)[0]
    working = [index for index, statement in enumerate(body) if any(map(works, _runs(evidence, statement)))]
    reads = StepReads(evidence, [*block[: block.index(last)], *body]).reads
    return bool(working) and any(reads[s] or _may_leave(s) for s in body[working[-1] + 1 :])


def _last_of_step(evidence: Evidence, block: list[ast.stmt], start: int) -> int:
    """The work that follows an update belongs to its graph, as far as the reads between can move below it."""
    values, end = StepReads(evidence, block), start
    for index in range(start + 1, len(block)):
        statement, reads = block[index], values.reads[block[index]]
        nodes = list(flow.runs(evidence.program, [statement]))
        if _may_leave(statement) or any(
            isinstance(n, ast.Call) and is_model(evidence, n.func) for n in nodes
        ):
            break
        if reads:
            joins = any(read.is_computed and read.always_runs_with(statement) for read in reads)
        else:
            updates = any(is_in_place(node) or getattr(node, "attr", "") == "grad" for node in nodes)
            tidies = tree.method_name(getattr(statement, "value", None)) in _TIDYING
            joins = updates or tidies or values.computes(statement)
        if joins:
            reading = any(values.reads[between] for between in block[start + 1 : index + 1])
            if reading and set(Deferral(evidence, block[: index + 1]).stuck) - set(block[: start + 1]):
                break
            end = index
    return end


def _may_leave(statement: ast.stmt) -> bool:
    return not isinstance(statement, tree.SCOPES) and any(isinstance(n, _EXITS) for n in tree.walk(statement))


def _end_early_exits(evidence: Evidence, edit: Editor, unit: Unit, works: Test, end: ast.stmt) -> None:
    """A `continue`, `break` or `return` between the first work and the sync, or in a handler, would skip it."""
    inside = [node for node in tree.walk(unit) if isinstance(node, ast.stmt)][1:]
    first = next((s for s in inside if not tree.blocks(s) and any(map(works, _runs(evidence, s)))), end)
    for node in inside[inside.index(first) + 1 :]:
        jumps = isinstance(node, (ast.Continue, ast.Break)) and tree.loops_around(node)[:1] == [unit]
        handler = tree.enclosing(node, ast.ExceptHandler)
        is_caught = handler and tree.contains(tree.parent(handler) or unit, end)
        if (is_caught or tree.span(node)[1] <= tree.span(end)[1]) and (jumps or isinstance(node, ast.Return)):
            edit.before(node, f"{edit.name('torch_xla.sync', node)}()")
