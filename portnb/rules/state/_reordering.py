"""Ways to have a model on the device before its optimizer is built, without a pasted function."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from typing import Any

from portnb.facts import training
from portnb.fixes import early_move
from portnb.live import objects
from portnb.rules import Evidence, Site
from portnb.source import scopes, tree


def can_go_above(move: ast.stmt, build: ast.stmt) -> bool:
    block = tree.block_of(move)
    if build not in block or not isinstance(move, (ast.Expr, ast.Assign)):
        return False
    between = block[block.index(build) : block.index(move)]
    touched = {name for s in between for name in tree.names_written(s)}
    touched |= {name for s in between[1:] for name in tree.names_read(s)}
    aliases = (node for s in between for node in ast.walk(s) if isinstance(node, ast.alias))
    touched |= {scopes.bound_name(alias) for alias in aliases}
    return not touched & tree.names_read(move)


def can_go_below(move: ast.stmt, builds: list[ast.stmt]) -> list[ast.stmt]:
    """The optimizers' statements and those that build on them, such as a scheduler's, if all can follow the move."""
    block, lowered = tree.block_of(move), list[ast.stmt]()
    if not all(build in block for build in builds):
        return []
    for statement in block[min(map(block.index, builds)) : block.index(move)]:
        made = {name for earlier in lowered for name in tree.names_written(earlier)}
        if statement in builds or made & tree.names_read(statement):
            if not (isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name)):
                return []
            lowered.append(statement)
        elif tree.names_written(statement) & {name for s in lowered for name in tree.names_read(s) | made}:
            return []
    return lowered


def is_idle_until(evidence: Evidence, model: ast.expr, place: ast.AST) -> bool:
    """Whether a mention of a model has run by the time of a later place, with no work for the model between."""
    program, statement = evidence.program, tree.statement_of(model)
    around = tree.parent(statement)
    in_block = any(tree.contains(other, place) for other in tree.block_of(statement))
    in_a_head = tree.blocks(statement) and not (
        isinstance(statement, ast.For) and tree.contains(statement.iter, model)
    )
    if in_a_head or not (in_block or isinstance(around, ast.Module)):
        return False
    if not all(tree.contains(loop, model) for loop in tree.loops_around(place)):
        return False
    return early_move.is_idle(program, model, early_move.statements_before(program, place, model))


def idle_since(evidence: Evidence, module: Any, held: Mapping[str, Any]) -> ast.expr | None:
    """Where a module that is about to move gave out its parameters, if it has done nothing from there on."""
    program = evidence.program
    if any(parameter.grad is not None for parameter in module.parameters()):
        return None
    for model, site in _givers(evidence, module):
        deeper = evidence.stack[evidence.stack.index(site) + 1 :]
        own = early_move.statements_before(program, site.node, model)
        builds = {n for s in own for n in tree.walk(s) if training.builds_optimizer(program, n)}
        lists = {path for path, holder in held.items() if not objects.is_optimizer(holder)}
        filled = {
            tree.text(tree.receiver(c))
            for c in program.methods("append", "extend")
            if tree.statement_of(c) in own
        }
        if len(builds) < len(held) - len(lists) or lists.difference(filled, *map(tree.names_written, own)):
            continue
        names = [n for s in deeper for n, v in s.variables.maps[0].items() if v is module]  # type: ignore[attr-defined]
        names += [
            path.rpartition(".")[2] for path, v in objects.modules(evidence.variables).items() if v is module
        ]
        inner = [statement for s in deeper for statement in early_move.statements_before(program, s.node)]
        repeats = any(tree.loops_around(s.node) for s in deeper)
        idle = early_move.is_idle(program, model, [*own, *inner], *names)
        if idle and not repeats and is_idle_until(evidence, model, site.node):
            return model
    return None


def _givers(evidence: Evidence, module: Any) -> Iterator[tuple[ast.expr, Site]]:
    """The module in each `model.parameters()` that a running frame has passed, the earliest first."""
    program = evidence.program
    for call in sorted(program.methods("parameters", "named_parameters"), key=program.order):
        model = next((n for n in ast.walk(tree.receiver(call)) if evidence.value(n) is module), None)
        site = evidence.site_of(call) if tree.function_of(call) else evidence.stack[0]
        if not isinstance(model, ast.expr) or site is None or (root := tree.root_name(model)) is None:
            continue
        is_same = program.bindings(root.id, root) == program.bindings(root.id, site.node)
        if (
            is_same
            and program.order(call) < program.order(site.statement)
            and not tree.enclosing(call, ast.Lambda)
        ):
            yield model, site
