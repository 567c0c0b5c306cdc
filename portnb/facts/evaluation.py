"""Works out what an expression may stand for, without running it: from live objects, and else from the source."""

from __future__ import annotations

import ast
import inspect
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from portnb.facts import values as known
from portnb.facts.evidence import Evidence
from portnb.facts.values import CONSTANT, UNKNOWN, Value, Values, fresh, merged, observed
from portnb.live import objects, peek
from portnb.live.peek import MISSING
from portnb.source import flow, scopes, tree

_ABOUT_A_TENSOR = ("shape", "dtype", "device", "ndim", "requires_grad", "training", "layout", "grad_fn")
_VIEWS = ("data", "T", "mT", "H", "mH", "real", "imag", "values", "indices", "flat")
ADDERS = ("append", "appendleft", "extend", "insert", "add", "update", "setdefault", "add_module")
_MOST_STEPS = 50_000


class TooComplex(Exception):
    """The code is too large to follow."""


@dataclass(eq=False)
class Scope:
    """One call of a function that is not running. With no function, it is the code as it runs or will run."""

    function: ast.AST | None = None
    variables: dict[str, Values] = field(default_factory=dict)  # its parameters, and a live closure's
    outer: Scope | None = None


HERE = Scope()


class Evaluator:
    """Follows names, attributes and items. `Interpreter` adds calls."""

    def __init__(self, evidence: Evidence):
        self.evidence, self.program = evidence, evidence.program
        self._known: dict[Any, Values] = {}
        self._provisional: dict[Any, tuple[Values, int]] = {}  # worked out inside a cycle that is still open
        self._open: dict[Any, int] = {}
        self._lowest = self._steps = 0

    def result(self, call: ast.Call, scope: Scope) -> Values:
        raise NotImplementedError

    def returned(self, function: Value, given: list[Values], at: ast.AST) -> Values:
        raise NotImplementedError

    def values(self, node: ast.AST, scope: Scope = HERE) -> Values:
        return self._remembered((node, scope), lambda: merged(self._values(node, scope)))

    def _remembered(self, key: Any, compute: Callable[[], Values]) -> Values:
        """A cycle, as in a loop's `x = f(x)`, adds nothing to itself."""
        if key in self._known:
            return self._known[key]
        if key in self._open or key in self._provisional:
            found, depth = self._provisional.get(key) or ((), self._open[key])
            self._lowest = min(self._lowest, depth)
            return found
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise TooComplex
        outer = self._lowest
        depth = self._lowest = self._open[key] = len(self._open)
        try:
            found = compute()
        finally:
            del self._open[key]
        if self._lowest < depth:
            self._provisional[key] = found, self._lowest
        else:
            self._known[key] = found
            self._provisional = {k: entry for k, entry in self._provisional.items() if entry[1] < depth}
        self._lowest = min(outer, self._lowest)
        return found

    def all_of(self, nodes: Iterable[ast.AST | None], scope: Scope) -> Values:
        return merged(value for node in nodes if node is not None for value in self.values(node, scope))

    def _values(self, node: ast.AST, scope: Scope) -> Iterable[Value]:
        if isinstance(node, ast.Name):
            return self._name(node, scope)
        written = self._written(node, scope)
        site = self.evidence.site_of(node) if scope is HERE else None
        return _refined(site.values[node], written) if site and node in site.values else written

    def _written(self, node: ast.AST, scope: Scope) -> Values:
        if isinstance(node, (ast.Constant, ast.JoinedStr, ast.Slice)):
            return CONSTANT
        if isinstance(node, ast.Call):
            return self.result(node, scope)
        if isinstance(node, ast.Attribute):
            return merged(v for owner in self.values(node.value, scope) for v in self.attribute(owner, node))
        if isinstance(node, ast.Subscript):
            return merged(
                v for owner in self.values(node.value, scope) for v in self._item(owner, node, scope)
            )
        if isinstance(node, ast.Lambda):
            return (Value("function", definition=node, scope=scope),)
        if isinstance(node, (ast.IfExp, ast.BoolOp, ast.NamedExpr)):
            choices = (part for part in tree.operands(node) if part is not getattr(node, "test", None))
            return self.all_of([node.value] if isinstance(node, ast.NamedExpr) else choices, scope)
        if isinstance(node, ast.Starred):
            return self.items(self.values(node.value, scope), node)
        if isinstance(node, (ast.List, ast.Tuple, ast.Set, ast.Dict)):
            made = fresh("container", node, self.all_of(tree.operands(node), scope))[0]
            return (replace(made, slots=tuple(self.values(part, scope) for part in _in_place(node))),)
        if isinstance(node, tree.COMPREHENSIONS):
            parts = self.all_of(tree.operands(node), scope)
            return fresh("iterator" if isinstance(node, ast.GeneratorExp) else "container", node, parts)
        if isinstance(node, (ast.BinOp, ast.UnaryOp, ast.Compare)):
            return self._operation(node, self.all_of(tree.operands(node), scope))
        return UNKNOWN

    def _operation(self, node: ast.AST, operands: Values) -> Values:
        kinds = {value.kind for value in operands}
        if isinstance(node, ast.BinOp) and isinstance(tree.constant(node.left), str):
            return CONSTANT
        for kind in ("tensor", "array", "unknown"):
            if kind in kinds:
                return fresh(kind, node)
        if "container" in kinds and isinstance(node, ast.BinOp):
            return fresh("container", node, self.items((v for v in operands if v.kind == "container"), node))
        return CONSTANT if kinds <= {"constant"} or isinstance(node, ast.Compare) else fresh("unknown", node)

    # Names

    def _name(self, node: ast.Name, scope: Scope) -> Values:
        local = scopes.local_bindings(node.id, node)
        home = tree.scope_of(local[0]) if local and not isinstance(local[0], ast.arg) else None
        home = home or (tree.enclosing(local[0], tree.SCOPES) if local else None)
        owner: Scope | None = scope
        while owner and owner.function is not home and node.id not in owner.variables:
            owner = owner.outer
        owner = owner if local and owner else HERE
        if owner.function is not home and node.id in owner.variables:
            return owner.variables[node.id]
        bindings = self.program.bindings(node.id, node) or self.program.starred(node.id, node)
        live = self.evidence.value(node) if owner is HERE else MISSING
        if (name := self.program.qualified(node)) and not flow.definitions(self.program, node):
            is_users = live is not MISSING and observed(live).kind != "library"
            return (observed(live),) if is_users else (Value("library", name),)
        if live is not MISSING and all(self.program.has_run(b) or isinstance(b, ast.arg) for b in bindings):
            return self._with_additions((observed(live),), node, scope)
        bound = merged(value for binding in bindings for value in self._bound(binding, owner))
        bound = bound if bindings else UNKNOWN
        return self._with_additions(bound if live is MISSING else _refined(live, bound), node, scope)

    def _bound(self, binding: ast.AST, scope: Scope) -> Values:
        if isinstance(binding, ast.arg):
            return scope.variables.get(binding.arg) or self._passed(binding, scope)
        if isinstance(binding, (*tree.FUNCTIONS, ast.ClassDef)):
            return (Value("function", definition=binding, scope=scope),)
        if value := scopes.assigned(binding):
            return self.values(value, scope)
        around = tree.parent(binding)
        if isinstance(around, ast.AugAssign):  # it stays the object that it was, unless that is a number
            before = self.values(binding, scope)
            made = self._operation(around, (*before, *self.values(around.value, scope)))
            return (*before, *made) if not before or CONSTANT[0] in before else before
        if isinstance(around, (ast.For, ast.comprehension)):
            return self.items(self.values(around.iter, scope), around.iter)
        if isinstance(around, ast.withitem):
            return self.values(around.context_expr, scope)
        if isinstance(around, (ast.Tuple, ast.List)):
            places, found = _in_place(around), list[Value]()
            for whole in self._bound(around, scope):
                is_exact = places and len(whole.slots) == len(places)
                found += whole.slots[places.index(binding)] if is_exact else self.items([whole], around)
            return merged(found)
        if isinstance(around, ast.Starred):
            return fresh("container", around, self._bound(around, scope))
        return CONSTANT if isinstance(binding, ast.ExceptHandler) else UNKNOWN

    def _passed(self, parameter: ast.arg, scope: Scope) -> Values:
        """A parameter of a function that is looked at apart from any call."""
        function = tree.enclosing(parameter, tree.SCOPES)
        if scope is not HERE:
            return () if parameter.arg in scope.variables else UNKNOWN
        owner = tree.parent(function) if function else None
        is_first = isinstance(function, tree.FUNCTIONS) and parameter in function.args.args[:1]
        if is_first and isinstance(owner, ast.ClassDef) and not getattr(function, "decorator_list", None):
            made: list[ast.AST] = [*flow.instantiations(self.program, owner)]
            return merged(self.instance(owner, call) for call in made or [owner])
        return self.all_of(given, HERE) if (given := flow.passed(self.program, parameter)) else UNKNOWN

    def _with_additions(self, found: Values, node: ast.expr, scope: Scope) -> Values:
        """A container also holds what `name.append(item)` and `name[key] = item` put into it."""
        if not any(value.kind in ("container", "module") for value in found):
            return found
        parts = merged(
            value
            for item in self._additions().get(ast.unparse(node), ())
            for value in self.values(item, scope if tree.scope_of(item) is scope.function else HERE)
        )
        return (
            tuple(replace(value, parts=merged([*value.parts, *parts])) for value in found) if parts else found
        )

    def _additions(self) -> dict[str, list[ast.expr]]:
        """The items that the program puts into containers, by the container's text."""
        if "additions" not in self.program.cache:
            calls = self.program.methods(*ADDERS)
            found = [(tree.receiver(call), item) for call in calls for item in tree.arguments(call)]
            stores = ((n.value, scopes.assigned(n)) for n in self.program.nodes(ast.Subscript))
            added: dict[str, list[ast.expr]] = {}
            for holder, item in (*found, *stores):
                if item:
                    added.setdefault(ast.unparse(holder), []).append(item)
            self.program.cache["additions"] = added
        return self.program.cache["additions"]

    # Attributes and items

    def instance(self, definition: ast.ClassDef, made_by: ast.AST, parts: Values = ()) -> Value:
        bases = (self.program.qualified(base) for owner in self.classes(definition) for base in owner.bases)
        is_module = any(base.endswith("Module") or base.startswith("torch.nn.") for base in bases)
        return Value("module" if is_module else "instance", "", frozenset([made_by]), parts, definition)

    def classes(self, definition: ast.ClassDef) -> list[ast.ClassDef]:
        """A class, and the user's classes that it inherits from."""
        found = [definition]
        for owner in found:  # it grows
            bases = (item for base in owner.bases for item in flow.definitions(self.program, base))
            found += [base for base in bases if isinstance(base, ast.ClassDef) and base not in found]
        return found

    def members(self, owner: Value) -> list[str]:
        """The names that the user's own classes of an object define."""
        if owner.kind not in ("module", "instance"):
            return []
        if owner.live is not MISSING:
            return [
                name for kind in type(owner.live).__mro__ if objects.is_users(kind) for name in vars(kind)
            ]
        classes = self.classes(owner.definition) if isinstance(owner.definition, ast.ClassDef) else []
        return [member.name for kind in classes for member in kind.body if isinstance(member, tree.FUNCTIONS)]

    def method(self, owner: Value, name: str) -> Value | None:
        """The user's own method or property of an object, bound to it."""
        if owner.live is not MISSING and owner.kind in ("module", "instance", "optimizer"):
            member = inspect.getattr_static(type(owner.live), name, None)
            parts = () if isinstance(member, staticmethod) else (owner,)
            function = observed(getattr(member, "fget", None) or getattr(member, "__func__", member))
            return replace(function, parts=parts) if function.kind == "function" else None
        for owner_class in (
            self.classes(owner.definition) if isinstance(owner.definition, ast.ClassDef) else ()
        ):
            for member in owner_class.body:
                if isinstance(member, tree.FUNCTIONS) and member.name == name:
                    static = "staticmethod" in map(self.program.qualified, member.decorator_list)
                    return Value("function", parts=() if static else (owner,), definition=member, scope=HERE)
        return None

    def getter(self, owner: Value, name: str) -> Value | None:
        """The user's function that reading an attribute runs."""
        method = self.method(owner, name)
        if owner.live is not MISSING:
            if peek.attribute(owner.live, name) is not MISSING:
                return None
            return method or self.method(owner, "__getattr__")
        decorators = map(self.program.qualified, method.definition.decorator_list) if method else ()
        return method if any(name.endswith("property") for name in decorators) else None

    def attribute(self, owner: Value, node: ast.Attribute) -> Values:
        name = node.attr
        if getter := self.getter(owner, name):
            return self.returned(getter, [], node)
        if method := self.method(owner, name):
            return (method,)
        if owner.kind == "library":
            own = flow.definitions(self.program, node)
            found = tuple(Value("function", definition=item, scope=HERE) for item in own)
            return found or (Value("library", f"{owner.name}.{name}"),)
        if owner.kind == "tensor" and name == "grad":
            return (Value("tensor", own=frozenset([known.GRADIENTS])),)
        if owner.kind in ("tensor", "array", "module") and (
            name in _ABOUT_A_TENSOR or name.startswith("is_")
        ):
            return (Value("method", name, parts=(owner,)),) if tree.call_of(node) else CONSTANT
        stored = self._stored(owner, node)
        live = peek.attribute(owner.live, name) if owner.kind not in ("tensor", "array") else MISSING
        is_method = (
            isinstance(live, (types.MethodType, types.BuiltinMethodType)) and live.__self__ is owner.live
        )
        is_method |= owner.kind == "optimizer" and name == "step"  # a schedule replaces it by a wrapper
        if live is not MISSING and not is_method:
            made = frozenset(place for place in known.wholes(owner.own) if isinstance(place, ast.AST))
            return self._with_additions((observed(live).within(known.fields(made, name)),), node, HERE)
        if stored and not is_method:
            place = known.fields(owner.own, name)
            return self._with_additions(tuple(value.within(place) for value in stored), node, HERE)
        if tree.call_of(node):
            return (Value("method", name, parts=(owner,)),)
        if owner.kind in ("constant", "tensor", "array"):  # also a field of what a model or an op gave
            return (owner,)
        if owner.kind == "module" and name in ("weight", "bias"):
            return (Value("tensor", own=owner.own),)
        return (Value("unknown", own=known.reach([owner])),)

    def _stored(self, owner: Value, node: ast.Attribute) -> Values:
        """What the source assigns to this attribute of one of the user's objects."""
        if owner.kind not in ("module", "instance", "function") or owner.live is not MISSING:
            return ()
        classes = self.classes(owner.definition) if isinstance(owner.definition, ast.ClassDef) else []
        targets: list[ast.AST] = [b for kind in classes for b in scopes.bound_in(kind).get(node.attr, ())]
        for target in self.program.stores(node.attr):
            inside = tree.class_of_self(target.value)
            targets += [target] if inside is None or inside in classes else []
        found = [value for target in targets for value in self._bound(target, HERE)]
        for call in self.program.methods("register_buffer", "register_parameter", "add_module"):
            if (
                tree.constant(tree.argument(call, 0)) == node.attr
                and tree.enclosing(call, ast.ClassDef) in classes
            ):
                found += self.all_of(call.args[1:2], HERE)
        return merged(found)

    def _item(self, owner: Value, node: ast.Subscript, scope: Scope) -> Values:
        if method := self.method(owner, "__getitem__"):
            return self.returned(method, [self.values(node.slice, scope)], node)
        if isinstance(node.slice, ast.Slice) and owner.kind == "container":
            return fresh("container", node, known.contents(owner))
        index = tree.constant(node.slice, MISSING)
        if type(index) is int and -len(owner.slots) <= index < len(owner.slots):
            return owner.slots[index]
        exact = peek.item(owner.live, index)
        return self.items([owner], node) if exact is MISSING else merged([observed(exact), *owner.parts])

    def items(self, owners: Iterable[Value], at: ast.AST) -> Values:
        """What iterating, unpacking or indexing gives."""
        return merged(item for owner in owners for item in self._items(owner, at))

    def _items(self, owner: Value, at: ast.AST) -> Values:
        if owner.kind in ("constant", "tensor", "array", "unknown") or owner.name.startswith("matplotlib."):
            return (owner,)
        if method := self.method(owner, "__iter__"):
            return self.items((v for v in self.returned(method, [], at) if v != owner), at) or UNKNOWN
        if method := self.method(owner, "__getitem__"):
            return self.returned(method, [CONSTANT], at)
        if owner.kind == "module":
            return tuple(part for part in known.contents(owner) if part.kind == "module") or UNKNOWN
        if owner.kind == "container" or (owner.kind == "iterator" and owner.parts):
            return known.contents(owner) or CONSTANT
        if owner.name == "os.environ":
            return CONSTANT
        if owner.name.startswith("tqdm."):
            return self.items(wrapped_by(owner), at) or CONSTANT
        if owner.name.endswith("Loader") and owner.name.startswith(("torch.", "torch_xla.")):
            return fresh("tensor", at)  # or a list or dict of them, which is unpacked and indexed alike
        return UNKNOWN


def _in_place(node: ast.AST) -> list[ast.AST]:
    """The items of a tuple, if each has a fixed place."""
    items: list[ast.AST] = [*node.elts] if isinstance(node, ast.Tuple) else []
    return [] if any(isinstance(item, ast.Starred) for item in items) else items


def wrapped_by(bar: Value) -> Values:
    """What a progress bar iterates over."""
    return bar.parts if bar.live is MISSING else (observed(bar.live.iterable),)


def _refined(live: Any, written: Values) -> Values:
    """The live object says what a value is, and the source where else it may come from."""
    value = observed(live)
    if value.kind == "constant":  # a total may start as 0 and become a tensor
        return merged([value, *(other for other in written if other.kind == "tensor")])
    made = known.own(written) if written else value.own
    parts = merged(
        part for other in written for part in other.parts if other.kind == value.kind == "container"
    )
    return (
        replace(
            value, own=(value.own - {known.EARLIER}) | made - {known.ANYWHERE} | _lost(made), parts=parts
        ),
    )


def _lost(made: known.Memory) -> known.Memory:
    """What is observed is not anywhere, but if the source does not show its origin it is not new either."""
    return frozenset([known.EARLIER] if known.ANYWHERE in made else [])
