"""Notebook files: read as users save them, and written whole or not at all.

A notebook stays the plain JSON that it was, so that whatever portnb does not change is kept as it is.
"""

from __future__ import annotations

import json
import logging
import os
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from portnb.source.masking import split_lines

Json = dict[str, Any]

LARGEST = 200_000_000  # bytes
DEEPEST = 100  # levels of JSON
_KINDS = ("code", "markdown", "raw")
_NEWEST_MINOR = 5  # a later one may have new kinds of cell, which are kept
_TOO_DEEP = f"its JSON is nested past the limit of {DEEPEST} levels"
_LOOKALIKES = {
    b"<": "it is a web page, not a notebook; download the raw file",
    b"version https://git-lfs": "it is a Git LFS pointer, not a notebook; run `git lfs pull`",
    b"PK\x03\x04": "it is a zip archive, not a notebook",
    b"\x1f\x8b": "it is compressed with gzip, not a notebook",
}


class FileError(Exception):
    """A file cannot be read or written. The message names the file and the cause."""


class OtherLanguage(FileError):
    """A sound notebook that is not written in Python."""


def read(path: Path) -> Json:
    """The notebook, in version 4."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe
            data = b"" if size > LARGEST else file.read((size or LARGEST) + 1)
        if max(size, len(data)) > LARGEST:
            raise ValueError(f"it is larger than the limit of {LARGEST // 10**6} MB; clear its outputs")
        book = checked(_decode(data))
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise FileError(f"cannot read {path}: {error}") from None
    if (language := _language(book)) and "python" not in language.lower():
        raise OtherLanguage(f"cannot port {path}: its language is {language}, not Python")
    return book


def _decode(data: bytes) -> Any:
    start = data[:1000].removeprefix(b"\xef\xbb\xbf").lstrip()
    if not start and not data[1000:].strip():
        raise ValueError("the file is empty")
    for opening, cause in _LOOKALIKES.items():
        if start.startswith(opening):
            raise ValueError(cause)
    try:
        value = json.loads(data)  # from bytes it also reads a BOM, and UTF-16
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except UnicodeDecodeError as error:
        if error.end == len(error.object):
            raise ValueError("the file is cut short, in the middle of a character") from None
        raise ValueError(
            f"it is not UTF-8 text (byte {error.start:,}); a notebook is JSON in UTF-8"
        ) from None
    except json.JSONDecodeError as error:
        raise ValueError(_json_fault(error)) from None
    level = [value]
    for _ in range(DEEPEST + 1):
        level = [child for item in level for child in _children(item) if isinstance(child, (dict, list))]
    if level:
        raise ValueError(_TOO_DEEP)
    return value


def _children(value: Any) -> Iterable[Any]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def _json_fault(error: json.JSONDecodeError) -> str:
    place, rest = f"line {error.lineno}, column {error.colno}", error.doc[error.pos :].strip()
    if not error.doc.lstrip().startswith("{"):
        return "it is not a notebook, which is a JSON object in an .ipynb file"
    if rest.startswith("<<<<<<<"):
        return f"it holds a merge conflict at line {error.lineno}"
    ends_here = error.msg.startswith("Unterminated") or (len(rest) < 6 and not rest.endswith("}"))
    if ends_here and error.msg != "Extra data":
        return f"the file is cut short at {place}"
    return f"its JSON is broken at {place}: {error.msg.removesuffix(' at')}"


def checked(book: Any) -> Json:
    """A notebook's JSON in version 4. Raises ValueError with what is wrong."""
    if not isinstance(book, dict) or "nbformat" not in book:
        raise ValueError("it is JSON, but not a notebook: it has no `nbformat`")
    if book["nbformat"] == 3:
        book = _upgraded(book)
    elif book["nbformat"] != 4:
        raise ValueError(f"it is in nbformat {book['nbformat']!r:.20}, and portnb reads versions 3 and 4")
    if not isinstance(book.get("cells"), list):
        raise ValueError("it is not a notebook: it has no list of `cells`")
    if book.get("nbformat_minor", 0) not in range(100):
        raise ValueError("its `nbformat_minor` is not a version number")
    book.update(nbformat=4, nbformat_minor=int(book.get("nbformat_minor", 0)))  # some tools write 4.0
    _require_metadata(book, "its")
    for number, cell in enumerate(book["cells"], 1):
        if not isinstance(cell, dict) or not isinstance(cell.get("cell_type"), str):
            raise ValueError(f"cell {number} has no `cell_type`")
        if (kind := cell["cell_type"]) not in _KINDS and book["nbformat_minor"] <= _NEWEST_MINOR:
            raise ValueError(f"cell {number}'s `cell_type` is {kind!r:.30}, and not code, markdown or raw")
        lines = cell.get("source") if kind in _KINDS else ""
        if not all(isinstance(line, str) for line in (lines if isinstance(lines, list) else [lines])):
            raise ValueError(f"cell {number} has no `source` that is text")
        _require_metadata(cell, f"cell {number}'s")
        if book["nbformat_minor"] >= 5 and "id" not in cell:
            cell["id"] = _new_id()
    return book


