"""The ties that the source shows around a move."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Any

from portnb.facts import history, placement
from portnb.fixes import module_move
from portnb.live import moves
from portnb.rules import Evidence
from portnb.source import flow, tree


def is_made_again(evidence: Evidence, call: ast.Call, module: Any, names: list[str]) -> bool:
    """Whether one of the next statements ties just these weights, itself or in a method of the moved model."""
    block, statement = tree.block_of(tree.statement_of(call)), tree.statement_of(call)
    models = [tree.text(node) for node in (tree.receiver(call), moves.target_of(call)) if node]
    for following in block[block.index(statement) + 1 :][:3]:
        if any(_ties(following, model, names) for model in models):
            return True
        called = following.value if isinstance(following, ast.Expr) else None
        if (
            isinstance(called, ast.Call)
            and tree.method_name(called)
            and tree.text(tree.receiver(called)) in models
        ):
            if methods := flow.callees(evidence.program, called):
                return all(
                    any(_ties(line, tree.self_name(line), names) for line in method.body)
                    for method in methods
                )
            if tree.method_name(called) == "tie_weights":
                return module_move.is_declared(module, names)
    return False


def _ties(statement: ast.stmt, model: str, names: list[str]) -> bool:
    return set(_dotted(statement).split(" = ")) == {f"{model}.{name}" for name in names}


def _dotted(statement: ast.stmt) -> str:
    return re.sub(r"\[(\d+)\]", r".\1", tree.text(statement))


def declared(evidence: Evidence, call: ast.Call) -> Iterator[list[str]]:
    """`self.head.weight = self.embedding.weight` in the `__init__` of the model's class, or the like above the move."""
    program, model = placement.of_every_cell(evidence).program, tree.receiver(call)
    methods = (item for owner in flow.classes_of(evidence.program, model)[:1] for item in owner.body)
    own = [
        (tree.self_name(s), s)
        for m in methods
        if isinstance(m, ast.FunctionDef) and m.name == "__init__"
        for s in m.body
    ]
    made = program.values(model)
    above = history.statements_between(evidence, made[0], call) if len(made) == 1 else []
    for owner, statement in (*own, *((re.escape(tree.text(model)), s) for s in above)):
        if tie := re.fullmatch(rf"{owner}\.([\w.]+\.weight) = {owner}\.([\w.]+\.weight)", _dotted(statement)):
            yield [tie[2], tie[1]]
