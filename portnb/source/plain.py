"""Take portnb's own lines out of a notebook's cells, so that they run where it is not installed."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass

from portnb.source import layout, scopes, secrets, tree
from portnb.source.cell import Cell
from portnb.source.header import split_header

_OWN_LINE = re.compile(r"%port_tpu\b.*|%(?:load|reload|unload)_ext\s+portnb\s*(?:#.*)?")
_INSTALL = re.compile(r"(?:%|!\s*(?:\S+\s+-m\s+)?)(?:uv\s+)?pip3?\s+(?:-\S+\s+)*install\b")
_REQUIREMENT = re.compile(
    r"""[ \t]+(?:-e[ \t]+)?(['"]?)(?:[^\s'"]*/)?portnb(?:\.git|-\d[^\s'"]*)?(?![\w.-])
        (?:[ \t]+@[ \t]+)?[^\s'"]*\1""",
    re.VERBOSE,
)
_NO_PACKAGE = re.compile(r"(?:\s+-[\w-]+)*\s*(?:[#>|&].*|\d>.*)?")
_SWITCH = re.compile(r"%port_tpu\s+(on|off)\b(.*)")
_EXPLAIN = re.compile(r"\s*%%port_explain\b")


@dataclass(frozen=True)
class Plain:
    text: str
    options: str  # those that the notebook itself gives this cell
    spent: bool = False  # it held nothing but portnb's lines


class Stripper:
    """Call it with each cell in turn."""

    def __init__(self) -> None:
        self._session = ""  # the options of `%port_tpu on`
        self._names: set[str] = set()  # bound to portnb, or to something that came from it

    def __call__(self, text: str) -> Plain:
        if _EXPLAIN.match(text):
            return Plain("", "", spent=True)
        header = split_header(text)
        options = header.options if header else self._session
        body = self._without_own_statements(header.body if header else text)
        return Plain(body, options, spent=body != text and not body.strip())

    def _without_own_statements(self, text: str) -> str:
        if not any(word in text for word in ("portnb", "port_tpu", *self._names)):
            return text
        cell = Cell(text)
        own, shortened = [], []
        for statement, escaped in tree.ipython_statements(cell).items():
            install = _INSTALL.match(escaped)
            rest = _REQUIREMENT.sub("", escaped) if install else escaped
            installs_only_it = install and rest != escaped and _NO_PACKAGE.fullmatch(rest, install.end())
            if _OWN_LINE.fullmatch(escaped) or installs_only_it:
                own.append(statement)
            elif rest != escaped:
                start = tree.span(statement)[0]
                shortened.append(layout.edit(cell, start, start + len(escaped), rest))
            if switch := _SWITCH.match(escaped):
                self._session = switch[2].strip()
        guards = [statement for statement in cell.tree.body if _only_installs(statement, own)]
        own = [statement for statement in own if tree.top_statement(statement) not in guards]
        statements = [*own, *guards, *(s for s in cell.tree.body if self._uses_portnb(s))]
        others = [statement for statement in cell.tree.body if statement not in statements]
        if guards and all(re.fullmatch(r"import importlib[.\w]*", tree.text(s)) for s in others):
            statements += others
        edits = layout.removal(statements)
        for index, edit in enumerate(edits):
            if edit.text:  # `pass`, over a placeholder that is shorter than the line which it hides
                line = cell.line_at(edit.start)
                end = edit.start + len(cell.escaped[line]) if line in cell.escaped else edit.end
                edits[index] = layout.edit(cell, edit.start, end, edit.text)
        if not edits and not shortened:
            return text
        stripped = cell.edited(sorted(edits + shortened, key=lambda edit: edit.start)).text.lstrip("\r\n")
        return with_ending_of(text, stripped)

    def _uses_portnb(self, statement: ast.stmt) -> bool:
        """Whether a simple statement imports portnb, or reads what such a statement bound."""
        nodes = list(tree.walk(statement))
        aliases = [node for node in nodes if isinstance(node, ast.alias)]
        names = [node for node in nodes if isinstance(node, ast.Name)]
        bound = {scopes.bound_name(alias) for alias in aliases}
        bound |= {name.id for name in names if isinstance(name.ctx, ast.Store)}
        imports = [scopes.imported(alias).partition(".")[0] == "portnb" for alias in aliases]
        reads = any(name.id in self._names for name in names if not isinstance(name.ctx, ast.Store))
        uses = not tree.blocks(statement) and (all(imports) if imports else reads)
        self._names = self._names | bound if uses else self._names - bound
        return uses


def _only_installs(statement: ast.stmt, own: list[ast.stmt]) -> bool:
    """`if find_spec("portnb") is None:` or `try: import portnb`, around nothing but portnb's own lines."""
    if not isinstance(statement, (ast.If, ast.Try)) or "portnb" not in ast.unparse(statement):
        return False
    inner = [node for node in ast.walk(statement) if isinstance(node, ast.stmt) and node is not statement]
    return all(node in own or ast.unparse(node) in ("import portnb", "pass") for node in inner)


def first_line(text: str) -> str:
    """Enough of a cell to know it by."""
    line = secrets.masked("".join(text.strip().splitlines()[:1]))
    return line if len(line) <= 50 else f"{line[:49]}…"


def with_ending_of(original: str, text: str) -> str:
    """Text that ends in the same line breaks as the original. IPython adds one to each cell that it runs."""
    return text.rstrip("\r\n") + original[len(original.rstrip("\r\n")) :]
