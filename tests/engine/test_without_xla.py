"""Where torch-xla is absent or does not match torch, the extension says so and does what needs no device."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.no_device

CELL = """%%port_tpu
import torch
device = "cuda" if torch.cuda.is_available() else "cpu"
angle = torch.tensor([400.0], requires_grad=True, device=device)
(angle - 360 * (angle // 360)).sum().backward()
print("gradient", angle.grad.item())
"""
HIDE = "import sys; sys.modules['torch_xla'] = None"


def ipython(*cells, folder):
    script = f"from IPython import InteractiveShell as S\nshell = S.instance(ipython_dir={str(folder)!r})\n"
    script += f"for cell in {cells!r}: shell.run_cell(cell, store_history=True).raise_error()"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=folder)
    assert done.returncode == 0, done.stdout + done.stderr
    return " ".join(done.stdout.split())


def test_loading_imports_no_torch(tmp_path):
    heavy = "{'torch', 'torch_xla', 'matplotlib', 'ipywidgets'}"
    assert (
        ipython("%load_ext portnb", f"import sys; print({heavy} & set(sys.modules))", folder=tmp_path)
        == "set()"
    )


def test_without_torch_xla_the_other_rules_work(tmp_path):
    output = ipython(HIDE, "%load_ext portnb", CELL, folder=tmp_path)
    assert (
        "gradient 1.0" in output
        and "The cell ran on the CPU" in output
        and "pip install torch==2.9.0" in output
    )


def test_a_torch_xla_for_another_torch_is_named_and_not_imported(tmp_path):
    (tmp_path / "torch_xla-2.1.0.dist-info").mkdir()
    (tmp_path / "torch_xla").mkdir()
    (tmp_path / "torch_xla" / "__init__.py").write_text("raise ImportError('undefined symbol')")
    output = ipython(
        f"import sys; sys.path.insert(0, {str(tmp_path)!r})", "%load_ext portnb", CELL, folder=tmp_path
    )
    assert "gradient 1.0" in output and "torch-xla 2.1.0 imports only beside torch 2.1" in output
