import json
import subprocess
import sys
from dataclasses import replace

from bs4 import BeautifulSoup
from views import samples
from views.samples import HOSTILE, applied, figures, labels, offered, report, unified

from portnb.model import Check, Comparison, Finding, Fix, Graph, Node, Step
from portnb.views import diff, html


def read(markup):
    soup = BeautifulSoup(markup, "html.parser")
    for style in soup("style"):
        style.extract()
    return soup


def pair(length=3):
    return Comparison((samples.chain(length, {1: "removed"}),), (samples.chain(length, {1: "added"}),))


def test_a_clean_report_is_one_line_that_names_the_device():
    markup = html.render(report(steps=samples.steps()))
    assert read(markup).get_text() == f"portnb: nothing to fix, ran on xla:0. {samples.CPU_NOTE}"
    assert len(markup) < 300


def test_a_clean_report_keeps_its_notes_and_checks():
    text = read(html.render(report(notes=("A rule crashed.",), checks=samples.CHECKS[:1]))).get_text()
    assert "A rule crashed." in text and "within 1e-5" in text


def test_a_check_that_differed_is_not_called_nothing_to_fix():
    soup = read(html.render(report(checks=samples.CHECKS)))
    assert "nothing to fix" not in soup.get_text().lower()
    assert "first at fc1.weight" in soup.select_one("details[open]").get_text()


def test_findings_say_what_was_applied_and_why_the_rest_waits():
    soup = read(html.render(report(applied(), offered())))
    assert soup.select_one(".pn-headline").text == "1 fix applied, 1 fix waits for you"
    first, second = (body.get_text() for body in soup.select(".pn-body"))
    assert "Applied" in first and "Why it waits" not in first
    assert "Why it waits: It changes what the model sees." in second
    assert "Risk: The model sees 17 fewer" in second
    assert "drop_last=True" in [code.text for code in soup("code")]
    assert [place.text for place in soup.select(".pn-place")] == ["In [2], line 1", "In [3], line 1"]


def test_the_ported_code_is_exact_and_earlier_cells_come_first():
    source = "if a < b:\n\tprint('&amp;')"
    soup = read(html.render(report(applied(), source=source, earlier=((2, "import torch_xla"),))))
    assert [block.text for block in soup.select(".pn-source")] == ["import torch_xla", source]
    assert [button.text for button in soup("button")] == ["Copy In [2]", "Copy In [4]"]
    assert not read(html.render(report(offered()))).select(".pn-source")


def test_a_page_holds_the_changed_lines_and_no_other():
    source = f"password = 'open sesame'\nx = load(token='hf_{'a' * 30}').cuda()"
    fix = Fix(
        "safe", "Move.", applied=True, diff=unified("In [4]", source, source.replace("cuda()", "to(d)"))
    )
    page = html.page([report(Finding("t", "c", fix=fix), source=source)])
    assert "sesame" not in page and "hf_a" not in page and ".to(d)" in read(page).get_text()


def test_the_users_text_stays_text_everywhere():
    text = HOSTILE + "\udc80\x00"
    fix = Fix("unsafe", text, risk=text, waiting=text, diff=unified(text, "a", text))
    graphs = Comparison(
        (Graph(text, (Node(0, text, text, text, mark="failing", where=text),)),), (), text, text
    )
    finding = Finding(text, f"`{text}`", path=text, fix=fix, graphs=graphs, rule=text)
    hostile = report(finding, source=text, error=text, notes=(text,), earlier=((1, text),))
    hostile = replace(hostile, device=text, device_note=text, checks=(Check(text, "differed", text),))
    page = html.page([hostile]).encode().decode()
    soup = read(page)
    assert not soup("script")
    assert soup.get_text().count(HOSTILE) == 14
    assert "mathjax_ignore" in soup.select_one(".portnb")["class"]
    assert len(figures(page)) == 1


def test_a_diff_of_several_cells_has_a_block_for_each():
    soup = read(diff.render(unified("In [1]", "-- x\ny = f(a)", "y = f(b)") + unified("In [2]", "p", "p\nq")))
    assert [unit.text for unit in soup.select(".pn-unit")] == ["In [1]", "In [2]"]
    assert [block.text for block in soup("pre")] == ["- -- x\n- y = f(a)\n+ y = f(b)\n", "  p\n+ q\n"]
    assert [word.text for word in soup.select(".pn-gone, .pn-come")] == ["a", "b"]


def test_diff_lines_are_numbered_from_their_hunks():
    soup = read(diff.render("--- a\n+++ a\n@@ -4,2 +4,3 @@\n p\n-q\n+r\n+s\n@@ -20 +21 @@\n-t\n+u\n"))
    assert [sign["data-line"] for sign in soup.select(".pn-sign")] == ["4", "5", "5", "6", "", "20", "21"]


def test_a_long_diff_is_folded_but_whole():
    soup = read(diff.render(unified("In [1]", "", "\n".join(f"x{i} = 0" for i in range(99)))))
    assert "x98 = 0" in soup.select_one("details:not([open])").text


def test_figures_are_bounded_and_only_the_first_is_open():
    markup = html.render(report(*(replace(applied(pair()), title=str(n)) for n in range(6))))
    folds = [image.find_parent("details") for image in read(markup)("img")]
    assert [fold.has_attr("open") for fold in folds] == [True] + [False] * (html.MOST_FIGURES - 1)
    assert markup.count("left out") == 6 - html.MOST_FIGURES


def test_a_shared_graph_is_shown_once():
    graphs = pair()
    markup = html.render(report(applied(graphs), offered(graphs)))
    assert len(figures(markup)) == 1 and "of findings 1, 2" in markup


def test_a_fault_in_drawing_costs_only_the_figure():
    broken = Comparison((Graph("broken", (Node(0, None),)),))
    markup = html.render(report(applied(broken), offered(pair())))
    assert "could not be drawn" in markup and "torch_xla.sync()" in markup
    assert len(figures(markup)) == 1


def test_steps_are_plotted_and_counted_before_and_after():
    markup = html.render(report(applied(), steps=samples.steps(6, 24)))
    text = read(markup).get_text()
    assert "Before the fix: 6 compiles, 12 executions and 0 CPU fallbacks in 6 steps" in text
    assert "After the fix: 1 compile, 24 executions" in text
    assert {"compiled", "fix applied"} <= set(labels(figures(markup)[0]))


def test_a_long_run_makes_a_small_plot():
    [plot] = figures(html.render(report(applied(), steps=tuple(Step(i, 0.0) for i in range(20_000)))))
    assert len(plot) < 40_000 and "fix applied" not in labels(plot)


def test_a_page_loads_nothing_from_elsewhere():
    soup = BeautifulSoup(html.page([report(), report(applied(pair()))]), "html.parser")
    assert len(soup.select(".portnb")) == 2 and not soup(["link", "script"])
    assert [image["src"][:5] for image in soup.select("[src]")] == ["data:"]


def test_a_report_without_figures_imports_nothing_heavy():
    code = (
        "import json, sys; from portnb.model import *; from portnb.views import html, text;"
        "r = Report(1, '', findings=(Finding('t', 'c'),)); html.render(r); text.render(r);"
        "print(json.dumps(list(sys.modules)))"
    )
    loaded = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert not {"matplotlib", "ipywidgets", "torch", "fast_sugiyama"} & set(loaded)
