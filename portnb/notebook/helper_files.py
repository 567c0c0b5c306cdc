"""Fixed copies of the user's `.py` files, in a folder beside the notebook that imports them."""

from __future__ import annotations

import ast
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from portnb.notebook import files
from portnb.notebook.additions import Draft
from portnb.notebook.files import FileError, Json
from portnb.source import edits, layout, overrides, tree
from portnb.source.helpers import Helpers
from portnb.source.overrides import FOLDER_VARIABLE

_NOTE = "README.txt"
_NOTE_TEXT = (
    "Fixed copies of a notebook's own modules. portnb replaces this folder when it writes the notebook.\n"
)
_LARGEST = 1_000_000  # bytes, for a package's other files
_CODING = re.compile(r"\A((?:#.*\n)?#.*?coding[:=]\s*)[-\w.]+")
_PUT_FIRST = f"sys.path.insert(0, {FOLDER_VARIABLE})"


@dataclass(frozen=True)
class Copy:
    module: str
    root: Path  # the folder that it is imported from
    path: str  # within that
    written: str
    text: str


def fixed(helpers: Helpers) -> list[Copy]:
    """The helper files that fixes have changed."""
    helpers.refresh()
    found = []
    for module in dict.fromkeys(cell.module for cell in list(helpers.cells.values()) if cell.previous):
        cell = helpers.find(module)
        if cell and cell.text != helpers.with_known_edits(cell.original).text:
            found.append(Copy(module, helpers.roots[cell.key], cell.path, cell.original.text, cell.text))
    return found


def folder_beside(notebook: Path) -> Path:
    return notebook.with_name(re.sub(r"[^\w.-]", "_", notebook.stem) + "_modules")


def put_in(book: Json, drafts: Sequence[Draft], copies: Sequence[Copy], folder: str) -> list[Copy]:
    """Have the notebook import the fixed files. Returns those that belong in the folder."""
    copies = [copy for copy in copies if not _edit_in_its_cell(drafts, copy)]
    if not copies:
        return []
    # A notebook that makes or downloads a file runs without any beside it, and must still do so.
    made = [c for c in copies if c.path == f"{c.module}.py" and _is_named_in(drafts, c.path)]
    for draft in drafts:
        _keep_first(draft, {copy.module for copy in copies})
    lines = [
        f"#@title Import the fixed {', '.join(copy.path for copy in copies)}",
        "import os",
        "import sys",
        "",
    ]
    lines += [f'os.makedirs("{folder}", exist_ok=True)'] if len(made) == len(copies) else []
    lines += [f'{FOLDER_VARIABLE} = os.path.realpath("{folder}", strict=True)', _PUT_FIRST]
    first = next((draft for draft in drafts if not overrides.folders_in(draft.code)), drafts[0])
    for text in ("\n".join(lines), *(f"%%writefile {folder}/{copy.path}\n{copy.text}" for copy in made)):
        files.insert_above(book, first.cell, text)
    return list(copies)


def _edit_in_its_cell(drafts: Sequence[Draft], copy: Copy) -> bool:
    for draft in reversed(drafts):
        line, _, body = draft.code.text.lstrip().partition("\n")
        writes = line.startswith(("%%writefile", "%%file")) and Path(copy.path).name in line
        if writes and body.replace("\r", "").strip() == copy.written.strip():
            draft.set(f"{line}\n{copy.text}")
            return True
    return False


def _is_named_in(drafts: Sequence[Draft], name: str) -> bool:
    lines = (line for draft in drafts for line in draft.code.lines)
    return any(re.search(rf"^[^#]*\b{re.escape(name)}\b", line) for line in lines)


def _keep_first(draft: Draft, modules: set[str]) -> None:
    """Nothing of the notebook's own may come before the copies, or be applied on top of them."""
    cell = draft.code
    changes = layout.removal(
        [call for module, (call, _) in overrides.calls_in(cell).items() if module in modules]
    )
    for statement in cell.tree.body if "sys.path" in cell.text and not overrides.folders_in(cell) else ():
        for node in tree.all_nodes(statement):
            text = tree.text(node) if isinstance(node, (ast.Expr, ast.Assign)) else ""
            if re.match(r"sys\.path(\.insert\(|\s*=|\[)", text) and text != _PUT_FIRST:
                changes += layout.after(tree.statement_of(node), _PUT_FIRST)
    if changes:
        draft.set(edits.apply(cell, changes).text)


def require_replaceable(folder: Path) -> None:
    note = folder / _NOTE
    if folder.exists() and not (note.is_file() and note.read_bytes() == _NOTE_TEXT.encode()):
        raise FileError(f"cannot write {folder}: it holds files of yours. Give the notebook another name")


def write(folder: Path, copies: Sequence[Copy]) -> None:
    """A module of a package brings the rest of it, since Python takes a package from one folder."""
    if not copies:
        return
    require_replaceable(folder)
    try:
        if not any(copy.root.resolve() == folder.resolve() for copy in copies):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            (folder / _NOTE).write_bytes(_NOTE_TEXT.encode())
        for root, package in {(c.root, Path(c.path).parts[0]) for c in copies if len(Path(c.path).parts) > 1}:
            if not (folder / package).exists():
                shutil.copytree(root / package, folder / package, False, _left_out, shutil.copyfile)
    except OSError as error:
        raise FileError(f"cannot write {folder}: {error.strerror or error}") from None
    for copy in copies:
        files.write_text(folder / copy.path, in_utf8(copy.text))


def in_utf8(text: str) -> str:
    """Source whose coding line, if it has one, names the encoding that portnb writes."""
    return _CODING.sub(r"\1utf-8", text)


def _left_out(folder: str, names: list[str]) -> list[str]:
    paths = [Path(folder, name) for name in names]
    small = [p for p in paths if p.is_dir() or (p.is_file() and p.stat().st_size <= _LARGEST)]
    return [p.name for p in paths if p not in small or p.name.startswith((".", "__pycache__"))]
