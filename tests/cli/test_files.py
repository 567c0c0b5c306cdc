"""Notebook files as users save them, and files that are not notebooks."""

import json
import os
import subprocess
import sys

import nbformat
import pytest

from portnb.notebook import files as notebook
from portnb.source.plain import Stripper

CELL = 'import torch\n设备 = "cuda"\nx = torch.ones(1).to(设备)'
VERSION_3 = {
    "nbformat": 3,
    "nbformat_minor": 0,
    "metadata": {"name": "", "authors": [{"name": "A"}]},
    "worksheets": [
        {"cells": [{"cell_type": "heading", "level": 2, "source": ["Title"], "metadata": {}}]},
        {
            "cells": [
                {"cell_type": "code", "input": CELL.splitlines(True), "language": "python", "outputs": []}
            ]
        },
    ],
}


def book_with(**fields):
    return json.dumps({"nbformat": 4, "nbformat_minor": 4, "metadata": {}, "cells": [], **fields}).encode()


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\\n", "\\r\\n").encode(),
        lambda text: json.dumps(json.loads(text), separators=(",", ":")).encode(),
        lambda text: json.dumps(json.loads(text, parse_int=float)).encode(),
        lambda text: json.dumps(VERSION_3).encode(),
    ],
    ids=["bom", "utf-16", "crlf", "crlf in cells", "one line", "4.0", "version 3"],
)
def test_each_form_reads_as_a_clean_file_does(save, portnb, saved):
    path = save(CELL, name="我的 notebook.ipynb")
    clean = portnb("check", path)
    path.write_bytes(saved(path.read_text(encoding="utf-8")))
    assert portnb("check", path) == clean and clean[0] == 1


def test_version_3_is_written_as_valid_version_4(tmp_path):
    (tmp_path / "old.ipynb").write_text(json.dumps(VERSION_3))
    notebook.write(tmp_path / "new.ipynb", notebook.read(tmp_path / "old.ipynb"))
    nbformat.validate(book := nbformat.read(tmp_path / "new.ipynb", nbformat.NO_CONVERT))
    assert [cell.source for cell in book.cells] == ["## Title", CELL]
    assert book.metadata == {"authors": [{"name": "A"}]}


@pytest.mark.parametrize("minor", range(6))
def test_reading_and_writing_changes_nothing(tmp_path, minor):
    cell = {"cell_type": "markdown", "metadata": {"mine": [1]}, "source": "half \ud83d\r\n"}
    cell |= {"id": "kept"} if minor == 5 else {}
    data = book_with(nbformat_minor=minor, cells=[cell], metadata={"colab": {"name": "数"}})
    (tmp_path / "a.ipynb").write_bytes(data)
    notebook.write(tmp_path / "b.ipynb", notebook.read(tmp_path / "a.ipynb"))
    assert json.loads((tmp_path / "b.ipynb").read_text(encoding="utf-8")) == json.loads(data)


BAD = {
    "empty": b" \n",
    "not a notebook, which is": b"import torch\n",
    "web page": b"<!DOCTYPE html><html>",
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\n",
    "not UTF-8": b'{"cells": "caf\xe9 au lait"}',
    "middle of a character": '{"cells": "数'.encode()[:-1],
    "merge conflict at line 2": b'{"cells": [\n<<<<<<< HEAD\n]}',
    "broken at line 1": b'{"cells": [1,, 2], "nbformat": 4}',
    "no `nbformat`": b"[1, 2]",
    "versions 3 and 4": book_with(nbformat=5),
    "version 3 notebook": book_with(nbformat=3, worksheets=[1]),
    "list of `cells`": book_with(cells={}),
    "cell 1 has no `cell_type`": book_with(cells=[None]),
    "cell 1 has no `source`": book_with(cells=[{"cell_type": "code", "source": [1]}]),
    "`cell_type` is 'Code'": book_with(cells=[{"cell_type": "Code", "source": "x = 1"}]),
    "`metadata`": book_with(metadata=[1]),
    "its language is R": book_with(metadata={"kernelspec": {"language": "R"}}),
    "nested past the limit": b"[" * 1_000_000,
    "limit of 100 levels": book_with(metadata={"deep": json.loads("[" * 200 + "]" * 200)}),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_gets_exit_2_and_its_cause(portnb, tmp_path, cause):
    path = tmp_path / "bad.ipynb"
    path.write_bytes(BAD[cause])
    for command in (["check", path], ["port", path, "-o", tmp_path / "out.ipynb"]):
        status, _, errors = portnb(*command)
        assert status == 2 and cause in errors and "bad.ipynb" in errors
    assert list(tmp_path.iterdir()) == [path]


def test_a_file_that_is_cut_anywhere_is_called_cut_short(save):
    path = save(CELL, metadata={"a": [True, -1.5e3, {}]})
    data = path.read_bytes()
    for length in range(1, len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(notebook.FileError, match="cut short"):
            notebook.read(path)


def test_a_file_past_the_size_limit_and_one_that_is_missing(portnb, tmp_path):
    path = tmp_path / "large.ipynb"
    assert "No such file" in portnb("check", path)[2]
    path.touch()
    os.truncate(path, notebook.LARGEST + 1)
    status, _, errors = portnb("check", path)
    assert status == 2 and "200 MB" in errors


def test_a_write_that_fails_leaves_the_old_file(save, tmp_path):
    path, out = save(nbformat.v4.new_markdown_cell("x" * 100_000)), tmp_path / "out.ipynb"
    out.write_bytes(earlier := path.read_bytes())
    full_disk = "import resource, sys, portnb.cli; resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))"
    command = [
        sys.executable,
        "-B",
        "-c",
        f"{full_disk}; sys.exit(portnb.cli.main())",
        "port",
        path,
        "-o",
        out,
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "cannot write" in done.stderr
    assert out.read_bytes() == earlier and len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("import os\n%load_ext portnb  # TPU\nx = 1\n", "import os\nx = 1\n"),
        ("x = 1\r\n%port_tpu export a.ipynb", "x = 1"),
        ("if tpu:\n    %load_ext portnb\nx = 1", "if tpu:\n    pass\nx = 1"),
        ("#@title A\n%%port_tpu --fix all\nx = 1", "#@title A\nx = 1"),
        ("!pip install -q 'portnb[xla]==0.1'\n!pip install tqdm", "!pip install tqdm"),
        ("from portnb import last_report as r\na = r()\nprint(a)\na = 1\nprint(a)", "a = 1\nprint(a)"),
        ("%pip install tqdm portnb==0.1 -q", "%pip install tqdm -q"),
        ('!uv pip install "portnb @ git+https://example.org/a/portnb.git@main" > /dev/null', ""),
        ('import importlib.util\nif not importlib.util.find_spec("portnb"):\n    %pip install ./portnb', ""),
        ("try:\n    import portnb\nexcept ImportError:\n    !pip install portnb\nx = 1", "x = 1"),
        ("!pip install portnb-extras portnb_tools", None),
        ("%%port_explain\nRuntimeError: x", ""),
        ('"""\n%load_ext portnb\n"""  # portnb: ignore', None),
        ("%load_ext portnb_extras\nimport os, portnb_tools", None),
    ],
)
def test_only_portnbs_own_lines_are_taken_out(before, after):
    assert Stripper()(before).text == (before if after is None else after)
