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
