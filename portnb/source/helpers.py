"""The user's own `.py` files beside the notebook, read as cells."""

from __future__ import annotations

import ast
import copy
import re
import sys
import tokenize
from collections.abc import Iterable, Sequence
from pathlib import Path

from portnb.model import Edit
from portnb.source import scopes
from portnb.source.cell import Cell

_LARGEST = 1_000_000  # bytes

_WRITES = re.compile(r"""\s*%%(?:write)?file +(-a +)?["']?(\S+?\.py)["']? *\r?\n""")
_GOES_TO = re.compile(r"""(?m)^\s*(?:%cd +(?:-q +)?["']?|os\.chdir\(["'])([^"'\r\n]+)""")
_ADDS_TO_PATH = re.compile(r"""(?m)^\s*sys\.path\.(?:append\(|insert\(\d+, *)["']([^"']+)["']\)""")


def written_files(cells: Iterable[Cell]) -> dict[Path, str]:
    """What `%%writefile` cells put into `.py` files, by the path from where the notebook starts."""
    folder, found = Path(), dict[Path, str]()
    for cell in cells:
        if match := _WRITES.match(cell.text):
            path = folder / match[2]
            found[path] = found.get(path, "") * bool(match[1]) + cell.text[match.end() :]
        else:
            folder = folder.joinpath(*map(str.strip, _GOES_TO.findall(cell.text)))
    return found


class Helpers:
    """Files are looked for in `folder`, or else in the working directory and on `sys.path`."""

    def __init__(self, folder: Path | None = None):
        self.folder = folder
        self.cells: dict[int, Cell] = {}  # the latest version of each
        self.known_edits: dict[str, list[tuple[str, str]]] = {}  # that the notebook imports a module with
        self.roots: dict[int, Path] = {}  # the folder that each is imported from
        self._preferred: list[Path] = []
        self._written: dict[Path, str] = {}
        self._by_module: dict[str, int | None] = {}
        self._by_file: dict[tuple[Path, str], int] = {}

    def copy(self) -> Helpers:
        """The same files, whose further edits leave these as they are."""
        other = Helpers()
        vars(other).update({name: copy.copy(value) for name, value in vars(self).items()})
        return other

    def prefer(self, folders: list[str]) -> None:
        """Look first in these folders, which a notebook puts at the front of `sys.path`."""
        self._preferred[:0] = [(self.folder or Path.cwd()) / folder for folder in folders]

    def follow(self, cells: Sequence[Cell]) -> None:
        """For cells that will not run: the files that they would write, and the folders that they would add."""
        start = folder = self.folder or Path.cwd()
        self._written = {start / path: text for path, text in written_files(cells).items()}
        for cell in cells:
            folder = folder.joinpath(*map(str.strip, _GOES_TO.findall(cell.text)))
            added = [folder, *(folder / entry for entry in _ADDS_TO_PATH.findall(cell.text))]
            self._preferred[:0] = [path for path in added if path not in (start, *self._preferred)]

    def _text(self, path: Path) -> str:
        if path in self._written:
            return self._written[path]
        if path.stat().st_size > _LARGEST:
            raise OSError("too large")
        with tokenize.open(path) as file:
            return file.read()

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

    def with_known_edits(self, cell: Cell) -> Cell:
        for old, new in self.known_edits.get(cell.module, ()):
            if (start := cell.text.find(old)) >= 0 and (new not in cell.text or old not in new):
                cell = cell.edited([Edit(cell.key, cell.version, start, start + len(old), new)])
        return cell

    def _roots(self) -> list[Path]:
        if self.folder:
            return [*self._preferred, self.folder]
        installed = (sys.prefix, sys.base_prefix)
        own = [entry for entry in sys.path if "-packages" not in entry and not entry.startswith(installed)]
        return [*self._preferred, *(Path(entry).absolute() for entry in dict.fromkeys(["", *own]))]

    def _read(self, module: str) -> int | None:
        parts = module.split(".")
        if not all(map(str.isidentifier, parts)) or parts[0] in (*sys.stdlib_module_names, "torch", "portnb"):
            return None
        for root in self._roots():
            for path in (root.joinpath(*parts[:-1], f"{parts[-1]}.py"), root.joinpath(*parts, "__init__.py")):
                try:
                    text = self._text(path)
                except (OSError, SyntaxError, UnicodeError):
                    continue
                if (path, text) not in self._by_file:
                    cell = Cell(text, path=str(path.relative_to(root)), module=module)
                    self.cells[cell.key], self.roots[cell.key] = self.with_known_edits(cell), root
                    self._by_file[path, text] = cell.key
                return self._by_file[path, text]
        return None
