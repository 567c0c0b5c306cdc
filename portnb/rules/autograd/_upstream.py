"""Following a value back through the source, to every expression that it may have been computed from."""

from __future__ import annotations

import ast
from collections import defaultdict, deque
from collections.abc import Callable, Iterator

from portnb.source import flow, scopes, tree
from portnb.source.program import Program

_MOST = 3000
# These tell of a tensor's form, and carry none of its values.
_FORM = {"shape", "size", "dim", "ndim", "numel", "device", "dtype", "len", "range", "parameters"}


def upstream(
    program: Program, start: ast.expr, stop: Callable[[ast.expr], bool] = lambda node: False
) -> dict[ast.expr, ast.expr | None]:
    """The expressions behind one, nearest first, each with the one that it feeds, as far as a `stop`."""
    found: dict[ast.expr, ast.expr | None] = {start: None}
    pending = deque([start])
    while pending and len(found) < _MOST:
        if not stop(node := pending.popleft()):
            for source in sources(program, node):
                if source not in found:
                    found[source] = node
                    pending.append(source)
    return found


def tells_form(program: Program, node: ast.expr) -> bool:
    name = node.attr if isinstance(node, ast.Attribute) else program.callee(node)
    return name in _FORM or name.endswith("_like") or name in ("new_zeros", "new_ones", "new_full")


def operands(node: ast.expr) -> list[ast.expr]:
    """The parts of an expression that its value is made of: not a test, and not an index."""
    if isinstance(node, ast.IfExp):
        return [node.body, node.orelse]
    if isinstance(node, ast.Subscript):
        return [node.value]
    return tree.operands(node)


def sources(program: Program, node: ast.expr) -> list[ast.expr]:
    if tells_form(program, node):
        return []
    if isinstance(node, ast.Name):
        bindings = program.bindings(node.id, node)
        return [value for b in bindings for value in _bound(program, b)] + _put_into(program, node, bindings)
    if isinstance(node, ast.Attribute):
        if program.qualified(node):
            return []
        return [*program.values(node), *_put_into(program, node, []), *operands(node)]
    if isinstance(node, ast.Call):
        returned = [value for function in flow.callees(program, node) for value in flow.returned(function)]
        return [*returned, node.func, *operands(node)]
    return operands(node)


def _bound(program: Program, binding: ast.AST) -> Iterator[ast.expr]:
    if isinstance(binding, ast.arg):
        yield from flow.passed(program, binding)
    elif isinstance(binding, tree.FUNCTIONS):
        yield from flow.returned(binding)
    elif isinstance(binding, ast.ClassDef):  # an instance stands for what calling it gives
        for method in binding.body:
            if isinstance(method, tree.FUNCTIONS) and method.name in ("forward", "__call__"):
                yield from flow.returned(method)
        yield from binding.bases
    elif value := scopes.assigned(binding):
        yield value
    elif isinstance(binding, ast.Name):
        holder = tree.enclosing(binding, (ast.comprehension, ast.stmt))
        if isinstance(holder, (ast.For, ast.comprehension)):
            yield holder.iter
        elif isinstance(holder, ast.AugAssign):
            yield from (holder.value, binding)
        elif isinstance(holder, ast.Assign):
            yield holder.value


def _put_into(program: Program, node: ast.expr, bindings: list[ast.AST]) -> list[ast.expr]:
    """What `name.append(value)` and `name[key] = value` add to a container."""
    if "put into" not in program.cache:
        added: dict[str, list[tuple[ast.expr, ast.expr]]] = defaultdict(list)
        program.cache["put into"] = added
        for call in program.methods("append", "extend", "add_module"):
            added[tree.text(tree.receiver(call))] += [(tree.receiver(call), value) for value in call.args]
        for target in program.nodes(ast.Subscript):
            statement = tree.parent(target)
            if isinstance(target.ctx, ast.Store) and isinstance(statement, (ast.Assign, ast.AugAssign)):
                added[tree.text(target.value)].append((target.value, statement.value))
    return [
        value
        for holder, value in program.cache["put into"].get(tree.text(node), ())
        if not isinstance(holder, ast.Name) or set(program.bindings(holder.id, holder)) & set(bindings)
    ]
