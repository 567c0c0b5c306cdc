"""From a file name and a line, as a graph or a frame gives them, to the user's source."""

from __future__ import annotations

import ast
import linecache
from types import CodeType, FrameType

from portnb.live import frames
from portnb.source import edits, tree
from portnb.source.cell import Cell
from portnb.source.program import Program

_AROUND = (-3, -2, -1, 1, 2, 3)


def _find(program: Program, path: str, line: int) -> tuple[Cell, Cell, int] | None:
    """The latest version of a line's cell, the version that was compiled, and the line's number there."""
    if "-packages" in path or not (wanted := linecache.getline(path, line).rstrip()):
        return None
    best, best_score = None, -1
    for latest in dict.fromkeys(map(tree.cell_of, program.statements)):
        for version in [latest.original, *(latest.since(latest.original.version) or ())]:
            lines = dict(enumerate(map(str.rstrip, version.lines), version.offset + 1))
            for number in (number for number, text in lines.items() if text == wanted):
                near = [lines.get(number + n) == linecache.getline(path, line + n).rstrip() for n in _AROUND]
                if (score := sum(near) + (number == line)) >= best_score:
                    best, best_score = (latest, version, number), score
    return best


def node_at(program: Program, path: str, position: tuple[int | None, ...]) -> ast.AST | None:
    """The node at an entry of `co_positions()`, if it is in the user's code."""
    key = "traced line", path, position
    if key not in program.cache:
        line, end_line, *columns = position
        program.cache[key] = None
        if line and end_line and (found := _find(program, path, line)):
            latest, version, number = found
            node = tree.node_at(version, (number, number + end_line - line, *columns))
            program.cache[key] = node and edits.follow(node, latest)
    return program.cache[key]


def statement_at(program: Program, path: str, line: int) -> ast.AST | None:
    return node_at(program, path, (line, line, None, None))


def running(program: Program, frame: FrameType) -> ast.AST | None:
    return node_at(program, frame.f_code.co_filename, frames.position(frame.f_code, frame.f_lasti))


def definition(program: Program, code: CodeType) -> ast.AST | None:
    """The `def` or `lambda` that code was compiled from."""
    if (found := _find(program, code.co_filename, code.co_firstlineno)) is None:
        return None
    latest, version, number = found
    for node in ast.walk(version.tree):
        if isinstance(node, (*tree.FUNCTIONS, ast.Lambda)) and tree.first_line(node) == number:
            return edits.follow(node, latest)
    return None


def headline(node: ast.AST) -> str:
    """A node's text for a sentence. A compound statement gives its first line."""
    if isinstance(node, ast.stmt) and tree.blocks(node):
        return tree.text(node).partition("\n")[0].strip().replace("`", "'")
    return tree.brief(node)
