"""Finding the notebook that a kernel serves. The kernel itself sees only the cells that it is sent."""

from __future__ import annotations

import math
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from portnb.notebook import files
from portnb.notebook.files import FileError, Json

_PATIENCE = 30  # seconds for Colab to answer


@dataclass(frozen=True)
class Document:
    book: Json
    name: str
    saved_at: float = math.inf  # a front end's own copy is never behind


def at(path: Path) -> Document:
    return Document(files.read(path), path.name, path.stat().st_mtime)


def current() -> Document:
    """The notebook as Colab shows it, or as Jupyter last saved it. Raises FileError with the reason."""
    if colab := sys.modules.get("google.colab._message"):
        try:
            answer = colab.blocking_request("get_ipynb", timeout_sec=_PATIENCE)
            return Document(files.checked(answer["ipynb"]), "this Colab notebook")
        except Exception:  # the call is private, and gives None on a timeout
            raise FileError("Colab did not hand over the notebook") from None
    if name := os.environ.get("JPY_SESSION_NAME"):
        return at(Path(name))
    raise FileError("this front end does not say where the notebook is")


def cell_id(cell: Json) -> object:
    """What the front end calls a cell when it runs it. Colab keeps that in the metadata."""
    found = cell["metadata"].get("id") or cell.get("id")
    return found if isinstance(found, str) else None
