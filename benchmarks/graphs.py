"""How long it takes to capture and draw the graph of one training step of a large model.

    python benchmarks/graphs.py [--save FOLDER]

The target is 1.5 s for each model. Capture is what a cell with one finding takes beyond the same cell once it
is ported, so it includes the fix. Drawing is the whole HTML report; the first includes importing matplotlib.
The step is traced and never synced, because XLA's own compiling takes minutes on a CPU. The exit status is 1
if the target is missed.
"""

from __future__ import annotations

import argparse
import os
import platform
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import portnb

MOST_SECONDS = 1.5
IMPORTS = "%load_ext portnb\nimport torch, torch_xla, torchvision\nfrom torch import nn"
MODELS = {
    "ResNet-50": ("torchvision.models.resnet50()", (2, 3, 64, 64)),
    "12-layer transformer": (
        "nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 8, batch_first=True), 12)",
        (2, 16, 256),
    ),
}
MAGIC = "%%port_tpu --quiet --ignore missing-sync"
CELL = """\
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
for batch in batches:
    model(batch.to(device)).square().mean().backward()
"""


def seconds(action: Callable[..., Any], *arguments: Any) -> tuple[float, float]:
    """On the clock, and of processor time, which other programs do not lengthen."""
    began = time.perf_counter(), time.process_time()
    action(*arguments)
    return time.perf_counter() - began[0], time.process_time() - began[1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="write the reports there")
    folder, slowest = parser.parse_args().save, 0.0
    os.environ.setdefault("PJRT_DEVICE", "CPU")
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))

    def run(cell: str) -> None:
        shell.run_cell(cell, store_history=True).raise_error()

    run(IMPORTS)
    for name, (model, shape) in MODELS.items():
        run(f"model = {model}.to(torch_xla.device())\nbatches = [torch.randn{shape}]")
        run("model(batches[0].to('xla')).square().mean().backward()")
        recorded = seconds(run, f"{MAGIC}\n{CELL}# {name}")
        report = portnb.last_report()
        plain = seconds(run, f"{MAGIC}\n{report.source}")
        drawing = seconds(report.to_html)
        print(f"{name}: {len(report.findings[0].graphs.after[0].nodes)} nodes")
        for kind, one, other, drawn in zip(("clock", "processor"), recorded, plain, drawing, strict=True):
            print(f"  {kind}: capture {one - other:.2f} s, drawing {drawn:.2f} s")
        slowest = max(slowest, recorded[0] - plain[0] + drawing[0])
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{name}.html").write_text(report.to_html(), encoding="utf-8")
    print(
        f"{report.device_note} {platform.machine()}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}."
    )
    return int(slowest > MOST_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
