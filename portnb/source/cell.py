"""One version of a cell or helper file: its text, its tree, and the way back to earlier versions."""

from __future__ import annotations

import ast
import bisect
import io
import itertools
import re
import tokenize
import warnings
from collections.abc import Sequence
from functools import cached_property

from portnb.model import Edit
from portnb.source.masking import mask, split_lines

_keys = itertools.count(1)
_DEEPEST = 100  # nodes within one another. Much that reads a tree, `ast.unparse` included, recurses.
_IGNORE = re.compile(r"#\s*portnb:\s*ignore\b")


def children(node: ast.AST) -> list[ast.AST]:
    """What `ast.iter_child_nodes` yields. A node of a cell's tree keeps the list, so do not change it."""
    values = node.__dict__
    if "children" in values:
        return values["children"]
    found: list[ast.AST] = []
    for name in node._fields:
        value = values.get(name)
        if isinstance(value, ast.AST):
            found.append(value)
        elif type(value) is list:
            found += [item for item in value if isinstance(item, ast.AST)]
    return found


def _see_past_annotations(node: ast.AST) -> None:
    """Make each `x: T = v` in a node's blocks an `Assign`, so that no rule needs to know of both forms."""
    for block in (value for value in node.__dict__.values() if type(value) is list):
        for index, old in enumerate(block):
            if isinstance(old, ast.AnnAssign) and old.value:
                new = block[index] = ast.copy_location(ast.Assign([old.target], old.value, None), old)
                fields = "targets", "annotation", "value"
                new.__dict__.update(_fields=fields, annotation=old.annotation, simple=old.simple)


def _depth(node: ast.AST) -> int:
    depth, level = 0, [node]
    while level:
        depth, level = depth + 1, [child for item in level for child in children(item)]
    return depth


