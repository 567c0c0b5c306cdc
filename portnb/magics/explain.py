"""`%%port_explain`: the cell's body is a pasted error message."""

from __future__ import annotations

from IPython.core.error import UsageError
from IPython.display import display

from portnb.explain import explain, render


def port_explain(line: str, cell: str = "") -> None:
    """Paste an error below this line, and get its cause, the fix and the source. The paste is never run."""
    try:
        explanation = explain(f"{line}\n{cell}")
    except ValueError as refusal:
        raise UsageError(str(refusal)) from None
    display({"text/plain": render.text(explanation), "text/html": render.html(explanation)}, raw=True)
