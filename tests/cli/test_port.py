"""`portnb port`, each time with a real kernel."""

import json
import shutil
import signal
import subprocess
import sys
import time
from functools import partial

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell
from shells import HAS_XLA

from portnb.cli import kernel

CHOICE = 'import torch\ndevice = torch.device("cuda" if torch.cuda.is_available() else "cpu")'
WIDGETS = "application/vnd.jupyter.widget-state+json"


@pytest.fixture
def port(portnb, tmp_path):
    """Ports a file, and gives the status, standard error, the ported notebook and the reports."""

    def run(path, *options):
        before, out, report = path.read_bytes(), tmp_path / "out.ipynb", tmp_path / "report.json"
        status, _, errors = portnb("port", path, "-o", out, "--report", report, *options)
        assert path.read_bytes() == before and "Traceback" not in errors
        nbformat.validate(book := nbformat.read(out, 4))
        return status, errors, book, json.loads(report.read_text(encoding="utf-8"))

    return run


def sources(book):
    return [cell.source for cell in book.cells]


@pytest.mark.skipif(not HAS_XLA, reason="needs torch-xla")
def test_a_notebook_comes_out_plain_and_ported(save, port, plain):
    path = save(
        "%pip install -q portnb\n%load_ext portnb",
        "%port_tpu on --fix none",
        f"{CHOICE}\n\n".replace("\n", "\r\n"),
        "%%port_tpu --write\n数据 = torch.ones(2).to(device)  # 注\n数据.device",
        "import portnb\nprint(portnb.last_report().status)",
    )
    status, errors, book, reports = port(path)
    assert status == 0 and "In [2] of 2" in errors
    first, second = sources(book)
    # The notebook's own `--fix none` held the first cell's fix back, until the second cell was ported.
    assert [report["status"] for report in reports] == ["offered", "repaired"]
    assert first == "import torch\r\nimport torch_xla\r\ndevice = torch_xla.device()\r\n\r\n"
    assert second == "数据 = torch.ones(2).to(device)  # 注\n数据.device"
    assert "portnb" not in json.dumps(book) and "widget" not in json.dumps(book)
    assert "xla" in book.cells[1].outputs[0].data["text/plain"]
    plain.run(first)
    assert "xla" in plain.run(second).value


def test_everything_else_is_kept(save, port):
    picture = new_markdown_cell("![](attachment:a.png)\r\n", attachments={"a.png": {"image/png": "AAAA"}})
    cells = [
        picture,
        new_code_cell("\n\nimport sys  # é \t\nprint(open('数 据.txt').read(), sys.prefix)\n\n"),
        new_code_cell("  \n", metadata={"colab": {"height": 3}}),
        new_code_cell("1 / 0", metadata={"tags": ["raises-exception"]}),
        new_code_cell("1 / 0", metadata={"tags": ["skip-execution"]}),
        new_code_cell("%%writefile made.txt\n%load_ext portnb"),
        new_code_cell("import ipywidgets\nipywidgets.IntSlider(7)"),
    ]
    for cell in cells:
        del cell["id"]
    metadata = {
        "kernelspec": {"name": "conda-env-gone", "display_name": "Gone"},
        "widgets": {WIDGETS: {"abc": {"model_name": "HBoxModel", "state": {}}}},
    }
    path = save(*cells, name="my 笔记/a b.ipynb", nbformat_minor=0, metadata=metadata)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    (path.parent / "数 据.txt").write_text("beside")
    status, _, book, reports = port(path)
    assert status == 0 and book.nbformat_minor == 0 and book.metadata == metadata
    assert book.cells[0] == picture
    assert [(c.source, c.metadata) for c in book.cells] == [(c.source, c.metadata) for c in cells]
    assert "".join(output.text for output in book.cells[1].outputs) == f"beside {sys.prefix}\n"
    assert list(book.cells[-1].outputs[0].data) == ["text/plain"]
    assert [report["cell"] for report in reports] == [1, 2, 3, 4]


def test_it_goes_past_a_cell_that_does_not_parse_and_stops_at_an_error(save, port):
    cells = ['print "old"', "print('next')", "%%time\nint('x')", "open('reached', 'w')"]
    path = save(*cells)
    status, errors, book, reports = port(path)
    assert status == 1 and sources(book) == cells
    assert "In [1]" in errors and "does not parse" in errors and "stopped at In [3]" in errors
    assert [report["status"] for report in reports] == ["failed", "clean", "failed"]
    assert not (path.parent / "reached").exists()


def test_a_dead_kernel_is_named_and_the_work_kept(save, port):
    path = save("print('done')", "import os\nos.write(2, b'Check failed')\nos._exit(9)", "1")
    status, errors, book, reports = port(path)
    assert status == 1 and "In [2] (`import os`): the kernel died with exit status 9" in errors
    assert book.cells[0].outputs[0].text.startswith("done") and len(book.cells) == 3
    assert "Check failed" in reports[-1]["findings"][0]["cause"]


