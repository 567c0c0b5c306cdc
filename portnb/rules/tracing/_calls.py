"""One use of a tracer in the user's code, with the live model and example that it was given."""

from __future__ import annotations

import ast
import contextlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from typing import Any, Literal

from portnb.live import frames, objects
from portnb.rules import MISSING, Evidence, Findings, on_leave, on_reach
from portnb.rules.registry import Needs
from portnb.rules.tracing import _lines, _state
from portnb.source import flow, tree
from portnb.source.program import Program

Kind = Literal["trace", "graph", "export", "compile"]
TRACE, TRACE_MODULE, ADD_GRAPH, EXPORT = "torch.jit.trace", "torch.jit.trace_module", "add_graph", "export"
CHECK_FAILED = r"Graphs differed across invocations|Tensor-valued Constant nodes differed"
NEEDS_GRAD = r"Cannot insert a Tensor that requires grad as a constant"
UNKNOWN_LAYER = r"is not part of the active trace"
DATA_DEPENDENT = (
    r"GuardOnDataDependentSymNode|data-dependent expression|Data-dependent (branching|jump)"
    r"|Dynamic control flow is not supported"
    r"|Unsupported.*(Tensor\.item|[Dd]ynamic shape operator|[Dd]ata dependent op)"
)
_PARAMETERS = {
    TRACE: ("func", "example_inputs"),
    TRACE_MODULE: ("mod", "inputs"),
    ADD_GRAPH: ("model", "input_to_model"),
    EXPORT: ("mod", "args"),
}
GENERATORS = ("numpy.random.Generator", "numpy.random.RandomState", "random.Random", "torch.Generator")
# Calls that may be made ahead of their statement, to learn the example.
_FACTORY = re.compile(
    r"torch\.((zeros|ones|full|rand|randn|randint)(_like)?|arange|linspace|tensor|eye|device)"
)
_VIEWS = {"to", "cpu", "float", "long", "bool", "view", "reshape", "unsqueeze", "clone", "detach", "abs"}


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
        return _api(self.evidence.program, self.node)

    @property
    def call(self) -> ast.Call:
        assert isinstance(self.node, ast.Call)
        return self.node

    @property
    def subject_node(self) -> ast.expr | None:
        return tree.argument(self.call, 0, _PARAMETERS[self.api][0]) if self.api else None

    @property
    def example_node(self) -> ast.expr | None:
        node = tree.argument(self.call, 1, _PARAMETERS[self.api][1]) if self.api else None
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

    @contextlib.contextmanager
    def untouched(self) -> Iterator[None]:
        """A block in which the model is as the tracer sees it, and nothing that it does lasts."""
        with _state.untouched(self.layers, self._generators), contextlib.ExitStack() as stack:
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


def key_of(call: ast.AST) -> tuple[int, int]:
    """A call's cell and line, which name it across edits."""
    cell = tree.cell_of(call)
    return cell.key, cell.original_line(tree.span(call)[0])


def _api(program: Program, node: ast.AST) -> str:
    called = program.called(node)
    if called in (TRACE, TRACE_MODULE):
        return called
    if called == "torch.export.export":
        return EXPORT
    draws = tree.method_name(node) == ADD_GRAPH and not flow.methods_named(program, ADD_GRAPH)
    return ADD_GRAPH if draws else ""


def library_frames(evidence: Evidence) -> dict[str, Any]:
    """The frames that an error came through, by dotted name. Of those with one name, the outermost."""
    through = reversed(evidence.raised_through)
    return {f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}": frame for frame in through}


def failed(evidence: Evidence, *kinds: Kind) -> Tracing | None:
    """The tracing that an error came out of, if it is of one of these kinds."""
    sites, site = {site.frame: site for site in evidence.stack}, None
    for frame in evidence.raised_through:
        site = sites.get(frame, site)
        if site and frame not in sites and (tracing := _entered(evidence, site.node, frame)):
            return tracing if tracing.kind in kinds else None
    return None


def _entered(evidence: Evidence, node: ast.AST, frame: Any) -> Tracing | None:
    name = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"
    if not name.startswith("torch."):
        return None
    given = frames.locals_of(frame)
    settings = {"strict": given.get("strict", True), "checked": given.get("check_trace", True)}
    if name == "torch.utils.tensorboard._pytorch_graph.graph":
        return Tracing(
            evidence, "graph", node, given["model"], given["args"], strict=given["use_strict_trace"]
        )
    if name == "torch.jit._trace.trace":
        inputs = given["example_inputs"], given["example_kwarg_inputs"] or {}
        return Tracing(evidence, "trace", node, given["func"], *inputs, **settings)
    if name == "torch.jit._trace.trace_module" and isinstance(given["inputs"], dict) and given["inputs"]:
        method = given.get("method_name") or next(iter(given["inputs"]))
        return Tracing(evidence, "trace", node, given["mod"], given["inputs"][method], {}, method, **settings)
    if name == "torch.export.export":
        return Tracing(evidence, "export", node, given["mod"], given["args"], given["kwargs"] or {})
    if name.startswith("torch._dynamo.eval_frame.") and isinstance(node, ast.Call):
        return _compiled(evidence, node)
    return None


