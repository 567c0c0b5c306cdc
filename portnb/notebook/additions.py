"""Put in order the imports and definitions that fixes added, once all the cells of a notebook are known.

Each fix added what it needed to the cell at hand. That cell may have been moved, edited or deleted since.
"""

from __future__ import annotations

import ast
import difflib
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from portnb.notebook import files
from portnb.notebook.files import Json
from portnb.source import edits, layout, needs, pasting, scopes, tree
from portnb.source.cell import Cell
from portnb.source.ledger import resets
from portnb.source.plain import with_ending_of

TITLE = "#@title Helper functions for XLA"
_IMPORTS = (ast.Import, ast.ImportFrom)
_NAMES_XLA = re.compile(r"""["']xla["':]""")  # such a device exists only once torch_xla is imported
_SET_APART = re.compile(r"^(def |class |@|import |from )", re.MULTILINE)
_SETS_UP = re.compile(r"\benviron\b|putenv|%env|\bpip3?\b")


@dataclass(eq=False)
class Draft:
    """A code cell of the notebook that is being written."""

    cell: Json
    written: str  # before any fix

    @cached_property
    def code(self) -> Cell:
        return Cell(files.source(self.cell))

    def set(self, text: str) -> None:
        files.set_source(self.cell, with_ending_of(self.written, text))
        self.__dict__.pop("code", None)

    def added(self) -> list[ast.stmt]:
        """The top-level statements that the user did not write."""
        if self.code.text == self.written:
            return []
        own = {ast.dump(statement) for statement in Cell(self.written).tree.body}
        return [s for s in self.code.tree.body if ast.dump(s) not in own and not layout.own_line(s)]

    def certain(self) -> list[ast.stmt]:
        """The top-level statements that later cells can rely on."""
        body, tags = self.code.tree.body, files.tags(self.cell)
        if "raises-exception" in tags:
            return body[: next((i for i, s in enumerate(body) if not isinstance(s, _IMPORTS)), None)]
        return [] if "skip-execution" in tags else body


def arrange(book: Json, drafts: Sequence[Draft], known: Mapping[str, str]) -> None:
    """`known` is the code that fixes have added at any time, by the name that it binds."""
    parts: list[list[Draft]] = [[]]
    for draft in drafts:
        parts += [[]] if resets(draft.code) else []
        parts[-1].append(draft)
    for part in parts:
        _supply(part, known)
        _gather_helpers(book, part)
        _drop_needless_imports(part)
    for draft in drafts:
        _restore_blank_lines(draft)


def _bound(statements: Iterable[ast.stmt]) -> set[str]:
    statements = set(statements)
    return {
        name
        for cell in set(map(tree.cell_of, statements))
        for name, bindings in scopes.bound_in(cell.tree).items()
        if any(tree.top_statement(binding) in statements for binding in bindings)
    }


def _globals_read(statement: ast.stmt) -> list[ast.Name]:
    names = (n for n in tree.all_nodes(statement) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load))
    return [name for name in names if scopes.local_bindings(name.id, name) is None]


def _supply(drafts: Sequence[Draft], known: Mapping[str, str]) -> None:
    """Add again what a cell takes from a fix of another cell that no longer stands above it."""
    anywhere = _bound(statement for draft in drafts for statement in draft.certain())
    above: set[str] = set()
    for draft in drafts:
        while missing := _first_missing(draft.code, known.keys() - above, anywhere):
            name, statement = missing
            placed = needs.place(draft.code, tree.span(statement)[0], [known[name]])
            draft.set(edits.apply(draft.code, placed).text)
        above |= _bound(draft.certain())


def _first_missing(cell: Cell, candidates: set[str], anywhere: set[str]) -> tuple[str, ast.stmt] | None:
    for index, statement in enumerate(cell.tree.body if candidates else ()):
        wanted = ["torch_xla"] if _NAMES_XLA.search(tree.text(statement)) else []
        wanted += [n.id for n in _globals_read(statement) if not (tree.function_of(n) and n.id in anywhere)]
        for name in wanted:
            if name in candidates and name not in _bound(cell.tree.body[: index + 1]):
                return name, statement
    return None


