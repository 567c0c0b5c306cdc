"""`%port_tpu export`: from the user's document, and from the session where there is none."""

import json
import shutil
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

no_device = pytest.mark.no_device
CHOICE = 'device = torch.device("cuda" if torch.cuda.is_available() else "cpu")'
LOAD = (
    "torch.save({'w': torch.ones(1)}, 'w.pt')\nsaved = torch.load('w.pt', map_location='cuda')\nprint(saved)"
)
TOOLS = "import torch\ndef make():\n    return torch.ones(2).cuda()\ndef other():\n    return torch.ones(3).cuda()\n"


class FrontEnd:
    """Keeps a notebook, and sends its cells with the metadata that JupyterLab gives them."""

    def __init__(self, shell):
        self.shell, self.cells, self.metadata, self._deleted = shell, [], {}, []
        self.tell(f"__import__('os').environ.update(JPY_SESSION_NAME={str(shell.folder / 'work.ipynb')!r})")

    def tell(self, expression):
        self.shell._ask("evaluate", f"[{expression}] and None")

    def request(self, cell):
        deleted, self._deleted = self._deleted, []
        return {"cellId": cell.id, "deletedCells": deleted}

    def add(self, source, at=None, run=True):
        cell = new_code_cell(source) if isinstance(source, str) else source
        self.cells.insert(len(self.cells) if at is None else at, cell)
        if run and cell.cell_type == "code":
            self.run(cell)
        return cell

    def run(self, cell, source=None):
        cell.source = source or cell.source
        self.tell(f"setattr(shell, 'parent_header', {{'metadata': {self.request(cell)!r}}})")
        return self.shell.attempt(cell.source)

    def delete(self, cell):
        self.cells.remove(cell)
        self._deleted.append(cell.id)

    def save(self, name="work.ipynb"):
        nbformat.write(new_notebook(cells=self.cells, metadata=self.metadata), self.shell.folder / name)

    def export(self, rest="", save=True):
        if save:
            self.save()
        result = self.run(new_code_cell(f"%port_tpu export out.ipynb {rest}"))
        assert result.error is None, result.output
        self.said, self.book = result.output, nbformat.read(self.shell.folder / "out.ipynb", 4)
        nbformat.validate(self.book)
        return [cell.source for cell in self.book.cells]


class Colab(FrontEnd):
    """Names a cell in its metadata, and hands the notebook over on request."""

    def request(self, cell):
        return {"colab": {"cell_id": cell.id, "cell_type": "code"}}

    def save(self, answers=True):
        cells = [{**cell, "metadata": {"id": cell["id"]}} for cell in json.loads(json.dumps(self.cells))]
        cells = [{key: value for key, value in cell.items() if key != "id"} for cell in cells]
        book = {"cells": cells, "metadata": {"colab": {}}, "nbformat": 4, "nbformat_minor": 0}
        answer = f"{{'get_ipynb': {{'ipynb': {book!r}}}}}[kind]" if answers else "None"
        module = f"__import__('types').SimpleNamespace(blocking_request=lambda kind, timeout_sec: {answer})"
        self.tell(f"__import__('sys').modules.update({{'google.colab._message': {module}}})")


@pytest.fixture
def lab(nb):
    return FrontEnd(nb)


def run_book(shell, book, check):
    for cell in book.cells:
        if cell.cell_type == "code":
            (shell.attempt if "raises-exception" in cell.metadata.get("tags", ()) else shell.run)(cell.source)
    shell.run(check)


def exported(nb, name="out.ipynb"):
    nb.run(f"%port_tpu export {name}")
    nbformat.validate(book := nbformat.read(nb.folder / name, 4))
    return [cell.source for cell in book.cells]


@pytest.mark.parametrize("kind", [FrontEnd, Colab])
def test_the_export_is_the_document_with_its_fixes(nb, plain, kind):
    lab = kind(nb)
    lab.add(new_markdown_cell("# Title"))
    lab.add("%pip install -q portnb\n%load_ext portnb", run=False)
    first = lab.add(f"import torch\ntoken = 'hf_{'a' * 30}'\n{CHOICE}")
    work = lab.add("%%port_tpu\ntotal = torch.ones(2).to(device).sum() * scale", run=False)
    lab.delete(lab.add("scratch = 1"))
    lab.add("scale = 21", at=3)
    lab.run(first, f"import torch\n{CHOICE}")
    assert lab.run(work).error is None
    lab.add("later = torch.ones(1).cuda()", run=False)
    assert lab.export() == [
        "# Title",
        "import torch\nimport torch_xla\ndevice = torch_xla.device()",
        "scale = 21",
        "total = torch.ones(2).to(device).sum() * scale",
        "later = torch.ones(1).to(device)",
    ]
    assert "Not run" in lab.said and "`later = " in lab.said and "behind" not in lab.said
    run_book(plain, lab.book, "assert total.is_xla and total.item() == 42 and later.is_xla")


