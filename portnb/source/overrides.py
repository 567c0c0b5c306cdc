"""Carry edits of a helper file in the notebook, as a call of the recipe `import_with_edits`."""

from __future__ import annotations

import ast
import difflib
from collections.abc import Iterable

from portnb.model import Edit, Fix, Need
from portnb.source import layout, tree
from portnb.source.cell import Cell
from portnb.source.edits import Conflict
from portnb.source.helpers import Helpers
from portnb.source.pasting import recipe_code

CALL = "import_with_edits"
Replacements = list[tuple[str, str]]


def calls_in(cell: Cell) -> dict[str, tuple[ast.stmt, Replacements]]:
    """The helper modules that a cell already imports with edits."""
    found = {}
    for statement in cell.tree.body if CALL in cell.text else ():
        call = statement.value if isinstance(statement, ast.Expr) else None
        if isinstance(call, ast.Call) and tree.text(call.func) == CALL and len(call.args) == 2:
            module, pairs = map(tree.constant, call.args)
            if isinstance(module, str) and isinstance(pairs, list):
                found[module] = statement, pairs
    return found


def replacements(helper: Cell) -> Replacements:
    """The edits of a helper file as (old, new) text, each with enough around it to occur only once."""
    source, old, new = helper.original.text, helper.original.lines, helper.lines
    for context in range(len(old) + 1):
        groups = difflib.SequenceMatcher(None, old, new, autojunk=False).get_grouped_opcodes(context)
        pairs = [("".join(old[g[0][1] : g[-1][2]]), "".join(new[g[0][3] : g[-1][4]])) for g in groups]
        if all(a.strip() and source.count(a) == 1 and (b not in source or b in a) for a, b in pairs):
            return pairs
    return [(source, helper.text)]


def carry(helper: Cell, cells: Iterable[Cell], helpers: Helpers) -> Fix:
    """The edit that makes the notebook import a helper file as edited."""
    cells = list(cells)
    items = "".join(
        f"    (\n{_literal(old)},\n{_literal(new)},\n    ),\n" for old, new in replacements(helper)
    )
    code = f"{CALL}({helper.module!r}, [\n{items}])"
    for cell in reversed(cells):
        if helper.module in (known := calls_in(cell)):
            return Fix("safe", "", tuple(layout.instead(known[helper.module][0], code)))
    pieces = recipe_code(f"helpers.{CALL}")
    for cell in cells:
        for statement in cell.tree.body if "import" in cell.text else ():
            if helper.module in helpers.imported_by(statement):
                edits: list[Edit] = layout.before(statement, code)
                at = tree.span(statement)[0]
                needs = [Need(cell.key, cell.version, at, piece) for piece in pieces]
                return Fix("safe", "", tuple(edits), tuple(needs))
        if pieces and pieces[-1] in cell.text.replace("\r", ""):
            pieces = ()  # one copy serves every later cell
    raise Conflict(f"no cell imports {helper.module}")


def _literal(text: str) -> str:
    return "\n".join(f"        {line!r}" for line in text.splitlines(keepends=True) or [""])
