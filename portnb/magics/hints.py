"""The one line under a plain cell that fails in a way portnb knows. Nothing else changes."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

from portnb.facts.evidence import message_of

if TYPE_CHECKING:
    from portnb.magics.extension import PortMagics


def after_cell(extension: PortMagics, result: Any) -> None:
    """Call it after the history has seen the cell."""
    error, entries = result and result.error_in_exec, extension.history.entries
    if not isinstance(error, Exception) or not result.info.store_history or (entries and entries[-1].ported):
        return
    with contextlib.suppress(Exception):  # a hint is never worth a second error
        from portnb.explain import hint  # only now, to keep `%load_ext` quick

        if line := hint(message_of(error)):
            print(f"portnb: {' '.join(line.split())} Start the cell with `%%port_tpu` to port it.")
