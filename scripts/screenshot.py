"""Take the README's pictures in a real browser: python scripts/screenshot.py [--dark | --table] [PATH]"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))

import nbformat  # noqa: E402
from browser.lab import CHROMIUM, open_lab  # noqa: E402
from playwright.sync_api import sync_playwright  # noqa: E402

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

REHEARSED = [
    """import torch
from torch import nn
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 4)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
batches = [(x, x[:, :4].argmax(1)) for x in torch.randn(500, 64, 16)]""",
    """for epoch in range(90):
    for x, y in batches:
        loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
torch.save(model.state_dict(), "model.pt")""",
    """model.eval()
with torch.inference_mode():
    correct = sum((model(x.to(device)).argmax(1).cpu() == y).sum().item() for x, y in batches)""",
]


def table(path: Path) -> None:
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        source, report = Path(folder, "in.ipynb"), Path(folder, "report.html")
        nbformat.write(
            nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, REHEARSED))), source
        )
        command = ["port", source, "-o", Path(folder, "out.ipynb"), "--rehearse", "--report", report]
        subprocess.run([sys.executable, "-m", "portnb", *command], check=True)
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page = browser.new_page(viewport={"width": 860, "height": 900}, device_scale_factor=1.5)
        page.goto(report.as_uri())
        page.locator(".pn-card").last.screenshot(path=path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "path",
        nargs="?",
        type=Path,
    )
    parser.add_argument("--table", action="store_true", help="the closing table of a rehearsal")
    parser.add_argument("--dark", action="store_true", help="use JupyterLab's dark theme")
    given = parser.parse_args()
    given.path = given.path or ROOT / f"docs/images/{'table' if given.table else 'panel'}.png"
    if given.table:
        return table(given.path)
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
