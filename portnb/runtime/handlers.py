"""Whether one of the user's own `try` statements will catch an error."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from portnb.live import frames
from portnb.live.peek import MISSING, builtin, peek
from portnb.runtime.compiler import Compiler
from portnb.source import flow, tree
from portnb.source.program import Program
from portnb.targets import xla

_PLACEMENT = re.compile(
    rf"{xla.MIXED_DEVICES}|XLA tensor|XLA\w+Type|convert xla|from the '\w*XLA' backend|xtensor"
    r"|incompatible tensor type|but (got.*|device type: )xla|version_counter for inference"
)


class Uncatchable(BaseException):
    """Ends a cell past the user's handlers, which would hide a stop or an error that the port has caused."""


def handler_of(
    program: Program, node: ast.AST | None, frame: FrameType, error: BaseException
) -> ast.AST | None:
    """The `try` or `with` around the node that a frame is running, which will catch the error."""
    while node and (around := tree.parent(node)) and not isinstance(around, tree.SCOPES):
        if any(kind is None or _matches(error, kind, frame) for kind in flow.catchers(program, around, node)):
            return around
        node = around
    return None


def is_placement_error(error: BaseException) -> bool:
    """Whether an error is raised only because a tensor is on XLA."""
    return isinstance(error, (RuntimeError, TypeError)) and _PLACEMENT.search(str(error)) is not None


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
        """Whether the frame in which a statement failed catches the error, or one of its callers does.

        The listener looks closer at an error that may be XLA's: one of placement, and a statement's first of its type.
        """
        if is_placement_error(error):
            return False
        frame: FrameType | None = running
        while frame:
            code = frame.f_code
            key = id(code), frame.f_lasti, type(error)
            if key not in self._known:
                node = statement if frame is running else self._compiler.node_at(frame, frame.f_lasti)
                self._known[key] = handler_of(program(), node, frame, error) is not None, code
                if frame is running and xla.started():
                    return False
            if self._known[key][0]:
                return True
            frame = None if code.co_name == "<module>" else frame.f_back
        return False

    def forget(self) -> None:
        self._known.clear()
