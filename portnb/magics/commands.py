"""`%port_tpu on`, `off`, `status`, `undo` and `export`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from IPython.core.error import UsageError

from portnb import options as flags
from portnb.magics import export_dependencies, lineup
from portnb.notebook import files as notebook
from portnb.source import edits
from portnb.views.wording import count

if TYPE_CHECKING:
    from portnb.magics.extension import PortMagics

_USAGE = (
    "%port_tpu takes on [OPTIONS], off, status, undo or export PATH. "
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
            print(export(extension, _path(rest)))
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
    ledger, report = extension.session.ledger, extension.session.report
    if extension.every_cell is None:
        lines = ["portnb: off. Only cells that start with `%%port_tpu` are ported."]
    else:
        options = flags.to_line(extension.every_cell)
        lines = [f"portnb: on{options and f', with {options}'}. Every cell is ported."]
    current = [ledger[run.entry.key] for run in lineup.choose(lineup.runs(extension.history))]
    edited = [cell for cell in (*current, *ledger.helpers.cells.values()) if cell.previous]
    for cell in edited:
        rules = ", ".join(dict.fromkeys(finding.rule for finding in ledger.applied.get(cell.key, ())))
        lines.append(f"  {edits.label(cell)}: fixed{rules and f' by {rules}'}")
    if report:
        lines.append(f"The latest ported cell, In [{report.cell}]: {report.status}, on {report.device}.")
        lines += [f"  Waiting for you: {offer.title} ({offer.place})" for offer in report.offers]
    lines.append(
        "`%port_tpu export PATH` writes a notebook with these fixes." if edited else "No fixes so far."
    )
    return "\n".join(lines)


def _path(text: str) -> Path:
    text = text.strip()
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    path = Path(os.path.expanduser(text[1:-1] if quoted else text))
    if os.path.isdir(path) or path.suffix.lower() not in ("", ".ipynb"):
        raise notebook.FileError(f"{text} is not the name of a notebook. Give one that ends in .ipynb.")
    return path if path.suffix else path.with_suffix(".ipynb")


def export(extension: PortMagics, path: Path) -> str:
    """Write the cells that have run, as ported. It replaces only an export that nobody has changed since."""
    history, real = extension.history, os.path.realpath(path)
    notebook.require_writable(path)
    if os.path.exists(path) and history.exports.get(real) != _fingerprint(path):
        raise notebook.FileError(
            f"{path} exists, and portnb does not overwrite your files. Give another name."
        )
    runs = lineup.runs(history)
    chosen = lineup.choose(runs)
    if not chosen:
        raise notebook.FileError("no cell has run to its end yet, so there is nothing to write.")
    sources = export_dependencies.complete(chosen, runs, extension.session.ledger.helpers)
    notebook.write(path, notebook.new(sources))
    history.exports[real] = _fingerprint(path)
    said = f"portnb: wrote {path}, with {count(len(sources), 'cell')}. It does not need portnb."
    if failed := [edits.label(run.cell) for run in lineup.never_mended(runs)]:
        said += f" Left out, having failed: {', '.join(failed)}."
    return said


def _fingerprint(path: Path) -> int:
    try:
        return hash(path.read_bytes())
    except OSError as error:
        raise notebook.FileError(f"cannot read {path}: {error.strerror}") from None
