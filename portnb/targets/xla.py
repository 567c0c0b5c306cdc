"""What portnb asks of torch-xla. Nothing here starts the device, except `device()`.

A started device changes what later code may do (`spawn` and `use_spmd` refuse it), so portnb starts it only
where the ported code would have.
"""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path
from typing import Any

TESTED = "2.9.0"
INSTALL = f"pip install torch=={TESTED} torch-xla=={TESTED}"


def version(package: str) -> str | None:
    """The installed version of `torch` or `torch_xla`, found without importing it."""
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:
        return None
    if spec is None or spec.origin is None:
        return None
    # Reading the folder's name is much quicker than importlib.metadata, which scans every distribution.
    for folder in Path(spec.origin).parent.parent.glob(f"{package}-*.dist-info"):
        return folder.name.removeprefix(f"{package}-").removesuffix(".dist-info")
    return getattr(sys.modules.get(package), "__version__", "unknown")


def problem() -> str:
    """Why torch-xla cannot be used here, with what to install. It is "" if it can."""
    if sys.modules.get("torch_xla") is not None:
        return ""
    ours, theirs = version("torch_xla"), version("torch")
    if ours is None or theirs is None:
        return f"torch-xla is not installed. To get it: `{INSTALL}`, then restart the kernel."
    if "unknown" not in (ours, theirs) and ours.split(".")[:2] != theirs.split(".")[:2]:
        return (
            f"torch-xla {ours} imports only beside torch {'.'.join(ours.split('.')[:2])}, and this is torch "
            f"{theirs}. To match them: `{INSTALL}`, then restart the kernel."
        )
    return ""


def _native() -> Any:
    return getattr(sys.modules.get("torch_xla"), "_XLAC", None)


def started() -> bool:
    return _native() is not None and bool(_native()._xla_runtime_is_initialized())


def device() -> Any:
    """The XLA device. This starts it."""
    import torch_xla

    return torch_xla.device()


def describe() -> tuple[str, str]:
    """The started device's name, and a sentence on what is behind it."""
    import torch_xla.runtime

    kind = torch_xla.runtime.device_type()
    note = "This is XLA's CPU backend, not a TPU." if kind == "CPU" else f"This is a {kind}."
    return _native()._xla_get_default_device(), note


def counter(name: str) -> int:
    """One of torch-xla's counters. They are the user's too, so portnb never clears them."""
    return (_native() and _native()._xla_counter_value(name)) or 0


def activity() -> tuple[int, ...]:
    """A reading that changes whenever anything is done on the device."""
    return tuple(map(counter, ("CreateXlaTensor", "CachedCompile", "UncachedCompile")))


def is_pending(tensor: Any) -> bool:
    """Whether reading a tensor would compile and run a graph, or fail."""
    try:
        return tensor.device.type == "xla" and bool(_native()._check_tensor_need_materialization([tensor])[0])
    except RuntimeError:
        return True


def is_destroyed(tensor: Any) -> bool:
    """Whether a tensor was pending when a sync failed. It then has neither a value nor a way to one."""
    try:
        if tensor.device.type == "xla":
            _native()._check_tensor_need_materialization([tensor])
    except RuntimeError:
        return True
    return False


def random_state() -> int | None:
    return _native()._xla_get_rng_seed("") if started() else None


def set_random_state(state: int | None) -> None:
    if state is not None:
        _native()._xla_set_rng_seed(state, "")
