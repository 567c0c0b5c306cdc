"""Moving about a cell's tree. Every node of `Cell.tree` knows its cell and its parent."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, TypeVar

from portnb.source.cell import Cell, children

T = TypeVar("T", bound=ast.AST)
R = TypeVar("R")
Function = ast.FunctionDef | ast.AsyncFunctionDef
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
LOOPS = (ast.For, ast.AsyncFor, ast.While)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
SCOPES = (*FUNCTIONS, ast.Lambda, ast.ClassDef)


def remembered(function: Callable[[Any], R]) -> Callable[[Any], R]:
    """Keep a function's answer on the node. A cell's tree never changes, unlike one that is being built."""
    key = f"_{function.__name__}"

    @wraps(function)
    def recall(node: Any) -> R:
        known = node.__dict__
        if key in known:
            return known[key]
        return known.setdefault(key, function(node)) if "cell" in known else function(node)

    return recall


def cell_of(node: ast.AST) -> Cell:
    return node.__dict__["cell"]


def parent(node: ast.AST) -> ast.AST | None:
    return node.__dict__.get("parent")


def ancestors(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes around this one, innermost first."""
    while outer := node.__dict__.get("parent"):
        yield (node := outer)


def contains(outer: ast.AST, node: ast.AST) -> bool:
    inner: ast.AST | None = node
    while inner is not None and inner is not outer:
        inner = inner.__dict__.get("parent")
    return inner is outer


def enclosing(node: ast.AST, kinds: type[T] | tuple[type[T], ...]) -> T | None:
    around = parent(node)
    while around is not None and not isinstance(around, kinds):
        around = around.__dict__.get("parent")
    return around


def statement_of(node: ast.AST) -> ast.stmt:
    """The innermost statement that holds a node, or the node itself."""
    while not isinstance(node, ast.stmt):
        node = node.__dict__["parent"]
    return node


def top_statement(node: ast.AST) -> ast.stmt:
    return [around for around in (node, *ancestors(node)) if isinstance(around, ast.stmt)][-1]


@remembered
def scope_of(node: ast.AST) -> ast.AST:
    """The function, lambda, class or module in which a node runs. Decorators and defaults run outside."""
    for around in ancestors(node):
        if isinstance(around, ast.Lambda) and node is around.body:
            return around
        if isinstance(around, (*FUNCTIONS, ast.ClassDef)) and isinstance(node, ast.stmt):
            return around
        node = around
    return node


def function_of(node: ast.AST) -> Function | None:
    """The `def` in whose body a node stands."""
    scope = scope_of(node)
    while isinstance(scope, (ast.Lambda, ast.ClassDef)):
        scope = scope_of(scope)
    return scope if isinstance(scope, FUNCTIONS) else None


@remembered
def self_name(node: ast.AST) -> str:
    """What the method in which a node stands calls its instance. Elsewhere that is `self`."""
    for around in (node, *ancestors(node)):
        if isinstance(around, FUNCTIONS) and isinstance(parent(around), ast.ClassDef):
            is_bound = not {"staticmethod", "classmethod"} & set(map(text, around.decorator_list))
            parameters = [*around.args.posonlyargs, *around.args.args]
            return parameters[0].arg if parameters and is_bound else "self"
    return "self"


def is_self(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Name) and node.id == self_name(node)


def class_of_self(node: ast.AST | None) -> ast.ClassDef | None:
    """The class around a `self`, and None for any other expression."""
    return enclosing(node, ast.ClassDef) if node and is_self(node) else None


def loops_around(node: ast.AST) -> list[ast.For | ast.AsyncFor | ast.While]:
    """The loops of the node's own function in whose body it stands, innermost first."""
    found = []
    for around in ancestors(node):
        if isinstance(around, SCOPES):
            break
        if isinstance(around, LOOPS) and any(node is statement for statement in around.body):
            found.append(around)
        node = around
    return found