def _compiled(evidence: Evidence, call: ast.Call) -> Tracing | None:
    arguments: list[Any] = []
    keywords: dict[str, Any] = {}
    for node in call.args:
        starred = isinstance(node, ast.Starred)
        value = evidence.value(node.value if isinstance(node, ast.Starred) else node)
        arguments += (value if isinstance(value, (tuple, list)) else [MISSING]) if starred else [value]
    for word in call.keywords:
        value = evidence.value(word.value)
        keywords |= {word.arg: value} if word.arg else value if isinstance(value, dict) else {"": MISSING}
    subject = evidence.value(call.func)
    if any(value is MISSING for value in (subject, *arguments, *keywords.values())):
        return None
    subject = getattr(subject, "_orig_mod", subject)
    subject = inspect.unwrap(subject) if inspect.isfunction(subject) else subject
    return Tracing(evidence, "compile", call, subject, tuple(arguments), keywords)


def calls(program: Program) -> list[ast.Call]:
    """The calls of the TorchScript tracer, `add_graph` among them."""
    return [*program.calls(TRACE, TRACE_MODULE), *(c for c in program.methods(ADD_GRAPH) if _api(program, c))]


def standing(evidence: Evidence, call: ast.Call) -> list[Tracing]:
    """What a call is about to trace, or has traced: one for each method. None while a part is not known."""
    if not (api := _api(evidence.program, call)):  # another rule has just replaced the tracer
        return []
    names = _PARAMETERS[api]
    subject, example = (_known(evidence, tree.argument(call, i, name)) for i, name in enumerate(names))
    keywords = _known(evidence, tree.argument(call, None, "example_kwarg_inputs")) or {}
    if (
        not callable(subject)
        or example is MISSING
        or keywords is MISSING
        or (example is None and not keywords)
    ):
        return []
    if objects.is_instance(subject, "torch.jit.ScriptModule", "torch.jit.ScriptFunction"):
        return []
    strict = _known(evidence, tree.argument(call, None, "use_strict_trace" if api == ADD_GRAPH else "strict"))
    tracing = Tracing(
        evidence,
        "graph" if api == ADD_GRAPH else "trace",
        call,
        subject,
        example,
        keywords,
        strict=strict is not False,
        checked=_known(evidence, tree.argument(call, 3, "check_trace")) in (None, True),
        done=call in evidence.site.values,
    )
    if api != TRACE_MODULE:
        return [tracing]
    methods = example.items() if isinstance(example, dict) else ()
    return [replace(tracing, method=name, example=given) for name, given in methods if hasattr(subject, name)]


def _known(evidence: Evidence, node: ast.expr | None) -> Any:
    """An argument's value, None if it is not given, or MISSING. `torch.zeros(1, 3)` and the like are made."""
    if node is None:
        return None
    if (value := evidence.value(node)) is not MISSING:
        return value
    for part in ast.walk(node):
        if isinstance(part, (ast.NamedExpr, ast.Await, ast.Starred, *tree.COMPREHENSIONS)):
            return MISSING
        if isinstance(part, ast.Name) and tree.enclosing(part, (ast.Lambda, ast.stmt)) is tree.statement_of(
            node
        ):
            value = evidence.value(part)
            if value is MISSING or objects.is_module(value) or objects.is_instance(value, *GENERATORS):
                return MISSING
        is_factory = _FACTORY.fullmatch(evidence.program.called(part))
        if isinstance(part, ast.Call) and not is_factory and tree.method_name(part) not in _VIEWS:
            return MISSING
        if isinstance(part, ast.Subscript) and not isinstance(evidence.value(part.value), _indexable()):
            return MISSING
        if isinstance(part, ast.Attribute) and objects.is_module(evidence.value(part)):
            return MISSING
    if isinstance(node, ast.Lambda):  # it would have no source to point to
        return MISSING
    with _state.untouched(()), contextlib.suppress(Exception):
        return eval(ast.unparse(node), dict(evidence.site.variables))
    return MISSING


def _indexable() -> tuple[type, ...]:
    return list, tuple, dict, objects.lookup("torch.Tensor") or list


def on_tracing(*, needs: Needs, rank: int) -> Callable[[Callable[[Tracing], Findings]], Any]:
    """Call `rule(tracing)` once: before the statement if the example is known by then, and else after it."""

    def decorate(rule: Callable[[Tracing], Findings]) -> Any:
        @wraps(rule)
        def before(evidence: Evidence, call: ast.Call) -> Findings:
            asked = evidence.memory.setdefault("tracings asked", set())
            for tracing in standing(evidence, call):
                if (rule, tracing.key, tracing.method) not in asked and not tracing.is_lazy:
                    asked.add((rule, tracing.key, tracing.method))
                    yield from rule(tracing)

        @wraps(rule)
        def after(evidence: Evidence, call: ast.Call) -> Findings:
            return before(evidence, call)

        on_leave(calls, needs=needs, rank=rank)(after)
        return on_reach(calls, needs=needs, rank=rank)(before)

    return decorate
