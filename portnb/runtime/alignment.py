"""Match the statements of one version of a cell with those of the next."""

from __future__ import annotations

import ast
import difflib
from dataclasses import dataclass, field

from portnb.source import tree
from portnb.source.cell import Cell


@dataclass
class Successor:
    """What stands where an old statement stood. Each new statement belongs to exactly one old one."""

    before: list[ast.stmt] = field(default_factory=list)
    own: ast.stmt | None = None
    after: list[ast.stmt] = field(default_factory=list)
    changed: bool = True  # `own` differs, other than in the statements nested in it

    @property
    def all(self) -> list[ast.stmt]:
        return [*self.before, *filter(None, [self.own]), *self.after]


def align(old: Cell, new: Cell) -> dict[ast.stmt, Successor]:
    """The successors of the old statements. Those inside a statement that was rewritten whole have none."""
    found: dict[ast.stmt, Successor] = {}
    _align_blocks(old.tree.body, new.tree.body, found)
    return found


def _dump(statement: ast.stmt) -> str:
    escaped = tree.cell_of(statement).escaped
    lines = [
        text for line, text in escaped.items() if statement.lineno <= line <= (statement.end_lineno or 0)
    ]
    return ast.dump(statement) + "".join(lines)


def _head(statement: ast.stmt) -> str:
    """A statement without those nested in it. A definition is one piece."""
    if isinstance(statement, tree.SCOPES) or not tree.blocks(statement):
        return _dump(statement)
    parts = [
        n
        for n in tree.header(statement)
        if isinstance(n, ast.expr) and not isinstance(tree.parent(n), ast.expr)
    ]
    shape = [bool(block) for block in tree.blocks(statement)]
    return f"{type(statement).__name__}{shape}{[ast.dump(part) for part in parts]}"


def _align_blocks(old: list[ast.stmt], new: list[ast.stmt], found: dict[ast.stmt, Successor]) -> None:
    matcher = difflib.SequenceMatcher(None, [_dump(s) for s in old], [_dump(s) for s in new], autojunk=False)
    partners: dict[int, int] = {}
    for tag, i, i_end, j, j_end in matcher.get_opcodes():
        if tag == "equal":
            partners.update(zip(range(i, i_end), range(j, j_end), strict=True))
        elif tag == "replace":
            partners.update(_closest(old, new, range(i, i_end), range(j, j_end)))
    taken = 0
    for index, statement in enumerate(old):
        found[statement] = successor = Successor()
        if index in partners:
            successor.before, successor.own = new[taken : partners[index]], new[partners[index]]
            successor.changed = _head(statement) != _head(successor.own)
            taken = partners[index] + 1
            inner, new_inner = tree.blocks(statement), tree.blocks(successor.own)
            if type(statement) is type(successor.own) and len(inner) == len(new_inner):
                for block, new_block in zip(inner, new_inner, strict=True):
                    _align_blocks(block, new_block, found)
    if old:
        found[old[-1]].after = new[taken:]


def _closest(old: list[ast.stmt], new: list[ast.stmt], olds: range, news: range) -> dict[int, int]:
    """Pair changed statements in order, the most alike first."""
    if not olds or not news:
        return {}

    def likeness(pair: tuple[int, int]) -> float:
        first, second = old[pair[0]], new[pair[1]]
        if getattr(first, "name", None) != getattr(second, "name", None):
            return -1
        if len(tree.text(first)) > 20 and tree.text(first) in tree.text(second):
            return 2
        words = [ast.dump(statement).replace("(", " ").split()[:400] for statement in (first, second)]
        return (
            difflib.SequenceMatcher(None, words[0], words[1], autojunk=False).quick_ratio()
            + (type(first) is type(second)) / 4
        )

    i, j = max(((i, j) for i in olds for j in news), key=likeness)
    left = _closest(old, new, range(olds.start, i), range(news.start, j))
    return {**left, i: j, **_closest(old, new, range(i + 1, olds.stop), range(j + 1, news.stop))}
