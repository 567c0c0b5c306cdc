"""Passes a change on to another copy of what was one memory. That is safe if nothing reads the other in between."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Iterator

from portnb.facts import effects, parted
from portnb.facts import values as known
from portnb.facts.evidence import Evidence
from portnb.fixes.editor import Editor
from portnb.live import objects
from portnb.source import tree

_REMARK = "  # they are two copies since the port"


def add(edit: Editor, change: parted.Change) -> bool:
    """Below the running statement of the cell, unless it is there. False if it cannot be done in time."""
    code = next(_copies(edit, change), "")
    place = _place(edit.evidence, code, change) if code else None
    if place and not _is_followed_by(place, code):
        edit.after(place, code + _REMARK)
    return place is not None


def is_one(statement: ast.stmt) -> bool:
    return tree.cell_of(statement).text.startswith(_REMARK, tree.span(statement)[1])


def _copies(edit: Editor, change: parted.Change) -> Iterator[str]:
    """The source and the target have the same elements, and the target has all that are stale."""
    for source, target in itertools.product(change.changed, change.stale):
        if source.layout == target.layout and all(parted.covers(target, copy) for copy in change.stale):
            for new, old in itertools.product(_expressions(edit, source), _expressions(edit, target)):
                yield f"{old}.copy_({new})"


def _expressions(edit: Editor, copy: parted.Copy) -> Iterator[str]:
    """For the top level: a function may have other callers."""
    wanted, at = copy.value, edit.evidence.stack[0].statement
    for path, value in objects.survey(edit.evidence.namespace or {}):
        if value is wanted and objects.is_tensor(value):
            yield f"{path}.data"
        elif value is wanted:
            yield f"{edit.name('torch.from_numpy', at)}({path})"
        elif objects.is_module(value):
            names = (name for name, t in (*value.named_parameters(), *value.named_buffers()) if t is wanted)
            yield from (path + re.sub(r"\.(\d+)\b", r"[\1]", f".{name}.data") for name in names)


def _place(evidence: Evidence, code: str, change: parted.Change) -> ast.stmt | None:
    """The cell's statement, or else the one that is running in it, if it cannot raise or read the other copy."""
    top = tree.top_statement(running := evidence.stack[0].statement)
    stores = (n for n in tree.walk(top) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
    rebound = {name.id for name in stores if not isinstance(tree.parent(name), ast.AugAssign)}
    if rebound & tree.names_read(ast.parse(code)):
        return None
    if change.is_unlikely:
        return top
    for statement in (top, running):
        done = effects.of(evidence, statement)
        is_unread = known.overlap(done.memory("read", "unknown"), change.stale[0].memory) is False
        is_last = statement is evidence.site.statement and not done.functions
        if is_last or (is_unread and not done.of_kind("exit")):
            return statement
    return None


def _is_followed_by(statement: ast.stmt, code: str) -> bool:
    block = tree.block_of(statement)
    return code in map(tree.text, itertools.takewhile(is_one, block[block.index(statement) + 1 :]))