def blocks(statement: ast.AST) -> list[list[ast.stmt]]:
    """The lists of statements directly inside a compound statement, empty ones too."""
    parts: list[Any] = [*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    own = [getattr(statement, name, None) for name in ("body", "orelse", "finalbody")]
    return [block for block in own if isinstance(block, list)] + [part.body for part in parts]


def block_of(statement: ast.stmt) -> list[ast.stmt]:
    """The list of statements that holds this one."""
    around = parent(statement)
    assert around is not None
    return next(block for block in blocks(around) if statement in block)


def alongside(statement: ast.stmt) -> list[ast.stmt]:
    """Its block, and the blocks that may run in turn with it: the other parts of a `try`, or of a loop with `else`."""
    around, own = parent(statement), block_of(statement)
    around = parent(around) if isinstance(around, ast.ExceptHandler) else around
    if not isinstance(around, (ast.Try, ast.TryStar, *LOOPS)):
        return own
    is_shared = own is around.body or own is getattr(around, "finalbody", None)
    shared = [around.body, getattr(around, "finalbody", [])]
    return sorted((s for block in (blocks(around) if is_shared else [*shared, own]) for s in block), key=span)


def walk(node: ast.AST) -> Iterator[ast.AST]:
    """A node and all inside it in source order, but not inside the functions and classes that it defines."""
    return iter(_walked(node))


@remembered
def _walked(node: ast.AST) -> list[ast.AST]:
    found, pending = [], [node]
    while pending:
        found.append(item := pending.pop())
        if item is node or not isinstance(item, SCOPES):
            pending += children(item)[::-1]
    return found


def header(statement: ast.stmt) -> Iterator[ast.AST]:
    """The nodes of a statement, without the statements nested in it."""
    pending: list[ast.AST] = [statement]
    while pending:
        item = pending.pop()
        yield item
        pending += reversed([child for child in children(item) if not isinstance(child, ast.stmt)])


def first_line(node: Any) -> int:
    return min([node.lineno, *(decorator.lineno for decorator in getattr(node, "decorator_list", ()))])


@remembered
def span(node: Any) -> tuple[int, int]:
    """Where a node starts and ends in its cell's text. A definition starts at its first decorator."""
    cell = cell_of(node)
    start = cell.position(node.lineno, node.col_offset)
    if decorators := getattr(node, "decorator_list", None):
        start = cell.text.rindex("@", 0, span(decorators[0])[0])
    if isinstance(node, ast.stmt) and (escaped := cell.escaped.get(node.end_lineno or 0)):
        last = (node.end_lineno or 0) + escaped.count("\n")
        return start, cell.position(last) + len(cell.lines[last - 1 - cell.offset].rstrip("\r\n"))
    return start, cell.position(node.end_lineno, node.end_col_offset)


def text(node: ast.AST) -> str:
    """A node as the user wrote it."""
    start, end = span(node)
    return cell_of(node).text[start:end]


def line_of(node: ast.AST) -> int:
    """A node's line in the text that the user wrote, before any fix."""
    return cell_of(node).original_line(span(node)[0])


def brief(node: ast.AST, width: int = 60) -> str:
    """A node's text on one short line, for a sentence."""
    words = " ".join(text(node).split()).replace("`", "'")
    return words if len(words) <= width else words[: width - 1] + "…"


def operand(node: ast.expr) -> str:
    """A node's text, in brackets where it needs them before `.method()` or inside another operation."""
    return text(node) if is_atom(node) else f"({text(node)})"


def is_atom(node: ast.AST) -> bool:
    if isinstance(node, ast.Constant):
        return not isinstance(node.value, (int, float, complex))
    return isinstance(
        node, (ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.List, ast.Dict, *COMPREHENSIONS)
    )


def same(first: ast.AST, second: ast.AST) -> bool:
    """Whether two nodes are the same code, whether read or assigned to."""
    if isinstance(first, ast.Name) or isinstance(second, ast.Name):
        return getattr(first, "id", None) == getattr(second, "id", None)
    return type(first) is type(second) and ast.unparse(first) == ast.unparse(second)


def root_name(node: ast.AST) -> ast.Name | None:
    """The name that a chain of attributes, subscripts and calls starts from."""
    while isinstance(node, (ast.Attribute, ast.Subscript, ast.Call, ast.Starred)):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node if isinstance(node, ast.Name) else None


def method_name(node: ast.AST | None) -> str:
    """`step` for `optimizer.step()`, and "" for anything that is not a call of an attribute."""
    return node.func.attr if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) else ""


def receiver(call: ast.AST) -> ast.expr:
    """`optimizer` for `optimizer.step()`."""
    assert isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute)
    return call.func.value


def last_name(node: ast.AST | None) -> str:
    """`relu` for `relu(x)`, `F.relu(x)` and `x.relu()`, as it is written. "" for anything else."""
    is_plain = isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
    return node.func.id if is_plain else method_name(node)  # type: ignore[union-attr]


def call_of(node: ast.AST) -> ast.Call | None:
    """The call in which a node is what is called."""
    around = parent(node)
    return around if isinstance(around, ast.Call) and around.func is node else None


