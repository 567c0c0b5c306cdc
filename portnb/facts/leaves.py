"""Is this tensor a leaf that learns? Does the code take its moved copy for one?"""

from __future__ import annotations

import ast
import re

from portnb.facts import dataflow, placement, training
from portnb.facts.evidence import Evidence
from portnb.live import moves
from portnb.source import flow, scopes, tree
from portnb.source.program import Program

PARAMETERS = ("torch.nn.Parameter", "torch.nn.parameter.Parameter")
_FACTORIES = re.compile(
    r"torch\.((randn?|zeros|ones|full|empty)(_like)?|tensor|from_numpy|linspace|arange|eye)"
)
_NEW_OBJECTS = ("clone", "view", "reshape", "unsqueeze")


def is_request(node: ast.AST | None) -> bool:
    """`x.requires_grad_()`. It makes a leaf that learns, unless `x` has a history."""
    if not isinstance(node, ast.Call) or tree.method_name(node) != "requires_grad_":
        return False
    return tree.constant(tree.argument(node, 0, "requires_grad"), not tree.arguments(node)) is True


def is_request_of_a_temporary(node: ast.expr) -> bool:
    """As in `(a + b).requires_grad_()`: nothing else holds that tensor. `float()` may give the one that it got."""
    made = tree.receiver(node) if is_request(node) else None
    return isinstance(made, ast.BinOp) or tree.method_name(made) in _NEW_OBJECTS


def is_made_one(program: Program, made: ast.expr) -> bool:
    if is_request(made):
        return _has_no_history(program, tree.receiver(made))
    asks = isinstance(made, ast.Call) and tree.constant(tree.argument(made, None, "requires_grad")) is True
    return program.called(made) in PARAMETERS or (asks and program.called(made).startswith("torch."))


def _has_no_history(program: Program, node: ast.expr) -> bool:
    while tree.method_name(node) in (*_NEW_OBJECTS, "float") and not program.called(node):
        node = tree.receiver(node)
    return tree.method_name(node) == "detach" or bool(_FACTORIES.fullmatch(program.called(node)))


def is_lost_by(evidence: Evidence, move: ast.Call) -> bool:
    """For `y = x.to(device)`: whether `x` may be a leaf that learns and has not moved, and a copy will not do."""
    program, given, target = evidence.program, tree.receiver(move), moves.target_of(move)
    if not target or tree.argument(move, 1, "dtype"):
        return False
    bindings = [binding for binding in _bindings(program, given) if binding is not target]
    uses = [use for binding in bindings for use in dataflow.uses(program, binding)]
    is_asked = any(program.order(use) < program.order(move) and _is_asked(use) for use in uses)
    values = [o for o in flow.origins(program, given) if o is not move and not isinstance(o, ast.Constant)]
    if not (is_asked or (values and all(is_request(v) or is_made_one(program, v) for v in values))):
        return False
    if all(placement.on_device(evidence, value).is_yes for value in values or [given]):
        return False
    later = dataflow.uses(program, target)
    takers = [taker for use in uses + later for taker in tree.ancestors(use) if isinstance(taker, ast.Call)]
    takers += [given] if isinstance(given, ast.Call) else []
    read = {getattr(tree.parent(use), "attr", "") for use in later}
    if "retain_grad" in read or any(placement.is_pasted_move(program, taker) for taker in takers):
        return False
    is_replaced = tree.same(target, given) and not any(isinstance(binding, ast.arg) for binding in bindings)
    is_copied_once = not (tree.function_of(move) or tree.loops_around(move))
    is_stepped = any(training.builds_optimizer(program, taker) for taker in takers)
    is_open = is_request_of_a_temporary(given) and scopes.is_global(target)  # to any later cell
    return "grad" in read or is_open or is_replaced or (is_copied_once and is_stepped)


def _bindings(program: Program, node: ast.expr) -> list[ast.AST]:
    if isinstance(node, ast.Attribute):
        return [store for store in program.stores(node.attr) if tree.same(store, node)]
    return program.bindings(node.id, node) if isinstance(node, ast.Name) else []


def _is_asked(use: ast.expr) -> bool:
    """`x.requires_grad = True` or `x.requires_grad_()`, for this use of `x`."""
    around, statement = tree.parent(use), tree.statement_of(use)
    if getattr(around, "attr", "") == "requires_grad" and isinstance(statement, ast.Assign):
        return around in statement.targets and tree.constant(statement.value) is True
    return is_request(tree.call_of(around) if around else None)
