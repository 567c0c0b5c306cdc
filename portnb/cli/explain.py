"""`portnb explain`: the cause of an error message in a file, or on standard input."""

from __future__ import annotations

import argparse
import codecs
import sys
from pathlib import Path

from portnb.cli.terminal import printable
from portnb.explain import render_text
from portnb.notebook.files import FileError

_LARGEST = 20_000_000  # bytes


def run(given: argparse.Namespace) -> int:
    """The exit status is 1 for a message that portnb does not know."""
    path = None if given.file == Path("-") else given.file
    name = path or "standard input"
    try:
        answer, known = render_text(_read(path))
    except OSError as error:
        raise FileError(f"cannot read {name}: {error.strerror}") from None
    except ValueError as error:
        raise FileError(f"{name}: {error}") from None
    print(printable(answer))
    return 0 if known else 1


def _read(path: Path | None) -> str:
    if path:
        with path.open("rb") as file:
            data = file.read(_LARGEST + 1)
    else:
        if sys.stdin.isatty():
            print("Paste the error, then press Ctrl-D.", file=sys.stderr)
        data = sys.stdin.buffer.read(_LARGEST + 1)
    if len(data) > _LARGEST:
        raise ValueError(f"it is larger than the limit of {_LARGEST // 10**6} MB; give only the error")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell's `>` writes
    return data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
