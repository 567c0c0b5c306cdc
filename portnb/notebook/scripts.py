"""A `.py` file as a notebook: a cell that starts it as `python` would, and a cell with its text."""

from __future__ import annotations

import tokenize
from collections.abc import Sequence
from pathlib import Path

from portnb.notebook import files, helper_files
from portnb.notebook.export import Export
from portnb.notebook.files import FileError, Json


def is_script(path: Path) -> bool:
    return path.suffix.lower() == ".py"


def text_of(path: Path) -> str:
    try:
        with tokenize.open(path) as file:
            return file.read()
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None
    except (SyntaxError, UnicodeError) as error:
        raise FileError(f"cannot read {path}: {error}") from None


def read(path: Path, arguments: Sequence[str] = ()) -> Json:
    """A notebook, or a script as one."""
    if not is_script(path):
        if arguments:
            raise FileError(f"cannot pass arguments to {path}: only a .py file takes them")
        return files.read(path)
    book, whole, system = files.new(), path.absolute(), "__import__('sys')"
    start = f"__file__, {system}.argv = {str(whole)!r}, {[str(path), *arguments]!r}\n"
    start += f"{system}.path.insert(0, {str(whole.parent)!r})"
    book["cells"] = [files.new_cell(book, text) for text in (start, text_of(path))]
    return book


def folder_of(path: Path) -> Path:
    """Where it runs: a script in the working directory, and a notebook in its own."""
    return Path.cwd() if is_script(path) else path.absolute().parent


def write(path: Path, ported: Export) -> None:
    folder, start = helper_files.folder_beside(path), ported.book["cells"][0]
    helper_files.write(folder, helper_files.put_in(ported.book, ported.drafts, ported.copies, folder.name))
    texts = (files.source(cell) for cell in ported.book["cells"] if cell is not start)
    text = "\n\n".join(text.rstrip("\n") for text in texts if not text.startswith("%%writefile"))
    files.write_text(path, helper_files.in_utf8(text) + "\n")
