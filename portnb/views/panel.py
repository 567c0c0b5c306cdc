"""The controls under a report: choose fixes, apply them, undo, look at a graph.

The report is a separate output, because it has to outlive the kernel and a widget does not.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import ipywidgets as widgets

from portnb.model import Comparison, Finding, Report
from portnb.views import images, wording
from portnb.views.markup import ROOT_CLASSES, prose, style

# A click made while the kernel was busy arrives as soon as it is free. Nobody reads a new report this fast.
SETTLE_SECONDS = 0.5


@dataclass(frozen=True)
class State:
    """All that a panel shows follows from this."""

    report: Report
    can_undo: bool = False
    can_run: bool = True  # a button cannot run a cell that awaits
    outdated: str = ""  # why no offer can be applied any more
    has_finished: bool = False  # the cell's latest run reached its end


class Actions(Protocol):
    """What the buttons do. Each ends by calling `Panel.show` with the new state."""

    def apply(self, chosen: Sequence[Finding], run: bool) -> None: ...

    def undo(self) -> None: ...


class Panel:
    """The controls for one cell's report. Display `widget`."""

    def __init__(self, state: State, actions: Actions) -> None:
        self._actions = actions
        self._state: State | None = None
        self._busy = False
        self._settled_at: dict[str, float] = {}  # for each action, when a click on it counts again
        self._parts: list[widgets.Widget] = []  # those that belong to the state now shown
        self.choices: list[tuple[list[Finding], widgets.Checkbox]] = []
        self.graph_buttons: list[widgets.Button] = []
        self.run_button = widgets.Button(description="Apply and run", button_style="primary", icon="play")
        self.apply_button = widgets.Button(description="Apply only", icon="check")
        self.undo_button = widgets.Button(description="Undo", icon="undo")
        self.message = widgets.HTML()
        self.figure = widgets.HTML()
        self.displayed = widgets.VBox()  # the widgets, such as progress bars, of a cell that a button runs
        self.widget = widgets.VBox(layout={"max_width": "1040px"})
        self._look = widgets.HTML(style(), layout={"display": "none"})
        self.run_button.on_click(partial(self._click, partial(self._apply, True), "Applying…"))
        self.apply_button.on_click(partial(self._click, partial(self._apply, False), "Applying…"))
        self.undo_button.on_click(partial(self._click, actions.undo, "Undoing…"))
        self.show(state)

    def show(self, state: State) -> None:
        if self.widget.comm is None or _same(state, self._state):  # closed, or nothing is new
            return
        old, self._parts = self._parts, []
        declined = {f.key for findings, box in self.choices if not box.value for f in findings}
        self._state, self.choices, self.graph_buttons, self.figure.value = state, [], [], ""
        groups = enumerate(wording.groups(state.report), 1)
        offers = [(n, group) for n, group in groups if group[0].fix and not group[0].fix.applied]
        rows = [] if state.outdated else [self._choice(n, group, declined) for n, group in offers]
        buttons = [self.run_button] * bool(rows and state.can_run) + [self.apply_button] * bool(rows)
        buttons += [self.undo_button] * state.can_undo
        advice = self._own(widgets.HTML(_aside(_advice(state) if offers else "")))
        rows += [self._row(buttons), advice, self.message, self._row(self._graph_switch(state.report))]
        self.widget.children = (self._look, self.displayed, *rows, self.figure)
        _close(old)

    def close(self) -> None:
        """Remove the controls, and free their widgets in the kernel and the front end."""
        own = (self.widget, self.run_button, self.apply_button, self.undo_button, self.message, self.figure)
        _close([*own, self.displayed, self._look, *self._parts])
        self._state, self._parts, self.choices, self.graph_buttons = None, [], [], []

    def _click(self, action: Callable[[], None], doing: str, button: widgets.Button) -> None:
        if self._busy or time.monotonic() < self._settled_at.get(doing, 0):
            ignored = _aside("A second click was ignored: it came before the first had finished.")
            self.message.value = self.message.value.removesuffix(ignored) + ignored
            return
        if not any(button in getattr(part, "children", ()) for part in self._parts):
            self.message.value = _aside("Nothing happened: that click was for a button that has gone.")
            return
        self._busy, self.message.value = True, _aside(doing)
        try:
            action()
        except KeyboardInterrupt:
            self.message.value = _aside("Interrupted.")
        except Exception as error:  # a callback's traceback would go to a log that nobody sees
            self.message.value = _aside(f"That failed. {type(error).__name__}: {error}")
        finally:
            self._busy = False
        if self.message.value.startswith(_aside(doing)):
            self._settled_at[doing] = time.monotonic() + SETTLE_SECONDS
            self.message.value = self.message.value.removeprefix(_aside(doing))

    def _apply(self, run: bool) -> None:
        if chosen := [finding for findings, box in self.choices if box.value for finding in findings]:
            self._actions.apply(chosen, run)
        else:
            self.message.value = _aside("Nothing happened. Tick at least one fix.")

    def _own(self, widget: widgets.Widget) -> widgets.Widget:
        self._parts.append(widget)
        return widget

    def _row(self, children: list[widgets.Widget], flow: str = "row wrap") -> widgets.Widget:
        return self._own(widgets.HBox(children, layout={"flex_flow": flow, "align_items": "baseline"}))

    def _choice(self, number: int, findings: list[Finding], declined: Container[object]) -> widgets.Widget:
        assert findings[0].fix
        # Front ends treat a description as HTML and as maths, so the user's words go beside it.
        box = widgets.Checkbox(findings[0].key not in declined, description=f"Fix {number}:", indent=False)
        box.layout.width, box.layout.flex = "auto", "0 0 auto"
        self.choices.append((findings, self._own(box)))
        label = widgets.HTML(_html(prose(findings[0].fix.summary)), layout={"flex": "1 1 0"})
        return self._row([box, self._own(label)], "row")

    def _graph_switch(self, report: Report) -> list[widgets.Widget]:
        """A button for each graph. None is chosen at first, because the report already shows one."""
        shared = wording.graphs(report)
        for graphs, numbers in shared if len(shared) > 1 else ():
            button = widgets.Button(
                description=f"Graph {', '.join(map(str, numbers))}", layout={"width": "auto"}
            )
            button.on_click(partial(self._toggle_graph, graphs))
            self.graph_buttons.append(self._own(button))
        return list(self.graph_buttons)

    def _toggle_graph(self, graphs: Comparison, clicked: widgets.Button) -> None:
        opening = not clicked.button_style
        for button in self.graph_buttons:
            button.button_style = "info" if opening and button is clicked else ""
        self.figure.value = _html(images.comparison(graphs)) if opening else ""


