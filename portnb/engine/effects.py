"""What running a piece of the user's code does besides giving a value, judged from its source.

What cannot be told counts as an effect outside the kernel, so doubt leads to a stop and never to a repeat.
"""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from enum import Flag, auto
from typing import Any

from portnb.engine.snapshot import is_left_out
from portnb.facts.evidence import MISSING, Evidence
from portnb.live import objects
from portnb.source import flow, scopes, tree


class Effect(Flag):
    NONE = 0
    RANDOM = auto()  # draws random numbers
    MODULE = auto()  # calls a module, which may draw random numbers and update its running statistics
    STATE = auto()  # changes objects that a checkpoint holds
    PRINT = auto()
    OUTSIDE = auto()  # files, figures, streams, other libraries: what cannot be taken back


REPEATABLE = Effect.RANDOM | Effect.MODULE

# Dotted names. The first pattern that matches decides.
_FUNCTIONS = [
    (Effect.NONE, r"set\.(union|intersection|difference)|str\..*|dict\.fromkeys"),
    (Effect.PRINT, r"print|pprint\..*|tqdm\..*write|warnings\.warn|torch_xla\..*\.master_print"),
    (Effect.OUTSIDE, r".*\.(save\w*|tofile|spawn|launch|hub\..*|onnx\..*|distributed\.(?!spmd|parallel_).*)"),
    (Effect.OUTSIDE, r"open|input|exec|eval|next|display|torchvision\.(datasets|io)\..*"),
    (
        Effect.STATE,
        r"setattr|delattr|.*\.(\w*seed\w*|shuffle|backward|optimizer_step|\w*[a-z]_)|torch\.nn\.init\..*",
    ),
    (Effect.RANDOM, r"torch\.nn\.[A-Z]\w*"),  # a new layer draws its weights
    (
        Effect.RANDOM,
        r"random\..*|numpy\.random\..*|torch\..*(rand\w*|normal|bernoulli|multinomial|dropout\w*)",
    ),
    (
        Effect.NONE,
        r"\w+|(torch|torch_xla|torchvision|numpy|scipy|sklearn|einops|pandas|tqdm|math|copy|time|re)\..*",
    ),
    (
        Effect.NONE,
        r"torch_geometric\.(nn|utils)\..*|torch_scatter\..*|(torchaudio|torchmetrics)\.functional\..*",
    ),
    (
        Effect.NONE,
        r"(collections|itertools|functools|operator|typing|dataclasses|contextlib|string|gc|types)\..*",
    ),
    (
        Effect.NONE,
        r"os\.path\..*|pathlib\.Path|json\.(dumps|loads)|datetime\..*|statistics\..*|timeit\.default_timer",
    ),
]
_METHODS = [
    (Effect.NONE, r"save_for_(backward|forward)|mark_(dirty|non_differentiable)"),
    (Effect.PRINT, r"set_description|set_postfix(_str)?"),
    (
        Effect.OUTSIDE,
        r"save\w*|write\w*|tofile|dump|to_(csv|json|pickle|sql|parquet|excel)|plot|hist|put|replace_file",
    ),
    (
        Effect.STATE,
        r"append\w*|extend|insert|pop\w*|remove|clear|update|setdefault|reverse|discard|sort_values_",
    ),
    (Effect.STATE, r"backward|zero_grad|step|load_state_dict|register_\w+|add_module|manual_seed|\w*[a-z]_"),
    (Effect.RANDOM, r"r?sample|multinomial|bernoulli|normal|uniform|integers|random|choice|permutation"),
    (
        Effect.NONE,
        r"log_prob|entropy|scale|get_last_lr|keys|values|items|get|copy|index|count|eval|train|apply",
    ),
]
_VALUE_TYPES = ("torch.Tensor", "torch.nn.Module", "numpy.ndarray", "builtins.str", "builtins.frozenset")


