"""Hands one call to a pasted function, such as the one that runs it on CPU copies and moves its result back."""

from __future__ import annotations

import ast

from portnb.fixes.editor import Editor
from portnb.source import tree


def on_cpu(edit: Editor, call: ast.Call) -> None:
    through(edit, call, "cpu_values.on_cpu")


def through(edit: Editor, call: ast.Call, name: str) -> None:
    """Write `recipe(function, input, ...)`."""
    recipe = edit.recipe(name, call)
    start, opened = tree.span(call)[0], tree.cell_of(call).text.index("(", tree.span(call.func)[1]) + 1
    if edit.program.called(call):
        edit.splice(call, start, opened, f"{recipe}({tree.text(call.func)}, ")
        return
    first, last = tree.span(tree.receiver(call))
    edit.splice(call, start, first, f"{recipe}({edit.name('torch.Tensor', call)}.{tree.method_name(call)}, ")
    edit.splice(call, last, opened, ", " if call.args or call.keywords else "")
