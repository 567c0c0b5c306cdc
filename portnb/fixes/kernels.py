"""Puts a pasted kernel in the place of one of XLA's. It then serves every caller: a subclass, a library, a script."""

from __future__ import annotations

import ast
from functools import partial

from portnb.fixes import wrapping
from portnb.fixes.editor import Editor, Live
from portnb.source import tree
from portnb.source.cell import Cell

BATCH_NORM, ELU = "correct_batch_norm", "correct_elu_gradient"


def is_written(cell: Cell, name: str) -> bool:
    """That a kernel is registered does not count: the text that did it may not be in the notebook any more."""
    return f"\n{name}()" in f"\n{cell.text}"


def register(edit: Editor, use: ast.AST, name: str) -> Live | None:
    """Add the line above the cell's statement that holds `use`. Returns the action, if that has begun."""
    place, recipe = tree.top_statement(use), f"kernels.{name}"
    edit.before(place, f"{edit.recipe(recipe, place)}()")
    return partial(wrapping.apply, edit.evidence, recipe) if edit.evidence.stack else None
