"""Following calls and arguments through the user's own functions."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import wraps
from typing import Any

from portnb.source import scopes, tree
from portnb.source.program import Program

_CALLED_AS_OBJECT = ("forward", "__call__")


def _per_program(function: Callable[[Program, Any], list[tree.T]]) -> Callable[[Program, Any], list[tree.T]]:
    """Work a node's answer out once. Each caller gets a list of its own."""

    @wraps(function)
    def recall(program: Program, node: Any) -> list[tree.T]:
        if (known := program.cache.get((function, node))) is None:
            known = program.cache[function, node] = function(program, node)
        return known.copy()

    return recall


def methods_named(program: Program, *names: str) -> list[tree.Function]:
    """The methods of these names in the user's classes."""
    if "methods" not in program.cache:
        program.cache["methods"] = defaultdict(list)
        functions: list[Any] = program.nodes(*tree.FUNCTIONS)
        for function in functions:
            if isinstance(tree.parent(function), ast.ClassDef):
                program.cache["methods"][function.name].append(function)
    return [function for name in names for function in program.cache["methods"].get(name, ())]


@_per_program
def definitions(program: Program, node: ast.expr) -> list[tree.Function | ast.ClassDef]:
    """The user's functions and classes that a name or a dotted name stands for."""
    found: list[ast.AST] = program.bindings(node.id, node) if isinstance(node, ast.Name) else []
    found = _in_helper(program, node) or found
    return [item for item in found if isinstance(item, (*tree.FUNCTIONS, ast.ClassDef))]


def _own(owner: ast.ClassDef, *names: str) -> list[tree.Function]:
    return [item for item in owner.body if isinstance(item, tree.FUNCTIONS) and item.name in names]


@_per_program
def callees(program: Program, call: ast.Call) -> list[tree.Function]:
    """The user's functions that a call is known to run. A method is matched by its name."""
    if defined := definitions(program, call.func):
        return [
            f
            for item in defined
            for f in (_own(item, "__init__") if isinstance(item, ast.ClassDef) else [item])
        ]
    if program.qualified(call.func):
        return []
    if isinstance(call.func, ast.Attribute) and (methods := methods_named(program, call.func.attr)):
        if isinstance(call.func.value, ast.Call) and program.called(call.func.value) == "super":
            return []
        owner = tree.class_of_self(call.func.value)
        return (owner and _own(owner, call.func.attr)) or [f for f in methods if _accepts(f, call)]
    return [
        function for owner in classes_of(program, call.func) for function in _own(owner, *_CALLED_AS_OBJECT)
    ]


def _accepts(method: tree.Function, call: ast.Call) -> bool:
    """Tells `model.train()` from the user's own `train(self, loader)`."""
    if method.decorator_list or tree.unpacks_arguments(call):
        return True
    required = len(method.args.posonlyargs + method.args.args) - len(method.args.defaults) - 1
    return len(call.args) + len(call.keywords) >= required or tree.unpacks_keywords(call)


def classes_of(program: Program, node: ast.expr) -> list[ast.ClassDef]:
    """The user's classes that an expression may be an instance of, through `.to(...)` and the like."""
    found = []
    for value in origins(program, node):
        while tree.method_name(value) and not definitions(program, value.func):  # type: ignore[attr-defined]
            value = tree.receiver(value)
        if isinstance(value, ast.Call):
            found += [item for item in definitions(program, value.func) if isinstance(item, ast.ClassDef)]
    return found


@_per_program
def instantiations(program: Program, definition: ast.ClassDef) -> list[ast.Call]:
    """The calls in reach that make an instance of a class."""
    return [call for call in program.nodes(ast.Call) if definition in definitions(program, call.func)]


def callers(program: Program, function: tree.Function) -> list[ast.Call]:
    """The calls in reach that name a function or method."""
    if "callers" not in program.cache:
        program.cache["callers"] = named = defaultdict(list)
        for call in program.nodes(ast.Call):
            by_name = definitions(program, call.func) or methods_named(program, tree.method_name(call))
            for callee in callees(program, call) if by_name else ():
                named[callee].append(call)
    return program.cache["callers"].get(function, [])


@_per_program
def passed(program: Program, parameter: ast.arg) -> list[ast.expr]:
    """The arguments that the calls in reach give to a parameter, and its default."""
    function = tree.enclosing(parameter, (*tree.FUNCTIONS, ast.Lambda))
    if not isinstance(function, tree.FUNCTIONS):
        return []
    positional = function.args.posonlyargs + function.args.args
    static = any(program.qualified(decorator) == "staticmethod" for decorator in function.decorator_list)
    if isinstance(tree.parent(function), ast.ClassDef) and not static:
        positional = positional[1:]
    index = positional.index(parameter) if parameter in positional else None
    given = [tree.argument(call, index, parameter.arg) for call in callers(program, function)]
    return list(filter(None, [*given, None if given and all(given) else default_of(parameter)]))


def default_of(parameter: ast.arg) -> ast.expr | None:
    signature = tree.parent(parameter)
    assert isinstance(signature, ast.arguments)
    positional = zip((signature.posonlyargs + signature.args)[::-1], signature.defaults[::-1], strict=False)
    return dict([*positional, *zip(signature.kwonlyargs, signature.kw_defaults, strict=True)]).get(parameter)


