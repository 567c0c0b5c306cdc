"""Record the ops that really run, as a `Graph`: each with its shape and device, and where XLA ends a step.

    with OpRecorder() as recorder:
        model(batch)
    graph = recorder.graph("One forward pass")

It listens at the dispatcher, where attention keeps its fast path and XLA builds the graph that it would have
built anyway. It holds no tensor, reads no value, and records nothing while a tracer runs.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from types import FrameType
from typing import Any

from portnb.model import Graph, Node
from portnb.targets import xla

MOST_NODES = 6000
SYNC, EARLY_RUN = "sync", "XLA runs the graph early"
# Autograd and XLA call these for their own books. Their result stands for their first argument.
_BOOKKEEPING = {"detach", "detach_copy", "alias", "alias_copy", "lift_fresh", "_propagate_xla_data"}
_NAMES = {"_to_copy": "to", "_local_scalar_dense": "item", "_to_dense": "to_dense"}
_VIEWS = ("t", "view", "_unsafe_view", "transpose", "permute", "expand", "select", "slice", "squeeze")
_NAMES |= {f"{name}_copy": name for name in (*_VIEWS, "unsqueeze", "split", "unbind", "as_strided")}


class OpRecorder:
    """`locate` is given the running frame at each op. Its answer is kept in `origins`; False skips the op."""

    def __init__(self, locate: Callable[[FrameType], Any] = lambda frame: None, most: int = MOST_NODES):
        self.nodes: list[Node] = []
        self.origins: dict[int, Any] = {}  # by node id
        self.recording = False
        self.fault: Exception | None = None  # a fault in the recorder ends the recording, and nothing else
        self._locate, self._most = locate, most
        self._makers: dict[tuple[int, str, str], int] = {}  # a tensor's address, shape and device -> its node
        self._loose: dict[int, None] = {}  # XLA ops of this step that nothing has used yet
        self._counts = (0, 0)
        self._thread = threading.get_ident()
        self._mode: Any = None

    def __enter__(self) -> OpRecorder:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @property
    def is_full(self) -> bool:
        return len(self.nodes) >= self._most

    def start(self) -> None:
        import torch

        self._mode, self._counts, self.recording = _mode_class()(self), _counts(), True
        torch._C._push_on_torch_dispatch_stack(self._mode)

    def stop(self) -> None:
        """It can be called again, and need not nest with other dispatch modes."""
        if self.recording:
            self._end_step()
        self.recording, self._makers = False, {}
        self._leave()

    def graph(self, title: str) -> Graph:
        return Graph(title, tuple(self.nodes))

    def _leave(self) -> bool:
        native = sys.modules["torch"]._C if self._mode else None
        depth = native._len_torch_dispatch_stack() if native else 0
        if not native or not any(native._get_dispatch_stack_at(i) is self._mode for i in range(depth)):
            return False
        above = []
        while (mode := native._pop_torch_dispatch_stack(None)) is not self._mode:
            above.append(mode)
        for mode in reversed(above):
            native._push_on_torch_dispatch_stack(mode)
        return True

    def _leave_soon(self) -> None:
        """A mode cannot leave from inside an op, and a statement may run for hours: go at the next call."""

        def leave(frame: FrameType, event: str, argument: Any) -> None:
            if event == "call":
                sys.setprofile(None)
                self._leave()

        if threading.get_ident() == self._thread and sys.getprofile() is None:
            sys.setprofile(leave)

    def _dispatch(self, op: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if not self.recording or _is_tracing():
            result = _call(op, arguments, keywords)
        else:
            self._safely(self._end_step)
            try:
                result = _call(op, arguments, keywords)
            except Exception:
                self._safely(self._record, op, (arguments, keywords), None, True)
                raise
            self._safely(self._record, op, (arguments, keywords), result, False)
        if not self.recording:
            self._leave_soon()
        return result

    def _safely(self, action: Callable[..., object], *arguments: Any) -> None:
        try:
            with sys.modules["torch"]._C.DisableTorchFunction():
                action(*arguments)
        except Exception as error:
            self.fault = error.with_traceback(None)
        self.recording = self.recording and not self.fault and not self.is_full

    def _record(self, op: Any, given: Any, result: Any, failed: bool) -> None:
        name = op.__name__.partition(".")[0]
        inputs, outputs = list(_tensors(given)), list(_tensors(result))
        if not failed and (name in _BOOKKEEPING or not (inputs or outputs)):
            if inputs and outputs and (maker := self._makers.get(_key(inputs[0]))) is not None:
                self._makers[_key(outputs[0])] = maker
            return
        # XLA's backward pass has a thread of its own.
        if (origin := self._locate(sys._current_frames()[self._thread])) is False:
            return
        sources = tuple(dict.fromkeys(map(self._source, inputs)))
        if (ended := self._end_step()) is not None:
            self.origins[ended], sources = origin, (ended,)
        shape, device = describe(outputs[0]) if outputs else ("", "")
        node = self._add(_NAMES.get(name, name), shape, device, sources, mark="failing" if failed else "")
        self.origins[node] = origin
        for source in sources:
            self._loose.pop(source, None)
        if device.startswith("xla"):
            self._loose[node] = None
        self._makers.update(dict.fromkeys(map(_key, outputs), node))

    def _source(self, tensor: Any) -> int:
        if (key := _key(tensor)) not in self._makers:
            self._makers[key] = self._add("tensor", *key[1:], (), kind="input")
        return self._makers[key]

    def _end_step(self) -> int | None:
        """Add a boundary if XLA has run a graph since the last look."""
        (syncs, runs), self._counts = self._counts, _counts()
        if (syncs, runs) == self._counts or not self._loose:
            return None
        synced, loose = syncs != self._counts[0], tuple(self._loose)
        self._loose.clear()
        return self._add(SYNC if synced else EARLY_RUN, "", "", loose, kind="boundary")

    def _add(self, op: str, shape: str, device: str, inputs: tuple[int, ...], **more: Any) -> int:
        self.nodes.append(Node(len(self.nodes), op, shape, device, inputs, **more))
        return len(self.nodes) - 1


def _call(op: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Run an op as it would have run with nobody listening.

    torch switches off the dispatcher's upper layers around a mode, and kernels rely on some. XLA's wrap a new
    tensor for `Functionalize` only if that is on, and an unwrapped one breaks views and in-place ops. With an
    XLA operand that layer has already run, and is rightly off.
    """
    native = sys.modules["torch"]._C
    keys = [native.DispatchKey.Conjugate, native.DispatchKey.Negative, native.DispatchKey.ZeroTensor]
    with native.DisableTorchFunction():
        if not any(tensor.is_xla for tensor in _tensors((arguments, keywords))):
            keys.append(native.DispatchKey.Functionalize)
    with ExitStack() as guards:
        for key in keys:
            guards.enter_context(native._SetExcludeDispatchKeyGuard(key, False))
        return getattr(op, "_op", op)(
            *arguments, **keywords
        )  # the native function adds no frame to a traceback