def method_call_on(node: ast.AST) -> ast.Call | None:
    """`x.mean()` for its `x`."""
    around = parent(node)
    return call_of(around) if isinstance(around, ast.Attribute) else None


def arguments(call: ast.Call) -> list[ast.expr]:
    """The values that a call is given, by position and then by name."""
    return [*call.args, *(word.value for word in call.keywords)]


def operands(node: ast.AST) -> list[ast.expr]:
    """The direct parts of an operation. For a method call, the receiver stands in for the method."""
    if isinstance(node, ast.Call):
        return [receiver(node), *arguments(node)] if method_name(node) else arguments(node)
    return [child for child in children(node) if isinstance(child, ast.expr)]


def unpacks_arguments(call: ast.Call) -> bool:
    """Whether a call has `*items`."""
    return any(isinstance(given, ast.Starred) for given in call.args)


def unpacks_keywords(call: ast.Call) -> bool:
    """Whether a call has `**options`, and so may be given any keyword."""
    return any(word.arg is None for word in call.keywords)


def keyword(call: ast.Call, name: str) -> ast.keyword | None:
    return next((word for word in call.keywords if word.arg == name), None)


def argument(call: ast.Call, index: int | None, name: str | None = None) -> ast.expr | None:
    """An argument, whether it is passed by position or by name."""
    if name and (word := keyword(call, name)):
        return word.value
    if (
        index is None
        or index >= len(call.args)
        or any(isinstance(a, ast.Starred) for a in call.args[: index + 1])
    ):
        return None
    return call.args[index]


def constant(node: ast.AST | None, default: Any = None) -> Any:
    """The value of a literal, or `default` for anything else."""
    try:
        return ast.literal_eval(node)  # type: ignore[arg-type]
    except (ValueError, TypeError, SyntaxError, RecursionError):
        return default


def may_be_on(call: ast.Call, name: str) -> bool:
    """Whether a call has a keyword whose value is anything but a false literal."""
    word = keyword(call, name)
    return word is not None and bool(constant(word.value, True))


def names_read(node: ast.AST) -> set[str]:
    return {
        item.id for item in ast.walk(node) if isinstance(item, ast.Name) and isinstance(item.ctx, ast.Load)
    }


def names_written(node: ast.AST) -> set[str]:
    return {
        item.id for item in walk(node) if isinstance(item, ast.Name) and not isinstance(item.ctx, ast.Load)
    }


def node_at(cell: Cell, position: tuple[int | None, ...]) -> ast.AST | None:
    """The node behind an instruction, from its entry in `co_positions()`."""
    line, end_line, column, end_column = position
    if line is None or end_line is None:
        return None
    # A method call that spans lines is given the line of the method's name, so only its end is exact.
    ending = (node for node in on_line(cell, end_line) if node.end_lineno == end_line)
    exact = [
        n for n in ending if n.end_col_offset == end_column and (n.lineno, n.col_offset) <= (line, column)
    ]
    if exact:
        return exact[-1]
    statements = (node for top in cell.tree.body for node in all_nodes(top) if isinstance(node, ast.stmt))
    around = [node for node in statements if node.lineno <= line <= (node.end_lineno or 0)]
    return around[-1] if around else None


def on_line(cell: Cell, line: int) -> list[Any]:
    """The nodes that start or end on a line, outer before inner."""
    return _by_line(cell.tree).get(line, [])


@remembered
def _by_line(module: ast.Module) -> dict[int, list[ast.AST]]:
    index = defaultdict(list)
    for node in (node for top in module.body for node in all_nodes(top)):
        for number in {getattr(node, "lineno", 0), getattr(node, "end_lineno", 0)}:
            index[number].append(node)
    return index


def all_nodes(statement: ast.AST) -> list[ast.AST]:
    """A node and everything inside it, definitions included, in source order."""
    if "nodes" not in statement.__dict__:
        found, pending = [], [statement]
        while pending:
            found.append(item := pending.pop())
            pending += [child for child in children(item)[::-1] if "cell" in child.__dict__]
        statement.__dict__["nodes"] = found
    return statement.__dict__["nodes"]


def ipython_statements(cell: Cell) -> dict[ast.stmt, str]:
    """The placeholders of a cell's `!` and `%` lines, in source order, each with the text that it hides."""
    nodes = ((node, text) for line, text in cell.escaped.items() for node in on_line(cell, line))
    return {node: text for node, text in nodes if isinstance(node, ast.Expr)}
