"""One eager run of the model, watched for the places where a tensor's values reach Python."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from portnb.live import frames, objects
from portnb.rules import Evidence, Site
from portnb.rules.tracing import _lines, _probes, _state
from portnb.rules.tracing._calls import Tracing
from portnb.source import tree

Kind = Literal["branch", "number", "mask", "array"]
_KINDS: dict[str, Kind] = {"__bool__": "branch"}
_KINDS |= dict.fromkeys(("item", "__float__", "__int__", "__index__"), "number")
_KINDS |= dict.fromkeys(("tolist", "numpy", "__array__"), "array")
_KINDS |= dict.fromkeys(("masked_select", "nonzero", "argwhere", "unique"), "mask")
_CONVOLUTION = "torch.nn.modules.conv._ConvNd"
TESTS = (ast.If, ast.IfExp, ast.While, ast.Assert)


@dataclass(frozen=True)
class Read:
    kind: Kind
    node: ast.AST | None  # for a branch, the statement or expression that tests; None in a library
    from_input: bool
    variables: dict[str, Any] = field(repr=False)  # of its frame, at that moment

    def value(self, node: ast.AST) -> Any:
        """The value there of an expression that is known to change nothing."""
        with sys.modules["torch"].no_grad(), as_if_recording():
            return eval(ast.unparse(node), dict(self.variables))

    def seen_in(self, evidence: Evidence) -> Evidence:
        """The evidence with the variables of this read's frame, for questions about the code around it."""
        assert self.node is not None
        site = Site(self.node, sys._getframe(), self.variables, {})
        return replace(evidence, stack=(*evidence.stack, site))


@dataclass
class Watch:
    reads: list[Read] = field(default_factory=list)
    convolutions: list[ast.AST | None] = field(default_factory=list)  # the user's call behind each
    draws: bool = False  # it took numbers from a random stream of the host

    def of(self, *kinds: Kind) -> list[Read]:
        """The first read at each place in the user's code."""
        found = {read.node: read for read in reversed(self.reads) if read.kind in kinds and read.node}
        return list(found.values())[::-1]


def watch(tracing: Tracing) -> Watch:
    """The reads of a run on the example, up to its error if it has one."""
    seen, (arguments, keywords) = Watch(), _probes.example(tracing)
    if not tracing.can_run_again:
        seen.convolutions = [None] * any(objects.is_instance(one, _CONVOLUTION) for one in tracing.layers)
        return seen
    with tracing.untouched(), sys.modules["torch"].no_grad(), as_if_recording():
        before = _positions()
        with suppress(Exception), listening(tracing, seen, (arguments, keywords)):
            tracing.function(*arguments, **keywords)
        seen.draws = _positions() != before
    return seen


@contextmanager
def as_if_recording() -> Iterator[None]:
    """A block in which code that asks `torch.compiler.is_compiling()` takes the path that a graph holds."""
    compiler = sys.modules["torch"].compiler
    was, compiler._is_compiling_flag = compiler._is_compiling_flag, True
    try:
        yield
    finally:
        compiler._is_compiling_flag = was


def _positions() -> tuple[Any, ...]:
    states = _state.random_states()
    numpy = states["numpy"] and (states["numpy"][1].tobytes(), *states["numpy"][2:])
    return states["python"], numpy, states["torch"].tolist(), states["xla"]


@contextmanager
def listening(
    tracing: Tracing, seen: Watch, inputs: Any = (), flipped: ast.AST | None = None
) -> Iterator[None]:
    """Note the reads in a block. The test of `flipped` gets the opposite answer, the first time."""
    torch = sys.modules["torch"]
    leaves = torch.utils._pytree.tree_leaves
    derived = torch.utils.weak.WeakIdKeyDictionary({t: True for t in leaves(inputs) if torch.is_tensor(t)})
    to_flip = [flipped] if flipped else []

    def listen(mode: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **kwargs or {}), getattr(function, "__name__", "")
        given = [value for value in leaves((args, kwargs)) if torch.is_tensor(value)]
        from_input = any(tensor in derived for tensor in given)
        if from_input:
            derived.update({t: True for t in leaves(result) if torch.is_tensor(t)})
        masks = name == "__getitem__" and any(tensor.dtype == torch.bool for tensor in given[1:])
        if kind := "mask" if masks else _KINDS.get(name):
            seen.reads.append(read := _read(tracing, kind, from_input))
            if kind == "branch" and read.node in to_flip:
                to_flip.clear()
                return not result
        elif name.startswith("conv"):
            running = (_lines.running(tracing.evidence.program, frame) for frame in _callers())
            seen.convolutions.append(next(filter(None, running), None))
        return result

    with type("Listener", (torch.overrides.TorchFunctionMode,), {"__torch_function__": listen})():
        yield


def _callers() -> Iterator[Any]:
    """The frames around the op that is running, out to portnb's call of the model."""
    frame: Any = sys._getframe()
    while frame.f_globals["__name__"] == __name__:
        frame = frame.f_back
    while frame and not str(frame.f_globals.get("__name__")).startswith(str(__package__)):
        if frame.f_globals.get("__name__") not in ("torch._tensor", "torch.overrides"):
            yield frame
        frame = frame.f_back


def _read(tracing: Tracing, kind: Kind, from_input: bool) -> Read:
    frame = next(_callers(), None)
    node = frame and _lines.running(tracing.evidence.program, frame)
    if node and kind == "branch":
        node = _test_around(node) or node
    return Read(kind, node, from_input, dict(frames.variables(frame)) if frame and node else {})


def tested_by(read: Read) -> ast.AST | None:
    """The `if` or the like whose test holds a read."""
    return read.node and _test_around(read.node)


def _test_around(node: ast.AST) -> ast.AST | None:
    tests = (item for item in (node, *tree.ancestors(node)) if isinstance(item, TESTS))
    return next((test for test in tests if test is node or tree.contains(test.test, node)), None)