class Effects:
    """`follows` says whether to look into one of the user's functions when it is called."""

    def __init__(self, evidence: Evidence, follows: Callable[[tree.Function], bool] = lambda function: True):
        self.evidence, self.program, self.follows = evidence, evidence.program, follows
        self._of_function: dict[ast.AST, Effect] = {}

    def of(self, nodes: Iterable[ast.AST], discarded: bool = False) -> Effect:
        """`discarded` says that the nodes' frame is thrown away, so changes to its own objects do not count."""
        total = Effect.NONE
        for node in nodes:
            total |= self.of_node(node, discarded)
        return total

    def culprit(self, nodes: Iterable[ast.AST], allowed: Effect, discarded: bool = False) -> ast.AST | None:
        """The first node that does more than is allowed."""
        return next((node for node in nodes if self.of_node(node, discarded) & ~allowed), None)

    def of_node(self, node: ast.AST, discarded: bool = False) -> Effect:
        """The effect of one node, without the nodes inside it."""
        effect = self._of_node(node, discarded)
        target = self._changed_by(node, effect)
        while target is not None:
            if is_left_out(self.evidence.value(target)):
                return effect | Effect.OUTSIDE
            target = target.value if isinstance(target, (ast.Attribute, ast.Subscript)) else None
        return effect

    def _changed_by(self, node: ast.AST, effect: Effect) -> ast.expr | None:
        """The object that a node changes in a way that would give something else a second time."""
        if isinstance(node, ast.AugAssign):
            return node.target
        if isinstance(node, ast.Call) and (effect == Effect.STATE or tree.keyword(node, "inplace")):
            return tree.argument(node, 0) if self.program.called(node) else getattr(node.func, "value", None)
        if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
            root, parts = tree.root_name(node), tree.header(tree.statement_of(node))
            if root and any(part is not root and tree.same(part, root) for part in parts):
                return node.value
        return None

    def _of_node(self, node: ast.AST, discarded: bool) -> Effect:
        if isinstance(node, ast.Call):
            if self._is_given_a_stream(node):
                return self._of_call(node) | Effect.OUTSIDE
            effect = self._of_call(node)
            private = discarded and effect == Effect.STATE and self._is_private(node.func, node)
            return Effect.NONE if private and tree.method_name(node) not in ("backward", "step") else effect
        if isinstance(node, ast.AugAssign):
            return Effect.NONE if discarded and self._is_private(node.target, node) else Effect.STATE
        if isinstance(node, ast.NamedExpr) and not discarded:
            return Effect.STATE if node.target.id in tree.names_read(node.value) else Effect.NONE
        if isinstance(node, (ast.Attribute, ast.Subscript, ast.Name)) and not isinstance(node.ctx, ast.Load):
            return Effect.STATE if self._builds_on_itself(node, discarded) else Effect.NONE
        if isinstance(node, (ast.For, ast.comprehension)):
            return Effect.OUTSIDE if any(self.streams(node.iter)) else Effect.NONE
        if isinstance(node, ast.Expr) and node.lineno in tree.cell_of(node).escaped:
            return Effect.OUTSIDE
        return Effect.OUTSIDE if isinstance(node, (ast.Await, ast.AsyncFor, ast.AsyncWith)) else Effect.NONE

    def streams(self, node: ast.AST) -> Iterator[ast.expr]:
        """The variables in an expression that hold an iterator, whose items can be read only once."""
        for part in ast.walk(node):
            if isinstance(part, (ast.Name, ast.Attribute)) and not isinstance(
                tree.parent(part), ast.Attribute
            ):
                value = self.evidence.value(part)
                printed_to = isinstance(word := tree.parent(part), ast.keyword) and word.arg == "file"
                if value is MISSING and isinstance(part, ast.Attribute):  # of a method that has ended
                    is_stream = self._is_made_by(part, r"iter|open|zip|map|enumerate|itertools\..*")
                else:
                    is_stream = hasattr(type(value), "__next__")
                if is_stream and not printed_to:
                    yield part

    def _is_made_by(self, node: ast.expr, pattern: str) -> bool:
        """Whether the source shows that a value comes from a call of one of these functions."""
        bindings = self.program.bindings(node.id, node) if isinstance(node, ast.Name) else []
        entered = [item.context_expr for b in bindings if isinstance(item := tree.parent(b), ast.withitem)]
        origins = [*flow.origins(self.program, node), *entered]
        return any(re.fullmatch(pattern, self.program.called(origin)) for origin in origins)

    def _is_given_a_stream(self, call: ast.Call) -> bool:
        """Whether a call is handed an iterator to read, or a file to print to."""
        if (file := tree.keyword(call, "file")) and self.program.called(call) == "print":
            return self.program.qualified(file.value) != "sys.stdout"
        given = [*call.args, *(word.value for word in call.keywords)]
        return any(any(self.streams(node)) for node in given if isinstance(node, (ast.Name, ast.Attribute)))

    def _is_private(self, node: ast.AST, at: ast.AST) -> bool:
        root = tree.root_name(node)
        bindings = root and scopes.local_bindings(root.id, at)
        if not bindings or any(isinstance(binding, ast.arg) for binding in bindings):
            function = tree.function_of(at)
            return bool(root and function and function.name == "__init__" and root.id == "self")
        values = (scopes.assigned(binding) for binding in bindings)
        return not any(
            isinstance(value, (ast.Attribute, ast.Name)) and tree.root_name(value) for value in values
        )

    def _builds_on_itself(self, target: ast.expr, discarded: bool) -> bool:
        """Whether an assignment would give something else a second time, as `self.state = f(self.state)` does."""
        function = tree.function_of(target)
        if isinstance(target, ast.Name) and (function is None or scopes.local_bindings(target.id, target)):
            return False
        if discarded and self._is_private(target, target):
            return False
        statement = tree.statement_of(target)
        reads = (n for n in tree.walk(function or statement) if isinstance(getattr(n, "ctx", None), ast.Load))
        earlier = (n for n in reads if tree.span(n)[0] < tree.span(statement)[1] and tree.same(n, target))
        return any(not isinstance(tree.parent(node), ast.Compare) for node in earlier)  # `if self.x is None`

    def _of_call(self, call: ast.Call) -> Effect:
        if functions := flow.callees(self.program, call):
            effect = self._of_functions(functions)
            return effect | Effect.MODULE if functions[0].name in ("forward", "__call__") else effect
        if flow.definitions(self.program, call.func):
            return Effect.NONE  # a class of the user's with no `__init__`
        value = self.evidence.value(call.func)
        if name := self.program.called(call):
            fresh = name == "next" and bool(call.args) and not any(self.streams(call.args[0]))
            return (
                Effect.RANDOM if fresh and isinstance(call.args[0], ast.Call) else _look_up(_FUNCTIONS, name)
            )
        if objects.is_module(value):
            return self._of_module(value)
        if method := tree.method_name(call):
            return self._of_method(call, method, value)
        if value is MISSING:
            return self._of_any_module()  # `model(x)` or `criterion(y, t)`, in a function that is not running
        if (
            isinstance(getattr(value, "__code__", None), type(_look_up.__code__))
            and value.__name__ == "<lambda>"
        ):
            lambdas = [v for v in flow.origins(self.program, call.func) if isinstance(v, ast.Lambda)]
            return self._of_functions(lambdas) if lambdas else Effect.OUTSIDE
        return _look_up(_FUNCTIONS, f"{getattr(value, '__module__', None) or type(value).__module__}.call")

    def _of_method(self, call: ast.Call, method: str, bound: Any) -> Effect:
        owner = self.evidence.value(tree.receiver(call))
        package = type(owner).__module__.partition(".")[0]
        if package == "tqdm" or (owner is MISSING and self._is_made_by(tree.receiver(call), r"tqdm\..*")):
            return Effect.PRINT
        known = package in ("builtins", "collections", "torch", "torch_xla", "numpy", "pandas", "random")
        if owner is not MISSING and (
            not (known or objects.is_module(owner)) or "tensorboard" in str(type(owner))
        ):
            return Effect.OUTSIDE
        if (
            method == "step"
            and owner is MISSING
            and call.args
            and "env" in tree.text(tree.receiver(call)).lower()
        ):
            return Effect.OUTSIDE
        if method == "log" and (call.args or call.keywords):  # a tensor's takes none
            return Effect.OUTSIDE
        if isinstance(owner, (list, set)) and method in ("sort", "add"):
            return Effect.STATE
        if any(re.fullmatch(pattern, method) for _, pattern in _METHODS):
            return _look_up(_METHODS, method)
        if method.startswith("__") or any(hasattr(objects.lookup(kind), method) for kind in _VALUE_TYPES):
            return Effect.NONE
        if bound is MISSING and self.program.values(call.func):
            return self._of_any_module()  # `self.layer(x)`
        return Effect.NONE if package == "pandas" else Effect.OUTSIDE

    def _of_module(self, module: Any) -> Effect:
        """A layer that holds none of the user's classes runs none of their code."""
        is_own = any(objects.is_users(kind) for layer in module.modules() for kind in type(layer).__mro__)
        return self._of_any_module() if is_own else Effect.MODULE

    def _of_any_module(self) -> Effect:
        return Effect.MODULE | self._of_functions(flow.methods_named(self.program, "forward"))

    def _of_functions(self, functions: Iterable[Any]) -> Effect:
        total = Effect.NONE
        for function in functions:
            if isinstance(function, ast.Lambda) or self.follows(function):
                if function not in self._of_function:
                    self._of_function[function] = Effect.NONE  # ends recursion
                    self._of_function[function] = self.of(tree.walk(function), discarded=True)
                total |= self._of_function[function]
        return total


def _look_up(table: list[tuple[Effect, str]], name: str) -> Effect:
    return next((effect for effect, pattern in table if re.fullmatch(pattern, name)), Effect.OUTSIDE)


def is_repeatable_library(module: str) -> bool:
    """Whether a call into this module can be made again after it failed part of the way."""
    if re.search(r"optim|trainer|autograd\.graph|distributed|multiprocessing", module):
        return False
    packages = (
        "torch torch_xla torchvision numpy scipy sklearn pandas matplotlib seaborn PIL tqdm einops timm "
    )
    packages += "transformers torchmetrics torch_geometric torchaudio IPython ipykernel"
    return module.partition(".")[0] in (*packages.split(), *sys.stdlib_module_names)
