"""What several families need to know about training code in source: optimizers, steps and syncs."""

from __future__ import annotations

import ast
import re

from portnb.facts.evidence import MISSING, Evidence
from portnb.live import objects
from portnb.source import flow, tree
from portnb.source.program import Program

OPTIMIZER_STEP = "torch_xla.core.xla_model.optimizer_step"
_SYNCS = (
    "torch_xla.sync",
    "torch_xla.core.xla_model.mark_step",
    "torch_xla.step",
    "torch_xla.experimental.eager_mode",
)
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
        steps = [
            c for c in calls if any(is_optimizer(evidence, part) for part in (tree.receiver(c), *c.args[:1]))
        ]
        program.cache["optimizer steps"] = steps + program.calls(OPTIMIZER_STEP)
    return program.cache["optimizer steps"]


def is_sync(program: Program, node: ast.AST) -> bool:
    """Whether a node ends a step on XLA."""
    if isinstance(node, ast.Call) and program.called(node) == OPTIMIZER_STEP:
        return bool(tree.constant(tree.argument(node, 1, "barrier")))
    return program.called(node) in _SYNCS


def can_build_again(evidence: Evidence, build: ast.stmt, at: ast.AST) -> bool:
    """Whether nothing has touched an optimizer since its statement, which would build it alike at a later place."""
    program, target = evidence.program, getattr(build, "targets", [None])[0]
    if not isinstance(target, ast.Name) or getattr(evidence.value(target), "state", None):
        return False
    cells = [cell for cell in program.cells[program.order(build)[0] :] if target.id in cell.text]
    names = (node for cell in cells for node in tree.walk(cell.tree) if isinstance(node, ast.Name))
    uses: list[ast.AST] = [name for name in names if name.id == target.id and name is not target]
    for function in filter(None, map(tree.function_of, optimizer_steps(evidence))):
        uses += flow.callers(program, function)
    if any(program.order(build) < program.order(use) < program.order(at) for use in uses):
        return False
    reads = [node for node in ast.walk(build) if isinstance(node, ast.Name) and node is not target]
    return all(program.bindings(name.id, name) == program.bindings(name.id, at) for name in reads)
