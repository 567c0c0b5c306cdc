"""Lets a notebook use one of the user's own modules with a fix, while the file stays as it is."""

import importlib.machinery
import linecache
import sys
import tokenize
import typing


def import_with_edits(name: str, edits: list[tuple[str, str]]) -> None:
    """Have the import of your own module replace some text. Once the file has these edits, delete this call."""

    def edited(path: str) -> str:
        with tokenize.open(path) as file:
            source = file.read()
        for old, new in edits:
            if old not in source and new not in source:
                raise ImportError(f"{path} has changed, and no longer holds {old!r}")
            if new not in source or (old in source and old not in new):
                source = source.replace(old, new, 1)
        return source

    class Importer(importlib.machinery.SourceFileLoader):
        def find_spec(
            self, wanted: str, path: typing.Any, target: object = None
        ) -> importlib.machinery.ModuleSpec | None:
            spec = importlib.machinery.PathFinder.find_spec(name, path) if wanted == name else None
            if spec and spec.origin:
                spec.loader, self.path = self, spec.origin
            return spec

        def exec_module(self, module: object) -> None:
            source, label = edited(self.path), f"{self.path} (ported)"
            linecache.cache[label] = len(source), None, source.splitlines(keepends=True), label
            exec(compile(source, label, "exec"), vars(module))
            sys.meta_path[:] = [finder for finder in sys.meta_path if getattr(finder, "name", "") != name]

    loaded = str(getattr(sys.modules.get(name), "__file__", ""))
    if not loaded or "".join(linecache.getlines(f"{loaded} (ported)")) != edited(loaded):
        sys.meta_path.insert(0, Importer(name, ""))
        if loaded:
            importlib.reload(sys.modules[name])