class Cell:
    """Immutable. `edited` makes the next version, which has the same `key`."""

    def __init__(
        self, text: str, count: int | None = None, *, offset: int = 0, path: str = "", module: str = ""
    ):
        self.text = text
        self.count = count  # the execution count
        self.offset = offset  # lines that the editor shows above the text: the magic's own
        self.path = path  # set for a helper file
        self.module = module  # the name that a helper file is imported by
        self.key = self.version = next(_keys)
        self.previous: Cell | None = None
        self.edits: tuple[Edit, ...] = ()  # what made this version from the previous one, in order

    def edited(self, edits: Sequence[Edit]) -> Cell:
        """The next version. The edits are this version's, in order, and do not overlap."""
        parts, position = [], 0
        for edit in edits:
            parts += [self.text[position : edit.start], edit.text]
            position = edit.end
        text = "".join([*parts, self.text[position:]])
        cell = Cell(text, self.count, offset=self.offset, path=self.path, module=self.module)
        cell.key, cell.previous, cell.edits = self.key, self, tuple(edits)
        return cell

    @property
    def original(self) -> Cell:
        cell = self
        while cell.previous:
            cell = cell.previous
        return cell

    def since(self, version: int) -> list[Cell] | None:
        """The versions after `version`, up to this one. None if this one does not descend from it."""
        chain: list[Cell] = []
        cell: Cell | None = self
        while cell and cell.version != version:
            chain.append(cell)
            cell = cell.previous
        return chain[::-1] if cell else None

    @cached_property
    def _masked(self) -> tuple[str, dict[int, str]]:
        return (self.text, {}) if self.path or not re.search(r"[!%?]", self.text) else mask(self.text)

    @cached_property
    def escaped(self) -> dict[int, str]:
        """The statements that portnb does not read, by line number: IPython's own, and those in `too_deep`.

        In the tree each is the expression `0`.
        """
        lines = (
            {index + 1 + self.offset: line for index, line in self._masked[1].items()} if self.parses else {}
        )
        for first, last in self.too_deep:
            lines = {number: line for number, line in lines.items() if not first <= number <= last}
            own = self.lines[first - 1 - self.offset : last - self.offset]
            lines[first] = "\n".join(line.rstrip("\r\n") for line in own)
        return lines

    @property
    def too_deep(self) -> list[tuple[int, int]]:
        """The first and last lines of the top-level statements that are nested too deeply to be read."""
        return self.tree.__dict__.get("too_deep", [])

    def parse(self) -> ast.Module:
        """A new tree, whose line numbers are the editor's."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse("\n" * self.offset + self._masked[0])

    @cached_property
    def _tree(self) -> ast.Module | None:
        try:
            tree = self.parse()
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return None
        if not self._hide_deep_statements(tree):
            return None
        pending: list[ast.AST] = [tree]
        tree.__dict__.update(cell=self, parent=None)
        while pending:
            node = pending.pop()
            if not isinstance(node, ast.ClassDef):  # there an annotation declares a field
                _see_past_annotations(node)
            node.__dict__["children"] = inside = children(node)
            for child in inside:
                if child._fields or child._attributes:  # operators and contexts are shared between trees
                    child.cell, child.parent = self, node  # type: ignore[attr-defined]
                    pending.append(child)
        return tree

    @staticmethod
    def _hide_deep_statements(tree: ast.Module) -> bool:
        """Put a placeholder over each. Returns False if one shares a line with another statement."""
        tree.__dict__["too_deep"] = hidden = []
        for index, statement in enumerate(tree.body):
            if _depth(statement) > _DEEPEST:
                first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
                last = statement.end_lineno or first
                if statement.col_offset or any(s.lineno == last for s in tree.body[index + 1 : index + 2]):
                    return False
                tree.body[index] = ast.increment_lineno(ast.parse("0").body[0], first - 1)
                hidden.append((first, last))
        return True

    @property
    def parses(self) -> bool:
        return self._tree is not None

    @cached_property
    def tree(self) -> ast.Module:
        """The tree that rules read. It is empty if the cell does not parse."""
        return self._tree or ast.Module([], [])

    @cached_property
    def lines(self) -> list[str]:
        return split_lines(self.text)

    @cached_property
    def newline(self) -> str:
        return "\r\n" if "\r\n" in self.text else "\n"

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(map(len, self.lines))]

    def position(self, line: int, column: int = 0) -> int:
        """The index in `text` of a line number and a column as `ast` counts them, in UTF-8 bytes."""
        index = line - 1 - self.offset
        if index >= len(self.lines):
            return len(self.text)
        text = self.lines[index]
        if not text.isascii():
            column = len(text.encode()[:column].decode(errors="ignore"))
        return self._starts[index] + column

    def line_at(self, position: int) -> int:
        return min(bisect.bisect_right(self._starts, position), max(len(self.lines), 1)) + self.offset

    def _earlier(self, position: int) -> tuple[int, bool]:
        """Where a position was in the previous version, and whether an edit has written it since."""
        for edit in self.edits:
            if position < edit.start:
                break
            if position < edit.start + len(edit.text):
                return edit.start, True
            position -= len(edit.text) - (edit.end - edit.start)
        return position, False

    def original_line(self, position: int) -> int:
        """The line, in the text that the user wrote, that a position of this version came from."""
        cell = self
        while cell.previous:
            position, cell = cell._earlier(position)[0], cell.previous
        return cell.line_at(position)

    def written_for(self, position: int) -> str | None:
        """All that the fix which wrote a position took out of this cell. None if the user wrote it."""
        cell = self
        while cell.previous:
            position, is_new = cell._earlier(position)
            if is_new:
                return "\n".join(cell.previous.text[edit.start : edit.end] for edit in cell.edits)
            cell = cell.previous
        return None

    @cached_property
    def _comments(self) -> list[tokenize.TokenInfo]:
        lines = io.StringIO(self._masked[0] if self.parses else "", newline=None)
        return [token for token in tokenize.generate_tokens(lines.readline) if token.type == tokenize.COMMENT]

    @cached_property
    def _code(self) -> str:
        lines = self.lines.copy()
        for row, column in (comment.start for comment in self._comments):
            if row + self.offset not in self.escaped:
                lines[row - 1] = lines[row - 1][:column] + "\n"
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Expr) and isinstance(getattr(node.value, "value", None), str):
                first, last = node.lineno - 1 - self.offset, (node.end_lineno or 0) - self.offset
                lines[first:last] = [""] * (last - first)
        return "".join(lines)

    def has_code(self, pattern: str) -> bool:
        """Whether a regular expression is found outside the comments and docstrings."""
        return bool(re.search(pattern, self.text) and re.search(pattern, self._code))

    @cached_property
    def ignored(self) -> frozenset[int]:
        """The lines that carry `# portnb: ignore`."""
        if not self.parses or not _IGNORE.search(self.text):
            return frozenset()
        lines = {
            comment.start[0] + self.offset for comment in self._comments if _IGNORE.search(comment.string)
        }
        return frozenset(lines | {line for line, text in self.escaped.items() if _IGNORE.search(text)})
