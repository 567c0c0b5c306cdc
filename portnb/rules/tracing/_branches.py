"""Rewriting an `if` on a tensor so that a graph can hold both of its sides."""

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
from portnb.rules.tracing._calls import Tracing
from portnb.rules.tracing._reads import Read
from portnb.source import scopes, tree

Names = dict[str, ast.expr]
_RESULT = "<result>"


class _Declined(Exception):
    """The branches do more than compute tensors of one shape."""


def rewrite(edit: Editor, read: Read, tracing: Tracing) -> list[ast.AST]:
    """Rewrite the test behind a read. Returns the nodes that it replaced, which are none if it declines."""
    test = _reads.tested_by(read)
    try:
        if isinstance(test, ast.IfExp):
            _may_all_run(edit, read, tracing, [test])
            edit.replace(test, ast.unparse(_Lowering(edit, read, test).lowered(_copy(test))))
            return [test]
        if isinstance(test, ast.If) and not tree.text(test).startswith("elif"):
            return _statement(edit, read, tracing, test)
    except _Declined:
        pass
    return []


def _statement(edit: Editor, read: Read, tracing: Tracing, branch: ast.If) -> list[ast.AST]:
    block = tree.block_of(branch)
    returns = any(isinstance(node, ast.Return) for node in tree.walk(branch))
    replaced = block[block.index(branch) :] if returns else [branch]
    _may_all_run(edit, read, tracing, replaced)
    sides = [_folded([*side, *replaced[1:]], {}) for side in (branch.body, branch.orelse)]
    outside = [n for n in ast.walk(tree.scope_of(branch)) if not tree.contains(branch, n)]
    used = {node.id for node in outside if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    kept = [_RESULT] if returns else [name for name in sides[0] | sides[1] if name in used]
    if not kept or any(returns != (_RESULT in side) for side in sides):
        raise _Declined
    values = [[side.get(name, ast.Name(name)) for name in kept] for side in sides]
    yes_side, no_side = (ast.Tuple(side) if kept[1:] else side[0] for side in values)
    call: Any = _Lowering(edit, read, branch).lowered(_copy(ast.IfExp(branch.test, yes_side, no_side)))
    start = "return" if returns else f"{', '.join(kept)} ="
    arguments = "".join(f"    {ast.unparse(argument)},\n" for argument in call.args)
    edit.replace(branch, f"{start} {ast.unparse(call.func)}(\n{arguments})")
    for statement in replaced[1:]:
        edit.supersede(statement, yes("it is part of the value that is returned"))
    return list(replaced)


def _may_all_run(edit: Editor, read: Read, tracing: Tracing, code: Sequence[ast.AST]) -> None:
    """In a graph both branches will run, and everywhere `x += y` will make a new tensor."""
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
    if tracing.kind == "compile":  # it stands in for the model, in training too
        used = effects.of(evidence, *code, without=[getattr(code[0], "test", code[0])]).memory("read")
        weights = objects.tensors_in([tracing.subject, *objects.modules(evidence.variables).values()])
        if any(id(weight) in used and weight.requires_grad for weight in weights):
            edit.require(no("the weights of the branch that is not taken would get a gradient too"))


def _is_unshared(evidence: Evidence, change: ast.AugAssign) -> bool:
    """Whether the function made the tensor that it changes in place, and has no other name for it."""
    function = tree.function_of(change)
    if not function or any(e.node is change for e in effects.of(evidence, *function.body).of_kind("write")):
        return False
    made = {place for place in sharing.memory(evidence, change.target) if isinstance(place, ast.AST)}
    names = (n for n in ast.walk(function) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load))
    return not any(made & sharing.memory(evidence, n) for n in names if not tree.same(n, change.target))


def _folded(statements: list[ast.stmt], names: Names) -> Names:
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
                yes, no = (_folded([*side, *rest], names) for side in (statement.body, statement.orelse))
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


class _Lowering:
    """Turns conditional expressions into calls of `traceable_if`, judging each part by its value at the read."""

    def __init__(self, edit: Editor, read: Read, at: ast.AST):
        from portnb.recipes.tracing import traceable_if

        self.read = read
        self.name = edit.recipe("tracing.traceable_if", at)
        read.variables[self.name] = traceable_if

    def value(self, node: ast.AST) -> Any:
        try:
            return self.read.value(node)
        except Exception as error:
            raise _Declined from error

    def condition(self, test: ast.expr) -> ast.expr:
        """A test as a tensor of one element. The parts of an `and`, an `or` or a `not` must be boolean."""
        if isinstance(test, ast.BoolOp):
            first, *others = map(self._boolean, test.values)
            for other in others:
                first = ast.BinOp(first, ast.BitAnd() if isinstance(test.op, ast.And) else ast.BitOr(), other)
            return first
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            return ast.Compare(self.condition(test.operand), [ast.Eq()], [ast.Constant(0)])
        test = _changed(test, _without_item)
        if not objects.is_tensor(value := self.value(test)) or value.numel() != 1:
            raise _Declined
        return test

    def _boolean(self, test: ast.expr) -> ast.expr:
        test = self.condition(test)
        is_boolean = self.value(test).dtype == objects.lookup("torch.bool")
        return test if is_boolean else ast.Compare(test, [ast.NotEq()], [ast.Constant(0)])

    def lowered(self, whole: ast.IfExp) -> ast.expr:
        """A choice inside it that Python makes by itself, as by a flag, stays one."""

        def change(part: ast.expr) -> ast.expr:
            if not isinstance(part, ast.IfExp):
                return part
            try:
                part.test = self.condition(_copy(part.test))
            except _Declined:
                if part is whole:
                    raise
                return part
            self._must_be_alike(self.value(part.body), self.value(part.orelse))
            return self._call(part)

        return _changed(whole, change)

    def _must_be_alike(self, first: Any, second: Any) -> None:
        if type(first) is type(second) is tuple and len(first) == len(second):
            for pair in zip(first, second, strict=True):
                self._must_be_alike(*pair)
            return
        kinds = {(value.shape, value.dtype) for value in (first, second) if objects.is_tensor(value)}
        others = [value for value in (first, second) if not objects.is_tensor(value)]
        if len(kinds) > 1 or not all(isinstance(value, (int, float)) for value in others):
            raise _Declined

    def _call(self, choice: ast.IfExp) -> ast.expr:
        """The sides take the function's variables that hold tensors as operands, which stops their gradients."""
        sides = choice.body, choice.orelse
        names = sorted({n.id for side in sides for n in ast.walk(side) if isinstance(n, ast.Name)})
        leaves = objects.lookup("torch.utils._pytree.tree_leaves")
        names = [n for n in names if any(map(objects.is_tensor, leaves(self.read.variables.get(n))))]
        parts = [
            ast.unparse(choice.test),
            *(f"lambda {', '.join(names)}: {ast.unparse(side)}" for side in sides),
        ]
        operands = "".join(f"{name}, " for name in names)
        return ast.parse(f"{self.name}({', '.join(parts)}, ({operands}))", mode="eval").body


def _without_item(node: Any) -> Any:
    if tree.method_name(node) == "item":
        return node.func.value
    converts = isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("bool", "float") and node.args
    return node.args[0] if converts and not isinstance(node.args[0], ast.Constant) else node
