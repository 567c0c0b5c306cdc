"""Take the README's screenshot from a real JupyterLab: python scripts/screenshot.py [--dark] [PATH]"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))

from browser.lab import open_lab  # noqa: E402

SETUP = """
    %load_ext portnb
    import torch
    import torch_xla
    from torch import nn

    torch.manual_seed(0)
    device = torch_xla.device()
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)).to(device)
    features = torch.randn(64, 16)
"""
CELL = """
    %%port_tpu
    scores = model(features)
    classes = scores.argmax(dim=1).numpy()
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", type=Path, default=ROOT / "docs/images/panel.png")
    parser.add_argument("--dark", action="store_true", help="use JupyterLab's dark theme")
    given = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        open_lab(Path(folder), [SETUP, CELL], 1040, 1700, 1.5) as lab,
    ):
        if given.dark:
            lab.theme("JupyterLab Dark")
        lab.run(0)
        lab.run(1).get_by_role("button", name="Undo").wait_for()
        lab.select(0)
        lab.cell(1).screenshot(path=given.path)


if __name__ == "__main__":
    main()
