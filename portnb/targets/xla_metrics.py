"""Readings of torch-xla's counters, cheap enough for every step. None of them starts the device."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

_HOST_READ = "aten::_local_scalar_dense"  # `.item()`, which torch-xla lists among its fallbacks


class Reading(NamedTuple):
    """Totals since the process began, or since the user last cleared the counters."""

    compiles: int = 0
    cached: int = 0  # executions that needed no compile
    syncs: int = 0
    tensors: int = 0  # it grows with every operation that is recorded
    fallbacks: tuple[tuple[str, int], ...] = ()


_NOTHING = Reading()


def _native() -> Any:
    return getattr(sys.modules.get("torch_xla"), "_XLAC", None)


def read() -> Reading:
    if (native := _native()) is None:
        return _NOTHING
    value = native._xla_counter_value
    if not (tensors := value("CreateXlaTensor")):
        return _NOTHING
    names = native._get_executed_fallback_ops()
    return Reading(
        value("UncachedCompile") or 0,
        value("CachedCompile") or 0,
        value("MarkStep") or 0,
        tensors,
        tuple([(name, value(name) or 0) for name in names if name != _HOST_READ]),
    )


def compiles() -> int:
    """The one counter, at less cost than a whole reading."""
    return _native()._xla_counter_value("UncachedCompile") or 0


def progress() -> tuple[int, int]:
    """How many steps have ended, and how many compiles have begun and not ended."""
    if (native := _native()) is None:
        return 0, 0
    begun, timed = native._xla_counter_value("UncachedCompile"), native._xla_metric_data("CompileTime")
    return native._xla_counter_value("MarkStep") or 0, (begun or 0) - (timed[0] if timed else 0)


def nodes_run() -> int:
    """The sum of the sizes of all the graphs that have run. It is too slow to ask at every step."""
    data = _native()._xla_metric_data("TensorsGraphSize")
    return int(data[1]) if data else 0


def graph_hash(tensors: Sequence[Any]) -> bytes | None:
    """The key under which the work pending for these XLA tensors would be compiled. Nothing is run."""
    native = _native()
    needs = native._check_tensor_need_materialization(list(tensors))
    pending = [tensor for tensor, needed in zip(tensors, needs, strict=True) if needed]
    return native._get_graph_hash(pending) if pending else None


def is_spmd() -> bool:
    runtime = sys.modules.get("torch_xla.runtime")
    return runtime is not None and bool(runtime.is_spmd())


def use_spmd() -> None:
    """Only before the device starts: afterwards it can kill the process."""
    import torch_xla.runtime

    torch_xla.runtime.use_spmd()
