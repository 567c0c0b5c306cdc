"""What has run so far? A fix above that code changes what it gets, and nothing watches it run again."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator

from portnb.facts import dataflow, placement, reads
from portnb.facts.evidence import Evidence
from portnb.live import moves
from portnb.source import flow, tree
from portnb.source.program import Program

_ON_ANY_DEVICE = (*reads.ABOUT, "to", "cpu", "item", "tolist")
_TAKES_ANY_DEVICE = re.compile(r"len|print|torch\.optim\.\w+")


def statements_between(evidence: Evidence, start: ast.AST | None, end: ast.AST) -> list[ast.stmt]:
    """The statements that lead up to a node in its function, or in the notebook, from below `start`."""
    program, found = placement.of_every_cell(evidence).program, list[ast.stmt]()
    for block, around in _blocks_around(program, end):
        found[:0] = [s for s in block if program.order(s) < program.order(around)]
    return [s for s in found if start is None or program.order(s) > program.order(start)]


def leading_to(evidence: Evidence, node: ast.AST) -> list[ast.stmt]:
    """The statements above a node, and above each call that leads to it."""
    places = [node]
    for place in places:  # it grows
        if function := tree.function_of(place):
            places += [call for call in flow.callers(evidence.program, function) if call not in places]
    return [statement for place in places for statement in statements_between(evidence, None, place)]


def assignments_in(statements: Iterable[ast.stmt]) -> list[ast.Assign]:
    """Also those in their branches, loops and `with` blocks, but not those in definitions."""
    running = (statement for statement in statements if not isinstance(statement, tree.SCOPES))
    return [node for statement in running for node in tree.walk(statement) if isinstance(node, ast.Assign)]


def statements_after(evidence: Evidence, node: ast.AST) -> Iterator[ast.stmt]:
    """Those that follow a node in its function, or in the notebook, other than definitions."""
    program = placement.of_every_cell(evidence).program
    for block, around in _blocks_around(program, node):
        yield from (
            s for s in block if program.order(s) > program.order(around) and not isinstance(s, tree.SCOPES)
        )


def _blocks_around(program: Program, node: ast.AST) -> Iterator[tuple[list[ast.stmt], ast.stmt]]:
    """Each statement around a node in its function, from the innermost, with its block."""
    for around in (a for a in (node, *tree.ancestors(node)) if isinstance(a, ast.stmt)):
        if around is tree.function_of(node):
            return
        is_top = isinstance(tree.parent(around), ast.Module)
        yield program.statements if is_top else tree.alongside(around), around


def finished(evidence: Evidence) -> list[ast.stmt]:
    """The statements of earlier cells, and those of each running frame that no running loop will repeat."""
    running = [site.statement for site in evidence.stack] or evidence.program.cell.tree.body[:1]
    starts = ([statement, *tree.loops_around(statement)][-1] for statement in running)
    above = (s for start in starts for s in statements_between(evidence, None, start))
    return [s for s in dict.fromkeys(above) if not isinstance(s, tree.SCOPES)]


def has_run(evidence: Evidence, node: ast.AST) -> bool:
    """Whether finished code may have run a node, which may be a function."""
    program, statements = placement.of_every_cell(evidence).program, finished(evidence)
    if (key := ("has run", *statements)) not in program.cache:
        program.cache[key] = set(flow.runs(program, statements))
    return node in program.cache[key]


def was_used(evidence: Evidence, binding: ast.AST) -> bool:
    """Whether finished code has read a tensor in a way that may depend on its device."""
    program = placement.of_every_cell(evidence).program
    uses = (use for use in dataflow.uses(program, binding) if has_run(evidence, use))
    home, end = tree.scope_of(binding), program.order(binding)
    later = (u for u in uses if tree.scope_of(u) is not home or program.order(u) > end)
    own = tree.statement_of(binding)
    return any(not tree.contains(own, use) and _depends_on_device(evidence, use) for use in later)


def _depends_on_device(evidence: Evidence, use: ast.expr) -> bool:
    """Not if it is only shown, measured, moved, or kept by an optimizer or by a loss that has not been used."""
    program = placement.of_every_cell(evidence).program
    user = next(a for a in tree.ancestors(use) if not isinstance(a, (ast.List, ast.Tuple, ast.keyword)))
    if re.fullmatch(r"torch\.nn\.\w+Loss", program.called(user)) and (loss := moves.target_of(user)):
        return was_used(evidence, loss)
    return not (
        isinstance(user, ast.Expr)
        or getattr(user, "attr", "") in _ON_ANY_DEVICE
        or _TAKES_ANY_DEVICE.fullmatch(program.called(user))
    )
