"""One use of a tracer in the user's code, with the live model and example that it was given."""

from __future__ import annotations

import ast
import contextlib
import inspect
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace
from typing import Any, Literal

from portnb.facts import effects
from portnb.facts import values as known
from portnb.live import objects
from portnb.rules import Evidence
from portnb.rules.tracing import _lines, _state
from portnb.source import flow, tree
from portnb.source.program import Program

Kind = Literal["trace", "graph", "export", "compile"]
TRACE, TRACE_MODULE, ADD_GRAPH, EXPORT = "torch.jit.trace", "torch.jit.trace_module", "add_graph", "export"
PARAMETERS = {
    TRACE: ("func", "example_inputs"),
    TRACE_MODULE: ("mod", "inputs"),
    ADD_GRAPH: ("model", "input_to_model"),
    EXPORT: ("mod", "args"),
}
GENERATORS = ("numpy.random.Generator", "numpy.random.RandomState", "random.Random", "torch.Generator")


@dataclass(frozen=True)
class Tracing:
    evidence: Evidence
    kind: Kind
    node: ast.AST  # the tracer's call, or the call of the library that used it
    subject: Any  # the model or function
    example: Any
    keywords: dict[str, Any] = field(default_factory=dict)
    method: str = "forward"
    strict: bool = True
    checked: bool = True
    done: bool = False  # its statement has run to its end

    @property
    def api(self) -> str:
        """The tracer that `node` calls, or "" where a library calls it."""
        return api_of(self.evidence.program, self.node)

    @property
    def call(self) -> ast.Call:
        assert isinstance(self.node, ast.Call)
        return self.node

    @property
    def subject_node(self) -> ast.expr | None:
        return tree.argument(self.call, 0, PARAMETERS[self.api][0]) if self.api else None

    @property
    def example_node(self) -> ast.expr | None:
        node = tree.argument(self.call, 1, PARAMETERS[self.api][1]) if self.api else None
        if self.api != TRACE_MODULE or node is None:
            return node
        methods = self.evidence.program.value(node)
        entries = zip(methods.keys, methods.values, strict=True) if isinstance(methods, ast.Dict) else ()
        return next((value for key, value in entries if tree.constant(key) == self.method), None)

    @property
    def name(self) -> str:
        """The model as a sentence names it."""
        if node := self.subject_node or (self.call.func if self.kind == "compile" else None):
            return f"`{tree.brief(node, 40)}`"
        return f"`{getattr(self.subject, '__name__', type(self.subject).__name__)}`"

    @property
    def arguments(self) -> tuple[Any, ...]:
        if self.example is None:
            return ()
        return tuple(self.example) if isinstance(self.example, (tuple, list)) else (self.example,)

    @property
    def model(self) -> Any:
        """The traced module, or None for a plain function."""
        owner = getattr(self.subject, "__self__", self.subject)
        return owner if objects.is_module(owner) else None

    @property
    def function(self) -> Any:
        return self.subject if self.method == "forward" else getattr(self.subject, self.method)

    @cached_property
    def layers(self) -> list[Any]:
        """Every module that a run may touch."""
        roots = [self.model] if self.model is not None else objects.modules(self.evidence.variables).values()
        return list(dict.fromkeys(layer for root in roots for layer in root.modules()))

    @property
    def is_lazy(self) -> bool:
        is_lazy = objects.lookup("torch.nn.parameter.is_lazy")
        return any(map(is_lazy, objects.tensors_in(self.model)))

    @cached_property
    def source(self) -> list[ast.AST]:
        """The nodes of the user's own functions that a run may reach."""
        program = self.evidence.program
        entries = [getattr(self.model, self.method) if self.model is not None else self.subject]
        entries += [layer.forward for layer in self.layers if self.model is not None]
        codes = dict.fromkeys(getattr(inspect.unwrap(entry), "__code__", None) for entry in entries)
        functions = filter(None, (_lines.definition(program, code) for code in codes if code))
        return list(dict.fromkeys(flow.runs(program, functions)))

    @cached_property
    def _generators(self) -> list[Any]:
        held = [value for layer in self.layers for value in vars(layer).values()]
        found = [*held, *(value for _, value in objects.survey(self.evidence.variables, depth=1))]
        return [value for value in found if objects.is_instance(value, *GENERATORS)]

    @cached_property
    def _effects(self) -> effects.Effects:
        is_wrapped = objects.is_instance(self.subject, "portnb.recipes.tracing.TensorsOnly")
        found = effects.of_nodes(
            self.evidence, [], [(self.subject.model if is_wrapped else self.function, self.node)]
        )
        return found.apart_from_variables_of(found.functions)

    @cached_property
    def _changed(self) -> list[Any]:
        """The live objects that a run may change, other than layers, their buffers and generators.

        A call whose effects are not known counts as a change of a library's object, such as a path or a connection.
        """
        given = known.wholes(self._effects.memory("unknown"))
        places = known.wholes(self._effects.memory("store", "write"))
        held = {f"layer{index}": dict(vars(layer)) for index, layer in enumerate(self.layers)}
        buffers = (buffer for layer in self.layers for buffer in layer.buffers())
        restored = set(map(id, [*self.layers, *self._generators, *buffers]))
        found = (value for _, value in objects.survey({**self.evidence.variables, **held}, depth=4))
        return [
            value
            for value in found
            if id(value) not in restored
            and (id(value) in places or (id(value) in given and known.observed(value).kind == "object"))
        ]

    @cached_property
    def can_run_again(self) -> bool:
        """Whether `untouched` takes back all that a run is known to do. Otherwise nothing is tried."""
        outputs = (self.evidence.program.called(effect.node) for effect in self._effects.of_kind("output"))
        is_quiet = all(name in ("print", "warnings.warn") for name in outputs)
        return is_quiet and all(_contents(value) is not None for value in self._changed)

    @contextlib.contextmanager
    def untouched(self) -> Iterator[None]:
        """A block in which the model is as the tracer sees it, and nothing that it does lasts."""
        outside = [store for store in map(_contents, self._changed) if store is not None]
        with _state.untouched(self.layers, self._generators, outside), contextlib.ExitStack() as stack:
            for effect in self._effects.of_kind("bind"):
                names = self.evidence.globals_of(tree.cell_of(effect.node)) or {}
                if effect.name in names:
                    stack.callback(names.update, {effect.name: names[effect.name]})
            if self.kind == "graph" and self.model is not None:
                self.model.eval()
            if self.kind == "compile":
                stack.enter_context(sys.modules["torch"].compiler.set_stance("force_eager"))
            yield

    @property
    def retry(self) -> int | None:
        """The frame to try again, unless a library called the tracer and may have done more."""
        if self.evidence.error is None or not (self.api or self.kind == "compile"):
            return None
        return next(index for index, site in enumerate(self.evidence.stack) if site.node is self.node)

    @property
    def key(self) -> tuple[int, int]:
        return key_of(self.node)


def _contents(value: Any) -> Any:
    """The list, dict or the like that holds all of an object's state, if there is one."""
    if isinstance(value, (dict, list, set, deque)):
        return value
    is_plain = objects.is_module(value) or objects.is_users(type(value)) or type(value) is SimpleNamespace
    return getattr(value, "__dict__", None) if is_plain else None


def key_of(call: ast.AST) -> tuple[int, int]:
    """A call's cell and line, which name it across edits."""
    return tree.cell_of(call).key, tree.line_of(call)


def api_of(program: Program, node: ast.AST) -> str:
    called = program.called(node)
    if called in (TRACE, TRACE_MODULE):
        return called
    if called == "torch.export.export":
        return EXPORT
    draws = tree.method_name(node) == ADD_GRAPH and not flow.methods_named(program, ADD_GRAPH)
    return ADD_GRAPH if draws else ""


def calls(program: Program) -> list[ast.Call]:
    """The calls of the TorchScript tracer, `add_graph` among them."""
    return [
        *program.calls(TRACE, TRACE_MODULE),
        *(c for c in program.methods(ADD_GRAPH) if api_of(program, c)),
    ]