def _require_metadata(owner: Json, whose: str) -> None:
    if owner.get("metadata") is None:
        owner["metadata"] = {}
    if not isinstance(owner["metadata"], dict):
        raise ValueError(f"{whose} `metadata` is not a JSON object")


def _upgraded(book: Json) -> Json:
    from nbformat import v3, v4

    logging.disable(logging.ERROR)  # nbformat logs the whole of each cell that strays from the old schema
    try:
        upgraded = v4.upgrade(v3.to_notebook_json({"metadata": {}, **book}))
    except Exception as error:
        raise ValueError(f"it is not a sound version 3 notebook ({type(error).__name__}: {error})") from None
    finally:
        logging.disable(logging.NOTSET)
    for transient in ("orig_nbformat", "orig_nbformat_minor"):
        upgraded.metadata.pop(transient, None)
    return upgraded


def _language(book: Json) -> str:
    for section, key in (("kernelspec", "language"), ("language_info", "name")):
        if isinstance(found := book["metadata"].get(section), dict) and isinstance(found.get(key), str):
            return found[key]
    return ""


def _new_id() -> str:
    return uuid.uuid4().hex[:8]


def code_cells(book: Json) -> list[Json]:
    return [cell for cell in book["cells"] if cell["cell_type"] == "code"]


def source(cell: Json) -> str:
    return "".join(cell["source"])


def set_source(cell: Json, text: str) -> None:
    if text != source(cell):
        cell["source"] = split_lines(text)


def tags(cell: Json) -> list[Any]:
    found = cell["metadata"].get("tags")
    return found if isinstance(found, list) else []


def new() -> Json:
    kernel = {"display_name": "Python 3", "language": "python", "name": "python3"}
    return {"cells": [], "metadata": {"kernelspec": kernel}, "nbformat": 4, "nbformat_minor": 5}


def new_cell(book: Json, text: str) -> Json:
    """A code cell that has not run, in the notebook's version of the format."""
    named = {"id": _new_id()} if book["nbformat_minor"] >= 5 else {}
    rest = {"metadata": {}, "outputs": [], "source": split_lines(text)}
    return {"cell_type": "code", "execution_count": None, **named, **rest}


def insert_above(book: Json, cell: Json, text: str) -> Json:
    index = next(index for index, other in enumerate(book["cells"]) if other is cell)
    book["cells"].insert(index, new_cell(book, text))
    return book["cells"][index]


def write(path: Path, book: Json) -> None:
    write_text(path, json.dumps(book, indent=1, ensure_ascii=False) + "\n")


def require_writable(path: Path) -> None:
    """Fail now, rather than after a notebook has run for hours."""
    folder = Path(os.path.realpath(path)).parent
    if os.path.exists(path) and not os.path.isfile(path):
        raise FileError(f"cannot write {path}: it is {'a folder' if path.is_dir() else 'not a plain file'}")
    if not os.path.isdir(folder):
        raise FileError(f"cannot write {path}: the folder {folder} does not exist")
    if not os.access(folder, os.W_OK) or (os.path.exists(path) and not os.access(path, os.W_OK)):
        raise FileError(f"cannot write {path}: permission denied")


def write_text(path: Path, text: str) -> None:
    """Write beside the file, then rename, so that a failure leaves what was there."""
    require_writable(path)
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".portnb-{_new_id()}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(text.encode(errors="backslashreplace"))  # half a surrogate pair, as JSON spells it
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)
