"""`.py` files at the command line, and the files that a notebook writes or finds by its path."""

import subprocess
import sys

import pytest
from shells import HAS_XLA

SCRIPT = """# -*- coding: latin-1 -*-
import sys
import torch
from parts import place


def main():
    model = place(torch.nn.Linear(1, 1, bias=False))
    torch.nn.init.zeros_(model.weight)
    sgd = torch.optim.SGD(model.parameters(), lr=1.0)
    for step in range(int(sys.argv[2])):
        sgd.zero_grad()
        model(place(torch.ones(1))).sum().backward()
        sgd.step()
    print("café", model.weight.device.type, model.weight.item())
    return 0


if __name__ == "__main__":
    sys.exit(main())
"""
PARTS = "def place(value):\n    return value.cuda()\n"


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "parts.py").write_text(PARTS)
    (path := tmp_path / "train.py").write_bytes(SCRIPT.encode("latin-1"))
    return path


@pytest.mark.skipif(not HAS_XLA, reason="needs torch-xla")
def test_a_script_is_ported_with_its_arguments_and_its_helper(script, portnb):
    status, said, errors = portnb("port", "train.py", "-o", "train_tpu.py", "--", "--steps", 2)
    assert status == 0, said + errors
    assert (
        script.read_bytes() == SCRIPT.encode("latin-1") and (script.parent / "parts.py").read_text() == PARTS
    )
    done = subprocess.run(
        [sys.executable, "train_tpu.py", "--steps", "3"], capture_output=True, encoding="utf-8"
    )
    assert done.stdout == "café xla -3.0\n", done.stderr


def test_check_reads_a_script(script, portnb):
    status, said, _ = portnb("check", "train.py")
    assert status == 1 and "parts.py, line 2" in said


@pytest.mark.parametrize(
    ("output", "cause"), [("parts.py", "not an earlier port"), ("out.ipynb", "a .py file to")]
)
def test_no_other_file_is_replaced(script, portnb, output, cause):
    status, _, errors = portnb("port", "train.py", "-o", output)
    assert status == 2 and cause in errors and (script.parent / "parts.py").read_text() == PARTS


@pytest.mark.parametrize(
    "first", [f"%%writefile parts.py\n{PARTS}", "%cd src", "import sys\nsys.path.append('src')"]
)
def test_check_follows_a_helper(save, portnb, tmp_path, first):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/parts.py").write_text(PARTS)
    status, said, _ = portnb(
        "check", save(first, "import torch\nfrom parts import place\nplace(torch.ones(1))")
    )
    assert status == 1 and "parts.py, line 2" in said


def test_a_script_that_knows_xla_or_needs_no_device_is_left_alone(save, portnb):
    cells = (
        "%%writefile a.py\nimport torch_xla\nloss.backward()",
        "%%writefile b.py\nimport torch",
        "!python a.py\n%run b.py",
    )
    assert portnb("check", save(*cells))[0] == 0
    assert "portnb port a.py" in portnb("check", save(cells[0].replace("_xla", ""), *cells[1:]))[1]
