"""Which expression made the tensor that a variable holds? An edit there must reach that tensor."""

from __future__ import annotations

import ast
from typing import Any

from portnb.facts import history
from portnb.facts.evidence import MISSING, Evidence
from portnb.live import moves, objects
from portnb.source import tree

_SETS_BY_NAME = r"\bsetattr\(|\bvars\(|__dict__"


def of(evidence: Evidence, node: ast.expr) -> list[ast.expr]:
    """Latest first. The source knows an attribute by its name alone, so its live owner decides."""
    sources = evidence.program.values(node)
    if not isinstance(node, ast.Attribute) or (owner := evidence.value(node.value)) is MISSING:
        return sources
    is_plain = not (objects.learns(evidence.value(node)) or objects.is_module(owner))
    if is_plain and evidence.program.mentions(_SETS_BY_NAME):
        return []  # it can move where it is used, which a model cannot
    return [source for source in sources if _reaches(evidence, source, owner, node)]


def is_overwritten(evidence: Evidence, source: ast.expr, sources: list[ast.expr]) -> bool:
    """Whether another function may have assigned an attribute since, as a `fit` or a `reset` does."""
    home = tree.function_of(source)
    return bool(home) and any(
        tree.function_of(s) is not home and history.has_run(evidence, s) for s in sources
    )


def _reaches(evidence: Evidence, source: ast.expr, owner: Any, node: ast.Attribute) -> bool:
    target, around = moves.target_of(source), tree.enclosing(source, ast.ClassDef)
    if isinstance(target, ast.Attribute) and not tree.class_of_self(target.value):
        return any(evidence.value(target.value) is one for one in (owner, type(owner), MISSING))
    if around is None:
        return True
    kinds = (owner if isinstance(owner, type) else type(owner)).__mro__
    own = [kind for kind in kinds if kind.__name__ == around.name]
    if tree.scope_of(source) is not around:
        return bool(own)
    is_default = any(vars(kind).get(node.attr, MISSING) is evidence.value(node) for kind in own)
    return is_default and evidence.program.called(source) != "dataclasses.field"
