import subprocess
import sys

import pytest

from portnb.engine import static
from portnb.model import Options
from portnb.source.cell import Cell

LOGGED = """import logging
import torch

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
logging.basicConfig(filename="train.log", level=logging.INFO, format="%(message)s")
logging.basicConfig(filename="second.log")
logging.info("total %d", torch.ones(3, device=device).sum())
"""


def logs_of(source, folder):
    """In a process of its own, since a test's shell has imported torch-xla already."""
    folder.mkdir()
    subprocess.run([sys.executable, "-c", source], cwd=folder, check=True)
    return {path.name: path.read_text(encoding="utf-8") for path in folder.glob("*.log")}


def test_the_log_survives_the_import_that_a_fix_adds(nb, tmp_path):
    result = nb.port(LOGGED)
    assert "logging-setup" in result.rules
    assert logs_of(result.source.replace(", force=True", ""), tmp_path / "unfixed") == {}
    assert logs_of(result.source, tmp_path / "ported") == {"train.log": "total 3\n"}
    nb.run("assert open('train.log').read() == 'total 3\\n'")
    assert nb.port(result.source).findings == []


@pytest.mark.parametrize(
    "source",
    [
        "import logging\nlogging.basicConfig(level=10)\nimport torch_xla\nlogging.basicConfig(level=20)",
        "import logging, torch_xla\nlogging.basicConfig(level=10, force=False)",
        "import logging\nlogging.basicConfig(level=10)",
    ],
)
def test_other_set_ups_stay(source, tmp_path):
    assert not static.check([Cell(source)], Options(), tmp_path).findings


@pytest.mark.parametrize(
    "code",
    [
        "def set_up(name):\n    logging.basicConfig(filename=name)",
        "for name in 'ab':\n    logging.basicConfig(filename=name)",
        "logging.root.addHandler(logging.NullHandler())\nlogging.basicConfig(level=10)",
    ],
)
def test_a_set_up_that_would_take_other_handlers_away_is_only_offered(code, tmp_path):
    [finding] = static.check([Cell(f"import logging, torch_xla\n{code}")], Options(), tmp_path).findings
    assert (finding.rule, finding.fix.safety) == ("logging-setup", "unsafe")
