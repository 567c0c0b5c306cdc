"""Whether one of the user's own `try` statements will catch an error."""

from __future__ import annotations

import ast
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from portnb.live import frames
from portnb.live.peek import MISSING, builtin, peek
from portnb.runtime.compiler import Compiler
from portnb.source import flow, tree
from portnb.source.program import Program


def catches(program: Program, node: ast.AST | None, frame: FrameType, error: BaseException) -> bool:
    """Whether a handler around the node that a frame is running catches the error."""
    while node and (around := tree.parent(node)) and not isinstance(around, tree.SCOPES):
        if any(kind is None or _matches(error, kind, frame) for kind in flow.catchers(program, around, node)):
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


class Handlers:
    """Remembers the answer for each place and type of error, since a loop may catch millions."""

    def __init__(self, compiler: Compiler):
        self._compiler = compiler
        self._known: dict[Any, tuple[bool, CodeType]] = {}  # the code is held so that its id stays its own

    def will_catch(
        self, error: BaseException, statement: ast.stmt, running: FrameType, program: Callable[[], Program]
    ) -> bool:
        """Whether the frame in which a statement failed catches the error, or one of its callers does."""
        frame: FrameType | None = running
        while frame:
            code = frame.f_code
            key = id(code), frame.f_lasti, type(error)
            if key not in self._known:
                node = statement if frame is running else self._compiler.node_at(frame, frame.f_lasti)
                self._known[key] = catches(program(), node, frame, error), code
            if self._known[key][0]:
                return True
            frame = None if code.co_name == "<module>" else frame.f_back
        return False

    def forget(self) -> None:
        self._known.clear()
