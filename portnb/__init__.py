"""Port a PyTorch notebook to the TPU. Start with `%load_ext portnb`, then put `%%port_tpu` on a cell."""

from __future__ import annotations

import gc
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from portnb.views.html import ShareableReport

__version__ = "0.1.0"
__all__ = ["last_report"]


def last_report() -> ShareableReport | None:
    """The report of the latest ported cell, or None before the first."""
    from portnb import magics

    return magics.last_report()


def load_ipython_extension(shell: Any) -> None:
    collecting = gc.isenabled()
    gc.disable()  # importing makes many objects and no garbage, and each collection scans the whole kernel
    try:
        from portnb import magics

        magics.load(shell)
    finally:
        if collecting:
            gc.enable()


def unload_ipython_extension(shell: Any) -> None:
    from portnb import magics

    magics.unload(shell)
