"""The kernel's side of `portnb port`: every cell is ported, and reports are handed over instead of shown."""

from __future__ import annotations

import base64
import pickle
from typing import Any

from IPython import get_ipython

from portnb import magics
from portnb import options as flags
from portnb.magics import front_end
from portnb.magics.extension import PortMagics
from portnb.notebook import helper_files


def _extension() -> PortMagics:
    """The extension, loaded afresh if the notebook has not got it."""
    if magics.current() is None:
        get_ipython().extension_manager.load_extension("portnb")
    extension: Any = magics.current()
    extension.shows_reports = False
    return extension


def prepare(options: str, rehearses: bool) -> str:
    """Port the next cell with these options."""
    extension = _extension()
    extension.every_cell, extension.rehearses = flags.parse(options), rehearses
    extension.session.report = None
    get_ipython().events.register("pre_run_cell", front_end.before_cell)
    return ""


def collect() -> str:
    """The last cell's report, each edited cell's text by execution count, and the fixed files, pickled."""
    extension = _extension()
    cells = extension.session.ledger.cells.values()
    edited = {cell.count: cell.text for cell in cells if cell.text != cell.original.text}
    copies = helper_files.fixed(extension.session.ledger.helpers)
    return base64.b64encode(pickle.dumps((extension.session.report, edited, copies))).decode()
