"""Recognises a loop that feeds a model its own output, one token longer at each iteration."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from portnb.facts import training
from portnb.facts.models import is_model
from portnb.rules import Evidence
from portnb.source import tree


@dataclass(frozen=True)
class Generation:
    loop: ast.For | ast.While
    name: str  # the variable that grows
    growth: ast.Assign  # `tokens = torch.cat([tokens, best], dim=1)`
    token: ast.expr
    model: ast.Call


def generation(evidence: Evidence, loop: ast.AST) -> Generation | None:
    program = evidence.program
    if not isinstance(loop, (ast.For, ast.While)):
        return None
    for statement in loop.body:
        call = getattr(statement, "value", None)
        if not (isinstance(statement, ast.Assign) and isinstance(call, ast.Call)):
            continue
        if program.called(call) not in ("torch.cat", "torch.concat", "torch.concatenate"):
            continue
        parts, target = getattr(tree.argument(call, 0, "tensors"), "elts", []), statement.targets[0]
        along_time = tree.constant(tree.argument(call, 1, "dim")) in (1, -1)
        if not (
            along_time and len(parts) == 2 and isinstance(target, ast.Name) and tree.same(parts[0], target)
        ):
            continue
        nodes = [node for other in loop.body for node in tree.walk(other)]
        fed = {target.id}
        for node in nodes:
            if isinstance(node, ast.Call) and is_model(evidence, node.func) and fed & tree.names_read(node):
                trains = training.runs_backward(program, loop.body)
                return None if trains else Generation(loop, target.id, statement, parts[1], node)
            if isinstance(node, ast.Assign) and fed & tree.names_read(node.value):
                fed |= tree.names_written(node)
    return None
