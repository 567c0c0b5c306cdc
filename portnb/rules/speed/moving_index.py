"""An index or a slice that moves from step to step is baked into the graph, so each step compiles.

XLA takes a Python offset as part of the program. Given as a tensor it is data, and one graph serves all.

    -x = inputs[start : start + 8]
    +x = MovingIndex(inputs)[start : start + 8]

A tensor whose pieces are only plotted, printed or counted is copied to the CPU once instead: before the
loop, or where it is passed to the function that holds the loop.

    -for image in images:
    +for image in images.cpu():

The fix is safe: it picks the same elements, with a short last slice and negative indices as before. The
result is a copy and not a view, so a slice is left as it is if anything may write through it or its source. A
function that returns the slice stays as it is for its other callers, and the loop calls a copy of it.
"""

from __future__ import annotations

import ast
import re

from portnb.facts import dataflow, sharing
from portnb.facts.profile import Profile, TensorFact
from portnb.rules import Editor, Evidence, Findings, on_loop, on_reach
from portnb.rules.speed._inspection import copy_once, picking_loops
from portnb.source import flow, layout, tree

SOURCES = ("https://github.com/pytorch/xla/issues/2757",)
_TITLE = "A moving index compiles at every step"


@on_loop()
def moving_index(evidence: Evidence, profile: Profile) -> Findings:
    statements = [statement for statement, _ in profile.statements()]
    groups: dict[ast.AST, dict[ast.Subscript, int]] = {}  # by statement, or by the function that returns them
    for statement in statements:
        for node in (node for node in tree.header(statement) if isinstance(node, ast.Subscript)):
            is_inner = any(tree.contains(other, node) for group in groups.values() for other in group)
            position = None if is_inner else _moving_position(profile, node)
            if position is not None and (
                isinstance(node.ctx, ast.Store) or sharing.can_copy(evidence, node).is_yes
            ):
                groups.setdefault(_returned_by(evidence, node) or statement, {})[node] = position
    for home, positions in groups.items():
        edit, first = Editor(evidence), next(iter(positions))
        recipe = edit.recipe("shapes.MovingIndex", first)
        wraps = {node.value: (f"{recipe}(", f", {at})" if at else ")") for node, at in positions.items()}
        if not isinstance(home, tree.FUNCTIONS):
            for tensor, around in wraps.items():
                edit.wrap(tensor, *around)
        elif not _specialise(evidence, edit, home, wraps, statements):
            continue
        cause = (
            f"`{tree.brief(first.value)}` is on the device, and the offset in `{tree.brief(first)}` becomes "
            "part of the graph. Each new offset compiles."
        )
        yield evidence.finding(first, _TITLE, cause, edit.fix("Send the offset to the device as data."))


@on_reach(picking_loops, times=3)
def inspected_piece_by_piece(evidence: Evidence, loop: ast.AST) -> Findings:
    edit = Editor(evidence)
    tensors, live = copy_once(evidence, edit, loop)
    if tensors and (fix := edit.fix("Copy it to the CPU once, before the loop.", live=live)).safety == "safe":
        cause = (
            f"`{tree.brief(tensors[0])}` is on the device, and the loop picks out its pieces only for the host "
            "to read them. Each new offset compiles."
        )
        yield evidence.finding(tensors[0], _TITLE, cause, fix)


def _moving_position(profile: Profile, node: ast.Subscript) -> int | None:
    """Which part of an index moves, if it is the only one and the result keeps its shape."""
    parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    moving = [part for part in parts if _moves(profile, part)]
    if not profile.tensor(node.value) or len(moving) != 1 or isinstance(node.ctx, ast.Del):
        return None
    others = (part for part in parts if not isinstance(part, ast.Slice))
    if not all(type(tree.constant(part, profile.fact(part))) in (int, type(...)) for part in others):
        return None
    shapes = [fact.shape for fact in profile.facts(node) if isinstance(fact, TensorFact)]
    is_steady = isinstance(node.ctx, ast.Store) or (len(shapes) > 1 and shapes[-2] == shapes[0])
    return parts.index(moving[0]) if is_steady and not _grows(profile, moving[0]) else None


def _returned_by(evidence: Evidence, node: ast.Subscript) -> tree.Function | None:
    """The function that may hand a view to its callers, of which a later one could write through it."""
    function = tree.function_of(node)
    if function is None or isinstance(node.ctx, ast.Store):
        return None
    results = [n.value for n in tree.walk(function) if isinstance(n, (ast.Return, ast.Yield)) and n.value]
    made_from = (result for result in results if node in dataflow.upstream(evidence.program, result))
    return function if any(not sharing.may_share(evidence, node, r).is_no for r in made_from) else None


def _specialise(
    evidence: Evidence,
    edit: Editor,
    function: tree.Function,
    wraps: dict[ast.expr, tuple[str, str]],
    statements: list[ast.stmt],
) -> bool:
    """Give the loop's own calls a version of the function that returns copies."""
    callers = flow.callers(evidence.program, function)
    calls = [
        call for call in callers if tree.statement_of(call) in statements and isinstance(call.func, ast.Name)
    ]
    is_plain = isinstance(tree.parent(function), ast.Module) and not function.decorator_list
    if not (calls and is_plain) or any(tree.cell_of(node).path for node in (function, *calls)):
        return False
    defaults = filter(None, [*function.args.defaults, *function.args.kw_defaults])
    if any(tree.constant(default, ...) is ... for default in defaults):
        return False  # it would be evaluated again
    name = edit.fresh(f"{function.name}_as_copy", function)
    code = layout.with_names(function, {node: tree.text(node).join(around) for node, around in wraps.items()})
    for call in calls:
        edit.need(re.sub(rf"\b{function.name}\b", name, code, count=1), call)
        edit.replace(call.func, name)
    return True


def _moves(profile: Profile, part: ast.expr) -> bool:
    if not isinstance(part, ast.Slice):
        return profile.moves(part)
    bounds = [bound for bound in (part.lower, part.upper, part.step) if bound]
    numbers = all(type(profile.fact(bound)) is int or type(tree.constant(bound)) is int for bound in bounds)
    return numbers and any(map(profile.moves, bounds))


def _grows(profile: Profile, part: ast.expr) -> bool:
    """`x[:t]` has a new shape at each iteration, however it is taken."""
    return isinstance(part, ast.Slice) and not (profile.moves(part.lower) and part.upper)
