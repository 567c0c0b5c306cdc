"""Installed outside the checkout, from a wheel and from a git address alike, portnb repairs a cell."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from shells import HAS_XLA

ROOT = Path(__file__).parent.parent
CELL = """%%port_tpu
import portnb, torch
total = torch.ones(3).to("cuda").sum()
print("got", total.item(), total.device, portnb.__file__)
"""


def run(*command, **settings):
    done = subprocess.run(command, capture_output=True, text=True, **settings)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.skipif(not HAS_XLA, reason="needs torch-xla")
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_repairs_a_cell(origin, tmp_path):
    source, target = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT / "portnb", source / "portnb", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip"]
    if origin == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
        wanted = next(tmp_path.glob("portnb-*.whl"))
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for arguments in (["init"], ["add", "."], ["commit", "-m", "A copy"]):
            run(*git, *arguments)
        wanted = f"git+{source.as_uri()}"
    run(*pip, "install", "--no-deps", "--target", target, wanted)

    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*.*") if "__pycache__" not in path.parts}

    assert files(target / "portnb") == files(source / "portnb")
    environment = {**os.environ, "PYTHONPATH": str(target), "IPYTHONDIR": str(tmp_path)}
    output = run(
        sys.executable, "-m", "IPython", "--ext", "portnb", "-c", CELL, cwd=tmp_path, env=environment
    )
    assert f"got 3.0 xla:0 {target}" in output and "device-choice" in output
