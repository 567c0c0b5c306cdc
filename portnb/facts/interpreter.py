"""Follows calls into the user's functions and modules, and lists what each piece of code does."""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import re
import types
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from portnb.facts import library
from portnb.facts import values as known
from portnb.facts.evaluation import HERE, Evaluator, Scope, wrapped_by
from portnb.facts.evidence import Evidence
from portnb.facts.library import Behaviour
from portnb.facts.values import CONSTANT, UNKNOWN, Memory, Value, Values, fresh, merged, observed
from portnb.live import objects
from portnb.live.peek import MISSING
from portnb.source import flow, pasting, scopes, tree

EffectKind = Literal[
    "read",  # of a variable outside the code's own functions, or of memory
    "bind",  # assigns such a variable
    "make",  # runs a module, or one of the user's functions, whose allocations are then the code's own
    "store",  # assigns an attribute or an item
    "write",  # changes an object in place, or takes items from an iterator
    "draw",
    "statistics",  # a layer counts the batch in its running statistics
    "output",
    "exit",  # may leave the block that it stands in
    "unknown",
]
_HARMLESS_DECORATORS = ("staticmethod", "classmethod", "property", "abc.abstractmethod", "functools.wraps")
_EXITS = (ast.Raise, ast.Assert, ast.Return, ast.Yield, ast.Break, ast.Continue)
_HOOKS = ("register_forward_hook", "register_forward_pre_hook")
_GRADIENT_HOOKS = (
    "register_hook",
    "register_backward_hook",
    "register_full_backward_hook",
    "register_full_backward_pre_hook",
    "register_post_accumulate_grad_hook",
)
_STEP_HOOKS = ("register_step_pre_hook", "register_step_post_hook")
_HAVE_ATTRIBUTES = ("module", "instance")
_USERS_KINDS = (*_HAVE_ATTRIBUTES, "function")
# Of the special methods, these are followed where they run. Any other may run whenever its object is an operand.
_FOLLOWED = re.compile(
    r"__(new|init|post_init|del|call|(get|set|del)(item|attr)|iter|next|enter|exit|[gs]etstate|deepcopy)__"
)
_OPERATIONS = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.FormattedValue, ast.AugAssign)
_TORCH_KEEPS = ("torch.nn.utils.weight_norm", "portnb.")  # hooks that compute a weight, and portnb's own


@dataclass(frozen=True)
class Effect:
    kind: EffectKind
    node: ast.AST
    memory: Memory = frozenset()
    name: str = ""  # of a variable or an attribute
    layer: Any = None  # the live module that keeps statistics


@dataclass(frozen=True)
class _Call:
    node: ast.AST
    given: list[Values]  # by position
    named: dict[str, Values]

    @property
    def everything(self) -> Values:
        return merged(value for values in (*self.given, *self.named.values()) for value in values)


