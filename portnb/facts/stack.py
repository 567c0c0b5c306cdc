"""Turn the interpreter's frames into places in the latest version of the user's cells."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Mapping
from types import FrameType, TracebackType
from typing import Any

from portnb.facts import training
from portnb.facts.evidence import Site
from portnb.live import frames
from portnb.live.peek import MISSING, builtin, peek
from portnb.runtime import handlers, parts
from portnb.runtime.compiler import Compiler
from portnb.runtime.instrument import begun_name, plain_name
from portnb.source import edits, tree
from portnb.source.program import Program

Place = tuple[FrameType, int]  # a frame and its instruction
_NAMES_XLA = r"""(import|from) torch_xla|["']xla"""


def outward(frame: FrameType | None, is_outermost: Callable[[FrameType], bool]) -> list[Place]:
    """The frames from the cell's own down to this one."""
    places = []
    while frame:
        places.append((frame, frame.f_lasti))
        frame = None if is_outermost(frame) else frame.f_back
    return places[::-1]


def inward(traceback: TracebackType | None) -> list[Place]:
    places = []
    while traceback:
        places.append((traceback.tb_frame, traceback.tb_lasti))
        traceback = traceback.tb_next
    return places


def is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] == "portnb"


def visible(places: list[Any]) -> list[Any]:
    """The places without portnb's frames. Where a replacement runs, it stands in for the frame that it is part of."""
    kept: list[Any] = []
    for place in places:
        if not is_ours(place[0]):
            kept.append(place)
        elif place[0].f_code.co_qualname == "Fragments.run" and kept:
            kept.pop()
    return kept


def users_traceback(traceback: TracebackType | None) -> TracebackType | None:
    """A traceback as it would be without portnb."""
    entries = []
    while traceback:
        entries.append((traceback.tb_frame, traceback.tb_lasti, traceback.tb_lineno))
        traceback = traceback.tb_next
    for entry in reversed(visible(entries)):
        traceback = TracebackType(traceback, *entry)
    return traceback


def node_of(place: Place, compiler: Compiler) -> ast.AST | None:
    """The node that a frame is running, in the version of the cell that it was compiled from."""
    return compiler.node_at(*place)


def site(
    node: ast.AST, frame: FrameType, compiler: Compiler, runtime: object, own: ast.stmt | None = None
) -> Site | None:
    """A running node as it is in the latest version of its cell. `own` is its statement there, if that is known."""
    cell, statement = compiler.ledger[tree.cell_of(node).key], tree.statement_of(node)
    variables = frames.variables(frame)
    finished = (
        {}
        if _is_inner(frame) or _runs_plainly(statement, variables)
        else _finished(statement, variables, runtime)
    )
    values = {now: value for part, value in finished.items() if (now := edits.follow(part, cell))}
    found = (
        (own if node is statement else None)
        or edits.follow(node, cell)
        or own
        or edits.follow(statement, cell)
    )
    return Site(found, frame, variables, values) if found else None


def _finished(statement: ast.stmt, variables: Mapping[str, Any], runtime: object) -> dict[ast.AST, Any]:
    """The values of the parts that have finished, without the large ones that have been freed.

    An attribute counts only if it is computed. One that is stored is read where it is, as a fix may replace it.
    """
    found: dict[ast.AST, Any] = {}

    def known(node: ast.AST) -> Any:
        return (
            variables.get(node.id, builtin(node.id))
            if isinstance(node, ast.Name)
            else found.get(node, MISSING)
        )

    for part, name in parts.variables(statement).items():
        value = variables.get(name, runtime)
        if value is runtime or value is MISSING:
            continue
        if part in parts.operands(statement) or peek(part, known) is MISSING:
            found[part] = value
    return found


def _runs_plainly(statement: ast.stmt, variables: Mapping[str, Any]) -> bool:
    """Whether a statement is, or stands in, a loop that has gone on to its plain copy."""
    loops = [*([statement] if isinstance(statement, tree.LOOPS) else []), *tree.loops_around(statement)]
    return any(variables.get(plain_name(loop)) is True for loop in loops)


def is_watched(at: Site, runtime: object) -> bool:
    """Whether a site runs instrumented code. Only then can its statement be tried again."""
    instrumented = any(constant is runtime for constant in at.frame.f_code.co_consts)
    return instrumented and not (_is_inner(at.frame) or _runs_plainly(at.statement, at.variables))


def _is_inner(frame: FrameType) -> bool:
    """A lambda's or a comprehension's."""
    return frame.f_code.co_name.startswith("<") and frame.f_code.co_name != "<module>"


def sites(places: list[Place], compiler: Compiler, runtime: object) -> Iterator[Site]:
    for place in visible(places):
        if (node := node_of(place, compiler)) and (found := site(node, place[0], compiler, runtime)):
            yield found


def body_has_begun(statement: ast.stmt, at: Site) -> bool:
    """Whether the body of a running loop or `with` has begun. In code that is not instrumented it may have."""
    return at.variables.get(begun_name(statement), True) is not False or _runs_plainly(
        statement, at.variables
    )


def handler_of(
    error: BaseException, places: list[Place], compiler: Compiler, program: Program
) -> ast.AST | None:
    """The `try` of the user's, in any of these frames, that will catch an error."""
    found = (handlers.handler_of(program, node_of(p, compiler), p[0], error) for p in reversed(places))
    return next(filter(None, found), None)


def is_prepared_for_xla(program: Program, handler: ast.AST) -> bool:
    """Whether a `try` moves tensors after an error, or its notebook knows of XLA and it drops no training step."""
    clauses = getattr(handler, "handlers", [])
    if any(
        tree.method_name(node) in ("to", "cpu", "cuda") for clause in clauses for node in ast.walk(clause)
    ):
        return True
    if training.runs_backward(program, [handler]) and not training.runs_backward(program, clauses):
        return False
    return any(cell.original.has_code(_NAMES_XLA) for cell in (*program.cells, tree.cell_of(handler)))
