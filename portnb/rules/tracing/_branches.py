"""Rewriting an `if` on a tensor as `torch.where`, with the same values and gradients."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from typing import Any

from portnb.facts import effects, sharing
from portnb.facts.answer import no, yes
from portnb.facts.interpreter import in_order
from portnb.live import objects
from portnb.rules import Editor, Evidence
from portnb.rules.tracing import _reads
from portnb.rules.tracing._reads import Read
from portnb.source import scopes, tree

Names = dict[str, ast.expr]
_RESULT = "<result>"
# Where these are not defined, the branch that is not taken would put NaN into the gradient.
_PARTIAL = {
    "log",
    "log2",
    "log10",
    "log1p",
    "sqrt",
    "rsqrt",
    "reciprocal",
    "exp",
    "pow",
    "acos",
    "asin",
    "std",
}
_DIVISIONS = {"div", "divide", "true_divide"}


class _Declined(Exception):
    """The branches do more than compute tensors of one shape."""


def rewrite(edit: Editor, read: Read) -> list[ast.AST]:
    """Rewrite the test behind a read. Returns the nodes that it replaced, which are none if it declines."""
    test = _reads.tested_by(read)
    try:
        if isinstance(test, ast.IfExp):
            _may_all_run(edit, read, [test])
            lowering = _Lowering(edit, read, test)
            edit.replace(test, ast.unparse(lowering.lowered(_copy(test))))
            return [test]
        if isinstance(test, ast.If) and not tree.text(test).startswith("elif"):
            return _statement(edit, read, test)
    except _Declined:
        pass
    return []


def _statement(edit: Editor, read: Read, branch: ast.If) -> list[ast.AST]:
    block = tree.block_of(branch)
    returns = any(isinstance(node, ast.Return) for node in tree.walk(branch))
    replaced = block[block.index(branch) :] if returns else [branch]
    _may_all_run(edit, read, replaced)
    lowering, flag = _Lowering(edit, read, branch), edit.fresh("condition", branch)
    flags: Names = {flag: lowering.condition(_copy(branch.test))}
    read.variables[flag] = lowering.value(flags[flag])
    names = _folded([ast.If(ast.Name(flag), branch.body, branch.orelse), *replaced[1:]], {}, read)
    if not names or returns != (_RESULT in names):
        raise _Declined
    outside = [n for n in ast.walk(tree.scope_of(branch)) if not tree.contains(branch, n)]
    used = {node.id for node in outside if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    kept = [_RESULT] if returns else [name for name in names if name in used]
    values = [ast.unparse(lowering.lowered(names[name])) for name in kept]
    if not kept:
        raise _Declined
    last = f"return {values[0]}" if returns else f"{', '.join(kept)} = {', '.join(values)}"
    edit.replace(branch, f"{flag} = {ast.unparse(flags[flag])}\n{last}")
    for statement in replaced[1:]:
        edit.supersede(statement, yes("it is part of the value that is returned"))
    return list(replaced)


def _may_all_run(edit: Editor, read: Read, code: Sequence[ast.AST]) -> None:
    """Both branches will run, in later training too, and `x += y` will make a new tensor."""
    evidence = read.seen_in(edit.evidence)
    nodes = [node for piece in code for node in in_order(piece) if not isinstance(node, ast.Return)]
    nodes = [n for n in nodes if not (isinstance(n, ast.AugAssign) and _is_unshared(evidence, n))]
    found = effects.of_nodes(evidence, nodes)
    is_local = all(scopes.local_bindings(e.name, e.node) for e in found.of_kind("bind"))
    if any(isinstance(n, ast.NamedExpr) for n in nodes) or not (
        is_local and found.only("bind", "statistics").is_yes
    ):
        raise _Declined
    edit.require(found.only("bind"))
    used = effects.of(evidence, *code, without=[getattr(code[0], "test", code[0])]).memory("read")
    optimizers = objects.optimizers(evidence.variables).values()
    if any(id(weight) in used for optimizer in optimizers for weight in objects.tensors_in(optimizer)):
        edit.require(no("the optimizer would also step the weights of the branch that is not taken"))


def _is_unshared(evidence: Evidence, change: ast.AugAssign) -> bool:
    """Whether the function made the tensor that it changes in place, and has no other name for it."""
    function = tree.function_of(change)
    if not function or any(e.node is change for e in effects.of(evidence, *function.body).of_kind("write")):
        return False
    made = {place for place in sharing.memory(evidence, change.target) if isinstance(place, ast.AST)}
    names = (n for n in ast.walk(function) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load))
    return not any(made & sharing.memory(evidence, n) for n in names if not tree.same(n, change.target))


def _folded(statements: list[ast.stmt], names: Names, read: Read) -> Names:
    """What the statements assign and return, as expressions of the values before them."""
    names = dict(names)
    for index, statement in enumerate(statements):
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                names[name] = _copy(value, names)
            case ast.AugAssign(target=ast.Name(id=name)):
                names[name] = _copy(ast.BinOp(ast.Name(name), statement.op, statement.value), names)
            case ast.Return(value=ast.expr() as value):
                return {_RESULT: _copy(value, names)}
            case ast.If():
                returns = any(isinstance(node, ast.Return) for node in ast.walk(statement))
                rest = statements[index + 1 :] if returns else []
                yes, no = (
                    _folded([*side, *rest], names, read) for side in (statement.body, statement.orelse)
                )
                test = _copy(statement.test, names)
                for name in yes | no:
                    a, b = (side.get(name, ast.Name(name)) for side in (yes, no))
                    names[name] = a if tree.same(a, b) else ast.IfExp(test, a, b)
                if returns:
                    return names if _RESULT in yes and _RESULT in no else {}
            case ast.Pass():
                pass
            case _:
                raise _Declined
    return names


def _copy(node: ast.AST, names: Names | None = None) -> Any:
    """A tree of its own, with the expressions in `names` for those names."""
    copy = ast.parse(ast.unparse(node), mode="eval").body
    if names and any(
        isinstance(part, (ast.Lambda, ast.NamedExpr, *tree.COMPREHENSIONS)) for part in ast.walk(copy)
    ):
        raise _Declined
    return _changed(
        copy, lambda part: _copy(names[part.id]) if names and getattr(part, "id", "") in names else part
    )


def _changed(node: Any, change: Callable[[Any], Any]) -> Any:
    """Apply a change to each node, the innermost first."""
    for name, value in ast.iter_fields(node):
        if isinstance(value, list):
            setattr(node, name, [_changed(v, change) if isinstance(v, ast.AST) else v for v in value])
        elif isinstance(value, ast.AST):
            setattr(node, name, _changed(value, change))
    return change(node)


def _call(function: ast.expr, *arguments: ast.expr) -> ast.expr:
    return ast.Call(function, list(arguments), [])


class _Lowering:
    """Turns conditional expressions into `torch.where`, judging each part by its value at the read."""

    def __init__(self, edit: Editor, read: Read, at: ast.AST):
        self.read = read
        self.where = ast.parse(edit.name("torch.where", at), mode="eval").body
        read.variables.setdefault("torch", objects.lookup("torch"))

    def value(self, node: ast.AST) -> Any:
        try:
            return self.read.value(node)
        except Exception as error:
            raise _Declined from error

    def condition(self, test: ast.expr) -> ast.expr:
        """A test as a boolean tensor with no axes."""
        if isinstance(test, ast.BoolOp):
            first, *others = map(self.condition, test.values)
            for other in others:
                first = ast.BinOp(first, ast.BitAnd() if isinstance(test.op, ast.And) else ast.BitOr(), other)
            return first
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            return ast.UnaryOp(ast.Invert(), self.condition(test.operand))
        test = _changed(test, _without_item)
        value = self.value(test)
        if not objects.is_tensor(value) or value.numel() != 1:
            raise _Declined
        if value.dtype != objects.lookup("torch.bool"):
            test = ast.Compare(test, [ast.NotEq()], [ast.Constant(0)])
        return _call(ast.Attribute(test, "squeeze")) if value.dim() else test

    def lowered(self, node: ast.expr) -> ast.expr:
        return _changed(node, lambda part: self._selection(part) if isinstance(part, ast.IfExp) else part)

    def _selection(self, choice: ast.IfExp) -> ast.expr:
        yes, no = choice.body, choice.orelse
        if isinstance(yes, ast.Tuple) and isinstance(no, ast.Tuple) and len(yes.elts) == len(no.elts):
            pairs = zip(yes.elts, no.elts, strict=True)
            return ast.Tuple(
                [a if tree.same(a, b) else self._selection(ast.IfExp(choice.test, a, b)) for a, b in pairs]
            )
        values = [self.value(yes), self.value(no)]
        kinds = {(value.shape, value.dtype) for value in values if objects.is_tensor(value)}
        numbers = [value for value in values if not objects.is_tensor(value)]
        if len(kinds) > 1 or not all(isinstance(number, (int, float)) for number in numbers):
            raise _Declined
        test = self.condition(_copy(choice.test))
        return _call(self.where, test, self._guarded(yes, test, True), self._guarded(no, test, False))

    def _guarded(self, side: ast.expr, test: ast.expr, taken_if: bool) -> ast.expr:
        """A branch whose divisors, roots and logarithms are of 1 while it is not taken."""

        def guard(operand: ast.expr) -> ast.expr:
            if not objects.is_tensor(self.value(operand)):
                return operand
            return _call(self.where, test, *([operand, ast.Constant(1)][:: 1 if taken_if else -1]))

        def change(node: Any) -> Any:
            name = tree.last_name(node)
            if isinstance(node, ast.BinOp) and isinstance(node.op, (ast.Div, ast.FloorDiv, ast.Mod)):
                node.right = guard(node.right)
            elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow) and not _is_whole(node.right):
                node.left = guard(node.left)
            elif name in _DIVISIONS and node.args:
                node.args[-1] = guard(node.args[-1])
            elif name in _PARTIAL and not (name == "pow" and node.args and _is_whole(node.args[-1])):
                if isinstance(node.func, ast.Attribute) and objects.is_tensor(self.value(node.func.value)):
                    node.func.value = guard(node.func.value)
                elif node.args:
                    node.args[0] = guard(node.args[0])
            return node

        return _changed(_copy(side), change)


def _is_whole(exponent: ast.expr) -> bool:
    return tree.constant(exponent) in range(1, 9)


def _without_item(node: Any) -> Any:
    if tree.method_name(node) == "item":
        return node.func.value
    converts = isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("bool", "float") and node.args
    return node.args[0] if converts and not isinstance(node.args[0], ast.Constant) else node
