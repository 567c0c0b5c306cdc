"""Finding the tensors, modules and optimizers that the user's variables hold."""

from __future__ import annotations

import itertools
import re
import sys
import types
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any

from portnb.targets import xla

HIDDEN = "_portnb_"  # the prefix of the variables that portnb's own code keeps in a running frame
_WIDTH = 200  # items looked at in one container
_NOT_THE_USERS = re.compile(rf"In|Out|exit|quit|get_ipython|_(i*|i?\d+|[iod]h)|__.*|{HIDDEN}.*")
_TORCHS_OWN = re.compile(r"_(parameters|buffers|modules|\w*hooks|\w*_weights|flat_|non_persistent)")
_LIBRARY_HOLDERS = ("torch.nn.Module", "torch.utils.data.DataLoader", "torch.utils.data.Dataset")


def lookup(dotted: str) -> Any:
    """`torch.nn.Module` and the like, or None if its package has not been imported."""
    package, *names = dotted.split(".")
    value = sys.modules.get(package)
    for name in names:
        value = getattr(value, name, None)
    return value


def is_instance(value: Any, *dotted: str) -> bool:
    """`isinstance` by dotted name, which imports nothing and asks the value nothing."""
    return any((kind := lookup(name)) is not None and issubclass(type(value), kind) for name in dotted)


def is_tensor(value: Any) -> bool:
    return is_instance(value, "torch.Tensor")


def is_module(value: Any) -> bool:
    """False until its `__init__` has called `super().__init__()`, before which nothing can be asked of it."""
    return is_instance(value, "torch.nn.Module") and "_modules" in vars(value)


def is_optimizer(value: Any) -> bool:
    return is_instance(value, "torch.optim.Optimizer")


def is_graph(value: Any) -> bool:
    """A PyTorch Geometric graph, or a batch of them, which holds tensors and has its own `.to`."""
    return is_instance(value, "torch_geometric.data.data.BaseData")


def is_users(kind: type | types.FunctionType) -> bool:
    """Whether a class or a function was defined in the notebook or in a file outside the installed packages."""
    if kind.__module__ == "__main__":
        return True
    if str(kind.__module__).partition(".")[0] in sys.stdlib_module_names:
        return False
    path = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return isinstance(path, str) and "-packages" not in path and not kind.__module__.startswith("portnb")


def is_lazy(value: Any) -> bool:
    """A parameter or buffer of a lazy layer that has not run. It has no shape, and refuses nearly every call."""
    return is_instance(value, "torch.nn.parameter.UninitializedTensorMixin")


def tensors_in(value: Any, depth: int = 3) -> list[Any]:
    """The tensors of a value that is one, or a list, tuple or dict of them. A module gives its own."""
    if is_tensor(value):
        return [value]
    if is_module(value):
        return [*value.parameters(), *value.buffers()]
    if is_optimizer(value):
        return [parameter for group in value.param_groups for parameter in group["params"]]
    if depth and is_graph(value):
        return tensors_in(value.stores, depth)
    if depth and isinstance(value, (list, tuple, Mapping, deque)):
        parts = itertools.islice(value.values() if isinstance(value, Mapping) else value, _WIDTH)
        return [tensor for part in parts for tensor in tensors_in(part, depth - 1)]
    return []


def parameter_of(layer: Any, name: str) -> Any:
    """None if it is no module, or has no such parameter of its own. A scripted one has no dict of them."""
    return layer._parameters[name] if is_module(layer) and name in layer._parameters else None


def copy_to(tensor: Any, device: Any = "cpu") -> Any:
    """On XLA a clone of a weight that has been read is destroyed by the next step, so only ours is read."""
    with xla.receiving() if tensor.is_xla and not xla.needs_graph(tensor) else nullcontext():
        return tensor.detach().clone().to(device)


def devices_of(value: Any) -> set[str]:
    """The device types, such as `cpu` and `xla`, of a value's tensors."""
    return {tensor.device.type for tensor in tensors_in(value)}


def describe(value: Any) -> str:
    """`float32 (8, 3) on xla:0`, without reading the tensor."""
    if not is_tensor(value):
        return type(value).__name__
    return f"{str(value.dtype).removeprefix('torch.')} {tuple(value.shape)} on {value.device}"


def user_variables(variables: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The variables without IPython's own, such as `_` and `Out`, and without portnb's."""
    for name, value in list(variables.items()):
        if not _NOT_THE_USERS.fullmatch(name):
            yield name, value


def descends_from(kind: type, name: str) -> bool:
    """By name, since a cell that runs again defines its classes anew."""
    return any(base.__name__ == name and is_users(base) for base in kind.__mro__)


def learns(value: Any) -> bool:
    return is_module(value) or any(tensor.requires_grad for tensor in tensors_in(value))


def survey(variables: Mapping[str, Any], depth: int = 3, limit: int = 5000) -> Iterator[tuple[str, Any]]:
    """Each object within reach of the variables, once, with an expression for it. The nearest come first.

    It enters containers and the user's own objects, and the plain attributes of modules and loaders.
    """
    seen: set[int] = set()
    pending = deque((name, value, depth) for name, value in user_variables(variables))
    while pending and len(seen) < limit:
        path, value, left = pending.popleft()
        if id(value) in seen or type(value) in (int, float, bool, bytes, type(None), types.ModuleType):
            continue
        if type(value) is not str:  # equal strings are often one object
            seen.add(id(value))
        yield path, value
        if left and type(value) is not types.FunctionType:
            pending += ((path + step, part, left - 1) for step, part in _parts(value))


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, (list, tuple)):
        if value and type(value[0]) not in (str, int, float):
            yield from ((f"[{index}]", part) for index, part in enumerate(value[:_WIDTH]))
    elif issubclass(kind, dict):
        items = itertools.islice(dict.items(value), _WIDTH)
        yield from ((f"[{key!r}]", part) for key, part in items if type(key) in (str, int))
    elif issubclass(kind, type):
        if is_users(value):
            yield from ((f".{name}", part) for name, part in vars(value).items() if not name.startswith("__"))
    elif (
        kind.__name__ in ("SimpleNamespace", "Namespace")
        or is_users(kind)
        or is_instance(value, *_LIBRARY_HOLDERS)
    ):
        try:
            fields = object.__getattribute__(value, "__dict__")
        except AttributeError:
            return
        names = itertools.filterfalse(_TORCHS_OWN.match, fields) if is_module(value) else fields
        yield from ((f".{name}", fields[name]) for name in names)


def modules(variables: Mapping[str, Any]) -> dict[str, Any]:
    """The modules that the variables hold, by expression."""
    return {path: value for path, value in survey(variables) if is_module(value)}


def optimizers(variables: Mapping[str, Any]) -> dict[str, Any]:
    """By expression, also those that a layer inside a model keeps, as in `agent.actor.optimizer`."""
    found = dict(survey(variables))
    for path, model in [(path, value) for path, value in found.items() if is_module(value)]:
        for name, layer in model.named_modules():
            if name and is_users(type(layer)):
                is_dotted = all(map(str.isidentifier, name.split(".")))
                inner = f".{name}" if is_dotted else f".get_submodule({name!r})"
                found |= {path + inner + step: part for step, part in _parts(layer)}
    paths = {id(value): path for path, value in reversed(found.items()) if is_optimizer(value)}
    return {path: value for path, value in found.items() if paths.get(id(value)) == path}