class Interpreter(Evaluator):
    def __init__(self, evidence: Evidence):
        super().__init__(evidence)
        self._scopes: dict[Any, Scope] = {}
        self._entered: list[Scope] = []  # the calls that are being followed
        self._effects: list[Effect] | None = None  # None while only a value is wanted
        self._listed: set[Any] = set()

    def effects(self, nodes: Iterable[ast.AST], calling: Iterable[Any] = ()) -> list[Effect]:
        """Of these nodes, without the nodes inside them, and of a call of each of some live objects."""
        self._effects, self._listed = [], set()
        try:
            for node in nodes:
                self._run(node, HERE)
            for live, node in calling:
                self._call(observed(live), _Call(node, [fresh("tensor", node)], {}))
            return self._effects
        finally:
            self._effects = None

    def values(self, node: ast.AST, scope: Scope = HERE) -> Values:
        listing, self._effects = self._effects, None
        try:
            return super().values(node, scope)
        finally:
            self._effects = listing

    def _add(self, kind: EffectKind, node: ast.AST, memory: Memory = frozenset(), **more: Any) -> None:
        if self._effects is not None:
            self._effects.append(Effect(kind, node, memory, **more))

    # One node

    def _run(self, node: ast.AST, scope: Scope) -> None:
        if isinstance(node, ast.Call):
            self.result(node, scope)
        elif isinstance(node, ast.Name):
            self._variable(node, scope)
        elif isinstance(node, (ast.Attribute, ast.Subscript)):
            self._part(node, scope)
        elif isinstance(node, (ast.For, ast.comprehension, ast.Starred, ast.YieldFrom)):
            source = node.iter if isinstance(node, (ast.For, ast.comprehension)) else node.value
            self._iterate(self.values(source, scope), source)
        elif isinstance(node, ast.Assign) and isinstance(node.targets[0], (ast.Tuple, ast.List)):
            self._iterate((v for v in self.values(node.value, scope) if v.kind != "unknown"), node.value)
        elif isinstance(node, ast.AugAssign):
            self._special_methods(self.all_of([node.target, node.value], scope), node)
            if changed := [v for v in self.values(node.target, scope) if v.kind != "constant"]:
                self._add("write", node, known.own(changed))
        elif isinstance(node, _OPERATIONS):
            self._special_methods(self.all_of(tree.operands(node), scope), node)
        elif isinstance(node, ast.withitem):
            for manager in self.values(node.context_expr, scope):
                if manager.kind not in ("constant", "object"):
                    self._add("unknown", node.context_expr)
        elif isinstance(node, _EXITS if scope is HERE else (ast.Raise, ast.Assert)):
            self._add("exit", node)
        elif isinstance(node, (ast.Import, ast.ImportFrom, *tree.FUNCTIONS, ast.ClassDef)) and scope is HERE:
            for name in map(scopes.bound_name, node.names) if hasattr(node, "names") else [node.name]:
                self._add("bind", node, name=name)
        elif isinstance(node, (ast.Await, ast.AsyncFor, ast.AsyncWith)) or (
            isinstance(node, ast.Expr) and node.lineno in tree.cell_of(node).escaped
        ):
            self._add("unknown", node)
        if isinstance(around := tree.parent(node), ast.BoolOp) or getattr(around, "test", None) is node:
            self._special_methods(self.values(node, scope), node)

    def _special_methods(self, operands: Values, at: ast.AST) -> None:
        """Operators, tests and libraries may run the `__add__`, `__len__` and so on of the user's objects."""
        for operand in operands if self._effects is not None else ():
            for name in self.members(operand):
                is_special = name.startswith("__") and name.endswith("__") and not _FOLLOWED.fullmatch(name)
                if is_special and (method := self.method(operand, name)):
                    self._call(method, _Call(at, [operands] * 2, {}))

    def _variable(self, node: ast.Name, scope: Scope) -> None:
        local = scopes.local_bindings(node.id, node)
        if local and (
            tree.contains(scope.function, local[0]) if scope.function else _is_loop_variable(local[0])
        ):
            return
        if isinstance(node.ctx, ast.Load) or isinstance(tree.parent(node), ast.AugAssign):
            whole = not isinstance(tree.parent(node), ast.Attribute)
            self._add(
                "read", node, known.reach(self.values(node, scope)) if whole else frozenset(), name=node.id
            )
        if not isinstance(node.ctx, ast.Load):
            self._add("bind", node, name=node.id)

    def _part(self, node: ast.Attribute | ast.Subscript, scope: Scope) -> None:
        owners = self.values(node.value, scope)
        name = f".{node.attr}" if isinstance(node, ast.Attribute) else ""
        if isinstance(node.ctx, ast.Load) or isinstance(tree.parent(node), ast.AugAssign):
            for owner in owners:
                if not name and (factory := _default_factory(owner)):
                    self._call(factory, _Call(node, [], {}))
                if getter := self.getter(owner, name[1:]) if name else self.method(owner, "__getitem__"):
                    self._call(getter, _Call(node, [] if name else [CONSTANT], {}))
                elif owner.kind == "unknown" and any(
                    map(_is_decorated, flow.methods_named(self.program, name[1:]))
                ):
                    self._add("unknown", node)  # it may be a property
            if name:
                inner = isinstance(tree.parent(node), ast.Attribute)
                held = frozenset() if inner else known.reach(self.values(node, scope))
                shared = _of_a_class(name) if any(o.kind in _USERS_KINDS for o in owners) else frozenset()
                self._add("read", node, held | _attribute_of(owners, name) | shared, name=name)
        if not isinstance(node.ctx, ast.Load):
            hook = "__setattr__" if name else "__setitem__"
            is_custom = any(self.method(owner, hook) or self.getter(owner, name[1:]) for owner in owners)
            if is_custom or any(owner.kind in ("object", "library") for owner in owners):
                self._add("unknown" if is_custom else "write", node, known.own(owners))
            else:
                whole = known.own(owner for owner in owners if not (name and owner.kind in _HAVE_ATTRIBUTES))
                memory = (
                    frozenset([known.GRADIENTS]) if name == ".grad" else whole | _attribute_of(owners, name)
                )
                shared = _of_a_class(name) if any(o.kind == "function" for o in owners) else frozenset()
                self._add("store", node, memory | shared, name=name)

    def _iterate(self, values: Iterable[Value], at: ast.AST) -> None:
        for value in values:
            if value.kind == "iterator":
                self._add("write", at, value.own)
                self._resume(value, at)
            elif method := self.method(value, "__iter__") or self.method(value, "__getitem__"):
                self._iterate(self._call(method, _Call(at, [CONSTANT], {})), at)
            elif value.kind == "unknown":
                self._add("unknown", at)
            elif value.name.startswith("tqdm."):
                self._iterate(wrapped_by(value), at)
            elif value.kind == "object":
                is_data = value.name.startswith(("torch.utils.data.", "torchvision.datasets.", "pandas."))
                self._add("draw" if is_data else "unknown", at)

    def _resume(self, iterator: Value, at: ast.AST) -> None:
        """Taking an item from one of the user's generators runs its body."""
        if self._effects is None:
            return
        if iterator.definition:
            self._body(iterator.definition, iterator.scope, at)
        elif frame := getattr(iterator.live, "gi_frame", None):
            variables: dict[str, Values] = {
                name: (observed(value),) for name, value in frame.f_locals.items()
            }
            for function in self.program.nodes(ast.FunctionDef):
                if function.name == frame.f_code.co_name:
                    scope = self._scopes.setdefault((function, frame), Scope(function, variables))
                    self._body(function, scope, at)

    # Calls

    def result(self, call: ast.Call, scope: Scope) -> Values:
        given = [self.values(argument, scope) for argument in call.args]
        named = {word.arg or "**": self.values(word.value, scope) for word in call.keywords}
        if tree.method_name(call) and self.program.called(tree.receiver(call)) == "super":
            callees = self._inherited(call, scope)
        elif self.program.called(call) == "super":
            return CONSTANT
        else:
            callees = self.values(call.func, scope)
        # An alternative that has no such method is not the one that the call gets.
        possible = [c for c in callees if c.kind != "method" or not _lacks(c.parts[0], c.name)] or callees
        return merged(value for callee in possible for value in self._call(callee, _Call(call, given, named)))

    def returned(self, function: Value, given: list[Values], at: ast.AST) -> Values:
        return self._call(function, _Call(at, given, {}))

    def _inherited(self, call: ast.Call, scope: Scope) -> Values:
        function, owner, name = (
            tree.function_of(call),
            tree.enclosing(call, ast.ClassDef),
            tree.method_name(call),
        )
        if not (function and owner and function.args.args):
            return UNKNOWN
        selves = self._bound(function.args.args[0], scope)
        for base in self.classes(owner)[1:]:
            if method := self.method(Value("instance", definition=base), name):
                return (replace(method, parts=selves),)
        bases = [self.program.qualified(base) for kind in self.classes(owner) for base in kind.bases]
        if name in ("__init__", "forward") and all(library.MODEL_LIBRARIES.match(b) for b in bases if b):
            return tuple(Value("module", next(filter(None, bases), ""), value.own) for value in selves)
        return UNKNOWN

    def _call(self, callee: Value, call: _Call) -> Values:
        live = callee.live
        if isinstance(live, types.MethodType):
            owner = observed(live.__self__)
            bound = self.method(owner, live.__name__) or Value("method", live.__name__, parts=(owner,))
            return self._call(bound, call)
        if isinstance(live, functools.partial):
            given = [*((observed(item),) for item in live.args), *call.given]
            named = {name: (observed(item),) for name, item in live.keywords.items()}
            return self._call(observed(live.func), _Call(call.node, given, named | call.named))
        if callee.kind == "function":
            return self._function(callee, call)
        if callee.kind == "module":
            return self._module(callee, call)
        if callee.kind == "library":
            return self._library(library.function(callee.name), callee.name, call)
        if method := self.method(callee, "__call__"):
            return self._call(method, call)
        owner, name = (callee.parts[0], callee.name) if callee.kind == "method" else (callee, "__call__")
        if owner.kind == "module" and name == "forward":
            return self._module(owner, call)
        if name == "apply" and owner.kind == "function":  # an `autograd.Function`
            return self._autograd_function(owner, call)
        behaviour = library.method(owner.kind, owner.name, name)
        return self._library(behaviour, owner.name, replace(call, given=[(owner,), *call.given]))

    def _autograd_function(self, kind: Value, call: _Call) -> Values:
        definition = kind.definition or self.evidence.definition(getattr(kind.live, "forward", None))
        if isinstance(definition, ast.ClassDef):
            definition = getattr(
                self.method(Value("instance", definition=definition), "forward"), "definition", None
            )
        context = fresh("object", call.node, name="torch.autograd.function.FunctionCtx")
        return self._function(Value("function", parts=context, definition=definition, scope=HERE), call)

    def _function(self, callee: Value, call: _Call) -> Values:
        live, definition, closure = callee.live, callee.definition, {}
        if isinstance(live, type):
            definition = self.evidence.definition(live)
        elif live is not MISSING:
            definition = self.evidence.definition(live := inspect.unwrap(live))
            for name, cell in zip(live.__code__.co_freevars, live.__closure__ or (), strict=True):
                with suppress(ValueError):  # it is still empty
                    closure[name] = (observed(cell.cell_contents),)
        if isinstance(definition, ast.ClassDef):
            made = self.instance(definition, call.node, call.everything)
            for name in ("__new__", "__init__", "__post_init__"):
                if start := self.method(made, name):
                    self._function(start, call)
            return (made,)
        if definition is None or not all(map(self._is_harmless, getattr(definition, "decorator_list", ()))):
            self._add("unknown", call.node)
            return UNKNOWN
        if stock := pasting.stands_for(definition):
            return self._call(Value("library", stock), call)
        variables = closure | self._parameters(definition, callee, call)
        key = definition, callee.scope, tuple(variables.items())
        scope = self._scopes.setdefault(key, Scope(definition, variables, callee.scope))
        if sum(other.function is definition for other in self._entered) > 3 and scope not in self._entered:
            self._add("unknown", call.node)  # a recursion that does not settle
            return UNKNOWN
        self._entered.append(scope)
        try:
            return self._body(definition, scope, call.node)
        finally:
            self._entered.pop()

    def _body(self, function: Any, scope: Scope, at: ast.AST) -> Values:
        body = [function.body] if isinstance(function, ast.Lambda) else function.body
        nodes = [node for statement in body for node in in_order(statement)]
        if self._effects is not None and scope not in self._listed:
            self._listed.add(scope)
            self._add("make", function)
            for node in nodes:
                self._run(node, scope)
        if yields := [node for node in nodes if isinstance(node, (ast.Yield, ast.YieldFrom))]:
            plain = all(isinstance(node, ast.Yield) for node in yields)
            items = self.all_of((y.value for y in yields), scope) if plain else UNKNOWN
            return (replace(fresh("iterator", at, items)[0], definition=function, scope=scope),)
        results = body if isinstance(function, ast.Lambda) else flow.returned(function)
        return self.all_of(results, scope) if results else CONSTANT

    def _is_harmless(self, decorator: ast.expr) -> bool:
        name = self.program.called(decorator) or self.program.qualified(decorator)
        return name in _HARMLESS_DECORATORS or name.startswith("torch.")

    def _parameters(self, function: Any, callee: Value, call: _Call) -> dict[str, Values]:
        signature: ast.arguments = function.args
        positional = [parameter.arg for parameter in (*signature.posonlyargs, *signature.args)]
        defaults = dict(zip(positional[::-1], signature.defaults[::-1], strict=False))
        defaults |= {p.arg: d for p, d in zip(signature.kwonlyargs, signature.kw_defaults, strict=True) if d}
        lasting = frozenset([known.EARLIER])  # a default is made once, for all calls
        bound = {name: tuple(v.within(lasting) for v in self.values(d)) for name, d in defaults.items()}
        for name, default in defaults.items():
            self._add("read", default, known.own(bound[name]))
        given = [callee.parts] * bool(callee.parts) + call.given
        bound |= dict(zip(positional, given, strict=False)) | call.named
        if isinstance(call.node, ast.Call) and (tree.unpacks_arguments(call.node) or "**" in call.named):
            plain = len(list(itertools.takewhile(lambda a: not isinstance(a, ast.Starred), call.node.args)))
            rest_given = (value for values in call.given[plain:] for value in values)
            spread = merged([*rest_given, *self.items(call.named.get("**", ()), call.node)])
            for name in [*positional[bool(callee.parts) + plain :], *(p.arg for p in signature.kwonlyargs)]:
                bound[name] = merged([*bound.get(name, ()), *spread])
        for rest in filter(None, [signature.vararg, signature.kwarg]):
            bound[rest.arg] = fresh("container", rest, call.everything)
        return bound

    def _module(self, module: Value, call: _Call) -> Values:
        self._add("make", call.node, name="module")
        for hook in (*self._hooks(module), *self._replacements((module,), "forward")):
            self._call(hook, _Call(call.node, [(module,), call.everything, fresh("tensor", call.node)], {}))
        if forward := self.method(module, "__call__") or self.method(module, "forward"):
            return self._call(forward, call)
        live, name = module.live, module.name
        if live is not MISSING:
            base = next(kind for kind in type(live).__mro__ if not objects.is_users(kind))
            name = f"{base.__module__}.{base.__qualname__}"
        if not library.MODEL_LIBRARIES.match(name) or "SpectralNorm" in name:
            self._add("unknown", call.node)
        self._add("read", call.node, known.reach([module]))
        if live is MISSING or getattr(live, "track_running_stats", False):
            self._add("statistics", call.node, module.own, layer=None if live is MISSING else live)
        if library.DRAWING_LAYERS.fullmatch(name) or not name.startswith("torch.nn."):
            self._add("draw", call.node)
        found, inner = call.given[0] if call.given else (), known.contents(module)
        if name.endswith(".Sequential"):
            for layer in map(observed, live) if live is not MISSING else self._layers(inner, call.node):
                found = self._call(layer, _Call(call.node, [found], {}))
            return found
        for layer in self._leaves(module):
            self._module(layer, _Call(call.node, [fresh("tensor", call.node)], {}))
        in_place = getattr(live, "inplace", False) or any(part.name == "inplace" for part in inner)
        if in_place:
            self._add("write", call.node, known.own(found))
        shared = known.own(found) if in_place or library.PASSING_LAYERS.fullmatch(name) else frozenset()
        return (fresh("tensor", call.node)[0].within(shared),)

    def _layers(self, parts: Values, at: ast.AST) -> Iterator[Value]:
        for part in parts:
            yield from self._layers(self.items([part], at), at) if part.kind == "container" else [part]

    def _leaves(self, module: Value) -> Iterator[Value]:
        """The modules that a library's module may call."""
        for part in known.contents(module) if self._effects is not None else ():
            if part.kind == "module":
                yield from self._leaves(part) if part.name.endswith(("List", "Dict")) else [part]

    def _hooks(self, module: Value) -> Values:
        if self._effects is None:
            return ()
        if module.live is MISSING:
            own = (call for call in self.program.methods(*_HOOKS) if not pasting.is_pasted(call))
            return self.all_of((tree.argument(call, 0, "hook") for call in own), HERE)
        live = [*module.live._forward_pre_hooks.values(), *module.live._forward_hooks.values()]
        hooks = map(observed, (hook for hook in live if not pasting.is_pasted_function(hook)))
        return tuple(hook for hook in hooks if not hook.name.startswith(_TORCH_KEEPS))

    def _replacements(self, owners: Values, name: str) -> Values:
        """The user's functions that have taken the place of a method, as after `optimizer.step = step`."""
        if self._effects is None:
            return ()
        found: list[Value] = []
        for owner in owners:
            if owner.live is MISSING:
                found += self.all_of(map(scopes.assigned, self.program.stores(name)), HERE)
            elif (own := getattr(owner.live, "__dict__", {}).get(name)) is not None:
                found.append(observed(getattr(own, "__func__", own)))
        return tuple(value for value in found if value.kind == "function")

    def _training_hooks(self, call: ast.AST, owners: Values) -> Values:
        """The user's functions that a backward pass, or a step of an optimizer or a schedule, may run."""
        name = tree.last_name(call) if self._effects is not None else ""
        if name in ("backward", "grad"):
            given = [hook for c in self.program.methods(*_GRADIENT_HOOKS) for hook in tree.arguments(c)[:1]]
            own = [f for f in flow.methods_named(self.program, "backward") if f.decorator_list]
            return (*self.all_of(given, HERE), *(Value("function", definition=f, scope=HERE) for f in own))
        if name not in ("step", "optimizer_step"):
            return ()
        given = [hook for c in self.program.methods(*_STEP_HOOKS) for hook in tree.arguments(c)[:1]]
        held = [part for owner in owners if owner.kind == "object" for part in known.contents(owner)]
        held += [item for part in held if part.kind == "container" for item in known.contents(part)]
        held += self._replacements(owners, "step")
        return (*self.all_of(given, HERE), *(part for part in held if part.kind == "function"))

    def _library(self, behaviour: Behaviour, name: str, call: _Call) -> Values:
        node, everything = call.node, call.everything
        first = call.given[0] if call.given else everything
        in_place = isinstance(node, ast.Call) and tree.may_be_on(node, "inplace")
        if behaviour.gives == "module":
            flags = (Value("constant", "inplace"),) * (in_place or _ends_in_true(node, name))
            self._add("draw", node)
            return fresh("module", node, (*(v for values in call.given for v in values), *flags), name)
        if behaviour.result == "copy":
            return tuple(_copied(value, node) for value in first)
        self._library_effect("write" if in_place else behaviour.does, first, call)
        self._special_methods(everything, node)
        for hook in self._training_hooks(node, first):
            self._call(hook, _Call(node, [(Value("tensor", own=frozenset([known.GRADIENTS])),)] * 3, {}))
        if "out" in call.named:
            self._add("write", node, known.reach(call.named["out"]))
        if behaviour.gives == "tensor" and (own := known.reach(call.named.get("generator", ()))):
            self._add("write", node, own)  # only the global generators' states can be put back
        results = self._callbacks(call) if behaviour.gives not in ("constant", "optimizer") else ()
        streams = [value for value in everything if value.kind == "iterator"]
        streams += [value for value in first if value.kind == "unknown" and name == "next"]
        if behaviour.gives != "iterator" and behaviour.does != "output" and not name.startswith("tqdm."):
            self._iterate(streams, node)
        if (
            behaviour.does == "unknown"
        ):  # what a library makes of paths and settings holds none of our tensors
            is_apart = all(value.kind in ("constant", "object", "library", "unknown") for value in everything)
            is_apart &= "." in name or bool(tree.method_name(node))  # `globals()` could give anything
            return (
                (Value("unknown", own=known.reach(everything) | {node, known.EARLIER}),)
                if is_apart
                else UNKNOWN
            )
        if behaviour.result == "item":
            return merged([*self.items(first, node), *(everything if len(call.given) > 1 else ())])
        if behaviour.result == "view" or in_place or "out" in call.named:
            if behaviour.gives == "unknown":
                return first
            return (
                fresh(behaviour.gives, node, name=name)[0].within(known.own(call.named.get("out", first))),
            )
        if behaviour.gives in ("container", "iterator"):
            self._iterate((v for v in everything if v.kind not in ("iterator", "module")), node)
            parts = self._elements(name, call, results)
            sources: Iterable[Value] = streams if behaviour.gives == "iterator" else ()
            if tree.method_name(node) in ("keys", "values", "items"):  # a view follows its dict
                sources = [value for value in first if value.kind == "container"]
            return (fresh(behaviour.gives, node, parts)[0].within(known.own(sources)),)
        return fresh(
            behaviour.gives, node, everything if behaviour.gives in ("object", "optimizer") else (), name
        )

    def _library_effect(self, does: library.Does, first: Values, call: _Call) -> None:
        if does in ("write", "write all"):
            self._add(
                "write", call.node, known.own(first) if does == "write" else known.reach(call.everything)
            )
            if any(value.kind == "optimizer" for value in call.everything):
                self._add("read", call.node, frozenset([known.GRADIENTS]))
        elif does == "clear" and len(call.given) == 1 and not call.named:
            self._add("store", call.node, frozenset([known.GRADIENTS]), name=".grad")
        elif does in ("gradients", "clear", "seed"):
            self._add(
                "write",
                call.node,
                frozenset([known.RANDOM_STATE if does == "seed" else known.GRADIENTS]),
            )
        elif does == "unknown" or (does == "switch" and isinstance(tree.parent(call.node), ast.Expr)):
            self._add("unknown", call.node, known.reach(call.everything) | {known.EARLIER})
        elif does not in ("nothing", "switch"):
            self._add(does, call.node)

    def _callbacks(self, call: _Call) -> Values:
        """A library may call the functions and modules that it is given."""
        is_method = bool(tree.method_name(call.node)) and not self.program.called(call.node)
        given = merged(v for values in (*call.given[is_method:], *call.named.values()) for v in values)
        rest = self.items((v for v in given if v.kind not in ("function", "module", "library")), call.node)
        inner = _Call(call.node, [rest or fresh("tensor", call.node)] * 4, {})
        return merged(
            v for callee in given if callee.kind in ("function", "module") for v in self._call(callee, inner)
        )

    def _elements(self, name: str, call: _Call, results: Values) -> Values:
        """The items of a container or an iterator that a library makes from its arguments."""
        found: list[Value] = [*CONSTANT, *results]
        if name.lower().endswith("dict"):
            found += [value for values in call.named.values() for value in values]
        for value in call.everything:
            if value.kind in ("module", "optimizer"):
                found += [Value("tensor", own=known.reach([value]))]
                found += (
                    [value]
                    if tree.method_name(call.node).endswith(("modules", "children", "values", "items"))
                    else []
                )
            elif value.kind not in ("function", "library"):
                found += self.items([value], call.node)
        if not (name in ("zip", "enumerate") or tree.method_name(call.node).startswith(("items", "named_"))):
            return merged(found)
        slots: tuple[Values, ...] = ()
        if name in ("zip", "enumerate") and not any(
            isinstance(a, ast.Starred) for a in getattr(call.node, "args", ())
        ):
            each = [self._elements("", _Call(call.node, [given], {}), ()) for given in call.given]
            slots = tuple(each if name == "zip" else [CONSTANT, *each[:1]])
        return (replace(fresh("container", call.node, merged(found))[0], slots=slots),)


