"""Where does this value come from, and where does it go?

`upstream` and `downstream` go through operations too. `flow.origins` and `takers` follow the value itself.
"""

from __future__ import annotations

import ast
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

from portnb.live import moves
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


def depends_on_caller(
    program: Program, node: ast.expr, stop: Callable[[ast.expr], bool] = lambda node: False
) -> bool:
    """Whether a value comes from a parameter, so that another call may give it another type or shape."""
    if not isinstance(tree.scope_of(node), tree.SCOPES):
        return False
    functions = {around for around in tree.ancestors(node) if isinstance(around, tree.SCOPES)}
    names = (part for part in upstream(program, node, stop) if isinstance(part, ast.Name))
    bindings = (binding for name in names for binding in program.bindings(name.id, name))
    return any(isinstance(b, ast.arg) and tree.enclosing(b, tree.SCOPES) in functions for b in bindings)


def reaching(program: Program, use: ast.Name) -> list[ast.AST]:
    """The bindings whose value a read may get.

    A variable that each iteration assigns before reading carries no value from the last one.
    """
    bindings = program.bindings(use.id, use)

    def comes_too_late(binding: ast.AST) -> bool:
        loops = tree.loops_around(binding)
        renewed = bool(loops) and bindings[-1] is not binding and tree.contains(loops[0], bindings[-1])
        return renewed and tree.span(use)[0] < scopes.takes_effect(binding)

    return [binding for binding in bindings if not comes_too_late(binding)]


def uses(program: Program, binding: ast.AST) -> list[Any]:
    """The reads that may get a binding's value. The target of `+=` is one. An attribute goes by its name."""
    if "reads by name" not in program.cache:
        program.cache["reads by name"] = reads = defaultdict(list)
        nodes: list[ast.Name | ast.Attribute] = [*program.nodes(ast.Name), *program.nodes(ast.Attribute)]
        for node in nodes:
            if isinstance(node.ctx, ast.Load) or isinstance(tree.parent(node), ast.AugAssign):
                reads[_key(node)].append(node)
    named = program.cache["reads by name"].get(_key(binding), ())
    return [use for use in named if isinstance(use, ast.Attribute) or binding in reaching(program, use)]


def _key(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        return f".{node.attr}"
    return node.arg if isinstance(node, ast.arg) else getattr(node, "id", "")


def taker(node: ast.AST) -> ast.AST:
    """The operation that an expression is an operand of."""
    around = tree.parent(node) or node
    return (tree.parent(around) if isinstance(around, ast.keyword) else tree.call_of(around)) or around


def takers(program: Program, node: ast.expr) -> list[ast.AST]:
    """The operations that take an expression's value, at once or from the variable that it is assigned to."""
    target = moves.target_of(node)
    return [taker(read) for read in (uses(program, target) if target else [node])]


def downstream(program: Program, node: ast.AST, depth: int = 2) -> list[ast.AST]:
    """The expressions that a value goes into, by way of at most `depth` variables and function results."""
    found: list[ast.AST] = [*itertools.takewhile(lambda n: isinstance(n, ast.expr), tree.ancestors(node))]
    statement = tree.statement_of(node)
    reads: list[ast.expr] = []
    if depth and isinstance(statement, ast.Assign):
        reads += [use for target in statement.targets for use in uses(program, target)]
    elif depth and isinstance(statement, ast.Return) and (function := tree.function_of(statement)):
        reads += flow.callers(program, function)
    return found + [later for read in reads for later in downstream(program, read, depth - 1)]
