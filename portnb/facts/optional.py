"""May what is a tensor now be None, a number or an array in another run? Then `.to` cannot just be written on it."""

from __future__ import annotations

import ast

from portnb.facts import effects, placement
from portnb.facts.evidence import MISSING, Evidence
from portnb.live import moves, objects
from portnb.source import flow, tree
from portnb.source.program import Program


def may_be_no_tensor(evidence: Evidence, node: ast.expr, above: ast.stmt | None = None) -> bool:
    """Where it stands, or for a variable just above an earlier statement."""
    runs_once = not (tree.function_of(node) or tree.loops_around(node))
    if not above and (runs_once or tree.method_call_on(node)):
        return False
    whole = placement.of_every_cell(evidence)
    program, target = whole.program, moves.target_of(node)
    origins = [*flow.origins(program, node), *_defaults(program, node)]
    nones = [origin for origin in origins if tree.constant(origin, MISSING) is None]
    if any(_kinds(whole, origin) <= {"constant", "array"} for origin in origins if origin not in nones):
        return True
    if any(_is_mixed(evidence, part) for origin in origins for part in _collections(program, origin)):
        return True
    if target and _tests_for_none(target) and _kinds(Evidence(program), node) != {"tensor"}:
        return True
    start, tests = tree.span(above or node)[0], _tests_for_none(node)
    is_guarded = any(
        tree.span(test)[0] < start or (not above and tree.contains(tree.parent(test) or test, node))
        for test in tests
    )
    return (
        bool(nones or (above and tests))
        and not is_guarded
        and bool(above or not isinstance(tree.parent(node), ast.BinOp))
    )


def _kinds(evidence: Evidence, node: ast.expr) -> set[str]:
    return {value.kind for value in effects.values_of(evidence, node)} or {"unknown"}


def _collections(program: Program, node: ast.expr) -> list[ast.AST]:
    """What a loop's variable, or an item that is looked up by a variable, may be taken from."""
    if isinstance(node, ast.Subscript):
        return [] if isinstance(node.slice, ast.Constant) else [node.value]
    bindings = program.bindings(node.id, node) if isinstance(node, ast.Name) else []
    loops = (tree.enclosing(binding, (ast.stmt, ast.comprehension)) for binding in bindings)
    return [
        part
        for loop in loops
        if isinstance(loop, (ast.For, ast.comprehension))
        for part in ast.walk(loop.iter)
    ]


def _is_mixed(evidence: Evidence, node: ast.AST) -> bool:
    """Whether a list, tuple or dict holds tensors, and other things beside them."""
    if type(live := evidence.value(node)) in (list, tuple, dict):
        return len(set(map(objects.is_tensor, live.values() if type(live) is dict else live))) > 1
    items = node.elts if isinstance(node, (ast.List, ast.Tuple)) else []
    return len({_kinds(evidence, item) == {"tensor"} for item in items}) > 1


def _defaults(program: Program, node: ast.expr) -> list[ast.expr]:
    """Those that no call has left to a parameter yet count too, since one in a later cell may."""
    names = (name for name in (node, *program.values(node)) if isinstance(name, ast.Name))
    bindings = (binding for name in names for binding in program.bindings(name.id, name))
    return list(filter(None, (flow.default_of(b) for b in bindings if isinstance(b, ast.arg))))


def _tests_for_none(variable: ast.expr) -> list[ast.Compare]:
    tests = (node for node in tree.walk(tree.scope_of(variable)) if isinstance(node, ast.Compare))
    return [
        t for t in tests if tree.constant(t.comparators[0], MISSING) is None and tree.same(t.left, variable)
    ]
