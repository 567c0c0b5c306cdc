from dataclasses import replace

from views import samples
from views.samples import applied, offered, report

from portnb.model import Finding
from portnb.views.text import render


def test_a_clean_report_is_one_line():
    assert render(report()) == f"portnb: nothing to fix, ran on xla:0. {samples.CPU_NOTE}"


def test_an_offer_shows_its_place_reason_risk_and_diff():
    assert render(report(offered())).split("\n")[2:] == [
        "1. The last batch compiles again (In [3], line 1) [short-batch]",
        "   `loader` ends in a batch of 17.",
        "   Offered: Drop the short last batch with `drop_last=True`.",
        "   Why it waits: It changes what the model sees.",
        "   Risk: The model sees 17 fewer samples in each epoch.",
        "     --- In [3]",
        "     +++ In [3]",
        "     @@ -1 +1 @@",
        "     -loader = DataLoader(data, batch_size=64)",
        "     +loader = DataLoader(data, batch_size=64, drop_last=True)",
    ]


def test_one_fault_in_several_places_is_one_finding_and_each_reason_is_given_once():
    first = offered()
    risky = replace(first, title="Other", fix=replace(first.fix, risk="It guesses.", waiting="It guesses."))
    text = render(report(first, replace(first, line=7), replace(first, title="Third"), risky))
    assert text.startswith("portnb: 3 fixes wait for you.") and "(In [3], lines 1, 7)" in text
    assert text.count("It changes what the model sees.") == text.count("It guesses.") == 1


def test_a_pasted_definition_takes_one_line_of_a_diff():
    helper = 'def helper(x):\n    """What it does."""\n' + "    x += 1\n" * 9 + "    return x\n\n\n"
    text = render(report(applied(), diff=samples.unified("In [4]", "y = f(x)", f"{helper}y = helper(x)")))
    assert "14 lines that define helper" in text and "x += 1" not in text and "+y = helper(x)" in text


def test_errors_checks_notes_and_steps_are_all_there():
    fields = {"checks": samples.CHECKS, "notes": ("A rule crashed.",), "steps": samples.steps()}
    text = render(report(applied(), error="ValueError: no", unfixed=True, **fields))
    assert text.startswith("portnb: no fix is known for this error, 1 fix applied, 1 check differed.")
    for part in (
        "ValueError: no",
        "Not checked: dropout masks",
        "Note: A rule crashed.",
        "After the fix: 1 c",
    ):
        assert part in text


def test_the_users_text_cannot_drive_the_terminal():
    assert "1. \\x1b[2J 模型" in render(report(Finding("\x1b[2J 模型", "cause")))
