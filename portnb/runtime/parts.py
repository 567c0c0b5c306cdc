"""The parts of a statement whose values are kept while it runs, and when they are let go.

Rules read these values, and a retry reuses them. A value that takes much host memory is let go when Python would
free it, which is when the operation that consumes it has finished. `MISSING` then stands in its place.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterator
from typing import Any

from portnb.live import objects
from portnb.live.peek import MISSING
from portnb.source import tree
from portnb.source.cell import children

_LARGE = 1 << 20  # bytes
_LARGE_TENSOR = 16 << 20  # more than a usual batch or example input, which rules look at
_MOVES = ("to", "cpu", "cuda")
_SCALARS = frozenset({int, float, bool, complex, type(None)})
_OPERATIONS = (
    ast.Call,
    ast.BinOp,
    ast.UnaryOp,
    ast.Compare,
    ast.Subscript,
    ast.Await,
    ast.NamedExpr,
    *tree.COMPREHENSIONS[:3],
)
_OPAQUE = (ast.Lambda, *tree.COMPREHENSIONS, ast.match_case, ast.ExceptHandler)


def _loads(node: ast.AST) -> Iterator[ast.expr]:
    """The expressions that a statement evaluates in its own frame, inner before outer."""
    if isinstance(node, (*tree.FUNCTIONS, ast.ClassDef)) or type(node).__name__ == "TypeAlias":
        return
    for child in () if isinstance(node, _OPAQUE) else children(node):
        if not isinstance(child, ast.stmt) and child is not getattr(node, "annotation", None):
            yield from _loads(child)
    if isinstance(node, ast.expr) and not isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del)):
        yield node


def _is_operation(node: ast.expr) -> bool:
    if isinstance(node, ast.Attribute):
        return node.attr in ("T", "mT", "data")
    literal = isinstance(node, ast.UnaryOp) and isinstance(node.operand, ast.Constant)
    return isinstance(node, _OPERATIONS) and not literal


@tree.remembered
def operands(statement: ast.stmt) -> list[ast.expr]:
    """A statement's calls, subscripts and operators."""
    return [node for node in _loads(statement) if _is_operation(node)]


@tree.remembered
def moves(statement: ast.stmt) -> list[ast.Call]:
    """A statement's calls of `to`, `cpu` and `cuda`, with those in its comprehensions. A lambda stays plain code."""
    outer = (node for node in _loads(statement) if isinstance(node, tree.COMPREHENSIONS))
    inner = (node for around in outer for node in ast.walk(around) if not tree.enclosing(node, ast.Lambda))
    calls = (node for node in (*operands(statement), *inner) if isinstance(node, ast.Call))
    return [call for call in calls if tree.method_name(call) in _MOVES]


@tree.remembered
def variables(statement: ast.stmt) -> dict[ast.expr, str]:
    """The hidden variable of each operand, and then of each attribute read, since that may run a property."""
    attributes = (node for node in _loads(statement) if isinstance(node, ast.Attribute))
    reads = [node for node in attributes if not (_is_operation(node) or tree.call_of(node))]
    return {node: f"{objects.HIDDEN}{index}" for index, node in enumerate([*operands(statement), *reads])}


@tree.remembered
def consumed(statement: ast.stmt) -> dict[ast.AST, list[ast.expr]]:
    """The kept parts that each kept part uses up. The last to run is left out, as the statement ends with it."""
    kept = variables(statement)
    ordered = [node for node in _loads(statement) if node in kept]
    found: dict[ast.AST, list[ast.expr]] = {}
    for node in ordered:
        consumer = next((around for around in tree.ancestors(node) if around in kept), ordered[-1])
        is_owner = isinstance(node, ast.Attribute) and isinstance(tree.parent(node), ast.Attribute)
        if consumer is not ordered[-1] and not (is_owner and isinstance(node.value, ast.Name)):  # type: ignore[attr-defined]
            found.setdefault(consumer, []).append(node)
    return found


def unless_large(value: Any) -> Any:
    """What is kept of a value that has been consumed."""
    return value if type(value) in _SCALARS or _host_bytes(value) < _LARGE else MISSING


def unless_reusable(left: Any, right: Any) -> Any:
    """What is kept of an operator's left operand. NumPy computes in its memory if nothing else refers to it."""
    if type(left).__name__ != "ndarray":
        return left
    return unless_large(left) if type(right) in _SCALARS or type(right).__module__ == "numpy" else left


def _host_bytes(value: Any, depth: int = 2) -> int:
    """An estimate that runs none of the user's code."""
    kind = type(value)
    package = kind.__module__
    if package == "torch":
        is_data = kind.__name__ == "Tensor" and value.is_cpu and not (value.requires_grad or value.is_nested)
        size = value.nbytes if is_data and value.layout is sys.modules["torch"].strided else 0
        return size if size >= _LARGE_TENSOR else 0
    if package == "builtins":
        if kind in (list, tuple, set, dict) and value and depth:
            first = next(iter(value.values() if kind is dict else value))
            return len(value) * (8 + _host_bytes(first, depth - 1))
        return len(value) if kind in (str, bytes, bytearray) else 0
    if not str(package).startswith(("numpy", "pandas", "scipy")):
        return 0
    if objects.is_instance(value, "numpy.ndarray"):
        return value.nbytes
    tables = ("pandas.DataFrame", "pandas.Series", "scipy.sparse.spmatrix", "scipy.sparse.sparray")
    return 8 * value.size if objects.is_instance(value, *tables) else 0
