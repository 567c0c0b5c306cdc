"""What has run so far? A fix above that code changes what it gets, and nothing watches it run again."""

from __future__ import annotations

import ast
import re

from portnb.facts import dataflow, placement, reads
from portnb.facts.evidence import Evidence
from portnb.source import flow, tree
from portnb.source.program import Program

_ON_ANY_DEVICE = (*reads.ABOUT, "to", "cpu", "item", "tolist")
_TAKES_ANY_DEVICE = re.compile(r"len|print|torch\.optim\.\w+|torch\.nn\.\w+Loss")


def statements_between(evidence: Evidence, start: ast.AST | None, end: ast.AST) -> list[ast.stmt]:
    """The statements that lead up to a node in its function, or in the notebook, from below `start`."""
    program, found = placement.of_every_cell(evidence).program, list[ast.stmt]()
    for around in (a for a in (end, *tree.ancestors(end)) if isinstance(a, ast.stmt)):
        if around is tree.function_of(end):
            break
        is_top = isinstance(tree.parent(around), ast.Module)
        block = program.statements if is_top else tree.block_of(around)
        found[:0] = [s for s in block if program.order(s) < program.order(around)]
    return [s for s in found if start is None or program.order(s) > program.order(start)]


def finished(evidence: Evidence) -> list[ast.stmt]:
    """The statements of earlier cells, and those of each running frame that no running loop will repeat."""
    running = [site.statement for site in evidence.stack] or evidence.program.cell.tree.body[:1]
    starts = ([statement, *tree.loops_around(statement)][-1] for statement in running)
    above = (s for start in starts for s in statements_between(evidence, None, start))
    return [s for s in dict.fromkeys(above) if not isinstance(s, tree.SCOPES)]


def was_used(evidence: Evidence, binding: ast.AST) -> bool:
    """Whether finished code has read a tensor in a way that may depend on its device."""
    program = placement.of_every_cell(evidence).program
    ran = set(flow.runs(program, finished(evidence)))
    uses = (use for use in dataflow.uses(program, binding) if use in ran)
    home, end = tree.scope_of(binding), program.order(binding)
    later = (u for u in uses if tree.scope_of(u) is not home or program.order(u) > end)
    own = tree.statement_of(binding)
    return any(not tree.contains(own, use) and _depends_on_device(program, use) for use in later)


def _depends_on_device(program: Program, use: ast.expr) -> bool:
    """Not if it is only shown, measured, moved, or given to an optimizer or a loss to keep."""
    user = next(a for a in tree.ancestors(use) if not isinstance(a, (ast.List, ast.Tuple, ast.keyword)))
    return not (
        isinstance(user, ast.Expr)
        or getattr(user, "attr", "") in _ON_ANY_DEVICE
        or _TAKES_ANY_DEVICE.fullmatch(program.called(user))
    )
