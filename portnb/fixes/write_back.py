"""Passes a change on to another copy of what was one memory. That is safe if nothing reads the other in between."""

from __future__ import annotations

import ast
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator

from portnb.facts import effects, parted
from portnb.facts import values as known
from portnb.facts.evidence import Evidence
from portnb.fixes.editor import Editor
from portnb.live import objects
from portnb.source import tree

_MOST_LINES = 32
_REMARK = "  # they are two copies since the port"


def add(edit: Editor, changes: list[parted.Change]) -> list[parted.Change]:
    """Below the running statement of the cell, unless they are there. Returns those that cannot be in time."""
    if len(changes) > _MOST_LINES:
        return changes
    lines, left = defaultdict[ast.stmt, list[str]](list), []
    for change in changes:
        code = next(_copies(edit, change), "")
        if not (place := code and _place(edit.evidence, change)):
            left.append(change)
        elif not _is_followed_by(place, code):
            lines[place].append(code + _REMARK)
    for place in sorted(lines, key=tree.span, reverse=True):  # two may end together, and the inner is first
        edit.after(place, "\n".join(lines[place]))
    return left


def catch_up(edit: Editor, statement: ast.stmt, stale: parted.Copy) -> None:
    """Above a statement that is about to use a copy, if another has missed nothing."""
    group = next(group for group in parted.groups() if stale in group)
    whole = [copy for copy in group if copy.missed and known.overlap(copy.memory, stale.memory)]
    change = parted.Change([copy for copy in group if not copy.missed], whole, [])
    if code := next(_copies(edit, change), ""):
        edit.before(statement, code + _REMARK)


def is_one(statement: ast.stmt) -> bool:
    return tree.cell_of(statement).text.startswith(_REMARK, tree.span(statement)[1])


def _copies(edit: Editor, change: parted.Change) -> Iterator[str]:
    """The source and the target have the same elements, and the target has all that are stale."""
    for source, target in itertools.product(change.changed, change.stale):
        if source.layout == target.layout and all(parted.covers(target, copy) for copy in change.stale):
            for new, old in itertools.product(_expressions(edit, source), _expressions(edit, target)):
                yield f"{old}[...] = {new}"  # `copy_` would show its result at the end of a cell


def _expressions(edit: Editor, copy: parted.Copy) -> Iterator[str]:
    """For the top level: a function may have other callers."""
    wanted, at = copy.value, edit.evidence.stack[0].statement
    rebound, variables = parted.rebound_in(tree.top_statement(at)), edit.evidence.namespace or {}
    for path, value in objects.survey({name: variables[name] for name in variables if name not in rebound}):
        if value is wanted and objects.is_tensor(value):
            yield f"{path}.data"
        elif value is wanted:
            yield f"{edit.name('torch.from_numpy', at)}({path})"
        elif objects.is_module(value):
            names = [name for name, t in (*value.named_parameters(), *value.named_buffers()) if t is wanted]
            names += [
                f"{name}.grad" for name, p in value.named_parameters() if p.is_leaf and p.grad is wanted
            ]
            yield from (path + re.sub(r"\.(\d+)\b", r"[\1]", f".{name}.data") for name in names)


def _place(evidence: Evidence, change: parted.Change) -> ast.stmt | None:
    """The cell's statement, or else the one that is running in it, if it cannot raise or read the other copy."""
    top = tree.top_statement(running := evidence.stack[0].statement)
    if change.is_unlikely:
        return top
    for statement in (top, running):
        done = effects.of(evidence, statement)
        is_unread = known.overlap(done.memory("read", "unknown"), change.stale[0].memory) is False
        is_last = statement is evidence.site.statement and not done.functions
        if is_last or (is_unread and (statement is top or not done.of_kind("exit"))):
            return statement
    return None


def _is_followed_by(statement: ast.stmt, code: str) -> bool:
    block = tree.block_of(statement)
    return code in map(tree.text, itertools.takewhile(is_one, block[block.index(statement) + 1 :]))
