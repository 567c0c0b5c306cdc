"""What the panel's buttons do, and how a cell's report and panel follow the session."""

from __future__ import annotations

import os
import sys
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from IPython.display import display

from portnb.engine.session import Port
from portnb.magics import display as reports
from portnb.magics.capture import WIDGET_VIEW, Capture
from portnb.magics.progress import Progress
from portnb.magics.transform import awaits, finish
from portnb.model import Finding
from portnb.views import transcript, wording
from portnb.views.transcript import Item

if TYPE_CHECKING:
    from portnb.engine.run import Outcome
    from portnb.magics.extension import PortMagics
    from portnb.views.panel import State

MOST_PANELS = 5  # older ones are closed; their reports stay


class Controls:
    """One run's panel, and the output that holds its report. Both are drawn from the session's `Port`."""

    def __init__(self, extension: PortMagics, port: Port, output: Any):
        from portnb.views.panel import Panel  # ipywidgets is slow to import, and most cells need no panel

        self.port, self._extension, self._output = port, extension, output
        self._shown = port.report
        self._awaits = awaits(extension.session.ledger[port.key])
        self._failed_at_first = bool(port.report.error)
        self._items: list[Item] | None = None  # the output of the latest run by a button
        self.panel = Panel(self._state(), self)
        view = {"version_major": 2, "version_minor": 0, "model_id": self.panel.widget.model_id}
        fallback = "portnb's buttons appear here while the kernel runs."
        self._view = display({WIDGET_VIEW: view, "text/plain": fallback}, raw=True, display_id=True)

    def apply(self, chosen: Sequence[Finding], run: bool) -> None:
        try:
            if run:
                self._run(chosen)
            else:
                self._extension.session.apply(self.port, chosen)
        finally:
            self._extension.panels.refresh()

    def _run(self, chosen: Sequence[Finding]) -> None:
        session, shell = self._extension.session, self._extension.host.shell
        capture = Capture(shell, self._output.display_id, Progress(session).sentence, self.panel.displayed)
        try:
            with capture:
                outcome = finish(session.apply_and_run(self.port, chosen))
                self._extension.history.ran_again(self.port.key, outcome.error)
                _conclude(shell, outcome, capture)
        finally:
            self._items = capture.items
            self._draw_report()

    def undo(self) -> None:
        self._extension.session.undo()
        self._extension.panels.refresh()

    def refresh(self) -> None:
        if self._shown is not self.port.report:
            self._draw_report()
        self.panel.show(self._state())

    def close(self) -> None:
        self._view.update(
            {"text/plain": "", "text/html": ""}, raw=True
        )  # or a front end looks for the widget
        self.panel.close()

    def _state(self) -> State:
        from portnb.views.panel import State

        port, session = self.port, self._extension.session
        last = next(run for run in reversed(self._extension.history.entries) if run.key == port.key)
        return State(port.report, session.undoable is port, not self._awaits, port.outdated, not last.error)

    def _draw_report(self) -> None:
        self._shown = self.port.report
        data = reports.bundle(self._shown, rich=True)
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
    """The open panels, oldest first."""

    def __init__(self, extension: PortMagics):
        self._extension = extension
        self.open: deque[Controls] = deque()

    def offer(self, port: Port, output: Any) -> None:
        """Put a panel under a report, if there is anything to click."""
        report = port.report
        wanted = report.offers or self._extension.session.undoable is port or len(wording.graphs(report)) > 1
        if wanted and output is not None and os.environ.get("PORTNB_NO_PANEL", "") in ("", "0"):
            self.open.append(Controls(self._extension, port, output))
            while len(self.open) > MOST_PANELS:
                self.open.popleft().close()

    def outdate(self, reason: str) -> None:
        """The first reason stands."""
        for controls in self.open:
            controls.port.outdated = controls.port.outdated or reason

    def refresh(self) -> None:
        for controls in self.open:
            controls.refresh()

    def close(self) -> None:
        while self.open:
            self.open.pop().close()
