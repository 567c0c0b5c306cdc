"""Moves a model before its optimizer is built, where a plain `.to(device)` loses nothing."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from portnb.fixes.editor import Editor
from portnb.live import moves
from portnb.source import flow, tree
from portnb.source.program import Program

_ON_ANY_DEVICE = ("parameters", "named_parameters", "train", "eval", "zero_grad", "load_state_dict")


def move_before(edit: Editor, model: ast.expr) -> None:
    """Have a model on the device by the time of this mention."""
    if made := built(edit.program, model):
        edit.append(made, f".to({edit.device(made)})")
    else:
        edit.before(model, f"{tree.text(model)}.to({edit.device(model)})")


def built(program: Program, model: ast.expr) -> ast.Call | None:
    """The call that makes a model, if nothing uses it between there and this mention."""
    statement = tree.statement_of(model)
    values = program.values(model)
    if len(values) == 1 and isinstance(made := values[0], ast.Call):
        source, block = tree.statement_of(made), tree.block_of(statement)
        between = block[block.index(source) + 1 : block.index(statement)] if source in block else None
        if between is not None and not any(tree.text(model) in tree.text(other) for other in between):
            return made
    return None


def statements_before(program: Program, end: ast.AST, start: ast.AST | None = None) -> list[ast.stmt]:
    """The statements of a function, or of the notebook's top level, from `start` up to the one of `end`."""
    function, (last, limit) = tree.function_of(end), program.order(tree.statement_of(end))
    since = program.order(tree.statement_of(start)) if start else (-1, 0)
    owners = [function] if function else [cell.tree for cell in program.cells[max(since[0], 0) : last + 1]]
    found = (n for owner in owners for n in tree.walk(owner) if isinstance(n, ast.stmt))
    found = (s for s in found if not isinstance(s, tree.SCOPES) and program.order(s) >= since)
    return [s for s in found if (program.order(s)[0], tree.span(s)[1]) <= (last, limit)]


def is_idle(program: Program, model: ast.expr, statements: Iterable[ast.AST], *aliases: str) -> bool:
    """Whether statements only hand a model on or set it up, so that its device makes no difference to them."""
    names = {_last_name(model), *aliases}
    for node in flow.runs(program, statements):
        if _last_name(node) not in names or not isinstance(getattr(node, "ctx", None), ast.Load):
            continue
        around = tree.parent(node)
        around = tree.parent(around) if isinstance(around, ast.keyword) else around
        if isinstance(around, ast.Attribute):
            if not (tree.call_of(around) and around.attr in _ON_ANY_DEVICE):
                return False
        elif target := moves.target_of(node):
            names.add(_last_name(target))
        elif isinstance(around, ast.Call) and around.func is not node and flow.callees(program, around):
            parameters = (p for f in flow.callees(program, around) for p in ast.walk(f.args))
            names.update(
                p.arg for p in parameters if isinstance(p, ast.arg) and node in flow.passed(program, p)
            )
        elif program.called(around) != "print" and not isinstance(around, ast.Expr):
            return False
    return True


def _last_name(node: ast.AST) -> str:
    return getattr(node, "id", "") or getattr(node, "attr", "")
