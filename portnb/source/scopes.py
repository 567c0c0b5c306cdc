"""Which names a scope binds, and where."""

from __future__ import annotations

import ast
import itertools
from collections import defaultdict
from collections.abc import Iterator

from portnb.source import tree


def bound_in(scope: ast.AST) -> dict[str, list[ast.AST]]:
    """For each name that a module, function, lambda or class binds, the binding nodes in source order.

    A binding is a stored `Name`, an `alias`, an `arg`, a definition or an `except` clause.
    """
    return _assignments(scope)[0]


@tree.remembered
def bound_from_inside(scope: ast.AST) -> dict[str, list[ast.AST]]:
    """The bindings of a scope's variables in the functions inside it, which declare them `global` or `nonlocal`."""
    found: dict[str, list[ast.AST]] = defaultdict(list)
    declarations = (node for node in tree.all_nodes(scope) if isinstance(node, (ast.Global, ast.Nonlocal)))
    for function in dict.fromkeys(map(tree.scope_of, declarations)):
        for name, bindings in _assignments(function)[1].items():
            if owner_of(name, bindings[0]) is scope:
                found[name] += bindings
    return dict(found)


@tree.remembered
def _assignments(scope: ast.AST) -> tuple[dict[str, list[ast.AST]], dict[str, list[ast.AST]]]:
    """A scope's bindings of its own names, and of those that it declares to be another's."""
    found: dict[str, list[ast.AST]] = defaultdict(list)
    outer: set[str] = set()
    for node in tree.walk(scope):
        if isinstance(node, ast.Name):
            if isinstance(node.ctx, ast.Store) and not _loop_variable(node):
                found[node.id].append(node)
        elif isinstance(node, ast.alias):
            found[bound_name(node)].append(node)
        elif isinstance(node, ast.arg):
            found[node.arg].append(node)
        elif isinstance(node, (*tree.FUNCTIONS, ast.ClassDef, ast.ExceptHandler)):
            if node is not scope and node.name:
                found[node.name].append(node)
        elif isinstance(node, (ast.Global, ast.Nonlocal)) and not isinstance(scope, ast.Module):
            outer.update(node.names)
    declared = {name: found.pop(name) for name in sorted(outer) if name in found}
    return dict(found), declared


def _loop_variable(node: ast.AST) -> bool:
    around = tree.parent(node)
    while isinstance(around, (ast.Tuple, ast.List, ast.Starred)):
        around = tree.parent(around)
    return isinstance(around, ast.comprehension)


def local_bindings(name: str, at: ast.AST) -> list[ast.AST] | None:
    """The bindings of a name as seen from `at`, if it is not a global there."""
    for around in tree.ancestors(at):
        if isinstance(around, ast.stmt):
            break
        if isinstance(around, tree.COMPREHENSIONS) and not tree.contains(around.generators[0].iter, at):
            targets = [node for part in around.generators for node in ast.walk(part.target)]
            if found := [node for node in targets if isinstance(node, ast.Name) and node.id == name]:
                return list(found)
    scope = owner_of(name, at)
    return None if isinstance(scope, ast.Module) else bound_in(scope)[name]


def is_global(node: ast.AST | None) -> bool:
    """Whether a node names a variable of the notebook, which outlasts any function."""
    return isinstance(node, ast.Name) and not local_bindings(node.id, node)


def owner_of(name: str, at: ast.AST) -> ast.AST:
    """The function, class or module whose variable a name is at some place."""
    scope, innermost = tree.scope_of(at), True
    while not isinstance(scope, ast.Module):
        if (innermost or not isinstance(scope, ast.ClassDef)) and name in bound_in(scope):
            break
        scope, innermost = tree.scope_of(scope), False
    return scope


def assigned(target: ast.AST) -> ast.expr | None:
    """The expression that is assigned to a target, also inside `a, b = x, y`."""
    around = tree.parent(target)
    if isinstance(around, (ast.Assign, ast.AnnAssign, ast.NamedExpr)) and target is not around.value:
        return around.value
    if isinstance(around, (ast.Tuple, ast.List)):
        value = assigned(around)
        if isinstance(value, (ast.Tuple, ast.List)) and len(value.elts) == len(around.elts):
            return value.elts[[item is target for item in around.elts].index(True)]
    return None


def takes_effect(binding: ast.AST) -> int:
    """The position in the text from which a binding holds: `x = f(x)` reads the earlier `x`."""
    statement = tree.statement_of(binding)
    if isinstance(statement, (ast.For, ast.AsyncFor)):
        return tree.span(statement.iter)[1]
    if isinstance(binding, ast.ExceptHandler):
        return tree.span(binding)[0]
    return tree.span(binding if tree.blocks(statement) else statement)[1]


def is_certain(binding: ast.AST, at: ast.AST | None = None) -> bool:
    """Whether a binding has surely run by the end of its scope, or by the time that `at` runs."""
    if isinstance(binding, ast.arg):
        return True
    if isinstance(binding, ast.alias) and binding.name == "*":
        return False
    statement = tree.statement_of(binding)
    if at is not None and tree.blocks(statement) and tree.contains(statement, at):
        return True
    around = tree.parent(statement)
    while isinstance(around, (ast.With, ast.AsyncWith)):
        statement, around = around, tree.parent(around)
    if isinstance(around, (ast.Module, *tree.SCOPES)):
        return True
    return at is not None and any(tree.contains(item, at) for item in tree.block_of(statement))


def bound_name(alias: ast.alias) -> str:
    """`F` for `import torch.nn.functional as F`, and `torch` for `import torch.nn`."""
    return alias.asname or alias.name.partition(".")[0]


def imported(alias: ast.alias) -> str:
    """The dotted name that an import binds."""
    statement = tree.parent(alias)
    if isinstance(statement, ast.ImportFrom):
        package = tree.cell_of(alias).module.split(".")
        levels = statement.level - tree.cell_of(alias).path.endswith("__init__.py")
        base = package[: len(package) - levels] if statement.level else []
        return ".".join(part for part in (*base, statement.module, alias.name) if part)
    return alias.name if alias.asname else alias.name.partition(".")[0]


def loaded(alias: ast.alias) -> str:
    """The whole dotted name that an import loads: `torch.nn` for `import torch.nn`, which binds `torch`."""
    return alias.name if isinstance(tree.parent(alias), ast.Import) else imported(alias)


def modules_loaded(statement: ast.stmt) -> Iterator[str]:
    """Each dotted name that a statement's imports may load as a module, with the packages above it."""
    for node in tree.all_nodes(statement):
        if isinstance(node, ast.alias):
            yield from itertools.accumulate(loaded(node).split("."), "{}.{}".format)
