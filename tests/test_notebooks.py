"""The notebooks run, each in a fresh kernel, and one command rewrites their links."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from real_kernels import Kernel
from shells import HAS_XLA

ROOT = Path(__file__).parent.parent
REPOSITORY = (ROOT / "scripts/repository.txt").read_text().strip()
each_notebook = pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.stem)
FAILURES = {  # what the cells that are meant to fail must say, in order
    "tour": ["CUDA|NVIDIA", "numpy"],
    "attention": ["Graphs differed across invocations"],
    "differentiation": ["differentiation of aten::mse_loss is not supported", "torch_xla_py", "floor_divide"],
    "sparse": ["sparse"],
    "self_check": [],
}


@each_notebook
def test_a_notebook_opens_on_a_tpu_runtime_and_installs_from_the_repository(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    assert notebook.metadata.accelerator == "TPU"
    assert f"/github/{REPOSITORY}/blob/main/notebooks/{path.name})" in notebook.cells[0].source
    (install,) = [cell.source for cell in notebook.cells if "pip install" in cell.source]
    assert f"git+https://github.com/{REPOSITORY}" in install


@pytest.mark.skipif(not HAS_XLA, reason="needs torch-xla")
@each_notebook
def test_a_notebook_shows_its_failure_and_then_the_repair(path, tmp_path_factory):
    if path.stem == "lora":
        pytest.skip("it downloads a model; tests/rules/libraries has the same path with a tiny one")
    kernel, errors = Kernel(tmp_path_factory.mktemp("k"), PIP_NO_INDEX="1"), []
    try:
        for source in (cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"):
            cell = kernel.attempt(source.source)
            meant_to_fail = "raises-exception" in source.metadata.get("tags", ())
            assert (cell.reply["status"] == "error") == meant_to_fail, (cell.source, cell.error, cell.report)
            errors += [cell.error] if meant_to_fail else []
            if "pip install" in cell.source:
                assert cell.outputs == []
            if cell.source.startswith("%%port_tpu"):
                assert cell.report, (cell.source, cell.reply, cell.outputs)
                assert not re.search("crashed|could not", cell.report), cell.report
                assert path.stem not in FAILURES or "nothing to fix" not in cell.report, cell.source
    finally:
        kernel.close()
    for pattern, error in zip(FAILURES.get(path.stem, errors), errors, strict=True):
        assert pattern == error or re.search(pattern, error)
    if path.stem == "self_check":
        assert "CPU (not a TPU)" in cell.printed and "6 of 6 cells ported; problems: none" in cell.printed
        assert "matched: gradients" in cell.printed and cell.printed.count("not tried") == 10, cell.printed


def test_one_command_rewrites_every_link(tmp_path):
    for folder in ("scripts", "notebooks"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    other = "https://github.com/pytorch/xla"
    (tmp_path / "README.md").write_text(f"{(ROOT / 'README.md').read_text()}\n{other}\n")

    def run(address):
        command = [sys.executable, tmp_path / "scripts/set_repository.py", address]
        return subprocess.run(command, capture_output=True, text=True)

    refused = run("not an address")
    assert refused.returncode == 2 and "someone/portnb" in refused.stderr
    assert run("first/try").returncode == run("https://github.com/ada/ports.git").returncode == 0
    for path in [tmp_path / "README.md", *tmp_path.glob("notebooks/*.ipynb")]:
        original = (ROOT / path.relative_to(tmp_path)).read_text()
        links = re.findall(rf"(?:github\.com|github|gh)/{REPOSITORY}", original)
        assert path.read_text().count("/ada/ports") == len(links) and "first/try" not in path.read_text()
    assert other in (tmp_path / "README.md").read_text()
