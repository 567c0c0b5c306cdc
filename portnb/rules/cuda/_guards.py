"""Works out which way a condition goes on a machine with one GPU, and on one with none."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Iterator
from typing import Any

from portnb.facts import placement
from portnb.rules.cuda import _gpu
from portnb.source import flow, tree
from portnb.source.program import Program

_DEEPEST = 8
_COMPARISONS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.Is: operator.eq,
    ast.NotEq: operator.ne,
    ast.IsNot: operator.ne,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
}


def outcome(program: Program, node: ast.expr, gpu: bool, depth: int = 0) -> int | None:
    """The value of a condition or a count, or None where it depends on something else."""
    key = "outcome", node, gpu
    if key not in program.cache:
        program.cache[key] = None  # ends a cycle
        program.cache[key] = _outcome(program, node, gpu, depth + 1) if depth < _DEEPEST else None
    return program.cache[key]


def _outcome(program: Program, node: ast.expr, gpu: bool, depth: int) -> int | None:
    def of(part: ast.expr) -> int | None:
        return outcome(program, part, gpu, depth)

    if isinstance(node, ast.Constant):
        return node.value if isinstance(node.value, int) else None
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        return None if (inner := of(node.operand)) is None else not inner
    if isinstance(node, ast.BoolOp):
        parts, deciding = [of(part) for part in node.values], isinstance(node.op, ast.Or)
        if any(part is not None and bool(part) == deciding for part in parts):
            return deciding
        return None if None in parts else not deciding
    if isinstance(node, ast.IfExp):
        return None if (test := of(node.test)) is None else of(node.body if test else node.orelse)
    if named_gpu(program, node):
        return gpu != (isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.NotEq, ast.NotIn)))
    if isinstance(node, ast.Compare):
        left, right, compare = of(node.left), of(node.comparators[0]), _COMPARISONS.get(type(node.ops[0]))
        return compare(left, right) if compare and len(node.ops) == 1 and None not in (left, right) else None
    if isinstance(node, ast.Call):
        if _gpu.member(program, node) in ("is_available", "device_count"):
            return gpu
        if program.called(node) == "hasattr" and tree.constant(tree.argument(node, 1)) in ("mlu", "npu"):
            return gpu
        if program.called(node) in ("bool", "int") and node.args:
            return of(node.args[0])
    values = [value for value in _values(program, node) if not _is_skipped(program, value, gpu, depth)]
    if values and any(outcome(program, test, gpu, depth) is not None for test, _ in conditions(values[0])):
        values = values[:1]  # the latest assignment is known to run
    results = {of(value) for value in values}
    return results.pop() if len(results) == 1 else None


def _values(program: Program, node: ast.expr) -> list[ast.expr]:
    """What a flag was given. Unlike `flow.origins` this keeps `a and b` whole, where it can."""
    if isinstance(node, ast.Name):
        parameters = [b for b in program.bindings(node.id, node) if isinstance(b, ast.arg)]
        functions = (tree.enclosing(parameter, ast.FunctionDef) for parameter in parameters)
        if any(function and not flow.callers(program, function) for function in functions):
            return []  # a later cell may pass anything
        if values := program.values(node) + [v for p in parameters for v in flow.passed(program, p)]:
            return values
    elif values := program.values(node):
        return values
    origins = [origin for origin in flow.origins(program, node) if origin is not node]
    wholes = (tree.parent(o) if isinstance(tree.parent(o), (ast.BoolOp, ast.IfExp)) else o for o in origins)
    return [whole for whole in wholes if isinstance(whole, ast.expr)]


def named_gpu(program: Program, node: ast.expr) -> ast.expr | None:
    """The part that names the GPU in `x.is_cuda`, `device.type == "cuda"` or `"cuda" in str(device)`."""
    if isinstance(node, ast.Attribute):
        return node if node.attr in [f"is_{kind}" for kind in _gpu.KINDS] else None
    if not (isinstance(node, ast.Compare) and len(node.ops) == 1):
        return None
    sides = [node.left, node.comparators[0]]
    for side, other in (sides, sides[::-1]):
        built = isinstance(side, ast.Call) and program.called(side) == "torch.device"
        if placement.device_text(tree.argument(side, 0) if built else side) in _gpu.KINDS:  # type: ignore[arg-type]
            return None if placement.device_kinds(program, other) & {*_gpu.KINDS} else side
    return None


def conditions(node: ast.AST) -> Iterator[tuple[ast.expr, bool]]:
    """The tests that stand between a function's start and a node, each with the result that leads to it."""
    for around in tree.ancestors(node):
        if isinstance(node, ast.stmt):
            for earlier in tree.block_of(node):
                if earlier is node:
                    break
                if isinstance(earlier, ast.If) and isinstance(earlier.body[-1], (ast.Return, ast.Continue)):
                    yield earlier.test, False
        if isinstance(around, (ast.If, ast.IfExp)) and node is not around.test:
            yield around.test, node in (around.body if isinstance(around, ast.If) else [around.body])
        elif isinstance(around, ast.BoolOp):
            for part in around.values[: around.values.index(node)]:  # type: ignore[arg-type]
                yield part, isinstance(around.op, ast.And)
        node = around


def _is_skipped(program: Program, node: ast.AST, gpu: bool, depth: int = 0) -> bool:
    results = ((outcome(program, test, gpu, depth), wanted) for test, wanted in conditions(node))
    return any(result is not None and bool(result) != wanted for result, wanted in results)


def never_runs(program: Program, node: ast.AST) -> bool:
    """Whether a node would be skipped even with a GPU, as under `use_cuda = False`."""
    return _is_skipped(program, node, gpu=True)


def is_caught(program: Program, node: ast.AST) -> bool:
    return flow.is_guarded(program, node, "RuntimeError", "AssertionError", "AttributeError")


def is_reached(program: Program, node: ast.AST) -> bool:
    """Whether a node may run without a GPU, outside the user's own `try`."""
    return not _is_skipped(program, node, gpu=False) and not is_caught(program, node)


def needs_gpu(program: Program, test: ast.expr, wanted: bool) -> bool:
    """Whether only the lack of a GPU keeps a test from giving this result."""
    without, with_one = outcome(program, test, False), outcome(program, test, True)
    return without is not None and bool(without) != wanted and (with_one is None or bool(with_one) == wanted)