def _same(state: State, shown: State | None) -> bool:
    """Reports are compared by identity, since a graph has thousands of nodes."""
    return shown is not None and state.report is shown.report and state == shown


def _advice(state: State) -> str:
    """What a click would do, said before it."""
    if state.outdated:
        return f"{state.outdated} Run this cell under `%%port_tpu` to be offered its fixes anew."
    if not state.can_run:
        return "A button cannot run a cell that awaits. Apply the fixes, and then run it yourself."
    if state.has_finished:
        again = "This cell has already run to its end. Running it again repeats its work, and trains on top"
    else:
        again = "It starts from the top, and repeats what ran before the stop: any training goes on top"
    return (
        f"Apply and run uses the text that ran as In [{state.report.cell}], without any edit you have made since. "
        f"{again} of the weights so far unless the cell makes its model anew. "
        "Apply only keeps the fixes for your own next run, and for the export."
    )


def _aside(text: str) -> str:
    return _html(f'<div class="pn-aside pn-muted" role="status">{prose(text)}</div>') if text else ""


def _html(content: str) -> str:
    return f'<div class="{ROOT_CLASSES}">{content}</div>'


def _close(parts: Sequence[widgets.Widget]) -> None:
    for part in parts:
        for widget in (part, part.layout, getattr(part, "style", None)):
            if widget is not None:
                widget.close()
