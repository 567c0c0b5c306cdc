"""Lets a notebook use one of the user's own modules with a fix, while the file stays as it is."""

import importlib.util
import linecache
import sys


def import_with_edits(name: str, edits: list[tuple[str, str]]) -> None:
    """Import your own module with some text replaced. Once the file has these edits, delete this call."""
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"No module named {name!r}")
    with open(spec.origin, "rb") as file:
        source = importlib.util.decode_source(file.read())
    for old, new in edits:
        if old not in source and new not in source:
            raise ImportError(f"{spec.origin} has changed, and no longer holds {old!r}")
        if new not in source or (old in source and old not in new):
            source = source.replace(old, new, 1)
    label = f"{spec.origin} (ported)"
    if name not in sys.modules or "".join(linecache.getlines(label)) != source:
        linecache.cache[label] = len(source), None, source.splitlines(keepends=True), label
        module = sys.modules[name] = sys.modules.get(name) or importlib.util.module_from_spec(spec)
        exec(compile(source, label, "exec"), vars(module))
        package, _, last = name.rpartition(".")
        if package:
            setattr(sys.modules[package], last, module)