def in_order(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes that running a node runs, each after its parts and a value before its target."""
    parts = [] if isinstance(node, tree.SCOPES) else list(ast.iter_child_nodes(node))
    if isinstance(node, (ast.Assign, ast.AnnAssign, ast.NamedExpr)):
        parts.sort(key=lambda part: part is not node.value)
    for part in parts:
        if tree.parent(part) is node and part is not getattr(node, "annotation", None):
            yield from in_order(part)
    yield node


def _attribute_of(owners: Values, name: str) -> Memory:
    places = known.own(owner for owner in owners if owner.kind in _HAVE_ATTRIBUTES)
    return known.fields(places, name[1:]) if name else frozenset()


def _default_factory(container: Value) -> Value | None:
    is_default = isinstance(container.live, defaultdict) and container.live.default_factory
    return observed(container.live.default_factory) if is_default else None


def _of_a_class(name: str) -> Memory:
    """One place for an attribute of all classes and functions, which any instance may be reading."""
    return frozenset([f"class{name}"])


def _copied(value: Value, at: ast.AST) -> Value:
    """The copy of an object with methods keeps the original's parts, since these say what its methods do."""
    if value.kind == "container":
        return fresh("container", at, merged(_copied(part, at) for part in value.parts) or UNKNOWN)[0]
    if value.kind in ("tensor", "array", "constant"):
        return fresh(value.kind, at)[0]
    return replace(value, own=frozenset([at]))


def _lacks(owner: Value, method: str) -> bool:
    if owner.kind == "constant":
        return not any(hasattr(kind, method) for kind in (str, float, int))
    return owner.kind in ("container", "tensor") and library.method(owner.kind, "", method) == library.UNKNOWN


def _ends_in_true(node: ast.AST, layer: str) -> bool:
    """`nn.ReLU(True)`, `nn.Dropout(0.1, True)`."""
    takes_flag = layer.endswith(("LU", "LU6", "Hardswish", "Mish")) or "Dropout" in layer
    return (
        takes_flag and isinstance(node, ast.Call) and bool(node.args) and tree.constant(node.args[-1]) is True
    )


def _is_loop_variable(binding: ast.AST) -> bool:
    return tree.enclosing(binding, ast.comprehension) is not None


def _is_decorated(function: tree.Function) -> bool:
    return any(tree.text(decorator).endswith("property") for decorator in function.decorator_list)
