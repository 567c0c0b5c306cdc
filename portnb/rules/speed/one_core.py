"""With `--cores all`, a loop that would use one core is spread over all of them by torch-xla's SPMD.

Each core gets a share of the batch's rows and a copy of the weights. XLA sums the gradients, so the results
are those of one core, also for a batch that does not divide.

    +xr.use_spmd()
     device = torch_xla.device()
     for x, y in batches:
    -    x, y = x.to(device), y.to(device)
    +    x, y = split_over_cores(x.to(device)), split_over_cores(y.to(device))

The fix is safe, and is made only with `--cores all`. Without it, a cell that trains is told how many chips stand idle.
SPMD must be switched on before the device starts.
Afterwards that would kill the kernel, so portnb says that a restart is needed, and the cell runs on one core.
"""

from __future__ import annotations

import ast

from portnb.facts import dataflow, placement, training
from portnb.facts.models import is_model, without_gradients
from portnb.facts.placement import XLA_DEVICE_CALLS
from portnb.live import objects
from portnb.live.learning import Learners
from portnb.rules import Editor, Evidence, Findings, on_end, on_source
from portnb.rules.speed import _syncs
from portnb.source import flow, tree
from portnb.source.program import Program
from portnb.targets import xla, xla_cores, xla_metrics


@on_source(phase="versions")
def spmd_is_off(evidence: Evidence) -> Findings:
    program = evidence.program
    if evidence.options.cores != "all" or _has_spmd(evidence) or not (first := _first_use(evidence)):
        return
    if evidence.namespace is not None and xla.started():
        cause = (
            "The XLA device has already started on one core, and SPMD can only be switched on before that. "
            "Restart the kernel, and give `--cores all` to the first cell that uses the device."
        )
        own = first if tree.cell_of(first).key == program.cell.key else program.cell.tree.body[0]
        yield evidence.finding(own, "Using all cores needs a restart", cause)
        return
    edit, top = Editor(evidence), tree.top_statement(first)
    edit.before(top, f"{edit.name('torch_xla.runtime.use_spmd', top)}()  # before the device starts")
    earlier = evidence.namespace is not None and tree.cell_of(top).key != program.cell.key
    cause = "Without SPMD, torch-xla gives all the work to the first core."
    fix = edit.fix("Switch SPMD on.", live=xla_metrics.use_spmd if earlier else None)
    yield evidence.finding(first, "Only one core would be used", cause, fix)


@on_source(phase="reads")
def whole_batch(evidence: Evidence) -> Findings:
    program = evidence.program
    if evidence.options.cores != "all" or not _has_spmd(evidence):
        return
    if any(name.endswith("mark_sharding") for name in map(program.called, _users_calls(program))):
        return
    loops = [*training.steps(evidence)]
    loops += [loop for loop in program.nodes(ast.For) if without_gradients(program, loop)]
    nodes = dict.fromkeys(node for loop in loops for node in flow.each_iteration(program, loop.body))
    moves = [node for node in nodes if tree.method_name(node) == "to" and _syncs.places(evidence, node)]
    moves = [move for move in moves if _is_batch(evidence, tree.receiver(move))]
    for step in list(training.steps(evidence).values())[:1] if not moves else ():
        cause = (
            "No batch is moved with `.to(device)` inside this step, so portnb cannot tell what to split, and "
            "every core does the same work. Call `xs.mark_sharding` on the batch."
        )
        yield evidence.finding(step, "The batch is not shared out", cause)
    moves = [move for move in moves if not _is_split(move)]
    edit = Editor(evidence)
    for move in moves:
        edit.wrap(move, f"{edit.recipe('cores.split_over_cores', move)}(", ")")
    if moves:
        first = min(moves, key=program.order)
        cause = f"`{tree.brief(first)}` gives every core the whole batch, so all would do the same work."
        yield evidence.finding(first, "The batch is not shared out", cause, edit.fix("Split it by rows."))


@on_end()
def idle_chips(evidence: Evidence) -> Findings:
    if evidence.options.cores == "all" or not xla.started() or xla_metrics.is_spmd():
        return
    optimizers = (record.optimizer() for record in evidence.observations.of(Learners))
    if (chips := xla_cores.count()) > 1 and any("xla" in objects.devices_of(o) for o in optimizers):
        at = next(iter(training.steps(evidence).values()), evidence.program.cell.tree.body[-1])
        cause = (
            f"This cell trained on one chip, and {chips - 1} of the {chips} stood idle. `--cores all` uses them: "
            "restart the kernel, and give it to the first cell that uses the device."
        )
        yield evidence.finding(at, "Most chips stand idle", cause)


def _has_spmd(evidence: Evidence) -> bool:
    program = evidence.program
    if evidence.namespace is not None and (xla_metrics.is_spmd() or xla.started()):
        return xla_metrics.is_spmd()
    return any(cell.has_code(r"use_spmd\(") for cell in program.cells)


def _first_use(evidence: Evidence) -> ast.AST | None:
    """The first code in the notebook that may start the device."""
    program, wanted = evidence.program, ("xla", *placement.ACCELERATORS)
    uses: list[ast.AST] = [*program.calls(*XLA_DEVICE_CALLS), *program.methods("cuda")]
    uses += [node for node in program.nodes(ast.Constant) if placement.device_text(node) in wanted]
    uses = [node for node in uses if not tree.cell_of(node).path]
    return min(uses, key=program.order, default=None)


def _users_calls(program: Program) -> list[ast.Call]:
    calls = program.nodes(ast.Call)
    return [call for call in calls if getattr(tree.function_of(call), "name", "") != "split_over_cores"]


def _is_split(move: ast.AST) -> bool:
    around = tree.parent(move)
    return isinstance(around, ast.Call) and tree.text(around.func) == "split_over_cores"


def _is_batch(evidence: Evidence, node: ast.expr) -> bool:
    """Whether an expression comes from a loop's variable, or from a function such as `get_batch()`."""
    program = evidence.program
    names = [part for part in dataflow.upstream(program, node) if isinstance(part, ast.Name)]
    holders = (tree.statement_of(binding) for name in names for binding in program.bindings(name.id, name))
    is_drawn = any(tree.loops_around(name) and flow.definitions(program, name) for name in names)
    return not is_model(evidence, node) and (
        is_drawn or any(isinstance(holder, ast.For) for holder in holders)
    )
