"""What the rules about torch-xla's refusals share."""

from __future__ import annotations

import ast

from portnb.facts import gpu, placement, stack
from portnb.live import moves
from portnb.live.moves import Variable
from portnb.rules import Evidence
from portnb.source import flow, tree


def refused(evidence: Evidence, nodes: list[tree.T], *errors: str) -> list[tree.T]:
    """Those of some nodes that will meet XLA, other than in a `try` that is meant for that."""
    program = evidence.program
    if not nodes or not placement.uses_xla(evidence):
        return []

    def is_handled(node: ast.AST) -> bool:
        is_guarded = flow.is_guarded(program, node, "RuntimeError", *errors)
        return is_guarded and stack.is_prepared_for_xla(program, tree.enclosing(node, ast.Try) or node)

    return [node for node in nodes if not is_handled(node) and not gpu.is_skipped_here(program, node)]


def is_inside(node: ast.AST, function: str) -> bool:
    """Whether a node stands in a function of this name, such as a pasted recipe."""
    return any(
        isinstance(around, tree.FUNCTIONS) and around.name == function for around in tree.ancestors(node)
    )


def made_earlier(evidence: Evidence, node: ast.expr) -> Variable | None:
    """The live variable that holds what an expression made, or the function that it decorates."""
    around = tree.parent(node)
    if not (isinstance(around, tree.FUNCTIONS) and node in around.decorator_list):
        target = moves.target_of(node)
        return evidence.variable(target) if target and evidence.program.has_run(node) else None
    owner = tree.parent(around)
    if not evidence.program.has_run(around) or evidence.namespace is None:
        return None
    module = evidence.globals_of(tree.cell_of(around)) or {}
    if not isinstance(owner, ast.ClassDef):
        return Variable.item(module, around.name)
    kind = module.get(owner.name)
    return Variable.attribute(kind, around.name) if isinstance(kind, type) else None
