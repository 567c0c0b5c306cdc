import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from portnb.explain import explain, hint, render, render_text
from portnb.explain.causes import all_causes, is_telling
from portnb.rules import registry

KNOWN = Path(__file__).with_name("known_messages.txt").read_text(encoding="utf-8").splitlines()
CUDA = "AssertionError: Torch not compiled with CUDA enabled"
RULE_MESSAGES = [(r.name, m) for r in registry.all_rules().values() for m in r.messages if is_telling(m)]


def causes(paste):
    return {cause for match in explain(paste).matches for cause in match.causes}


@pytest.mark.parametrize("message", KNOWN)
def test_a_known_message_is_explained_however_it_was_pasted(message):
    wanted = causes(message)
    assert wanted and any(cause.sources for cause in wanted)
    assert any(re.search(r"^    \S", cause.details, re.MULTILINE) for cause in wanted), "no example"
    traceback = f'Traceback (most recent call last):\r\n  File "a.py", line 1\r\n    f(x)\r\n{message}'
    pastes = [
        "\n".join(message[at : at + 7] for at in range(0, len(message), 7)),
        textwrap.indent(textwrap.fill(message, 20), "> "),
        " ".join(f"\x1b[0;31m{word}\x1b[0m" for word in message.split()),
        f"运行的时候报错了：{traceback}，请问怎么解决？",
    ]
    for paste in pastes:
        assert causes(paste) >= wanted, paste


@pytest.mark.parametrize(("rule", "pattern"), RULE_MESSAGES)
@settings(max_examples=3, deadline=None, database=None, derandomize=True)
@given(data=st.data())
def test_every_message_of_every_rule_is_explained(rule, pattern, data):
    # `\b` is dropped because the generator meets it only by chance.
    letters = st.characters(min_codepoint=32, max_codepoint=126, exclude_characters="\\&[^>")
    letters |= st.sampled_from(sorted(set(pattern) & set("[>")) or ["x"])
    message = data.draw(st.from_regex(pattern.replace(r"\b", ""), fullmatch=True, alphabet=letters))
    assert rule in {cause.rule for cause in causes(message)}


def test_causes_of_one_message_can_be_told_apart():
    (match,) = explain(CUDA).matches
    answer = render.text(explain(CUDA))
    assert len(match.causes) > 1 and f"{len(match.causes)} known causes" in answer
    assert answer.count("How to tell:") == len(match.causes)


def test_each_message_of_a_log_gets_its_own_answer():
    first, second = explain("OpMethods::gru_cell Op running on CPU!\noutputs_[i]->uses().empty()").matches
    assert [cause.summary for cause in first.causes] == ["The MLU270 has no GRUCell."]
    assert "not established" in second.causes[0].summary


@pytest.mark.parametrize(
    "message",
    [
        "NameError: name 'model' is not defined",
        "KeyError: 'label'",
        "AttributeError: 'list' object has no attribute 'shape'",
        "ModuleNotFoundError: No module named 'cv2'",
        "ImportError: cannot import name 'foo' from 'bar'",
        "FileNotFoundError: [Errno 2] No such file or directory: 'data.csv'",
        'TypeError: can only concatenate str (not "int") to str',
        "RuntimeError: the flux capacitor is empty",
        "你好",
    ],
)
def test_an_unknown_message_is_called_unknown(message):
    answer, known = render_text(message)
    assert not known and "unknown" in answer and hint(message) is None


def test_a_hint_is_one_line():
    assert "\n" not in hint(CUDA) and hint("Kernel Select Failed").startswith("Ascend")


def test_empty_and_huge_pastes():
    with pytest.raises(ValueError, match="nothing to explain"):
        explain(" \n")
    log = "epoch 1 loss 0.5\n" * 500_000
    answer, known = render_text(log + CUDA)
    assert known and "were read" in answer
    with pytest.raises(ValueError, match="Paste just the part"):
        explain(log)


def test_the_paste_stays_text():
    page = render.html(explain(f"<script>alert(1)</script> {CUDA}"))
    assert "<script>" not in page and "&lt;script&gt;" in page


def test_every_cause_has_a_summary_and_details():
    assert all(cause.summary and cause.details.strip() for cause in all_causes())


def test_it_needs_neither_torch_nor_ipython():
    code = f"""
        import sys
        sys.modules.update(torch=None, IPython=None)
        from portnb import explain, rules
        assert explain.hint({CUDA!r}) and not rules.registry.broken
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(code)], check=True)


@pytest.mark.no_device
def test_the_magic_never_runs_the_paste(nb):
    result = nb.run(f"%%port_explain\nopen('ran', 'w')\n!touch ran\n{{open('ran', 'w')}}\n{CUDA}")
    assert "GPU" in result.output and not (nb.folder / "ran").exists()