@_per_program
def origins(program: Program, node: ast.expr) -> list[ast.expr]:
    """The expressions that a value may come from, through assignments, conditionals, parameters and returns.

    A name that cannot be followed further, such as a loop's variable, is its own origin.
    """
    found: list[ast.expr] = []
    seen: set[ast.expr] = set()
    pending = [node]
    while pending and len(seen) < 200:
        if (item := pending.pop(0)) in seen:
            continue
        seen.add(item)
        if sources := _sources(program, item):
            pending += sources
        else:
            found.append(item)
    return found


def _sources(program: Program, node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.IfExp):
        return [node.body, node.orelse]
    if isinstance(node, ast.BoolOp):
        return node.values
    if isinstance(node, ast.Call):
        functions = [item for item in definitions(program, node.func) if isinstance(item, tree.FUNCTIONS)]
        return [value for function in functions for value in returned(function)]
    imported = [value for binding in _in_helper(program, node) if (value := scopes.assigned(binding))]
    if imported or (isinstance(node, ast.Attribute) and program.qualified(node)):
        return imported
    if isinstance(node, ast.Subscript):
        return _entries(program, tree.constant(node.slice))
    if isinstance(node, ast.Attribute):
        return program.values(node) or _entries(program, node.attr)
    parameters = program.bindings(node.id, node) if isinstance(node, ast.Name) else []
    return program.values(node) + [
        v for p in parameters if isinstance(p, ast.arg) for v in passed(program, p)
    ]


def returned(function: ast.AST) -> list[ast.expr]:
    return [node.value for node in tree.walk(function) if isinstance(node, ast.Return) and node.value]


def _in_helper(program: Program, node: ast.expr) -> list[ast.AST]:
    """The bindings in helper files that an imported name stands for."""
    starred = program.starred(node.id, node) if isinstance(node, ast.Name) else []
    return starred or program.member(program.qualified(node))


def _entries(program: Program, key: object) -> list[ast.expr]:
    """What is stored under a key in any dict, namespace or command-line option in reach."""
    if "entries" not in program.cache:
        program.cache["entries"] = entries = defaultdict(list)
        for mapping in program.nodes(ast.Dict):
            for name, value in zip(mapping.keys, mapping.values, strict=True):
                if isinstance(name, ast.Constant):
                    entries[name.value].append(value)
        for call in program.calls("dict", "types.SimpleNamespace", "argparse.Namespace"):
            for word in call.keywords:
                entries[word.arg].append(word.value)
        for call in program.methods("add_argument"):
            if default := tree.argument(call, None, "default"):
                for flag in call.args:
                    entries[str(tree.constant(flag)).lstrip("-").replace("-", "_")].append(default)
        for target in program.nodes(ast.Subscript):
            if isinstance(target.slice, ast.Constant) and (assigned := scopes.assigned(target)):
                entries[target.slice.value].append(assigned)
    return program.cache["entries"].get(key, []) if isinstance(key, str) else []


def runs(program: Program, nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Every node that running `nodes` may run: theirs, and those of the user's functions that they call."""
    seen: set[ast.AST] = set()
    pending = list(nodes)
    while pending:
        for node in tree.walk(pending.pop(0)):
            yield node
            if isinstance(node, ast.Call):
                fresh = [function for function in callees(program, node) if function not in seen]
                seen.update(fresh)
                pending += fresh


def each_iteration(program: Program, statements: Iterable[ast.stmt]) -> Iterator[ast.AST]:
    """The nodes that statements may run, in the functions that they call too, outside any further loop."""
    for statement in statements:
        if (key := ("each iteration", statement)) not in program.cache:
            program.cache[key] = list(_outside_loops(program, statement))
        yield from program.cache[key]


def _outside_loops(program: Program, statement: ast.stmt) -> Iterator[ast.AST]:
    seen: set[ast.AST] = set()
    pending: list[ast.AST] = [statement]
    while pending:
        yield (node := pending.pop())
        if isinstance(node, ast.Call):
            fresh = [function for function in callees(program, node) if function not in seen]
            seen.update(fresh)
            pending += [part for function in fresh for part in (*function.decorator_list, *function.body)]
        if not isinstance(node, (ast.Name, *tree.LOOPS, *tree.SCOPES)):
            pending += ast.iter_child_nodes(node)


def is_guarded(program: Program, node: ast.AST, *errors: str) -> bool:
    """Whether the user's own `try` around a node catches one of the named errors, or any `Exception`."""
    caught = {"Exception", "BaseException", *errors}
    for around in tree.ancestors(node):
        if isinstance(around, tree.SCOPES):
            return False
        for kind in catchers(program, around, node):
            if kind is None or program.qualified(kind).rpartition(".")[2] in caught:
                return True
        node = around
    return False


def catchers(program: Program, statement: ast.AST, inner: ast.AST) -> list[ast.expr | None]:
    """The exception types that a statement catches from `inner` in its body. None is a bare `except`."""
    kinds: list[ast.expr | None] = []
    if isinstance(statement, (ast.Try, ast.TryStar)) and inner in statement.body:
        kinds = [handler.type for handler in statement.handlers if not _raises_again(handler)]
    elif isinstance(statement, ast.With) and inner in statement.body:
        for item in statement.items:
            call = item.context_expr
            if isinstance(call, ast.Call) and program.called(call) in (
                "contextlib.suppress",
                "pytest.raises",
            ):
                kinds += call.args
    return [part for kind in kinds for part in (kind.elts if isinstance(kind, ast.Tuple) else [kind])]


def _raises_again(handler: ast.ExceptHandler) -> bool:
    """A handler that does nothing but raise the error again catches nothing."""
    first = handler.body[0]
    return isinstance(first, ast.Raise) and first.exc is None