def _gather_helpers(book: Json, drafts: list[Draft]) -> None:
    """Move the pasted definitions that are used into one cell, above the first that has one."""
    pasted = {s: draft for draft in drafts for s in draft.added() if pasting.is_pasted(s)}
    texts: dict[str, str] = {}
    for statement in list(pasted):
        name = statement.name  # type: ignore[attr-defined]
        bindings = (b for draft in drafts for b in scopes.bound_in(draft.code.tree).get(name, ()))
        follows_set_up = _SETS_UP.search(tree.cell_of(statement).text, 0, tree.span(statement)[0])
        if follows_set_up or not all(tree.same(binding, statement) for binding in bindings):
            del pasted[statement]  # its place matters
        else:
            texts.setdefault(name, tree.text(statement).replace("\r", ""))
    if not pasted:
        return
    holders = [draft for draft in drafts if draft in pasted.values()]
    for draft in holders:
        _remove(draft, [statement for statement, holder in pasted.items() if holder is draft])
    used: set[str] = set()
    pending = {word for draft in drafts for word in re.findall(r"\w+", draft.code.text)}
    while pending := (pending & texts.keys()) - used:
        used |= pending
        pending = {read for name in pending for read in tree.names_read(Cell(texts[name]).tree.body[0])}
    if wanted := [text for name, text in texts.items() if name in used]:
        _add_helpers(book, drafts, holders[0], wanted)


def _add_helpers(book: Json, drafts: list[Draft], first: Draft, definitions: list[str]) -> None:
    earlier = drafts[: drafts.index(first)]
    home = next((draft for draft in earlier if draft.code.text.startswith(TITLE)), None)
    if home is None:
        home = Draft(files.insert_above(book, first.cell, TITLE), TITLE)
        drafts.insert(len(earlier), home)
    imports = sorted(
        {line for text in definitions for line in pasting.imports_of(text)},
        key=lambda line: (not _is_standard(line), line),
    )
    home.set("\n\n\n".join([home.code.text.rstrip(), *definitions]))
    home.set(edits.apply(home.code, needs.place(home.code, _first_definition(home.code), imports)).text)
    home.set(re.sub(rf"\A{TITLE}\n+", f"{TITLE}\n", home.code.text))


def _first_definition(cell: Cell) -> int:
    return next(
        tree.span(statement)[0] for statement in cell.tree.body if not isinstance(statement, _IMPORTS)
    )


def _is_standard(line: str) -> bool:
    return re.split(r"[ .]", line)[1] in sys.stdlib_module_names


def _drop_needless_imports(drafts: Sequence[Draft]) -> None:
    """An added import goes if the same one holds already, or if it served only a helper that has gone."""
    read = {name.id for draft in drafts for s in draft.code.tree.body for name in _globals_read(s)}
    holding: dict[
        str, set[str]
    ] = {}  # for each name, the imports that it has come from since it was last set
    for draft in drafts:
        added, certain, needless = draft.added(), draft.certain(), []
        for statement in draft.code.tree.body:
            names, code = (
                _bound([statement]),
                ast.unparse(statement) if isinstance(statement, _IMPORTS) else "",
            )
            repeated = all(code in holding.get(name, ()) for name in names)
            if code and statement in added and (repeated or (_is_standard(code) and not names & read)):
                needless.append(statement)
            elif statement in certain:
                holding |= {name: holding.get(name, set()) | {code} if code else set() for name in names}
        if needless:
            _remove(draft, needless)


def _remove(draft: Draft, statements: Sequence[ast.stmt]) -> None:
    """Take out statements, with the blank lines that set them apart."""
    text = draft.code.text
    for statement in sorted(statements, key=tree.span, reverse=True):
        (edit,) = layout.removal([statement])
        above, below = text[: edit.start], text[edit.end :]
        if not above.strip() or not isinstance(statement, _IMPORTS):
            gap = draft.code.newline * (3 if below.lstrip().startswith(("def ", "class ", "@")) else 2)
            above, below = above.rstrip() + gap if above.strip() else "", below.lstrip("\r\n")
        text = above + below
    draft.set(text)


def _restore_blank_lines(draft: Draft) -> None:
    """Where something was pasted and has gone again, the user's own spacing comes back."""
    old, new, lines = draft.written.splitlines(True), draft.code.text.splitlines(True), list[str]()
    for _, start, end, first, last in difflib.SequenceMatcher(None, old, new, False).get_opcodes():
        was, now = old[start:end], new[first:last]
        is_set_apart = _SET_APART.search("".join([*lines[-1:], *now]))
        while now[1:] and not (now[0].strip() or is_set_apart or (was and not was[0].strip())):
            del now[0]
        lines += now if "".join(was + now).strip() else was
    if lines != new and ast.dump(Cell("".join(lines)).tree) == ast.dump(draft.code.tree):
        draft.set("".join(lines))
