"""What the panel's buttons do, and which panel may still act."""

from __future__ import annotations

import os
import sys
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from IPython.display import display

from portnb.engine.run import Outcome
from portnb.magics import display as reports
from portnb.magics.capture import Capture
from portnb.magics.transform import awaits, finish
from portnb.model import Finding, Options, Report
from portnb.views import transcript, wording
from portnb.views.transcript import Item

if TYPE_CHECKING:
    from portnb.magics.extension import PortMagics

MOST_PANELS = 5  # older ones are closed; their reports stay
_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


class Controls:
    """One run's panel, and the output that holds its report."""

    def __init__(self, extension: PortMagics, key: int, options: Options, report: Report, output: Any):
        from portnb.views.panel import Panel  # ipywidgets is slow to import, and most cells need no panel

        self.key = key
        self._extension, self._options, self._report, self._output = extension, options, report, output
        self._failed_at_first = bool(report.error)
        self._items: list[Item] | None = None
        self._refusal = ""
        self.panel = Panel(report, self)
        view = {"version_major": 2, "version_minor": 0, "model_id": self.panel.widget.model_id}
        fallback = "portnb's buttons appear here while the kernel runs."
        self._view = display({_WIDGET_VIEW: view, "text/plain": fallback}, raw=True, display_id=True)

    def apply(self, chosen: Sequence[Finding]) -> None:
        from portnb.views.panel import Refused

        extension, shell = self._extension, self._extension.host.shell
        cell = extension.session.ledger[self.key]
        if awaits(cell):
            raise Refused("A button cannot run a cell that awaits. Add `--fix all` and run the cell again.")
        capture = Capture(shell, self._output.display_id)
        try:
            with capture:
                outcome = finish(extension.session.run(cell, self._options, chosen))
                self._report = outcome.report
                _conclude(shell, outcome, capture)
                extension.history.ran_again(self.key, outcome.error)
        finally:
            self._items = capture.items
            self._update()
            self.panel.show(self._report)

    def undo(self) -> None:
        from portnb.views.panel import Refused

        session = self._extension.session
        if session.undoable != self.key:
            raise Refused("Later fixes must be taken back first, with `%port_tpu undo`.")
        while session.undoable == self.key:  # the cell's own run, and each Apply
            session.undo()
        self._extension.history.undone(self.key)
        self.undone()
        self.panel.show(None)

    def undone(self) -> None:
        """Have the saved report say that its fixes are no longer in force."""
        why = "It was applied, and then taken back. What the code computed, such as learned weights, stays."
        findings = (
            replace(f, fix=replace(f.fix, applied=False, waiting=why)) if f.fix and f.fix.applied else f
            for f in self._report.findings
        )
        self._report = replace(self._report, findings=tuple(findings), earlier=())
        self._update()

    def outdate(self, reason: str) -> None:
        """The first reason stands."""
        self._refusal = self._refusal or reason
        self.panel.outdate(self._refusal)

    def close(self) -> None:
        self._view.update({"text/plain": ""}, raw=True)  # or a front end looks for the widget
        self.panel.close()

    def _update(self) -> None:
        data = reports.bundle(self._report, rich=True)
        if self._items is not None:
            heading = "Apply and run ran the cell again."
            if self._failed_at_first:
                heading += " The traceback under the buttons is from its first run."
            data["text/plain"] = f"{transcript.text(heading, self._items)}\n{data['text/plain']}"
            data["text/html"] = transcript.html(heading, self._items) + data["text/html"]
        self._output.update(data, raw=True)


def _conclude(shell: Any, outcome: Outcome, capture: Capture) -> None:
    """What IPython does at the end of a cell."""
    if (error := outcome.error) is not None:
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
        lines = shell.InteractiveTB.structured_traceback(type(error), error, error.__traceback__, tb_offset=0)
        capture.add(Item("error", {"text/plain": "\n".join(lines)}))
    elif outcome.value is not None:
        display(outcome.value)
    shell.events.trigger("post_execute")  # matplotlib shows its figures here


class Panels:
    """The open panels, oldest first. Only the last can act."""

    def __init__(self, extension: PortMagics):
        self._extension = extension
        self.open: deque[Controls] = deque()

    def offer(self, key: int, options: Options, report: Report, output: Any) -> None:
        """Put a panel under a report, if there is anything to click."""
        wanted = report.offers or wording.ported_cells(report) or len(wording.graphs(report)) > 1
        if wanted and output is not None and os.environ.get("PORTNB_NO_PANEL", "") in ("", "0"):
            self.open.append(Controls(self._extension, key, options, report, output))
            while len(self.open) > MOST_PANELS:
                self.open.popleft().close()

    def outdate(self, reason: str) -> None:
        if self.open:
            self.open[-1].outdate(reason)

    def undone(self, key: int) -> None:
        """`%port_tpu undo` has taken back a cell's fixes."""
        self.outdate("`%port_tpu undo` has changed the code since. Run the cell again.")
        for controls in self.open:
            if controls.key == key:
                controls.undone()

    def close(self) -> None:
        while self.open:
            self.open.pop().close()
