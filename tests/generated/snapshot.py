"""Runs inside a shell: records its variables and files as plain values, keyed by the path that leads to each."""

import collections
import contextlib
import copy
import json
import sqlite3
import sys
from pathlib import Path

import numpy as np
import torch

_MODULE_INTERNALS = vars(torch.nn.Module()).keys() - {"training"}


def dump(namespace, model, destination):
    on_xla = model in namespace and all(parameter.is_xla for parameter in namespace[model].parameters())
    if on_xla:
        sys.modules["torch_xla"].sync()  # one graph for all pending values, and not one for each
    roots = {name: value for name, value in namespace.items() if name[0] != "_" and name not in ("In", "Out")}
    roots |= {f"file {path}": _read(path) for path in sorted(Path().glob("*.*")) if path.is_file()}
    values = {}
    for name, value in roots.items():
        values.update(_walk(name, value, ()))
    Path(destination).write_text(json.dumps({"on_xla": on_xla, "values": values}), encoding="utf-8")


def _read(path):
    if path.suffix == ".pt":
        return torch.load(path, weights_only=False)
    if path.suffix == ".npy":
        return np.load(path)
    if path.suffix == ".db":
        with contextlib.closing(sqlite3.connect(path)) as database:
            return database.execute("select * from log").fetchall()
    return path.read_text(encoding="utf-8").splitlines()


def _walk(path, value, parents):
    """Yields (path, [description, numbers]). Devices are left out, and so are the insides of library objects."""
    if id(value) in parents:
        return
    description, numbers, children = _describe(value)
    if description is not None:
        yield path, [description, numbers]
    for suffix, child in children.items():
        yield from _walk(path + suffix, child, (*parents, id(value)))


def _describe(value):
    kind = type(value).__name__
    if isinstance(value, torch.Tensor):
        numbers = value.detach().cpu().to_dense().flatten().tolist()
        children = {".grad": value.grad} if value.is_leaf and value.requires_grad else {}
        return f"{value.dtype} {list(value.shape)}", numbers, children
    if isinstance(value, np.ndarray | np.generic):
        return f"numpy.{value.dtype} {list(value.shape)}", value.ravel().tolist(), {}
    if isinstance(value, int | float):
        return kind, [value], {}
    if value is None or isinstance(value, str):
        return f"text {value}" if kind == "str" else "None", [], {}
    if isinstance(value, list | tuple | collections.deque):
        return f"{kind} of {len(value)}", [], {f"[{i}]": item for i, item in enumerate(value)}
    if isinstance(value, dict):
        keys = [f"tensor {i}" if isinstance(key, torch.Tensor) else key for i, key in enumerate(value)]
        children = {f"[{key!r}]": item for key, item in zip(keys, value.values(), strict=True)}
        return f"{kind} of {keys}", [], children
    return None, [], {f".{name}": item for name, item in _attributes(value).items()}


def _attributes(value):
    if isinstance(value, torch.nn.Module):
        own = {name: item for name, item in vars(value).items() if name not in _MODULE_INTERNALS}
        return own | value._parameters | value._buffers | value._modules
    if isinstance(value, torch.optim.Optimizer):
        groups = value.param_groups
        state = [dict(sorted(value.state.get(p, {}).items())) for group in groups for p in group["params"]]
        return {"lr": [float(group["lr"]) for group in groups], "state": state}
    if isinstance(value, torch.optim.lr_scheduler.LRScheduler):
        return {"last_epoch": value.last_epoch}
    if isinstance(value, np.random.Generator):
        return {"next": copy.deepcopy(value).random()}
    if getattr(value, "__module__", None) == "__main__":  # the notebook's classes, instances and functions
        return {name: item for name, item in getattr(value, "__dict__", {}).items() if name[0] != "_"}
    return {}
