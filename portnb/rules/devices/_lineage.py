"""What the source shows of where a tensor comes from."""

from __future__ import annotations

import ast
import re

from portnb.source import scopes, tree
from portnb.source.program import Program

_FROM_HOST_DATA = re.compile(r"len|int|float|torch\.(\w+Tensor|Tensor|from_numpy|zeros|ones|arange|randn?)")


def base(node: ast.expr) -> ast.expr:
    """The tensor that `x.view(-1)`, `x[:n]`, `x.T` or `x / 255` is made from."""
    while True:
        if isinstance(node, ast.Subscript) or (
            isinstance(node, ast.Attribute) and node.attr in ("T", "mT", "data")
        ):
            node = node.value
        elif tree.method_name(node):
            node = tree.receiver(node)
        elif isinstance(node, ast.BinOp) and isinstance(node.right, ast.Constant):
            node = node.left
        elif isinstance(node, ast.UnaryOp):
            node = node.operand
        else:
            return node


def brackets(source: ast.expr) -> int:
    """How many brackets stand between an assignment's `=` and its value."""
    between = tree.cell_of(source).text[: tree.span(source)[0]].rpartition("=")[2]
    return between.count("(")


def inputs(program: Program, node: ast.expr) -> list[ast.arg]:
    """The parameters of a function that a value in it is worked out from."""
    function, seen, pending = tree.function_of(node), set[ast.AST](), [node]
    found = []
    while pending:
        part = pending.pop()
        for name in (n for n in ast.walk(part) if isinstance(n, ast.Name) and not _only_measured(program, n)):
            for binding in program.bindings(name.id, name):
                if binding not in seen and tree.enclosing(binding, tree.FUNCTIONS) is function:
                    seen.add(binding)
                    statement = tree.statement_of(binding)
                    source = getattr(statement, "value", None) or getattr(statement, "iter", None)
                    found += [binding] if isinstance(binding, ast.arg) else []
                    pending += filter(None, [scopes.assigned(binding) or source])
    return [parameter for parameter in found if parameter.arg != tree.self_name(parameter)]


def _only_measured(program: Program, name: ast.Name) -> bool:
    """`x.shape`, `len(x)` and `torch.LongTensor(x)` give a tensor its size or values, and not its device."""
    made_anew = any(_FROM_HOST_DATA.fullmatch(program.called(around)) for around in tree.ancestors(name))
    return made_anew or getattr(tree.parent(name), "attr", "") in ("size", "shape", "dtype")


def is_in_init(node: ast.AST) -> bool:
    function = tree.function_of(node)
    return function is not None and function.name == "__init__"
