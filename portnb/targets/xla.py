"""What portnb asks of torch-xla. Nothing here starts the device, except `device()`.

A started device changes what later code may do (`spawn` and `use_spmd` refuse it), so portnb starts it only
where the ported code would have.
"""

from __future__ import annotations

import importlib.util
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

MIXED_DEVICES = (  # how ops say that one of their tensors is on the CPU
    r"Expected XLA tensor|not an XLA tensor|to be XLA tensors|Input type \(.*\) and weight type \(.*XLA"
    r"|Input type \(XLA.*and weight type|unallocated storage|the same device|Check failed: xtensor"
    r"|indices should be either on cpu|Expected tensor to have \S+ Device|mutating a non-functional tensor"
    r"|attribute 'device' do not match|expected TensorOptions\(.*device=xla.*got TensorOptions\(.*device=cpu"
)
TESTED = ("2.9.0", "2.8.0")  # Colab's, and Kaggle's
OUT_OF_MEMORY = r"RESOURCE_EXHAUSTED|Out of memory allocating \d+ bytes|out of memory in memory space"
# A step runs after its sync has returned, and its error is raised once, to whoever reads next. The errors that
# portnb has received in this way are the user's, and the engine passes them on.
received: list[RuntimeError] = []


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


def tested_release(package: str) -> str | None:
    """The tested release that the installed `torch` or `torch_xla` belongs to."""
    installed = (version(package) or "").split(".")[:2]
    return next((release for release in TESTED if release.split(".")[:2] == installed), None)


def install(*flags: str) -> str:
    """The command for a matching pair. It keeps a tested release, since libtpu and other packages are built for it."""
    release = tested_release("torch_xla") or tested_release("torch") or TESTED[0]
    return " ".join(["pip install", *flags, f"torch=={release} torch-xla=={release}"])


def problem() -> str:
    """Why torch-xla cannot be used here, with what to install. It is "" if it can."""
    if sys.modules.get("torch_xla") is not None:
        return ""
    ours, theirs = version("torch_xla"), version("torch")
    if ours is None or theirs is None:
        return f"torch-xla is not installed. To get it: `{install()}`, then restart the kernel."
    if "unknown" not in (ours, theirs) and ours.split(".")[:2] != theirs.split(".")[:2]:
        return (
            f"torch-xla {ours} imports only beside torch {'.'.join(ours.split('.')[:2])}, and this is torch "
            f"{theirs}. To match them: `{install()}`, then restart the kernel."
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


@contextmanager
def receiving() -> Iterator[None]:
    """Around a wait, or a read of what is computed. Only an earlier step's error can be raised there."""
    try:
        yield
    except RuntimeError as error:
        received.append(error)
        raise


def wait() -> None:
    """Wait for the steps that are running. It starts none."""
    with receiving():
        _native()._xla_wait_device_ops([])


def needs_graph(tensor: Any) -> bool:
    """Whether an XLA tensor is recorded work that no sync has started."""
    try:
        return bool(_native()._check_tensor_need_materialization([tensor])[0])
    except RuntimeError:
        return True


def number_of(tensor: Any) -> int:
    """Unlike an `id`, it is never given to another tensor."""
    return int(_native()._xla_get_tensor_id(tensor))


def executions() -> int:
    return counter("CachedCompile") + counter("UncachedCompile")


def graph_key(tensors: list[Any]) -> bytes:
    """What XLA would look the graph of these tensors up by. It waits as a sync does, and may raise as one does."""
    return _native()._get_graph_hash(tensors)


def graph_text(tensors: list[Any]) -> str:
    return _native()._get_xla_tensors_text(tensors)


def graph_ops(tensor: Any) -> list[str]:
    """The ops that wait to compute a tensor, such as `aten::view`."""
    return re.findall(r" (\w+::\w+)\(", graph_text([tensor]))


def is_one_of_several(tensor: Any) -> bool:
    """Whether a tensor waits for an op with several results, as the indices of a maximum do."""
    return "num_outputs=" in _native()._get_xla_tensor_debug_info(tensor)


def graph_inputs(tensor: Any) -> list[Any]:
    return _native()._get_tensors_xla_device_data_node([tensor])[1]


def is_pending(tensor: Any) -> bool:
    """Whether reading a tensor would compile and run a graph, or fail."""
    return tensor.device.type == "xla" and (needs_graph(tensor) or _stays_empty(tensor))


def is_empty(tensor: Any) -> bool:
    """Whether an XLA tensor is the result of a step that is running, or that failed."""
    return bool(_native()._is_placecholder(tensor))


def _stays_empty(tensor: Any) -> bool:
    """Reading the result of a step that failed would abort the process."""
    if is_empty(tensor):
        wait()
    return is_empty(tensor)


def stored_type(tensor: Any) -> str:
    """`bf16`, `f32` and the like. With `XLA_USE_BF16` it is narrower than the tensor's dtype says."""
    found = re.search(r"XLA Shape: (\w+)", _native()._get_xla_tensor_debug_info(tensor))
    return found[1] if found else ""


def is_destroyed(tensor: Any) -> bool:
    """Whether a tensor was pending when a sync or its step failed. It has neither a value nor a way to one."""
    if tensor.device.type != "xla":
        return False
    try:
        _native()._check_tensor_need_materialization([tensor])
    except RuntimeError:
        return True
    return _stays_empty(tensor)


def needs_destroyed(tensor: Any) -> bool:
    """Whether a tensor is destroyed, or is to be computed from one that is, which would abort the process."""
    if is_destroyed(tensor) or not (tensor.is_xla and needs_graph(tensor)):
        return is_destroyed(tensor)
    try:
        return any(map(is_destroyed, graph_inputs(tensor)))
    except RuntimeError:  # the buffer of one has been deleted
        return True


def random_state() -> int | None:
    """None until the device is in use, since asking would rule SPMD out."""
    in_use = started() and _native()._xla_get_spmd_config_is_locked()
    return _native()._xla_get_rng_seed("") if in_use else None


def set_random_state(state: int | None) -> None:
    if state is not None:
        _native()._xla_set_rng_seed(state, "")
