from dataclasses import replace

import ipywidgets
import pytest
from bs4 import BeautifulSoup
from views.samples import HOSTILE, applied, chain, figures, labels, offered, report

from portnb.model import Comparison
from portnb.views import panel as panel_module
from portnb.views.panel import Panel, State


class Session:
    """Actions that keep a stack of reports, and record what they were asked."""

    def __init__(self, *findings, **fields):
        self.reports = [report(*findings)]
        self.fields = fields
        self.panel = Panel(self.state(), self)
        self.calls = []
        self.during = lambda: None

    def state(self):
        return State(self.reports[-1], can_undo=len(self.reports) > 1, **self.fields)

    def apply(self, chosen, run):
        self.during()
        self.calls.append([finding.title for finding in chosen] + ["no run"] * (not run))
        last = self.reports[-1]
        findings = (replace(f, fix=replace(f.fix, applied=True)) if f in chosen else f for f in last.findings)
        self.reports.append(replace(last, findings=tuple(findings)))
        self.panel.show(self.state())

    def undo(self):
        self.calls.append("undo")
        self.reports.pop()
        self.panel.show(self.state())


def shown(widget):
    return [widget, *(part for child in getattr(widget, "children", ()) for part in shown(child))]


def markup(panel):
    parts = (part.value for part in shown(panel.widget) if isinstance(part, ipywidgets.HTML))
    return BeautifulSoup("".join(parts), "html.parser")


def buttons(panel):
    return [part.description for part in shown(panel.widget) if isinstance(part, ipywidgets.Button)]


def test_apply_passes_only_the_ticked_fixes_and_the_rest_stay_unticked():
    session = Session(offered(title="a"), offered(title="b"))
    panel = session.panel
    assert buttons(panel) == ["Apply and run", "Apply only"]
    panel.choices[0][1].value = False
    panel.run_button.click()
    assert session.calls == [["b"]] and panel.message.value == ""
    assert [(group[0].title, box.value) for group, box in panel.choices] == [("a", False)]
    assert "Undo" in buttons(panel)


def test_apply_with_nothing_ticked_says_so_and_can_be_tried_again():
    session = Session(offered(title="a"))
    box = session.panel.choices[0][1]
    box.value = False
    session.panel.apply_button.click()
    assert not session.calls and "Tick at least one" in session.panel.message.value
    box.value = True
    session.panel.apply_button.click()
    assert session.calls == [["a", "no run"]]


def test_undo_brings_the_offer_back_and_happens_once(monkeypatch):
    monkeypatch.setattr(panel_module, "SETTLE_SECONDS", 0)
    session = Session(offered(title="a"))
    session.panel.run_button.click()
    assert buttons(session.panel) == ["Undo"]
    session.panel.undo_button.click()
    session.panel.undo_button.click()
    assert session.calls == [["a"], "undo"] and "Nothing happened" in session.panel.message.value
    assert buttons(session.panel) == ["Apply and run", "Apply only"]


def test_a_queued_click_does_not_apply_offers_that_the_user_has_not_seen(monkeypatch):
    monkeypatch.setattr(panel_module, "SETTLE_SECONDS", 3600)
    session = Session(offered(title="a"))
    session.reports = [report(offered(title="a"), offered(title="found by the run"))]
    session.panel.run_button.click()
    session.panel.run_button.click()
    assert session.calls == [["a"]] and "second click was ignored" in session.panel.message.value


def test_a_click_during_an_action_does_nothing():
    session = Session(applied(), offered(title="a"))
    session.during = session.panel.apply_button.click
    session.panel.run_button.click()
    assert session.calls == [["a"]]


def test_an_outdated_panel_says_why_and_offers_nothing():
    session = Session(applied(), offered(), outdated="The cell ran again.")
    session.panel.run_button.click()
    assert not session.calls and not buttons(session.panel)
    assert "The cell ran again." in markup(session.panel).text


@pytest.mark.parametrize(
    ("error", "words"),
    [(ValueError(HOSTILE), f"ValueError: {HOSTILE}"), (KeyboardInterrupt(), "Interrupted.")],
)
def test_an_action_that_raises_is_shown_and_the_panel_goes_on(error, words):
    def fail():
        raise error

    session = Session(offered(title="a"))
    session.during = fail
    session.panel.run_button.click()
    assert words in markup(session.panel).text
    session.during = lambda: None
    session.panel.run_button.click()
    assert session.calls == [["a"]]


def test_graphs_switch_and_none_repeats_the_report_until_asked():
    first, second = (Comparison((chain(2, title=title),)) for title in ("first", "second"))
    assert not Session(applied(first), offered(first)).panel.graph_buttons
    panel = Session(applied(first), offered(second), offered(first, title="third")).panel
    assert [button.description for button in panel.graph_buttons] == ["Graph 1, 3", "Graph 2"]
    assert panel.figure.value == ""
    for button, title in zip(panel.graph_buttons, ("first", "second"), strict=True):
        button.click()
        assert title in labels(*figures(panel.figure.value))
    panel.graph_buttons[1].click()
    assert panel.figure.value == ""


def test_no_widget_outlives_its_panel():
    registry = getattr(ipywidgets.widgets.widget, "_instances", None)  # ipywidgets 7 keeps it on the class
    registry = ipywidgets.Widget.widgets if registry is None else registry
    before = set(registry)
    session = Session(applied(Comparison((chain(2),))), offered(Comparison((chain(3),))))
    session.panel.apply_button.click()
    session.panel.close()
    session.panel.close()
    session.panel.show(session.state())
    assert set(registry) == before
