"""`portnb rules`, `explain` and `doctor`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from shells import HAS_XLA

from portnb.cli import rules
from portnb.rules import registry


def test_every_rule_is_listed_and_has_a_page(portnb):
    listed = portnb("rules")[1].split()
    for name, rule in registry.all_rules().items():
        status, page, _ = portnb("rules", name)
        assert name in listed and status == 0 and rule.doc and rule.doc in page


def test_a_page_says_when_its_rule_is_asked(portnb):
    assert "while the cell runs" in portnb("rules", "lost-in-move")[1].rpartition("Found ")[2]
    assert "while the cell runs" not in portnb("rules", "vendor-import")[1].rpartition("Found ")[2]


def test_an_unknown_rule_gets_a_suggestion(portnb):
    status, _, errors = portnb("rules", "missing-sink")
    assert status == 2 and "missing-sync" in errors


def test_the_docs_hold_the_rules_as_they_are():
    page = Path(__file__).parents[2] / "docs/rules.md"
    assert page.read_text(encoding="utf-8") == rules.markdown(), "python -m portnb.cli.rules > docs/rules.md"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_explain_reads_a_file(portnb, tmp_path, encoding):
    (tmp_path / "log").write_text("AssertionError: Torch not compiled with CUDA enabled", encoding=encoding)
    status, said, _ = portnb("explain", tmp_path / "log")
    assert status == 0 and "device-choice" in said


def test_explain_with_an_unknown_message_and_with_none(portnb, tmp_path):
    command = [sys.executable, "-m", "portnb", "explain"]
    done = subprocess.run(command, input="OddError: nobody has seen this", capture_output=True, text=True)
    assert done.returncode == 1 and done.stdout and not done.stderr
    (tmp_path / "empty").touch()
    assert portnb("explain", tmp_path / "empty")[0] == portnb("explain", tmp_path / "missing")[0] == 2


def doctor(*flags, **environment):
    command = [sys.executable, *flags, "-m", "portnb", "doctor"]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.skipif(not HAS_XLA, reason="needs torch-xla")
def test_doctor_on_a_sound_install():
    done = doctor(COLAB_RELEASE_TAG="release")
    assert done.returncode == 0 and "match" in done.stdout and "Colab, Linux" in done.stdout


def test_doctor_says_what_to_install():
    done = doctor("-S", PYTHONPATH=str(Path(__file__).parents[2]))  # -S hides every installed package
    assert done.returncode == 1 and "not installed" in done.stdout and "pip install torch==" in done.stdout
