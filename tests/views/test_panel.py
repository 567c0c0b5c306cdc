from dataclasses import replace

import ipywidgets
import pytest
from bs4 import BeautifulSoup
from views.samples import HOSTILE, applied, chain, figures, labels, offered, report

from portnb.model import Comparison
from portnb.views import panel as panel_module
from portnb.views.panel import Panel, Refused


class Session:
    """Actions that keep a report up to date and record what they were asked."""

    def __init__(self, *findings, **fields):
        self.report = report(*findings, **fields)
        self.panel = Panel(self.report, self)
        self.calls = []
        self.during = lambda: None

    def apply(self, chosen):
        self.during()
        self.calls.append([finding.title for finding in chosen])
        findings = (
            replace(f, fix=replace(f.fix, applied=True)) if f in chosen else f for f in self.report.findings
        )
        self.report = replace(self.report, findings=tuple(findings))
        self.panel.show(self.report)

    def undo(self):
        self.calls.append("undo")
        self.panel.show(None)


def shown(widget):
    return [widget, *(part for child in getattr(widget, "children", ()) for part in shown(child))]


def markup(panel):
    parts = (part.value for part in shown(panel.widget) if isinstance(part, ipywidgets.HTML))
    return BeautifulSoup("".join(parts), "html.parser")


def test_apply_passes_only_the_ticked_fixes_and_the_rest_stay_unticked():
    session = Session(offered(title="a"), offered(title="b"))
    panel = session.panel
    assert "It changes what the model sees." in markup(panel).text
    assert panel.undo_button not in shown(panel.widget)
    panel.choices[0][1].value = False
    panel.apply_button.click()
    assert session.calls == [["b"]] and panel.message.value == ""
    assert [(finding.title, box.value) for finding, box in panel.choices] == [("a", False)]
    assert panel.undo_button in shown(panel.widget)


def test_apply_with_nothing_ticked_says_so_and_can_be_tried_again():
    session = Session(offered())
    box = session.panel.choices[0][1]
    box.value = False
    session.panel.apply_button.click()
    assert not session.calls and "Tick at least one" in session.panel.message.value
    box.value = True
    session.panel.apply_button.click()
    assert len(session.calls) == 1


def test_undo_follows_apply_and_happens_once(monkeypatch):
    monkeypatch.setattr(panel_module, "SETTLE_SECONDS", 0)
    session = Session(offered(title="a"))
    session.panel.apply_button.click()
    session.panel.undo_button.click()
    assert "Undone" in session.panel.message.value
    session.panel.undo_button.click()
    assert session.calls == [["a"], "undo"] and "No fix is applied" in session.panel.message.value


def test_a_queued_click_does_not_apply_offers_that_the_user_has_not_seen(monkeypatch):
    monkeypatch.setattr(panel_module, "SETTLE_SECONDS", 3600)
    session = Session(offered(title="a"))
    session.report = report(offered(title="a"), offered(title="found by the run"))
    session.panel.apply_button.click()
    session.panel.apply_button.click()
    assert session.calls == [["a"]] and "second click was ignored" in session.panel.message.value


def test_a_click_during_an_action_does_nothing():
    session = Session(applied(), offered(title="a"))
    session.during = session.panel.undo_button.click
    session.panel.apply_button.click()
    assert session.calls == [["a"]]


def test_an_outdated_panel_says_why():
    session = Session(applied(), offered())
    session.panel.outdate("The cell ran again.")
    for button in (session.panel.apply_button, session.panel.undo_button):
        button.click()
        assert not session.calls and "Nothing happened. The cell ran again." in session.panel.message.value


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (Refused("The model is gone."), "Nothing happened. The model is gone."),
        (ValueError(HOSTILE), f"ValueError: {HOSTILE}"),
        (KeyboardInterrupt(), "Interrupted."),
    ],
)
def test_an_action_that_raises_is_shown_and_the_panel_goes_on(error, words):
    def fail():
        raise error

    session = Session(applied(), offered())
    session.during = fail
    session.panel.apply_button.click()
    assert words in markup(session.panel).text
    session.panel.undo_button.click()
    assert session.calls == ["undo"]


def test_graphs_switch_and_none_repeats_the_report_until_asked():
    first, second = (Comparison((chain(2, title=title),)) for title in ("first", "second"))
    assert not Session(applied(first), offered(first)).panel.graph_buttons
    panel = Session(applied(first), offered(second), offered(first)).panel
    assert [button.description for button in panel.graph_buttons] == ["Graph 1, 3", "Graph 2"]
    assert panel.figure.value == ""
    for button, title in zip(panel.graph_buttons, ("first", "second"), strict=True):
        button.click()
        assert title in labels(*figures(panel.figure.value))
    panel.graph_buttons[1].click()
    assert panel.figure.value == ""


def test_each_ported_cell_can_be_copied_exactly():
    soup = markup(Session(applied(), source=HOSTILE + "\n'x'", earlier=((2, "a = 1"),)).panel)
    copies = {button.text: button["data-code"] for button in soup("button")}
    assert copies == {"Copy In [2]": "a = 1", "Copy In [4]": HOSTILE + "\n'x'"}
    assert not soup("script")


def test_no_widget_outlives_its_panel():
    registry = getattr(ipywidgets.widgets.widget, "_instances", None)  # ipywidgets 7 keeps it on the class
    registry = ipywidgets.Widget.widgets if registry is None else registry
    before = set(registry)
    session = Session(applied(Comparison((chain(2),))), offered(Comparison((chain(3),))))
    session.panel.apply_button.click()
    session.panel.close()
    session.panel.close()
    session.panel.show(session.report)
    assert set(registry) == before
