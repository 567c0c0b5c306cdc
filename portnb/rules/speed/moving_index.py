"""An index or a slice that moves from step to step is baked into the graph, so each step compiles.

XLA takes a Python offset as part of the program. Given as a tensor it is data, and one graph serves all.

    -x = inputs[start : start + 8]
    +x = take_slice(inputs, slice(start, start + 8))

A tensor whose pieces are only plotted, printed or counted is copied to the CPU once instead: before the
loop, or where it is passed to the function that holds the loop.

    -for image in images:
    +for image in images.cpu():

The fix is safe: it picks the same elements, with a short last slice and negative indices as before. The
result is a copy and not a view, so a slice that is later written to is left as it is.
"""

from __future__ import annotations

import ast

from portnb.facts.profile import Profile, TensorFact
from portnb.rules import Editor, Evidence, Findings, on_loop, on_reach
from portnb.rules.speed._inspection import copy_once, picking_loops
from portnb.rules.speed._values import is_in_place, path
from portnb.source import scopes, tree

SOURCES = ("https://github.com/pytorch/xla/issues/2757",)
_TITLE = "A moving index compiles at every step"


@on_loop()
def moving_index(evidence: Evidence, profile: Profile) -> Findings:
    for statement, _ in profile.statements():
        edit, fixed = Editor(evidence), list[ast.Subscript]()
        for node in tree.header(statement):
            if isinstance(node, ast.Subscript) and not any(tree.contains(other, node) for other in fixed):
                fixed += [node] if _rewrite(evidence, edit, profile, node) else []
        if fixed:
            cause = (
                f"`{tree.brief(fixed[0].value)}` is on the device, and the offset in "
                f"`{tree.brief(fixed[0])}` becomes part of the graph. Each new offset compiles."
            )
            fix = edit.fix("Send the offset to the device as data.")
            yield evidence.finding(fixed[0], _TITLE, cause, fix)


@on_reach(picking_loops, times=3)
def inspected_piece_by_piece(evidence: Evidence, loop: ast.AST) -> Findings:
    edit = Editor(evidence)
    tensors, live = copy_once(evidence, edit, loop)
    if tensors:
        cause = (
            f"`{tree.brief(tensors[0])}` is on the device, and the loop picks out its pieces only for the host "
            "to read them. Each new offset compiles."
        )
        fix = edit.fix("Copy it to the CPU once, before the loop.", live=live)
        yield evidence.finding(tensors[0], _TITLE, cause, fix)


def _rewrite(evidence: Evidence, edit: Editor, profile: Profile, node: ast.Subscript) -> bool:
    parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    moving = [part for part in parts if _moves(profile, part)]
    if not profile.tensor(node.value) or len(moving) != 1:
        return False
    part, index = moving[0], parts.index(moving[0])
    others = [other for other in parts if other is not part]
    dots = [other for other in others if tree.constant(other) is Ellipsis]
    if not all(isinstance(o, ast.Slice) or o in dots or type(tree.constant(o)) is int for o in others):
        return False
    dim = index - len(parts) if dots and parts.index(dots[0]) < index else index
    whole = all(other in dots or tree.text(other) == ":" for other in others)
    where = _as_slice(part) if isinstance(part, ast.Slice) else tree.text(part)
    source, axis = tree.text(node.value), f", dim={dim}" if dim else ""
    statement = tree.statement_of(node)
    if isinstance(node.ctx, ast.Store):
        if not (whole and isinstance(statement, ast.Assign) and statement.targets == [node]):
            return False
        put = edit.recipe("shapes.put_at", node)
        edit.splice(node, tree.span(node)[0], tree.span(node)[1], f"{put}({source}, {where},")
        equals = tree.cell_of(node).text.index("=", tree.span(node)[1])
        edit.splice(node, tree.span(node)[1], equals + 1, "")
        edit.splice(node, tree.span(statement)[1], tree.span(statement)[1], f"{axis})")
        return True
    shapes = [fact.shape for fact in profile.facts(node) if isinstance(fact, TensorFact)]
    if len(shapes) < 2 or shapes[-2] != shapes[0] or _grows(profile, part) or _is_written(evidence, node):
        return False
    rest = ""
    if not whole:
        if not isinstance(part, ast.Slice):
            where = f"slice({where}, {tree.operand(part)} + 1 or None)"
        stand_in = ":" if isinstance(part, ast.Slice) else "0"
        rest = f"[{', '.join(stand_in if p is part else tree.text(p) for p in parts)}]"
    recipe = "shapes.take_slice" if where.startswith("slice(") else "shapes.take_at"
    edit.replace(node, f"{edit.recipe(recipe, node)}({source}, {where}{axis}){rest}")
    return True


def _moves(profile: Profile, part: ast.expr) -> bool:
    if not isinstance(part, ast.Slice):
        return profile.moves(part)
    bounds = [bound for bound in (part.lower, part.upper, part.step) if bound]
    numbers = all(type(profile.fact(bound)) is int or type(tree.constant(bound)) is int for bound in bounds)
    return numbers and any(map(profile.moves, bounds))


def _grows(profile: Profile, part: ast.expr) -> bool:
    """`x[:t]` has a new shape at each turn, however it is taken."""
    return isinstance(part, ast.Slice) and not (profile.moves(part.lower) and part.upper)


def _as_slice(part: ast.Slice) -> str:
    bounds = [part.lower, part.upper, *([part.step] if part.step else [])]
    return f"slice({', '.join(tree.text(bound) if bound else 'None' for bound in bounds)})"


def _is_written(evidence: Evidence, node: ast.Subscript) -> bool:
    """Whether the view, or a variable that holds it or the tensor behind it, is changed in place."""
    statement = tree.statement_of(node)
    holders = [n for n in tree.header(statement) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
    names = {name.id for name in holders if (value := scopes.assigned(name)) and _is_view(value, node)}
    names |= {path(node.value)} if names else set()
    for other in tree.walk(tree.scope_of(node) if tree.function_of(node) else tree.top_statement(node)):
        target = None
        if is_in_place(other):
            target = tree.receiver(other)
        elif isinstance(other, ast.AugAssign):
            target = other.target
        elif isinstance(other, (ast.Subscript, ast.keyword)):
            writes = (
                other.arg == "out" if isinstance(other, ast.keyword) else isinstance(other.ctx, ast.Store)
            )
            target = other.value if writes else None
        if target is None or not (_is_view(target, node) or path(target) in names):
            continue
        if path(target) != path(node.value) or _is_view(target, node) or _used_after(names, other):
            return True
    return False


def _used_after(names: set[str], write: ast.AST) -> bool:
    """A view shows a later write to its tensor, and a copy does not."""
    statement = tree.statement_of(write)
    block = tree.block_of(statement)
    views = names - {
        path(node) for node in ast.walk(write) if isinstance(getattr(node, "ctx", None), ast.Store)
    }
    return any(views & tree.names_read(later) for later in block[block.index(statement) + 1 :])


def _is_view(outer: ast.AST, node: ast.Subscript) -> bool:
    while outer is not node and isinstance(outer, (ast.Subscript, ast.Attribute, ast.Call)):
        outer = outer.func if isinstance(outer, ast.Call) else outer.value
    return outer is node
