"""Hears the calls of XLA's faulty kernels, at torch's dispatcher, so that a library's calls count too."""

from __future__ import annotations

import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial, wraps
from types import FunctionType
from typing import Any

from portnb.live.kernel_faults import DRAWS, SYNCS, is_faulty, looks, recipes, syncs_another_graph
from portnb.live.objects import lookup

_SAMPLERS = ("bernoulli", "multinomial", "native_dropout", "normal", "randperm")
_FILLERS = ("bernoulli_", "exponential_", "normal_", "random_", "uniform_")
_FACTORIES = ("rand", "randn", "randint", "rand_like", "randn_like", "randint_like")
_AUTOGRAD = "AutogradXLA"
_corrected: set[str] = set()  # a kernel stays for as long as the process


@cache
def _ops_of(name: str) -> dict[Any, str]:
    """The ops that a recipe would register a kernel for, each with its dispatch key."""
    found: dict[Any, str] = {}
    if name in (DRAWS, SYNCS):
        return dict.fromkeys(_draws() if name == DRAWS else (), _AUTOGRAD)
    variables = vars(recipes()) | {"register_for_xla": lambda op, _, key=_AUTOGRAD: found.update({op: key})}
    recipe, *arguments = name.split()
    FunctionType(variables[recipe].__code__, variables)(*arguments)
    return found


def _draws() -> list[Any]:
    """The ops that draw from the device's stream. The rest are made of these, or draw on the CPU."""
    packets = (getattr(lookup("torch.ops.aten"), name) for name in (*_SAMPLERS, *_FILLERS, *_FACTORIES))
    ops = (getattr(packet, kind) for packet in packets for kind in packet.overloads())
    return [op for op in ops if not any(given.is_out for given in op._schema.arguments)]


@cache
def _place_of(op: Any, key: str) -> tuple[Any, Callable[..., Any]]:
    """The dispatch key at which an op can be heard, and the op below that. A factory passes no autograd key."""
    keys = lookup("torch._C.DispatchKey")
    if op.overloadpacket.__name__ in _FACTORIES or op.name() == "aten::normal.float_float":
        return keys.XLA, partial(op._op_dk, keys.CompositeExplicitAutograd)
    original = recipes().original_of(op, key)
    if op.name() == "aten::_to_cpu":
        return keys.BackendSelect, lambda xs: original(recipes().as_tensors(xs))
    return getattr(keys, key), original


def _register(name: str) -> None:
    recipe, *arguments = name.split()
    getattr(recipes(), recipe)(*arguments)


def _has_the_users_kernel(op: Any) -> bool:
    is_replaced = lookup("torch._C")._dispatch_has_kernel_for_dispatch_key(op.name(), _AUTOGRAD)
    return is_replaced and not hasattr(op, "xla_kernels")


class KernelWatch:
    def __init__(self) -> None:
        self._library: Any = None
        self._heard: set[str] = set()
        self._sync: Any = None

    def start(self, names: list[str], heard: Callable[[str, str], None], guard: Callable[[Any], Any]) -> None:
        """`heard` gets a recipe and an op, just before the first call that needs the one for the other."""
        by_op = defaultdict[Any, list[str]](list)
        looks.clear()
        for name in names:
            for op, key in _ops_of(name).items():
                by_op[op, key] += [] if _has_the_users_kernel(op) else [name]
        # Unlike `torch.library`, this may stand in front of a kernel that an earlier cell has registered.
        self._library = lookup("torch._C")._dispatch_library("IMPL", "aten", "", __file__, 0)
        with warnings.catch_warnings(action="ignore"):
            for op, key in filter(by_op.get, by_op):
                place, original = _place_of(op, key)
                corrected = partial(recipes().call_kernels, op, original)
                hear = partial(self._hear, heard, by_op[op, key], op.overloadpacket.__name__, corrected)
                self._library.impl(op.name(), place, guard(hear), False)

    def _hear(self, heard: Any, names: list[str], op: str, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        for name in names:
            if name not in self._heard and is_faulty(name, op, args, kwargs):
                self._heard.add(name)
                heard(name, op)
        return call(*args, **kwargs)

    def hear_syncs(
        self,
        values: Callable[[], list[list[Any]]],
        heard: Callable[[str, str], None],
        guard: Callable[[Any], Any],
    ) -> None:
        """The device loader's too, unless their recipe has run. `values` gives sets of what may be pending at one."""
        native = lookup("torch_xla._XLAC")
        if self._sync or native is None or hasattr(original := native._xla_step_marker, "__wrapped__"):
            return

        @wraps(original)
        def sync(*args: Any, **kwargs: Any) -> None:
            if SYNCS not in self._heard and any(map(syncs_another_graph, values())):
                self._heard.add(SYNCS)
                heard(SYNCS, "sync")
            (native._xla_step_marker if SYNCS in _corrected else original)(*args, **kwargs)

        native._xla_step_marker = self._sync = guard(sync)

    def correct(self, *names: str) -> None:
        """Call these recipes. The watch runs their kernels while it holds their places, and then hands those over."""
        self._heard.update(names)
        _corrected.update(names)
        for name in names:
            _register(name)

    def stop(self) -> None:
        if self._library is not None:
            self._library.reset()
        if self._sync and (native := lookup("torch_xla._XLAC"))._xla_step_marker is self._sync:
            native._xla_step_marker = inspect.unwrap(self._sync)
        self._library = self._sync = None
        for name in _corrected:
            _register(name)