@no_device
def test_metadata_is_kept_and_a_file_that_is_behind_is_named(lab):
    lab.metadata = {"accelerator": "TPU"}
    edited = lab.add(new_code_cell("a = 1", metadata={"tags": ["mine"]}))
    gone = lab.add("b = 2")
    lab.save()
    lab.run(edited, "a = 3")
    lab.delete(gone)
    lab.add("c = 4")
    assert lab.export(save=False) == ["a = 1", "b = 2"]
    assert lab.book.metadata == lab.metadata and lab.book.cells[0].metadata == {"tags": ["mine"]}
    assert "It lacks: In [4] (`a = 3`), In [5] (`c = 4`), the deletion of `b = 2`." in lab.said
    assert lab.export() == ["a = 3", "c = 4"] and "behind" not in lab.said


@no_device
def test_from_names_a_notebook_without_ids(nb):
    nb.run("a = 1")
    book = new_notebook(cells=[new_markdown_cell("Text"), new_code_cell("a = 1")])
    book.nbformat_minor = 2
    for cell in book.cells:
        del cell["id"]
    (nb.folder / "my work.ipynb").write_text(json.dumps(book))
    for line in ("out.ipynb --from my work.ipynb", "--from='my work.ipynb' out.ipynb"):
        assert "Not run" not in nb.run(f"%port_tpu export {line}").output
        assert nbformat.read(nb.folder / "out.ipynb", 4) == book
    assert "No such file" in nb.attempt("%port_tpu export out.ipynb --from absent.ipynb").error
    assert "--from NOTEBOOK" in nb.attempt("%port_tpu export out.ipynb --from").error


@no_device
def test_another_notebook_under_the_kernels_name_is_not_taken(lab):
    lab.add("other = 1", run=False)
    lab.shell.run("a = 1")
    assert lab.export() == ["a = 1"] and "holds none of the cells that ran" in lab.said


@no_device
def test_the_session_is_written_when_colab_does_not_answer(nb):
    colab = Colab(nb)
    colab.add("a = 1")
    colab.save(answers=False)
    assert colab.export(save=False) == ["a = 1"] and "Colab did not hand over" in colab.said


def test_what_a_deleted_cell_was_given_is_supplied_again(lab, plain):
    lab.add("import torch")
    first = lab.add(f"%%port_tpu\nx = torch.ones(1).cuda()\n{LOAD}")
    lab.add(f"%%port_tpu\n{LOAD}\ny = torch.ones(1).cuda()")
    lab.add("%%port_tpu\nz = torch.ones(1).cuda()", at=1)
    lab.delete(first)
    sources = lab.export()
    code = "\n".join(sources)
    assert code.count("import torch_xla") == code.count("def on_device") == 1 and "x = " not in code
    assert sources[2].startswith("#@title Helper functions") and "def " not in sources[3]
    run_book(plain, lab.book, "assert y.is_xla and z.is_xla and saved['w'].is_xla")


def test_a_helper_that_moves_to_its_own_cell_leaves_the_spacing_as_it_was(lab):
    lab.add("import torch, torch_xla\ndevice = torch_xla.device()")
    source = f"# Load it\n\nx = 1\n{LOAD}"
    lab.add(f"%%port_tpu\n{source}")
    ported = lab.export()[-1]
    assert "on_device" in ported and ported.count("\n") == source.count("\n"), ported


def test_only_helpers_that_are_used_are_written(lab):
    lab.add("import torch")
    cell = lab.add(f"%%port_tpu\n{LOAD}\nx = 1")
    assert "def on_device" in lab.export()[1]
    lab.run(cell, "%%port_tpu\nx = 2")
    assert lab.export() == ["import torch", "x = 2"]


def test_a_helper_that_only_helpers_call_is_written(lab, plain):
    lab.add("import torch\nx, grid = torch.ones(1, 1, 2, 2, requires_grad=True), torch.zeros(1, 1, 1, 2)")
    sample = "y = torch.nn.functional.grid_sample(x, grid, align_corners=True).square().sum()"
    lab.add(f"%%port_tpu\n{sample}\ntorch.autograd.grad(y, x, create_graph=True)[0].sum().backward()")
    assert "def grid_sample_by_gather" in lab.export()[1]
    run_book(plain, lab.book, "assert x.grad.eq(0.5).all()")


def test_a_cell_that_was_edited_after_it_ran_keeps_its_fixes(lab, plain):
    lab.add("import torch, torch_xla")
    cell = lab.add("%%port_tpu\nsize = 2\n\nvalues = torch.ones(size, device='xla').numpy()")
    cell.source = cell.source.replace("2", "3")
    lab.export()
    assert "Not run" in lab.said
    run_book(plain, lab.book, "assert values.sum() == 3")


