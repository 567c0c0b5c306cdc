"""Turn the interpreter's frames into places in the latest version of the user's cells."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from types import FrameType, TracebackType
from typing import Any

from portnb.facts.evidence import Evidence, Site
from portnb.live import frames
from portnb.live.objects import HIDDEN
from portnb.live.peek import MISSING, builtin, peek
from portnb.runtime.compiler import Compiler
from portnb.runtime.instrument import operands, turned_name
from portnb.source import edits, flow, tree

Place = tuple[FrameType, int]  # a frame and its instruction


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
    frame, instruction = place
    if (source := compiler.source(frame.f_code, frame.f_globals)) is None:
        return None
    line, end_line, *columns = frames.position(frame.f_code, instruction)
    if line is None or end_line is None:
        return None
    return tree.node_at(source[0], (line + source[1], end_line + source[1], *columns))


def site(
    node: ast.AST, frame: FrameType, compiler: Compiler, runtime: object, own: ast.stmt | None = None
) -> Site | None:
    """A running node as it is in the latest version of its cell. `own` is its statement there, if that is known."""
    cell, statement = compiler.ledger[tree.cell_of(node).key], tree.statement_of(node)
    variables = frames.variables(frame)
    values = {}
    for index, part in enumerate(
        operands(statement) if frame.f_code.co_name[0] != "<" or _is_cell(frame) else ()
    ):
        value = variables.get(f"{HIDDEN}{index}", runtime)
        if value is not runtime and (now := edits.follow(part, cell)):
            values[now] = value
    found = (
        (own if node is statement else None)
        or edits.follow(node, cell)
        or own
        or edits.follow(statement, cell)
    )
    return Site(found, frame, variables, values) if found else None


def _is_cell(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>"


def sites(places: list[Place], compiler: Compiler, runtime: object) -> Iterator[Site]:
    for place in visible(places):
        if (node := node_of(place, compiler)) and (found := site(node, place[0], compiler, runtime)):
            yield found


def has_turned(statement: ast.stmt, at: Site) -> bool:
    """Whether the body of a running loop or `with` has begun. In code that is not instrumented it may have."""
    return at.variables.get(turned_name(statement), True) is not False


def is_caught(error: BaseException, places: list[Place], compiler: Compiler, evidence: Evidence) -> bool:
    """Whether a `try` of the user's, in any of these frames, will catch an error."""
    for place in places:
        node = node_of(place, compiler)
        for around in tree.ancestors(node) if node else ():
            if isinstance(around, tree.SCOPES):
                break
            assert node is not None
            for kind in flow.catchers(evidence.program, around, node):
                if kind is None or _matches(error, kind, place[0]):
                    return True
            node = around
    return False


def _matches(error: BaseException, kind: ast.expr, frame: FrameType) -> bool:
    variables = frames.variables(frame)
    wanted = peek(kind, lambda n: variables.get(n.id, builtin(n.id)) if isinstance(n, ast.Name) else MISSING)
    try:
        return isinstance(error, wanted)
    except TypeError:
        return True  # it cannot be told, so the error is left to the user
