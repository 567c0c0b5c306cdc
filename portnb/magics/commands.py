"""`%port_tpu on`, `off`, `status`, `undo` and `export`."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from IPython.core.error import UsageError

from portnb import options as flags
from portnb.notebook import export as exporting
from portnb.notebook import files as notebook
from portnb.notebook import helper_files, locate
from portnb.source import edits
from portnb.views import table
from portnb.views.summary import summarise
from portnb.views.wording import count

if TYPE_CHECKING:
    from portnb.magics.extension import PortMagics

_USAGE = (
    "%port_tpu takes on [OPTIONS], off, status, undo or export PATH [--from NOTEBOOK]. "
    "To port one cell, start it with %%port_tpu."
)


def run(extension: PortMagics, line: str) -> None:
    command, rest = [*line.split(maxsplit=1), "", ""][:2]
    if command == "on":
        try:
            extension.every_cell = flags.parse(rest)
        except flags.OptionError as error:
            raise UsageError(f"%port_tpu on: {error}") from None
        print("portnb: every cell that follows is ported. `%port_tpu off` stops that.")
    elif command == "off" and not rest:
        extension.every_cell = None
        print("portnb: off. The fixes so far stay.")
    elif command == "undo" and not rest:
        print(undo(extension))
    elif command == "status" and not rest:
        print(status(extension))
    elif command == "export" and rest:
        try:
            print(export(extension, *_paths(rest)))
        except notebook.FileError as error:
            raise UsageError(f"%port_tpu export: {error}") from None
    else:
        raise UsageError(_USAGE)


def undo(extension: PortMagics) -> str:
    places = extension.session.undo()
    if not places:
        return "portnb: there is nothing to undo."
    stays = "What the code computed, such as learned weights, stays."
    return f"portnb: took back the fixes to {', '.join(places)}. {stays}"


def status(extension: PortMagics) -> str:
    ledger, reports = extension.session.ledger, extension.session.reports
    if extension.every_cell is None:
        lines = ["portnb: off. Only cells that start with `%%port_tpu` are ported."]
    else:
        options = flags.to_line(extension.every_cell)
        lines = [f"portnb: on{options and f', with {options}'}. Every cell is ported."]
    current = {run.cell_id or run.raw: ledger[run.key] for run in extension.history.entries}.values()
    edited = [cell for cell in (*current, *ledger.helpers.cells.values()) if cell.previous]
    for cell in edited:
        own = (finding for finding in extension.session.fixes(cell.key) if finding.unit == cell.key)
        rules = ", ".join(dict.fromkeys(finding.rule for finding in own))
        lines.append(f"  {edits.label(cell)}: fixed{rules and f' by {rules}'}")
    lines.append(
        "`%port_tpu export PATH` writes a notebook with these fixes." if edited else "No fixes so far."
    )
    if latest := [reports[cell.key] for cell in current if cell.key in reports]:
        lines += ["", table.text(summarise(latest))]
    return "\n".join(lines)


def _paths(line: str) -> tuple[Path, Path | None]:
    """The notebook to write, and the one to start from. A name may hold spaces, with or without quotes."""
    before, *source = re.split(r"(?:^|\s)--from(?:[\s=]+|$)", line, maxsplit=1)
    if (
        source
        and not before.strip()
        and (leading := re.match(r"""(".*?"|'.*?'|.*?\.ipynb)\s+(.+)""", source[0]))
    ):
        before, source = leading[2], [leading[1]]
    if not all(text.strip() for text in (before, *source)) or before.strip().startswith("-"):
        raise UsageError(_USAGE)
    path = _path(before)
    if os.path.isdir(path) or path.suffix.lower() not in ("", ".ipynb"):
        raise notebook.FileError(f"{before} is not the name of a notebook. Give one that ends in .ipynb.")
    return path if path.suffix else path.with_suffix(".ipynb"), _path(source[0]) if source else None


def _path(text: str) -> Path:
    text = text.strip()
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    return Path(os.path.expanduser(text[1:-1] if quoted else text))


def export(extension: PortMagics, path: Path, source: Path | None) -> str:
    """Write the notebook with its fixes. It replaces only an export that nobody has changed since."""
    history, session, real = extension.history, extension.session, os.path.realpath(path)
    notebook.require_writable(path)
    is_new = not os.path.exists(path) and not os.path.exists(helper_files.folder_beside(path))
    if not is_new and history.exports.get(real) != _fingerprint(path):
        taken = path if os.path.exists(path) else helper_files.folder_beside(path)
        raise notebook.FileError(
            f"{taken} exists, and portnb does not overwrite your files. Give another name."
        )
    document, reason = (locate.at(source), "") if source else _own_document(extension)
    if document:
        made = exporting.from_document(document, history.entries, history.deleted, session)
        origin = f"It is {document.name} with the fixes, and does not need portnb."
    else:
        made = exporting.from_session(history.entries, session)
        origin = (
            f"It is this session and not your notebook, because {reason}. It has each run of a cell in its "
            "order and no Markdown, and may hold cells and text that you have since deleted. "
            "`--from NOTEBOOK` starts from your saved notebook instead."
        )
    if not made.drafts:
        raise notebook.FileError(" ".join(["there is no cell of code, so nothing to write.", *made.notes]))
    made.complete(path, session.added)
    made.write(path)
    history.exports[real] = _fingerprint(path)
    said = f"portnb: wrote {path}, with {count(len(made.book['cells']), 'cell')}. {origin}"
    return "\n  ".join([said, *made.notes])


def _own_document(extension: PortMagics) -> tuple[locate.Document | None, str]:
    try:
        document = locate.current()
    except notebook.FileError as error:
        return None, str(error).replace("cannot", "portnb cannot", 1)
    if exporting.is_of_session(document, extension.history.entries, extension.session):
        return document, ""
    return None, f"{document.name}, as last saved, holds none of the cells that ran"


def _fingerprint(path: Path) -> int:
    paths = [path, *sorted(helper_files.folder_beside(path).rglob("*.py"))]
    try:
        return hash(tuple(path.read_bytes() for path in paths if path.exists()))
    except OSError as error:
        raise notebook.FileError(f"cannot read {path}: {error.strerror}") from None
