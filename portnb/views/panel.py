"""The controls under a report: choose fixes, apply them, undo, look at a graph, copy the code.

The report is a separate output, because it has to outlive the kernel and a widget does not.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import ipywidgets as widgets

from portnb.model import Comparison, Finding, Report
from portnb.views import images, wording
from portnb.views.markup import ROOT_CLASSES, escape, prose, style

# A click made while the kernel was busy arrives as soon as it is free. Nobody reads a new report this fast.
SETTLE_SECONDS = 0.5

# The clipboard belongs to the browser, so the kernel cannot do this. Plain HTTP and some frames lack the
# clipboard API; there the older command serves.
_COPY = (
    "const button=this,code=this.dataset.code,label=this.dataset.label;"
    "const say=text=>{button.textContent=text;setTimeout(()=>button.textContent=label,2000)};"
    "const older=()=>{const area=document.createElement('textarea');area.value=code;button.after(area);"
    "area.select();const done=document.execCommand('copy');area.remove();"
    "say(done?'Copied':'Blocked: copy it from the report')};"
    "navigator.clipboard?navigator.clipboard.writeText(code).then(()=>say('Copied'),older):older()"
)


class Refused(Exception):
    """An action did nothing. The message says why."""


class Actions(Protocol):
    """What the buttons do. Each calls `Panel.show` with the outcome, or raises `Refused`."""

    def apply(self, chosen: Sequence[Finding]) -> None: ...

    def undo(self) -> None: ...


class Panel:
    """The controls for one cell's report. Display `widget`."""

    def __init__(self, report: Report, actions: Actions) -> None:
        self._actions = actions
        self._report: Report | None = None
        self._outdated = ""
        self._busy = False
        self._settled_at: dict[str, float] = {}  # for each action, when a click on it counts again
        self._parts: list[widgets.Widget] = []  # those that belong to the report now shown
        self.choices: list[tuple[Finding, widgets.Checkbox]] = []
        self.graph_buttons: list[widgets.Button] = []
        self.apply_button = widgets.Button(description="Apply and run", button_style="primary", icon="play")
        self.undo_button = widgets.Button(description="Undo", icon="undo")
        self.message = widgets.HTML()
        self.figure = widgets.HTML()
        self.widget = widgets.VBox(layout={"max_width": "1040px"})
        self._look = widgets.HTML(style(), layout={"display": "none"})
        self.apply_button.on_click(lambda _: self._click(self._apply, "Applying and running…"))
        self.undo_button.on_click(lambda _: self._click(self._undo, "Undoing…"))
        self._build(report)

    def show(self, report: Report | None) -> None:
        """Offer the controls for `report` in place of the last. None means that the fixes were undone."""
        if self.widget.comm is None:  # closed
            return
        self._outdated = ""
        self.apply_button.button_style = "primary"
        self._build(report)
        self._say("" if report else "Undone. Run the cell again to port it afresh.")

    def outdate(self, reason: str) -> None:
        """From now on, Apply and Undo only give `reason`. Graphs and copying still work."""
        self._outdated = reason or "This panel belongs to an earlier run."
        self.apply_button.button_style = ""
        for _, box in self.choices:
            box.disabled = True

    def close(self) -> None:
        """Remove the controls, and free their widgets in the kernel and the front end."""
        self.outdate("This panel was closed.")
        own = (self.widget, self.apply_button, self.undo_button, self.message, self.figure, self._look)
        _close([*own, *self._parts])
        self._report, self._parts, self.choices, self.graph_buttons = None, [], [], []

    def _click(self, action: Callable[[], None], doing: str) -> None:
        if self._outdated:
            return self._say(f"Nothing happened. {self._outdated}")
        if self._busy or time.monotonic() < self._settled_at.get(doing, 0):
            return self._say("A second click was ignored: it came before the first had finished.", keep=True)
        self._busy = True
        self._say(doing)
        progress = self.message.value
        try:
            action()
        except Refused as refusal:
            return self._say(f"Nothing happened. {refusal}")
        except KeyboardInterrupt:
            self._say("Interrupted.")
        except Exception as error:  # a callback's traceback would go to a log that nobody sees
            self._say(f"That failed. {type(error).__name__}: {error}")
        finally:
            self._busy = False
        self._settled_at[doing] = time.monotonic() + SETTLE_SECONDS
        self.message.value = self.message.value.removeprefix(progress)

    def _apply(self) -> None:
        if not self.choices:
            raise Refused("No fix is waiting.")
        chosen = [finding for finding, box in self.choices if box.value]
        if not chosen:
            raise Refused("Tick at least one fix.")
        self._actions.apply(chosen)

    def _undo(self) -> None:
        if not self._report or not wording.ported_cells(self._report):
            raise Refused("No fix is applied.")
        self._actions.undo()

    def _say(self, text: str, *, keep: bool = False) -> None:
        line = _html(f'<div class="pn-aside" role="status">{prose(text)}</div>') if text else ""
        if not keep:
            self.message.value = line
        elif line not in self.message.value:
            self.message.value += line

    def _build(self, report: Report | None) -> None:
        old, self._parts = self._parts, []
        declined = {finding.key for finding, box in self.choices if not box.value}
        self._report, self.choices, self.graph_buttons = report, [], []
        self.figure.value = ""
        findings = list(enumerate(report.findings if report else (), 1))
        rows = [self._choice(number, f) for number, f in findings if f.fix and not f.fix.applied]
        for finding, box in self.choices:
            box.value = finding.key not in declined
        cells = wording.ported_cells(report) if report else []
        buttons = [self.apply_button] if self.choices else []
        if cells:
            buttons += [self.undo_button, self._copy_buttons(cells)]
        rows += [self._row(buttons), self.message, self._row(self._graph_switch(report)), self.figure]
        self.widget.children = (self._look, *rows)
        _close(old)

    def _own(self, widget: widgets.Widget) -> widgets.Widget:
        self._parts.append(widget)
        return widget

    def _row(self, children: list[widgets.Widget], flow: str = "row wrap") -> widgets.Widget:
        return self._own(widgets.HBox(children, layout={"flex_flow": flow, "align_items": "baseline"}))

    def _choice(self, number: int, finding: Finding) -> widgets.Widget:
        assert finding.fix
        # Front ends treat a description as HTML and as maths, so the user's words go beside it.
        box = widgets.Checkbox(True, description=f"Fix {number}:", indent=False)
        box.layout.width, box.layout.flex = "auto", "0 0 auto"
        self.choices.append((finding, self._own(box)))
        why = f'<span class="pn-muted">{prose(wording.why_waiting(finding.fix))}</span>'
        label = widgets.HTML(_html(f"{prose(finding.fix.summary)} {why}"), layout={"flex": "1 1 0"})
        return self._row([box, self._own(label)], "row")

    def _copy_buttons(self, cells: list[tuple[str, str]]) -> widgets.Widget:
        buttons = []
        for name, source in cells:
            label = f"Copy {name}" if len(cells) > 1 else "Copy the ported code"
            buttons.append(
                f'<button type="button" class="jupyter-button" data-code="{escape(source)}" '
                f'data-label="{label}" onclick="{escape(_COPY)}">{label}</button>'
            )
        return self._own(widgets.HTML(_html(f'<div class="pn-copy">{"".join(buttons)}</div>')))

    def _graph_switch(self, report: Report | None) -> list[widgets.Widget]:
        """A button for each graph. None is chosen at first, because the report already shows one."""
        shared = wording.graphs(report) if report else []
        if len(shared) < 2:
            return []
        for graphs, numbers in shared:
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


def _html(content: str) -> str:
    return f'<div class="{ROOT_CLASSES}">{content}</div>'


def _close(parts: Sequence[widgets.Widget]) -> None:
    for part in parts:
        for widget in (part, part.layout, getattr(part, "style", None)):
            if widget is not None:
                widget.close()