def describe(tensor: Any) -> tuple[str, str]:
    """A tensor's shape and device, as a node shows them."""
    shape = "nested" if tensor.is_nested else str(list(tensor.shape))
    return (f"sparse {shape}" if "sparse" in str(tensor.layout) else shape), str(tensor.device)


def without(graph: Graph, dropped: Callable[[Node], bool]) -> Graph:
    """The graph with some nodes taken out. What used one of them uses its inputs instead."""
    stands_for: dict[int, tuple[int, ...]] = {}
    kept = []
    for node in graph.nodes:
        inputs = tuple(dict.fromkeys(i for source in node.inputs for i in stands_for.get(source, (source,))))
        if dropped(node):
            stands_for[node.id] = inputs[-1:] if node.kind == "boundary" else inputs
        else:
            kept.append(replace(node, inputs=inputs))
    return replace(graph, nodes=tuple(kept))


def _key(tensor: Any) -> tuple[int, str, str]:
    """Not a weak reference, because `Module.to` cannot swap a tensor that has one."""
    torch = sys.modules["torch"]
    if torch._is_functional_tensor(tensor):  # the ops that use a new XLA tensor are given what it wraps
        tensor = torch._from_functional_tensor(tensor)
    return tensor._cdata, *describe(tensor)


def _tensors(value: Any) -> Iterator[Any]:
    if isinstance(value, sys.modules["torch"].Tensor):
        yield value
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def _counts() -> tuple[int, int]:
    return xla.counter("MarkStep"), xla.counter("CachedCompile") + xla.counter("UncachedCompile")


def _is_tracing() -> bool:
    torch = sys.modules["torch"]
    fake = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") != "torch.jit._trace":  # inside an op it hides its state
        frame = frame.f_back
    return bool(frame or torch.compiler.is_compiling() or fake is not None)


@cache
def _mode_class() -> Any:
    from torch.utils._python_dispatch import TorchDispatchMode

    class Listener(TorchDispatchMode):
        supports_higher_order_operators = True

        def __init__(self, recorder: OpRecorder):
            super().__init__()
            self.recorder = recorder

    def dispatch(self: Listener, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.recorder._dispatch(op, args, kwargs or {})

    # Set afterwards, or torch may wrap it in a guard that imports dynamo and shows in tracebacks.
    Listener.__torch_dispatch__ = dispatch  # type: ignore[assignment]
    return Listener
