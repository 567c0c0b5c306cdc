"""Where is the training step? Its optimizers, backward passes and syncs, and the loop or function around them."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable

from portnb.facts.evidence import MISSING, Evidence
from portnb.live import objects
from portnb.source import flow, tree
from portnb.source.program import Program

Unit = ast.For | ast.AsyncFor | ast.While | tree.Function
GRAD = "torch.autograd.grad"
OPTIMIZER_STEP = "torch_xla.core.xla_model.optimizer_step"
TRAINER_METHODS = ("fit", "train", "fit_one_cycle", "fine_tune")
_WHILE_TRACING_RATES = ("range", "len", "print", "append", "step", "zero_grad", "get_last_lr", "get_lr")
_SYNCS = (
    "torch_xla.sync",
    "torch_xla.core.xla_model.mark_step",
    "torch_xla.step",
    "torch_xla.experimental.eager_mode",
)
_READS = ("item", "tolist", "cpu", "numpy", "float", "print")
_LOADER = re.compile(r"loader|batches|_dl\b|\bdl\b", re.IGNORECASE)
_OPTIMIZER = re.compile(
    r"(torch\.optim|torch_xla\.amp\.syncfree)\.(?!lr_scheduler|swa_utils)[\w.]+|.*\.(Adam\w*|SGD|Lion)"
)


def builds_optimizer(program: Program, node: ast.AST) -> bool:
    return _OPTIMIZER.fullmatch(program.called(node)) is not None


def is_optimizer(evidence: Evidence, node: ast.expr) -> bool:
    """Whether an expression is an optimizer: by its live value, by where it comes from, or by how it is used."""
    program, value = evidence.program, evidence.value(node)
    if value is not MISSING:
        return (
            objects.is_optimizer(value)
            or objects.is_optimizer(getattr(value, "__dict__", {}).get("optimizer"))
            and (not hasattr(value, "last_epoch") and hasattr(value, "zero_grad"))
        )
    origins = flow.origins(program, node)
    if any(builds_optimizer(program, origin) for origin in origins):
        return True
    if any(
        "lr_scheduler" in program.called(origin) or flow.classes_of(program, origin) for origin in origins
    ):
        return False
    cleared = any(tree.same(tree.receiver(call), node) for call in program.methods("zero_grad"))
    return cleared or re.search(r"opt(?!ion)", tree.text(node).rpartition(".")[2], re.IGNORECASE) is not None


def optimizer_steps(evidence: Evidence) -> list[ast.Call]:
    """The calls that step an optimizer: `optimizer.step()`, `scaler.step(optimizer)`, `xm.optimizer_step`."""
    program = evidence.program
    if "optimizer steps" not in program.cache:
        calls = program.methods("step")
        found = [
            c for c in calls if any(is_optimizer(evidence, part) for part in (tree.receiver(c), *c.args[:1]))
        ]
        program.cache["optimizer steps"] = found + program.calls(OPTIMIZER_STEP)
    return program.cache["optimizer steps"]


def is_sync(program: Program, node: ast.AST) -> bool:
    """Whether a node ends a step on XLA."""
    if isinstance(node, ast.Call) and program.called(node) == OPTIMIZER_STEP:
        return bool(tree.constant(tree.argument(node, 1, "barrier")))
    return program.called(node) in _SYNCS


def is_backward(program: Program, node: ast.AST) -> bool:
    if not isinstance(node, ast.Call):
        return False
    if tree.method_name(node) == "backward":
        return bool(program.called(node)) or (len(node.args) < 2 and not tree.is_self(tree.receiver(node)))
    return program.called(node) == GRAD


def backward_passes(program: Program) -> list[ast.Call]:
    return [
        call for call in (*program.methods("backward"), *program.calls(GRAD)) if is_backward(program, call)
    ]


def may_train(program: Program) -> bool:
    """Whether code that is still to run makes a backward pass, or may have a library make one."""
    return not all(map(program.has_run, [*program.methods(*TRAINER_METHODS), *backward_passes(program)]))


def runs_backward(program: Program, code: Iterable[ast.AST]) -> bool:
    """Whether some code makes a backward pass, itself or in the functions that it calls."""
    return any(is_backward(program, node) for node in flow.runs(program, code))


def only_traces_rates(step: ast.AST) -> bool:
    """For an optimizer's step in a loop that does nothing but note the learning rates, as for a plot."""
    loop = tree.top_statement(step)
    calls = [node for node in tree.walk(loop) if isinstance(node, ast.Call)]
    is_idle = isinstance(loop, ast.For) and all(tree.last_name(c) in _WHILE_TRACING_RATES for c in calls)
    return is_idle and any(word in tree.text(loop) for word in ("param_groups", "get_last_lr", "get_lr"))


