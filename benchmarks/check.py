"""How long `portnb check` takes, and how its time and memory grow with a notebook.

    python benchmarks/check.py

The targets: 100 ordinary notebooks within 5 s, and ten times the cells, or ten times the lines of one cell,
within 12 times the time and memory. The notebooks are made here: GPU tutorials of 31 code cells and
176 lines, with saved pictures, each with several faults. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import gc
import os
import platform
import resource
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

from portnb.cli.check import check_file
from portnb.model import Options
from portnb.notebook import files as notebook
from portnb.rules import registry

MOST_SECONDS = 5
MOST_GROWTH = 12

IMPORTS = """\
!pip install -q torchvision
%matplotlib inline
import time

import matplotlib.pyplot as plt
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms"""

# `$` stands for the number of an experiment, so that each has names of its own.
EXPERIMENT = """\
rate$, batch_size$, epochs$ = 0.01, 64, 5
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
---
train_set$ = datasets.MNIST("data", train=True, transform=transforms.ToTensor(), download=True)
test_set$ = datasets.MNIST("data", train=False, transform=transforms.ToTensor())
train_loader$ = DataLoader(train_set$, batch_size=batch_size$, shuffle=True, num_workers=2)
test_loader$ = DataLoader(test_set$, batch_size=batch_size$)
---
images, labels = next(iter(train_loader$))
print(images.shape, labels.shape)
---
figure, axes = plt.subplots(2, 4, figsize=(8, 4))
for axis, image, label in zip(axes.flat, images, labels):
    axis.imshow(image[0], cmap="gray")
    axis.set_title(f"label {label}")
plt.show()
---
class Net$(nn.Module):
    def __init__(self, width=32, classes=10):
        super().__init__()
        self.first = nn.Conv2d(1, width, 3, padding=1)
        self.second = nn.Conv2d(width, 2 * width, 3, padding=1)
        self.drop = nn.Dropout(0.25)
        self.head = nn.Linear(2 * width * 7 * 7, classes)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.first(x)), 2)
        x = F.max_pool2d(F.relu(self.second(x)), 2)
        return self.head(self.drop(x.flatten(1)))
---
model$ = Net$().to(device)
optimizer$ = torch.optim.SGD(model$.parameters(), lr=rate$, momentum=0.9)
---
def accuracy$(model, loader):
    model.eval()
    right = total = 0
    with torch.no_grad():
        for x, y in loader:
            x, y = x.cuda(), y.cuda()
            right += (model(x).argmax(1) == y).sum().item()
            total += len(y)
    return right / total
---
losses$, start = [], time.time()
for epoch in range(epochs$):
    model$.train()
    for step, (x, y) in enumerate(train_loader$):
        x, y = x.to(device), y.to(device)
        loss = F.cross_entropy(model$(x), y)
        optimizer$.zero_grad()
        loss.backward()
        optimizer$.step()
        losses$.append(loss.item())
        if step % 100 == 0:
            print(f"epoch {epoch}, step {step}: {losses$[-1]:.4f}")
    print(f"accuracy {accuracy$(model$, test_loader$):.1%} after {time.time() - start:.0f} s")
---
plt.plot(np.convolve(losses$, np.ones(50) / 50, mode="valid"))
plt.xlabel("step")
plt.ylabel("loss")
plt.show()
---
print(sum(p.numel() for p in model$.parameters()), "parameters")
print(np.mean(losses$[-100:]))"""


def experiments(count: int, first: int = 0) -> list[str]:
    numbers = range(first, first + count)
    return [cell for number in numbers for cell in EXPERIMENT.replace("$", f"_{number}").split("\n---\n")]


def save(path: Path, cells: list[str]) -> Path:
    book = notebook.new([IMPORTS, *cells])
    picture = {"output_type": "display_data", "metadata": {}, "data": {"image/png": "AAAA" * 10_000}}
    for cell in book["cells"]:
        cell["outputs"] = [picture] * ("plt.show" in notebook.source(cell))
    notebook.write(path, book)
    return path


def hundred_notebooks(folder: Path) -> tuple[float, float]:
    """The wall and CPU seconds of the whole command, with Python's start."""
    for number in range(100):
        save(folder / f"{number}.ipynb", experiments(3, first=3 * number))
    before, start = _children_seconds(), time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "portnb", "check", folder], capture_output=True, text=True)
    if "in 100 of 100 notebooks" not in done.stdout or "crashed" in done.stdout:
        sys.exit(f"portnb check went wrong:\n{done.stdout[-2000:]}{done.stderr}")
    return time.perf_counter() - start, _children_seconds() - before


def _children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def cost(path: Path, repeats: int) -> tuple[float, float]:
    """The least CPU seconds, and the peak megabytes, of checking one notebook. Start-up is left out."""
    seconds = []
    for _ in range(repeats):
        gc.collect()
        start = time.process_time()
        check_file(path, Options())
        seconds.append(time.process_time() - start)
    gc.collect()
    tracemalloc.start()
    check_file(path, Options())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return min(seconds), peak / 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    rules = len(registry.all_rules())
    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores, {rules} rules")
    shapes: dict[str, Callable[[int], list[str]]] = {
        "cells": experiments,
        "lines in one cell": lambda count: ["\n".join(experiments(count))],
    }
    with tempfile.TemporaryDirectory() as name:
        wall, cpu = hundred_notebooks(Path(name))
        print(f"100 notebooks: {wall:.1f} s ({cpu:.1f} s of CPU); the target is {MOST_SECONDS} s")
        met = wall <= MOST_SECONDS
        for shape, make in shapes.items():
            small, large = (cost(save(Path(name, "one.ipynb"), make(count)), repeats) for count in (3, 30))
            slower, larger = large[0] / small[0], large[1] / small[1]
            print(
                f"10 times the {shape}: {small[0]:.3f} to {large[0]:.3f} s ({slower:.1f} times), "
                f"{small[1]:.1f} to {large[1]:.1f} MB ({larger:.1f} times); the target is {MOST_GROWTH} times"
            )
            met = met and max(slower, larger) <= MOST_GROWTH
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
