"""`%port_tpu status` and `export`, and the hint under a plain cell."""

import json

import nbformat
import pytest

no_device = pytest.mark.no_device
CHOICE = 'device = torch.device("cuda" if torch.cuda.is_available() else "cpu")'


def exported(nb, name="out.ipynb"):
    nb.run(f"%port_tpu export {name}")
    book = nbformat.read(nb.folder / name, 4)
    nbformat.validate(book)
    return [cell.source for cell in book.cells]


def run_all(shell, sources):
    for source in sources:
        shell.run(source)


def run_as(nb, cell_id, source):
    """Run a cell as a front end that names its cells does. Old IPython has no such argument."""
    if not nb._ask("evaluate", "'cell_id' in shell.run_cell.__code__.co_varnames"):
        pytest.skip("this IPython takes no cell ids")
    return nb._ask("evaluate", f"shell.run_cell({source!r}, store_history=True, cell_id={cell_id!r}).success")


def test_export_puts_fixes_in_earlier_cells(nb, plain):
    nb.run(f"import torch\n{CHOICE}")
    nb.port("x = torch.ones(2).to(device)")
    nb.run("import portnb\nreport = portnb.last_report()\nprint(report.status)")
    nb.run("%port_tpu status")
    sources = exported(nb)
    assert len(sources) == 2 and "torch_xla.device()" in sources[0]
    assert "port" not in "".join(sources).replace("import", "")
    run_all(plain, [*sources, "assert x.device.type == 'xla'"])


def test_the_import_that_a_failed_version_got_is_not_lost(nb, plain):
    nb.run("import torch")
    nb.port(f"{CHOICE}\nx = torch.onse(2).to(device)", fails=True)
    nb.port(f"{CHOICE}\nx = torch.ones(2).to(device)")
    sources = exported(nb)
    assert "onse" not in "".join(sources)
    run_all(plain, [*sources, "assert x.device.type == 'xla'"])


def test_a_helper_fix_survives_the_cell_that_first_imported_it(nb, plain):
    for shell in (nb, plain):
        (shell.folder / "tools.py").write_text(
            'import torch\ndef make(n):\n    return torch.ones(n).to(torch.device("cuda"))\n'
        )
    nb.port("import tools\nx = tools.make(2)")
    nb.port("import tools\nx = tools.make(3)")
    run_all(plain, [*exported(nb), "assert x.device.type == 'xla' and len(x) == 3"])


@no_device
@pytest.mark.parametrize(
    ("ran", "kept"),
    [
        (["a = 1", "b = a", "b = a"], [0, 1]),
        (["a = 1", "b = a", "a = 1", "b = a"], [0, 1]),
        (["a = 1", "b = a", "a = 1", "c = a + b"], [0, 1, 3]),
        (["rate = 0.1", "step = rate * 2", "rate = 0.2", "step = rate * 2"], [2, 3]),
        (["a = 1", "b = a / 0", "b = a / 2"], [0, 2]),
        (["a = 1", "def (", "b = a"], [0, 2]),
        (["x = 1", "x = x + 1", "x = x + 2"], [0, 1, 2]),
        (["a = 1", "print(a)", "print(a + 1)"], [0, 1, 2]),
        (["size = 1", "small = [size]", "size = 2", "large = {size}"], [0, 1, 2, 3]),
        (["log = []", "log.append(1)", "log = []", "n = len(log)"], [0, 1, 2, 3]),
        (["a = 1", "raise KeyboardInterrupt"], [0, 1]),
    ],
)
def test_export_without_cell_ids(nb, ran, kept):
    for source in ran:
        nb.attempt(source)
    assert exported(nb) == [ran[index] for index in kept]


@no_device
def test_export_with_cell_ids(nb):
    run_as(nb, "a", "rate = 1")
    run_as(nb, "b", "steps = [rate]")
    run_as(nb, "c", "steps.append(0)")
    run_as(nb, "d", "steps.append(0)")
    run_as(nb, "e", "def halve(n):\n    return n / 2")
    run_as(nb, "a", "rate = halve(1)")
    assert not run_as(nb, "b", "steps = [rate / 0]")
    expected = ["def halve(n):\n    return n / 2", "rate = halve(1)", "steps = [rate]"]
    assert exported(nb) == [*expected, "steps.append(0)", "steps.append(0)"]


@no_device
@pytest.mark.parametrize("magic", ["", "%%port_tpu\n"])
def test_what_a_cell_made_before_it_failed_is_kept_if_needed(nb, plain, magic):
    nb.attempt(
        magic + "import math\nunused = 0\nbase = 4\nroots = [math.sqrt(base)]\nroots.append(3)\nroots.pop(9)"
    )
    nb.run("total = sum(roots)")
    assert "having failed: In [2]" in nb.run("%port_tpu export out.ipynb").output
    sources = exported(nb)
    assert "unused" not in "".join(sources)
    run_all(plain, [*sources, "assert total == 5"])


@no_device
def test_cells_from_before_the_extension_was_loaded(nb):
    nb.run("%unload_ext portnb")
    for source in ["a = 1", "def (", "print(a / 0)", "b = a"]:
        nb.attempt(source)
    nb.run("%load_ext portnb\nc = b")
    assert exported(nb) == ["a = 1", "b = a", "c = b"]


@no_device
def test_export_overwrites_only_its_own_untouched_file(nb):
    assert "nothing to write" in nb.attempt("%port_tpu export out.ipynb").error
    nb.run("a = 1")
    mine = nb.folder / "mine.ipynb"
    mine.write_text("my work")
    assert "exists" in nb.attempt("%port_tpu export mine.ipynb").error
    assert mine.read_text() == "my work"
    assert exported(nb) == ["a = 1"]
    nb.run("b = 2")
    assert exported(nb) == ["a = 1", "b = 2"]
    out = nb.folder / "out.ipynb"
    out.write_text(json.dumps(json.loads(out.read_text()) | {"cells": []}))
    assert "exists" in nb.attempt("%port_tpu export out.ipynb").error


@no_device
def test_export_paths(nb):
    nb.run("a = 1")
    assert exported(nb, "我的 {a} $a.ipynb") == ["a = 1"]
    nb.run('%port_tpu export "in quotes"')
    assert (nb.folder / "in quotes.ipynb").exists()
    for path, cause in [("no/x.ipynb", "does not exist"), ("x.py", ".ipynb"), (".", ".ipynb"), ("", "PATH")]:
        assert cause in nb.attempt(f"%port_tpu export {path}").error


def test_status(nb):
    assert "off" in (said := nb.run("%port_tpu status").output) and "No fixes" in said
    nb.run(f"import torch\n{CHOICE}")
    nb.run("%port_tpu on --fix all")
    nb.run("x = torch.ones(2).to(device)")
    said = nb.run("%port_tpu status").output
    assert "on, with --fix all" in said and "In [3]: fixed by device-choice" in said
    assert "In [5]: repaired, on xla:0" in said


def test_a_plain_cell_gets_one_line_and_no_change(nb, plain):
    cell = "import torch_xla.core.xla_model as xm\nbefore = 1\nx = xm.get_ordinal()"
    result = nb.attempt(cell)
    assert result.error == plain.attempt(cell).error
    hints = [line for line in result.output.splitlines() if line.startswith("portnb:")]
    assert len(hints) == 1 and "%%port_tpu" in hints[0]
    nb.run("assert before == 1 and 'x' not in dir()")
    assert "portnb:" not in nb.attempt("1 / 0").output
    assert "Start the cell" not in nb.port(cell, "--fix none", fails=True).output