def training_loops(program: Program) -> list[ast.For | ast.While]:
    """Every loop that makes a backward pass: over epochs as well as over batches. It needs no live value."""
    loops: list[ast.For | ast.While] = [*program.nodes(ast.For), *program.nodes(ast.While)]
    return [loop for loop in loops if runs_backward(program, loop.body)] if backward_passes(program) else []


def steps(evidence: Evidence) -> dict[Unit, ast.AST]:
    """Each loop or function whose body is one training step, with the call that shows it to be one."""
    program = evidence.program
    if "training steps" in program.cache:
        return program.cache["training steps"]
    units: dict[Unit, ast.AST] = {}
    for step in optimizer_steps(evidence):
        if unit := _unit_of(program, step):
            units[unit] = step
    _merge_into_callers(evidence, units)
    for call in backward_passes(program):
        for loop in nearest_loops(program, call):
            if loop in units or any(function in units for function in _functions_in(program, loop)):
                continue
            if takes_batches(loop) or not any(loop in flow.runs(program, u.body) for u in units):
                units[loop] = call
    program.cache["training steps"] = units
    return units


def _unit_of(program: Program, step: ast.Call) -> Unit | None:
    loops = tree.loops_around(step)
    for loop in loops:
        if runs_backward(program, loop.body):
            return loop
    given_closure = bool(step.args or step.keywords) and tree.method_name(step) == "step"
    return loops[0] if loops and given_closure else tree.function_of(step)


def nearest_loops(program: Program, node: ast.AST) -> list[ast.For | ast.AsyncFor | ast.While]:
    """The loop around a node, or else those around the calls of its function."""
    if loops := tree.loops_around(node):
        return loops[:1]
    function = tree.function_of(node)
    calls = flow.callers(program, function) if function else []
    return [loop for call in calls for loop in tree.loops_around(call)[:1]]


def _functions_in(program: Program, loop: Unit) -> set[tree.Function]:
    calls = (node for node in flow.each_iteration(program, loop.body) if isinstance(node, ast.Call))
    return {function for call in calls for function in flow.callees(program, call)}


def _merge_into_callers(evidence: Evidence, units: dict[Unit, ast.AST]) -> None:
    """A function that steps and reads nothing is only part of a step, if its caller's loop does more."""
    program, found = evidence.program, dict(units)
    for function in [unit for unit in found if isinstance(unit, tree.FUNCTIONS)]:
        around = [tree.loops_around(call)[:1] for call in flow.callers(program, function)]
        if not around or not all(around) or any(tree.last_name(n) in _READS for n in tree.walk(function)):
            continue
        loops, own = [loop for (loop,) in around], set(flow.runs(program, function.body))
        others = [(n for n in flow.each_iteration(program, loop.body) if n not in own) for loop in loops]
        if all(any(is_backward(program, node) for node in nodes) for nodes in others):
            step = units.pop(function)
            units.update({loop: units.get(loop, step) for loop in loops})


def takes_batches(loop: ast.AST) -> bool:
    """Whether a loop goes through a data set, and not through the layers, times or parts of one batch."""
    if not isinstance(loop, ast.For):
        return False
    if re.search(r"\.(chunk|split|parameters)\(", tree.text(loop.iter)):
        return False
    own = tree.names_written(loop.target)
    moves = (node for statement in loop.body for node in tree.walk(statement) if _is_move(node))
    return bool(_LOADER.search(tree.text(loop.iter))) or any(own & tree.names_read(move) for move in moves)


def _is_move(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and (
        tree.method_name(node) == "to" or bool(tree.keyword(node, "device"))
    )


def is_part_of_step(evidence: Evidence, loop: ast.AST) -> bool:
    program = evidence.program
    if "in steps" not in program.cache:
        bodies = [statement for unit in steps(evidence) for statement in unit.body]
        program.cache["in steps"] = set(flow.runs(program, bodies))
    return loop in program.cache["in steps"]
