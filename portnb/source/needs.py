"""Placing the imports and pasted definitions that an edit relies on."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable

from portnb.model import Edit
from portnb.source import layout, tree
from portnb.source.cell import Cell

_IMPORTS = (ast.Import, ast.ImportFrom)
_PASTED = (*_IMPORTS, *tree.FUNCTIONS, ast.ClassDef, ast.Assign)


def place(cell: Cell, position: int, codes: Iterable[str]) -> list[Edit]:
    """Edits that put each piece of code above the top-level statement at `position`, unless it is there."""
    body = cell.tree.body
    above = [statement for statement in body if tree.span(statement)[1] < position]
    present = {ast.dump(statement) for statement in above if isinstance(statement, _PASTED)}
    missing = [code for code in dict.fromkeys(codes) if ast.dump(Cell(code).tree.body[0]) not in present]
    imports = [code for code in missing if code.startswith(("import ", "from "))]
    definitions = [code for code in missing if code not in imports]
    user = body[len(above)] if len(above) < len(body) else None
    at_user = _above_comments(cell, user) if user else len(cell.text)
    edits = []
    if imports:
        at = _import_position(cell, above, at_user)
        follows_import = any(isinstance(s, _IMPORTS) and _after(cell, s) == at for s in above)
        below = cell.text[at:].lstrip(" \t")
        gap = "" if follows_import or below.startswith(("import ", "from ", "\n", "\r")) else "\n"
        edits.append(layout.edit(cell, at, at, "".join(f"{code}\n" for code in imports) + gap))
    if definitions:
        before = cell.text[:at_user].replace("\r", "")
        gap = "\n" * max(0, 3 - (len(before) - len(before.rstrip("\n")))) if before.strip() else ""
        edits.append(
            layout.edit(cell, at_user, at_user, gap + "".join(f"{code}\n\n\n" for code in definitions))
        )
    return edits


def _after(cell: Cell, statement: ast.stmt) -> int:
    return cell.position(cell.line_at(tree.span(statement)[1]) + 1)


def _above_comments(cell: Cell, statement: ast.stmt) -> int:
    """The start of a statement's line, or of the comments that lead it. A Colab `#@title` stays first."""
    line = tree.first_line(statement)
    earlier = [s for s in cell.tree.body if tree.span(s)[1] <= tree.span(statement)[0]]
    if earlier and earlier[-1].end_lineno == line:  # after a semicolon
        return _above_comments(cell, earlier[-1])
    floor = earlier[-1].end_lineno or 0 if earlier else cell.offset
    while line - 1 > floor:
        previous = cell.lines[line - 2 - cell.offset].lstrip()
        if not previous.startswith("#") or previous[1:].lstrip().startswith(("@", "!", "-*-")):
            break
        line -= 1
    return cell.position(line)


def _import_position(cell: Cell, above: list[ast.stmt], limit: int) -> int:
    """After the imports above, and after any install line or environment setting that an import may need."""
    anchors = [
        statement
        for statement in above
        if isinstance(statement, _IMPORTS)
        or any(statement.lineno <= line <= (statement.end_lineno or 0) for line in cell.escaped)
        or (re.search(r"\benviron\b", tree.text(statement)) and not isinstance(statement, tree.SCOPES))
        or (statement is above[0] and ast.get_docstring(cell.tree) is not None)
    ]
    if anchors:
        return min(_after(cell, anchors[-1]), limit)
    return _above_comments(cell, above[0]) if above else limit
