"""The user's own `.py` files beside the notebook, read as cells."""

from __future__ import annotations

import ast
import sys
import tokenize
from pathlib import Path

from portnb.model import Edit
from portnb.source import scopes
from portnb.source.cell import Cell

_LARGEST = 1_000_000  # bytes


class Helpers:
    """Files are looked for in `folder`, or else in the working directory and on `sys.path`."""

    def __init__(self, folder: Path | None = None):
        self.folder = folder
        self.cells: dict[int, Cell] = {}  # the latest version of each
        self.known_edits: dict[str, list[tuple[str, str]]] = {}  # that the notebook imports a module with
        self._by_module: dict[str, int | None] = {}
        self._by_file: dict[tuple[Path, int], int] = {}

    def refresh(self) -> None:
        """Look at the disk again, since a cell may have written a file or changed `sys.path`."""
        self._by_module.clear()

    def find(self, module: str) -> Cell | None:
        if module not in self._by_module:
            self._by_module[module] = self._read(module)
        key = self._by_module[module]
        return None if key is None else self.cells[key]

    def imported_by(self, statement: ast.stmt) -> set[str]:
        """The helper modules that a statement imports, directly or through other helpers."""
        found: set[str] = set()
        pending = [statement]
        while pending:
            for module in scopes.modules_loaded(pending.pop()):
                if module not in found and (cell := self.find(module)):
                    found.add(module)
                    pending += cell.tree.body
        return found

    def _with_known_edits(self, cell: Cell) -> Cell:
        for old, new in self.known_edits.get(cell.module, ()):
            if (start := cell.text.find(old)) >= 0 and (new not in cell.text or old not in new):
                cell = cell.edited([Edit(cell.key, cell.version, start, start + len(old), new)])
        return cell

    def _roots(self) -> list[Path]:
        if self.folder:
            return [self.folder]
        installed = (sys.prefix, sys.base_prefix)
        own = [entry for entry in sys.path if "-packages" not in entry and not entry.startswith(installed)]
        return [Path(entry).absolute() for entry in dict.fromkeys(["", *own])]

    def _read(self, module: str) -> int | None:
        parts = module.split(".")
        if not all(map(str.isidentifier, parts)) or parts[0] in (*sys.stdlib_module_names, "torch", "portnb"):
            return None
        for root in self._roots():
            for path in (root.joinpath(*parts[:-1], f"{parts[-1]}.py"), root.joinpath(*parts, "__init__.py")):
                try:
                    stat = path.stat()
                    if stat.st_size > _LARGEST:
                        return None
                    if (path, stat.st_mtime_ns) not in self._by_file:
                        with tokenize.open(path) as file:
                            cell = Cell(file.read(), path=str(path.relative_to(root)), module=module)
                        self.cells[cell.key] = self._with_known_edits(cell)
                        self._by_file[path, stat.st_mtime_ns] = cell.key
                except (OSError, SyntaxError, UnicodeError):
                    continue
                return self._by_file[path, stat.st_mtime_ns]
        return None