@pytest.mark.parametrize("deaf", ["", "signal.signal(signal.SIGINT, signal.SIG_IGN)"])
def test_a_slow_cell_is_named(save, port, monkeypatch, deaf):
    monkeypatch.setattr(kernel, "GRACE", 2)
    status, errors, _, reports = port(save(f"import signal, time\n{deaf}\ntime.sleep(600)"), "--timeout", "3")
    assert status == 1 and "In [1]" in errors and "timeout of 3 s" in errors
    assert reports[0]["status"] == "failed"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_a_signal_keeps_the_work_and_writes_the_report(save, tmp_path, number):
    path = save("print('<b>done')", "import time\nopen('started', 'w').close()\ntime.sleep(600)")
    command = [sys.executable, "-m", "portnb", "port", path, "-o", "out.ipynb", "--report", "report.html"]
    heed = partial(signal.signal, number, signal.SIG_DFL)  # the tests may run under `nohup`
    with subprocess.Popen(
        command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, preexec_fn=heed
    ) as process:
        while not (tmp_path / "started").exists() and process.poll() is None:
            time.sleep(0.1)
        process.send_signal(number)
        assert "interrupted" in process.communicate(timeout=120)[1] and process.returncode == 1
    assert nbformat.read(tmp_path / "out.ipynb", 4).cells[0].outputs[0].text.startswith("<b>done")
    assert "interrupted" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-o", "in.ipynb"], "it is the input"),
        (["-o", "link.ipynb"], "it is the input"),
        (["-o", "no/out.ipynb"], "does not exist"),
        (["-o", "."], "a folder"),
        (["-o", "train.py"], "ported to a notebook"),
        (["-o", "out.ipynb", "--report", "config.json"], "not one of portnb's reports"),
        (["-o", "out.ipynb", "--report", "r.txt"], ".html or .json"),
        (["-o", "r.json", "--report", "r.json"], "both"),
        (["-o", "out.ipynb", "--timeout", "0"], "above 0"),
        (["-o", "out.ipynb", "--timeout", "nan"], "above 0"),
        (["-o", "out.ipynb", "--ignore", "missing-sink"], "missing-sync"),
        ([], "--output"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(
    save, portnb, tmp_path, monkeypatch, arguments, cause
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link.ipynb").symlink_to(save("open('ran', 'w')"))
    for name in ("train.py", "config.json"):
        (tmp_path / name).write_text("{}")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, _, errors = portnb("port", "in.ipynb", *arguments)
    assert status == 2 and cause in errors
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_run_that_stops_leaves_a_good_output_alone(save, portnb, tmp_path):
    good = save("good = True", name="out.ipynb").read_bytes()
    status, said, _ = portnb("port", save("1 / 0"), "-o", tmp_path / "out.ipynb")
    assert status == 1 and "out.partial.ipynb" in said and (tmp_path / "out.ipynb").read_bytes() == good
    assert nbformat.read(tmp_path / "out.partial.ipynb", 4).cells[0].outputs[0].ename == "ZeroDivisionError"


def test_the_report_is_written_when_the_notebook_cannot_be(save, portnb, tmp_path):
    (tmp_path / "gone").mkdir()
    path, report = save("import os\nos.rmdir('gone')"), tmp_path / "report.json"
    status, _, errors = portnb("port", path, "-o", tmp_path / "gone/out.ipynb", "--report", report)
    assert status == 2 and "does not exist" in errors
    assert json.loads(report.read_text())[0]["status"] == "clean"


def test_a_cell_of_a_later_version_is_kept(save, portnb, tmp_path):
    later = {"cell_type": "chart", "id": "a", "metadata": {}, "points": [1, 2]}
    assert portnb("port", save(later, nbformat_minor=9), "-o", tmp_path / "out.ipynb")[0] == 0
    assert json.loads((tmp_path / "out.ipynb").read_text())["cells"] == [later]


@pytest.mark.skipif(not HAS_XLA, reason="needs torch-xla")
def test_a_fixed_file_goes_beside_the_output_and_the_report_holds_only_changes(save, port, plain, tmp_path):
    tools = "import torch\ndef make():\n    return torch.ones(2).cuda()\n"
    (tmp_path / "tools.py").write_text(tools)
    status, _, book, reports = port(save("import torch, tools\nkey = 'open sesame'\nx = tools.make().cuda()"))
    assert status == 0 and (tmp_path / "tools.py").read_text() == tools
    assert "sesame" not in json.dumps(reports) and "x = tools.make().to(" in reports[0]["source"]
    shutil.copytree(tmp_path / "out_modules", plain.folder / "out_modules")
    for source in [*sources(book), "assert x.is_xla and tools.make().is_xla"]:
        plain.run(source)


def test_an_output_widget_writes_to_its_cell(save, portnb, tmp_path):
    path = save("import ipywidgets\nwith ipywidgets.Output():\n    print('inside')")
    assert portnb("port", path, "-o", tmp_path / "out.ipynb")[0] == 0
    assert "inside" in nbformat.read(tmp_path / "out.ipynb", 4).cells[0].outputs[0].text
