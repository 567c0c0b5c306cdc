"""Shows a report: as HTML with a panel in a notebook, and as text in a terminal."""

from __future__ import annotations

from typing import Any

from IPython.display import display

from portnb.model import Report
from portnb.views import html, text


def bundle(report: Report, rich: bool) -> dict[str, str]:
    data = {"text/plain": text.render(report)}
    return {**data, "text/html": html.render(report)} if rich else data


def show(shell: Any, report: Report) -> Any:
    """Returns the display handle, in a notebook."""
    if not hasattr(shell, "kernel"):
        print(text.render(report))
        return None
    return display(bundle(report, rich=True), raw=True, display_id=True)