def test_the_export_runs_after_an_undo_a_failure_and_a_reset(lab, plain):
    lab.add("import torch")
    lab.add("%%port_tpu\na = torch.ones(1).cuda()")
    lab.add("%%port_tpu\nb = a.numpy()")
    lab.add("%port_tpu undo")
    lab.add("1 / 0")
    lab.add("%reset -f")
    lab.add("%%port_tpu\nimport torch\nc = torch.ones(1).cuda()")
    assert "b = a.numpy()" in lab.export()
    assert "Failed, and tagged `raises-exception`: In [6]" in lab.said and "after an undo" in lab.said
    run_book(plain, lab.book, "assert c.is_xla")


def test_a_form_field_offers_its_value(nb):
    nb.run("import torch")
    cell = 'device = "cuda"  #@param ["cuda", "cpu"] {allow-input: true}\nx = torch.ones(1).to(device)'
    assert 'device = "xla"  #@param ["xla", "cuda", "cpu"] {allow-input: true}' in nb.port(cell).source
    cell = 'where = torch.device("cuda")  #@param {type:"string"}\nx = torch.ones(1).to(where)'
    assert 'where = torch_xla.device()  #@param {type:"raw"}' in nb.port(cell).source


@pytest.mark.parametrize(
    ("path", "imports"), [("tools.py", "import tools"), ("kit/tools.py", "from kit import tools")]
)
def test_a_fixed_file_is_a_copy_beside_the_export(lab, new_shell, path, imports):
    plain, again = new_shell(portnb=False), new_shell()
    for shell in (lab.shell, plain, again):
        (shell.folder / "kit").mkdir()
        (shell.folder / "kit/__init__.py").write_text("NAME = 'kit'\n")
        (shell.folder / path).write_text(TOOLS)
    lab.add("import sys\nsys.path.insert(0, '.')")
    lab.add(f"%%port_tpu\n{imports}\nx = tools.make()")
    assert lab.run(lab.add("import importlib\ny = importlib.reload(tools).make()", run=False)).error is None
    sources = lab.export()
    assert "out_modules/" in lab.said and (lab.shell.folder / path).read_text() == TOOLS
    assert len("\n".join(sources).splitlines()) < 15
    assert "No such file" in plain.attempt(sources[0]).error
    for shell in (plain, again):
        shutil.copytree(lab.shell.folder / "out_modules", shell.folder / "out_modules")
    run_book(plain, lab.book, "assert x.is_xla and y.is_xla")
    assert {again.port(source).status for source in sources} == {"clean"}


def test_a_file_that_a_cell_writes_is_fixed_in_that_cell(lab, plain):
    lab.add(f"%%writefile tools.py\n{TOOLS}")
    lab.add("%%port_tpu\nimport tools\nx = tools.make()")
    assert len(lab.export()) == 2 and not (lab.shell.folder / "out_modules").exists()
    run_book(plain, lab.book, "assert x.is_xla")


def test_a_notebook_that_version_0_1_ported_runs_and_ports(lab, plain):
    for shell in (lab.shell, plain):
        (shell.folder / "tools.py").write_text(TOOLS)
    old = Path(__file__).with_name("ported_by_0.1.txt").read_text().strip()
    assert lab.run(lab.add(f"%%port_tpu\n{old}", run=False)).error is None
    assert lab.export() == [old]
    assert lab.run(lab.add("%%port_tpu\ny = tools.other()", run=False)).error is None
    lab.export()
    shutil.copytree(lab.shell.folder / "out_modules", plain.folder / "out_modules")
    run_book(plain, lab.book, "assert x.is_xla and y.is_xla")


def test_without_a_document_the_fixes_are_in_their_cells(nb, plain):
    nb.run(f"import torch\n{CHOICE}")
    nb.port("x = torch.onse(2).to(device)", fails=True)
    nb.port("x = torch.ones(2).to(device)")
    nb.run("import portnb\nreport = portnb.last_report()\nprint(report.status)")
    sources = exported(nb)
    assert len(sources) == 2 and "portnb" not in "".join(sources)
    for source in [*sources, "assert x.is_xla"]:
        plain.run(source)


@no_device
@pytest.mark.parametrize("magic", ["", "%%port_tpu\n"])
def test_without_a_document_every_run_is_written_in_its_order(nb, magic):
    ran = ["x = 1", "x += 1", "x += 1", "def (", "rows = [x]\n\nrows.pop(9)\nx = 0", f"key = 'sk-{'a' * 30}'"]
    for source in ran:
        nb.attempt(magic + source)
    said = nb.run("%port_tpu export out.ipynb").output
    assert "this session and not your notebook" in said and "since deleted" in said
    assert "having failed: In [5]" in said and "that failed: In [6]" in said
    assert "secret in: In [7]" in said and "sk-" not in said
    assert exported(nb) == [*ran[:3], "rows = [x]", ran[-1]]


@no_device
def test_cells_that_ran_while_the_extension_was_not_loaded(nb):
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
