"""The calls that broke a target's limits while a cell ran. The engine collects them for a rule."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field
from typing import Any

from portnb.source import edits, flow, tree
from portnb.source.program import Program
from portnb.targets.table import Limit

READS = ("item", "tolist", "__int__", "__float__")  # these take numbers out of a tensor


@dataclass(frozen=True, eq=False)
class LimitViolation:
    """The first call that broke a limit at one place."""

    limit: Limit
    function: Any
    args: tuple[Any, ...] = field(repr=False)
    kwargs: dict[str, Any] = field(repr=False)
    node: ast.AST  # the innermost of the user's expressions that was running
    outermost: ast.AST  # the one in the cell's own frame
    modules: tuple[Any, ...] = field(repr=False)  # those that were running, innermost first
    layer: Any = None  # the one among them that the limit names, where its own `forward` made the call
    measured: str = ""  # the numbers that broke the limit
    traced: bool = False  # `torch.jit.trace` was recording

    @property
    def op(self) -> str:
        return self.function.__name__


class Violations(list[LimitViolation]):
    """Those of one run."""


def latest(program: Program, node: ast.AST) -> ast.AST | None:
    """A node as it stands after the edits that were made since it ran."""
    old = tree.cell_of(node)
    cell = program.helper(old.module) if old.path else next(c for c in program.cells if c.key == old.key)
    return edits.follow(node, cell) if cell else None


def is_sized_by_data(program: Program, call: ast.AST, reads: list[ast.AST]) -> bool:
    """Whether a call's arguments are read out of a tensor. `reads` are the nodes seen to read one."""
    if not isinstance(call, ast.Call):
        return False
    pending = [*call.args[1 if program.called(call) else 0 :], *(word.value for word in call.keywords)]
    seen, known = set(pending), {latest(program, node) for node in reads}
    while pending:
        node = pending.pop()
        if node in known or tree.method_name(node) in READS:
            return True
        if isinstance(node, (ast.Tuple, ast.List, ast.BinOp, ast.Starred)):
            parts = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
        elif isinstance(node, ast.Call):
            parts = node.args if program.called(node) in ("int", "max", "min", "round", "tuple") else []
        else:
            parts = flow.origins(program, node) if isinstance(node, ast.Name) else []
        pending += set(parts) - seen
        seen.update(parts)
    return False
