"""Shows a report: as HTML in a notebook, and as text in a terminal."""

from __future__ import annotations

from typing import Any

from IPython.display import display

from portnb.model import Report
from portnb.views import text, wording

Bundle = dict[str, Any]


def bundle(report: Report, rich: bool) -> Bundle:
    from portnb.views import html  # only now, to keep `%load_ext` quick

    data = {"text/plain": text.render(report, in_notebook=True)}
    return {**data, "text/html": html.render(report)} if rich else data


def needs_attention(report: Report) -> bool:
    """Whether `--quiet` shows a report. An error about which portnb has nothing to say speaks for itself."""
    unsettled = any(not (finding.fix and finding.fix.applied) for finding in report.findings)
    return unsettled or bool(report.notes) or wording.differs(report)


def show(shell: Any, report: Report) -> Any:
    """Returns the display handle, in a notebook."""
    if not hasattr(shell, "kernel"):
        print(text.render(report, in_notebook=True))
        return None
    return display(bundle(report, rich=True), raw=True, display_id=True)
