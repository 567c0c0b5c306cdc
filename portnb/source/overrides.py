"""Read how a notebook that was ported before loads its fixed helper files."""

from __future__ import annotations

import ast
import re

from portnb.source import tree
from portnb.source.cell import Cell

FOLDER_VARIABLE = "fixed_modules"
_FOLDER = re.compile(rf'^{FOLDER_VARIABLE} = os\.path\.realpath\("([\w.-]+)"', re.MULTILINE)
_CALL = "import_with_edits"  # a function that version 0.1 pasted
Replacements = list[tuple[str, str]]


def folders_in(cell: Cell) -> list[str]:
    """The folders of fixed copies that a cell puts first on `sys.path`."""
    return _FOLDER.findall(cell.text)


def calls_in(cell: Cell) -> dict[str, tuple[ast.stmt, Replacements]]:
    """The helper modules that a cell imports with some of their text replaced."""
    found = {}
    for statement in cell.tree.body if _CALL in cell.text else ():
        call = statement.value if isinstance(statement, ast.Expr) else None
        if isinstance(call, ast.Call) and tree.text(call.func) == _CALL and len(call.args) == 2:
            module, pairs = map(tree.constant, call.args)
            if isinstance(module, str) and isinstance(pairs, list):
                found[module] = statement, pairs
    return found
