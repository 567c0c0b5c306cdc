"""What has taken a model's parameters by the time of a move? By the source, for a move that nobody watches."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

from portnb.facts import dataflow, effects, history, placement, sharing, training
from portnb.facts.evaluation import ADDERS
from portnb.facts.evidence import Evidence
from portnb.live import moves, objects
from portnb.source import flow, scopes, tree
from portnb.source.program import Program

_GIVE_THEM = ("parameters", "named_parameters")


def before(evidence: Evidence, move: ast.Call) -> Iterator[ast.expr]:
    """What is given the parameters, or something that holds them, such as an optimizer."""
    program, model = evidence.program, tree.receiver(move)
    if all(value.kind in ("tensor", "constant") for value in effects.values_of(evidence, model)):
        return
    own = {s for s, owners in _takers(evidence).items() if any(_is_of(evidence, o, model) for o in owners)}
    if not own or placement.on_device(Evidence(program), model).is_yes:
        return
    for code in since_made(evidence, move):
        for value in (n for n in flow.runs(program, [code]) if isinstance(n, ast.expr) and n in own):
            target = _keeper(program, value) or value
            is_local = (
                scopes.assigned(target) and isinstance(target, ast.Name) and not scopes.is_global(target)
            )
            is_gone = is_local and tree.function_of(target) is not tree.function_of(code)
            if not (is_gone or is_replaced(evidence, target, move)):
                is_apart = sharing.may_share(evidence, value, model).is_no
                yield from [] if is_apart and not _is_made_with(program, target, model) else [target]


def is_replaced(evidence: Evidence, target: ast.expr, move: ast.Call) -> bool:
    """Whether the next thing that happens to a target after a move is that it is assigned again."""
    program = placement.of_every_cell(evidence).program
    later = (node for s in history.statements_after(evidence, move) for node in flow.runs(program, [s]))
    use = next((node for node in later if type(node) is type(target) and tree.same(node, target)), None)
    if use is None or scopes.assigned(use) is None:
        return False
    return scopes.is_global(use) or tree.scope_of(use) is tree.scope_of(move)


def _keeper(program: Program, value: ast.AST) -> ast.expr | None:
    """The variable or the object in which a value is put."""
    around = tree.parent(value)
    if isinstance(around, ast.AugAssign) and around.value is value:
        return around.target
    if isinstance(around, ast.Call) and value in around.args:
        if tree.method_name(around) in (*ADDERS, "add_param_group"):
            return tree.receiver(around)
        return around.args[0] if program.called(around) == "setattr" else None
    return moves.target_of(value)


def _takers(evidence: Evidence) -> dict[ast.AST, list[ast.expr]]:
    """The values that parameters go into and that are kept, each with the modules that they may be from."""
    if _takers not in evidence.cache:
        program, found = evidence.program, evidence.cache.setdefault(_takers, {})
        givers = {n: o for n in program.nodes(ast.Call, ast.Attribute) if (o := giver(evidence, n))}
        fed = {node for start in givers for node in (start, *dataflow.downstream(program, start))}
        for value in {*fed, *(statement.value for statement in program.nodes(ast.Assign))}:
            if not isinstance(value, ast.expr) or not (keeper := _keeper(program, value)):
                continue
            is_live = objects.is_optimizer(evidence.value(keeper))
            is_built = any(training.builds_optimizer(program, o) for o in flow.origins(program, value))
            if is_live or is_built or value in fed:
                behind = dataflow.upstream(program, value)
                owners = [givers[node] for node in behind if node in givers]
                # A library may build an optimizer from the model itself.
                found[value] = owners or (tree.operands(value) if is_live else [])
    return evidence.cache[_takers]


def giver(evidence: Evidence, node: Any) -> ast.expr | None:
    """The module of `model.parameters()`, or of a `model.head.weight` that is taken as it is, outside a class."""
    if isinstance(node, ast.Call):
        gives = tree.method_name(node) in _GIVE_THEM or tree.keyword(node, "keep_vars")
        return tree.receiver(node) if gives and tree.method_name(node) else None
    if isinstance(tree.parent(node), (ast.Attribute, ast.Subscript)) or tree.enclosing(node, ast.ClassDef):
        return None
    if isinstance(moves.target_of(node), ast.Attribute):
        return None  # a tie
    is_one = node.attr in ("weight", "bias") or objects.is_instance(
        evidence.value(node), "torch.nn.Parameter"
    )
    return node.value if is_one and isinstance(node.ctx, ast.Load) else None


def _is_of(evidence: Evidence, owner: ast.expr, model: ast.expr) -> bool:
    is_current = not isinstance(model, ast.Name) or evidence.program.means_the_same(owner, model)
    if (is_current and tree.same(owner, model)) or _is_made_with(evidence.program, owner, model):
        return True
    return bool(sharing.may_share(evidence, owner, model).value)


def _is_made_with(program: Program, node: ast.expr, model: ast.expr) -> bool:
    """`self.optimizer`, say, in the constructor of the model or of one of its layers."""
    is_own = bool(tree.class_of_self(tree.root_name(node)))
    return is_own and node in flow.runs(program, program.values(model))


def since_made(evidence: Evidence, move: ast.Call) -> list[ast.AST]:
    """The code that runs from the making of a model up to its move."""
    program, model = evidence.program, tree.receiver(move)
    if sharing.is_temporary(evidence, model):
        return [model]
    made = [value for value in program.values(model)[:1] if sharing.is_temporary(evidence, value)]
    older = set(history.leading_to(evidence, made[0]) if made else ())
    above = (s for s in history.leading_to(evidence, move) if not (s in older or isinstance(s, tree.SCOPES)))
    function = tree.function_of(move)
    given = (
        [part for call in flow.callers(program, function) for part in tree.operands(call)] if function else []
    )
    return [*(s for s in above if move not in flow.runs(program, [s])), *given, model]
