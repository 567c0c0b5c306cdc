"""Tells what belongs to a step, and is copied and run again, from the outside, which is recorded and replayed.

What is not known to stay in memory counts as outside: environments, loaders, files, loggers, clocks.
"""

from __future__ import annotations

import re
import sys
from collections import UserDict, UserList, deque
from collections.abc import Iterable
from functools import partial
from itertools import islice
from types import BuiltinMethodType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import Any

from portnb.live import objects

CONTAINERS = (dict, list, set, deque)
GENERATORS = ("torch.Generator", "numpy.random.Generator", "numpy.random.RandomState", "random.Random")
_STATEFUL = (
    "torch.nn.Module",
    "torch.optim.Optimizer",
    "torch.optim.lr_scheduler.LRScheduler",
    "torch.amp.GradScaler",
    "torch.distributions.Distribution",
    "types.SimpleNamespace",
    "argparse.Namespace",
)
_FEEDS = (
    "torch.utils.data.Dataset",
    "torch.utils.data.DataLoader",
    "torch.utils.data.Sampler",
    "torch_xla.distributed.parallel_loader.MpDeviceLoader",
)
_COMPUTING = re.compile(
    r"(builtins|abc|typing|enum|types|dataclasses|contextlib|copy|collections|itertools|functools|_?operator"
    r"|c?math|statistics|fractions|decimal|string|re|_?bisect|_?heapq|_?random|_functools|_collections"
    r"|numpy|scipy|torch|torch_xla|_XLAC|torchvision|torchaudio|torchmetrics|torch_geometric|einops|timm"
    r"|accelerate)(\..*)?"
)
_BUT_NOT = re.compile(
    r"builtins\.(open|input|print|exec|breakpoint|help|exit|quit|id)|functools\._lru_cache_wrapper"
    r"|numpy\.(random\.(_generator\.)?default_rng|memmap)|accelerate\.(tracking|logging)\..*"
    r"|torch\.(hub|onnx|profiler|multiprocessing|distributed|utils\.tensorboard|autograd\.profiler)\..*"
    r"|torch(vision|audio)\.(datasets|io)\..*|torch_xla\.debug\..*"
)
_WRITES = re.compile(
    r"save\w*|write\w*|tofile|dump|export\w*|push_to_hub|plot|spawn|launch|\w*print|add_step_closure"
)


def is_users(value: Any) -> bool:
    """Whether a function, class or module is the user's own."""
    if type(value) is ModuleType:
        name = vars(value).get("__name__")
        return name != "__main__" and objects.is_users(type("_", (), {"__module__": name}))
    return (type(value) is FunctionType or issubclass(type(value), type)) and objects.is_users(value)


def fields_of(value: Any) -> dict[str, Any]:
    """An object's attributes, without a call of its `__getattr__`."""
    try:
        fields = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return fields if isinstance(fields, dict) else {}


def parts_of(value: Any, most: int = 200) -> list[Any]:
    if issubclass(type(value), dict):
        return list(islice(dict.values(value), most))
    if issubclass(type(value), (list, tuple, set, deque)):
        return list(islice(value, most))
    return [] if type(value) is ModuleType else list(fields_of(value).values())


def holds_tensors(value: Any, depth: int = 3) -> bool:
    if objects.is_tensor(value) or objects.is_module(value) or objects.is_optimizer(value):
        return True
    return depth > 0 and any(holds_tensors(part, depth - 1) for part in parts_of(value, 50))


def _computes(module: Any, name: Any) -> bool:
    return bool(_COMPUTING.fullmatch(str(module))) and not _BUT_NOT.fullmatch(f"{module}.{name}")


def is_copied(value: Any) -> bool:
    """Whether an object has state that a step may change, and that a copy of its fields holds."""
    kind = type(value)
    if issubclass(kind, (type, FunctionType, ModuleType)) or objects.is_instance(value, *_FEEDS, "enum.Enum"):
        return False
    if issubclass(kind, (*CONTAINERS, UserDict, UserList)) or objects.is_instance(value, *_STATEFUL):
        return True
    foreign = [base for base in kind.__mro__ if not objects.is_users(base)]
    if objects.is_users(kind) and all(_computes(base.__module__, base.__name__) for base in foreign):
        return True
    if not fields_of(value) or hasattr(kind, "__next__") or _BUT_NOT.fullmatch(_dotted(kind)):
        return False
    if kind.__module__.partition(".")[0] in sys.stdlib_module_names:
        return False
    is_environment = hasattr(kind, "reset") and hasattr(kind, "step")
    is_wrapper = hasattr(kind, "__iter__") and not hasattr(kind, "__getitem__")  # a progress bar, say
    if is_environment or is_wrapper:
        return any(map(objects.is_module, parts_of(value)))
    return kind.__module__.startswith(("accelerate.", "timm.", "torch_geometric.")) or holds_tensors(value)


def is_stream(value: Any) -> bool:
    """Whether an object gives each of its items once, and cannot be copied."""
    return hasattr(type(value), "__next__") and not is_copied(value)


def is_outside(value: Any) -> bool:
    """Whether an object's methods may reach beyond what is copied."""
    kind = type(value)
    if objects.is_instance(value, *_FEEDS):
        return True
    if _computes(kind.__module__, kind.__name__) or objects.is_tensor(value):
        return False
    return not (issubclass(kind, (tuple, type, str, int)) or is_copied(value))


def owner_of(callee: Any) -> Any:
    """The object that a callable works on, or None for a plain function or a class."""
    if type(callee) in (MethodType, BuiltinMethodType, MethodWrapperType):
        return None if issubclass(type(callee.__self__), (ModuleType, type)) else callee.__self__
    return None if issubclass(type(callee), (FunctionType, type)) else callee


def unwrapped(callee: Any) -> Any:
    while type(callee) is partial:
        callee = callee.func
    return callee


def calls_outside(callee: Any) -> bool:
    """Whether a call must not be made a second time."""
    if (owner := owner_of(callee)) is not None and is_outside(owner):
        return True
    if issubclass(type(callee), type) and any(
        (feed := objects.lookup(n)) and issubclass(callee, feed) for n in _FEEDS
    ):
        return True
    function = callee.__func__ if type(callee) is MethodType else callee
    if is_users(function) or objects.is_module(callee):
        return False
    name = name_of(callee).rpartition(".")[2]
    if _WRITES.fullmatch(name):
        return True
    if owner is not None:
        return name == "log" and owner is not callee and not objects.is_tensor(owner)
    home = getattr(callee, "__self__", None)  # native class methods, such as `Function.apply`, have no module
    module = getattr(function, "__module__", None) or getattr(home, "__module__", None)
    return not (_computes(module or getattr(home, "__name__", "torch"), name) or is_users(home))


def name_of(callee: Any) -> str:
    """`TimeLimit.step` or `time.time`. It is the same for an object and for its copy."""
    owner = owner_of(callee)
    if owner is None:
        module = str(getattr(callee, "__module__", None) or "builtins").partition(".")[0].lstrip("_")
        hidden = module in ("builtins", "io", "main__")
        return callee.__qualname__ if hidden else f"{module}.{callee.__qualname__}"
    name = fields_of(callee).get("__name__") if owner is callee else getattr(callee, "__name__", None)
    return f"{type(owner).__name__}.{name or '__call__'}"


def _dotted(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def inside(values: Iterable[Any], depth: int = 2) -> Iterable[Any]:
    """Objects, and what their attributes hold."""
    for value in values:
        yield value
        if depth and type(value) is not ModuleType and not issubclass(type(value), (*CONTAINERS, tuple)):
            yield from inside(fields_of(value).values(), depth - 1)
