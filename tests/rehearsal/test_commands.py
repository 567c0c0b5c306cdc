"""How shell commands are sorted. None of them is run."""

import pytest

from portnb.rehearsal import commands


@pytest.mark.parametrize(
    "command",
    [
        "wget -q URL -O data.zip && unzip data.zip > /dev/null",
        "curl -L URL | tar xz",
        "/usr/bin/python3 -m pip install -q timm 2>&1",
        "git clone URL",
        "gsutil -m cp -r gs://bucket/data .",
        "kaggle datasets download -d name",
    ],
)
def test_a_download_gets_the_network(command):
    assert commands.only_downloads(command) and not commands.reason_to_skip(command)


@pytest.mark.parametrize(
    "command",
    [
        "curl -X POST URL",
        "curl -sF file=@model.pt URL",
        "wget --post-file model.pt URL",
        "git add . && git push",
        "gsutil cp model.pt gs://bucket/",
        "wget URL; scp model.pt host:",
        "hf upload name model.pt",
        "python train.py --epochs 90",
        "kill -9 1234",
    ],
)
def test_what_may_do_harm_is_skipped(command):
    assert commands.reason_to_skip(command) and not commands.only_downloads(command)


@pytest.mark.parametrize("command", ["ls -l", "./sync.sh", "git clone URL && ./sync.sh", "echo 'unclosed"])
def test_anything_else_runs_without_the_network(command):
    assert not commands.only_downloads(command) and not commands.reason_to_skip(command)
