"""What portnb costs beside the plain cell: loading, once a cell, from an error to its fix, and memory.

python benchmarks/overhead.py            # all of it, as a Markdown table
python benchmarks/overhead.py once       # one of the `PARTS`
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import time
import tracemalloc

os.environ.setdefault("PJRT_DEVICE", "CPU")

PARTS = ("load", "once", "python", "temporaries", "session", "step", "growth", "fix", "large")
SETUP = """
import time, torch, torch_xla
import torch.nn.functional as F
from torch import nn
device = torch_xla.device()
torch.manual_seed(0)

class Net(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.head = nn.Linear(width, 10)

    def forward(self, rows):
        for layer in self.layers:
            rows = F.relu(layer(rows))
        return self.head(rows)

model = Net({width}, {depth}).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
criterion = nn.CrossEntropyLoss()
batch = torch.randn({rows}, {width}), torch.randint(10, ({rows},))
"""
LOOP = """
marks = [time.perf_counter()]
for step in range({steps}):
    x, y = batch[0].to(device), batch[1].to(device)
    optimizer.zero_grad()
    loss = criterion(model(x), y)
    loss.backward()
    optimizer.step()
    torch_xla.sync()
    last = loss.item()
    marks.append(time.perf_counter())
"""
MAGIC = "%%port_tpu\n"
# Code that has nothing to do with torch. Each is an earlier cell, and a statement that is timed.
PYTHON = {
    "arithmetic at top level": ("total = 0", "for i in range(1_000_000):\n    total += i * i % 7"),
    "arithmetic in a function": (
        "def add(n):\n    total = 0\n    for i in range(n):\n        total += i * i % 7\n    return total",
        "add(2_000_000)",
    ),
    "a while loop": ("", "n = 0\nwhile abs(n) + 1 < 1_000_000:\n    n += 1"),
    "recursion": ("def fib(n):\n    return n if n < 2 else fib(n - 1) + fib(n - 2)", "fib(29)"),
    "caught errors": (
        "",
        "seen = {}\nfor i in range(300_000):\n    try:\n        seen[i] += 1\n"
        "    except KeyError:\n        seen[i] = 1",
    ),
    "a tokenizer in a Dataset": (
        "class Texts(torch.utils.data.Dataset):\n"
        "    def __init__(self, lines):\n"
        "        self.vocab = {}\n"
        "        self.rows = torch.tensor([sum(self.encode(line)) for line in lines])\n"
        "    def encode(self, line):\n"
        "        ids = []\n"
        "        for word in line.lower().split():\n"
        "            ids.append(self.vocab.setdefault(word, len(self.vocab)))\n"
        "        return ids\n"
        "lines = [f'Line {i} of a text about {i % 97} things' for i in range(60_000)]",
        "Texts(lines)",
    ),
}
CHAIN = "X = ((raw.astype('float32') / 255 - 0.5) / 0.25).clip(-1, 1).transpose(0, 3, 1, 2).copy()"


def new_shell(**sizes):
    from IPython import InteractiveShell
    from traitlets.config import Config

    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    if sizes:
        timed(shell, "%load_ext portnb")
        timed(shell, SETUP.format(**sizes))
        timed(shell, LOOP.format(steps=3))
    return shell


def timed(shell, cell):
    start = time.perf_counter()
    shell.run_cell(cell, store_history=True).raise_error()
    return time.perf_counter() - start


def load():
    return timed(new_shell(), "%load_ext portnb")


def once():
    """A cell of one step, so that what is left is the cost of a cell. The first is the kernel's first."""
    shell, cell = new_shell(width=256, depth=3, rows=128), LOOP.format(steps=1)
    return [timed(shell, MAGIC + cell) - timed(shell, cell) for _ in range(9)]


def cpu_time(shell, cell):
    start = time.process_time()
    timed(shell, cell)
    return time.process_time() - start


def python():
    """The CPU time of each statement under the magic, over that without it, in a notebook that uses torch."""
    shell, ratios = new_shell(width=8, depth=1, rows=4), {}

    def seconds(prefix, statement):
        timed(shell, f"{prefix}start = time.process_time()\n{statement}\nspent = time.process_time() - start")
        return shell.user_ns["spent"]

    for name, (earlier, statement) in PYTHON.items():
        timed(shell, earlier)
        ratios[name] = [seconds(MAGIC, statement) / seconds("", statement) for _ in range(7)]
    return ratios


def temporaries():
    """The peak of a chain of NumPy operations, in bytes, without the magic and with it."""
    shell, peaks = new_shell(), []
    timed(shell, "%load_ext portnb\nimport numpy as np\nraw = np.zeros((10_000, 32, 32, 3), np.uint8)")
    for prefix in ("", MAGIC):
        tracemalloc.start()
        timed(shell, prefix + CHAIN)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    return peaks


def session():
    """The CPU time of a cell of one step, after 100 cells and after 1,000."""
    shell, costs = new_shell(width=8, depth=1, rows=4), []
    for numbers in (range(100), range(100, 1000)):
        for n in numbers:
            kinds = (
                f"x = torch.ones({n}, 8)\nrate_{n} = x.sum().item()",
                f"def scale_{n}(x):\n    return x * {n}",
                f"import math\nmodel.train()\nloss = math.sqrt({n})",
            )
            timed(shell, kinds[n % 3])
        costs.append([cpu_time(shell, MAGIC + LOOP.format(steps=1)) for _ in range(7)])
    return costs


def step():
    """The CPU time that a settled loop spends in Python's own thread for a step, without the magic and with it."""
    shell, costs = new_shell(width=8, depth=1, rows=4), ([], [])
    for side, prefix in [*enumerate(("", MAGIC))] * 7:
        timed(shell, prefix + LOOP.format(steps=600).replace("perf_counter", "thread_time"))
        marks = shell.user_ns["marks"]
        costs[side].append((marks[-1] - marks[300]) / 300)
    return costs


def growth():
    """The bytes of Python memory that a watched loop holds at its 4,000th step, beyond those at its 1,000th."""
    shell = new_shell(width=8, depth=1, rows=4)
    timed(shell, "import gc, tracemalloc\ntracemalloc.start()\nheld = []")
    note = "if step in (999, 3999): gc.collect(); held.append(tracemalloc.get_traced_memory()[0])"
    timed(shell, MAGIC + LOOP.format(steps=4000).replace("marks.append(time.perf_counter())", note))
    return shell.user_ns["held"][1] - shell.user_ns["held"][0]


def fix():
    """From the last moment before a failing statement to the first after it, in a fresh kernel."""
    shell = new_shell(width=256, depth=3, rows=128)
    timed(shell, "model(batch[0].to(device)).detach().cpu()")  # its compile is not portnb's
    cell = "start = time.perf_counter()\nscores = model(batch[0]).detach().numpy()\nend = time.perf_counter()"
    whole = timed(shell, MAGIC + cell)
    return shell.user_ns["end"] - shell.user_ns["start"], whole


def large(width, depth, prefix):
    shell = new_shell(width=width, depth=depth, rows=16)
    whole = timed(shell, prefix + LOOP.format(steps=20))
    marks = shell.user_ns["marks"]
    steady = statistics.median(b - a for a, b in zip(marks[1:], marks[2:], strict=False))
    return whole, steady, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def fresh(function, *arguments):
    """Call a function of this file in a process of its own."""
    command = [sys.executable, __file__, "--call", json.dumps([function.__name__, *arguments])]
    return json.loads(
        subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[-1]
    )


def spread(values, unit="ms", scale=1000, digits=1):
    low, middle, high = (scale * value for value in (min(values), statistics.median(values), max(values)))
    return f"{middle:.{digits}f} {unit} ({low:.{digits}f} to {high:.{digits}f})"


def rows(part):
    if part == "load":
        yield "`%load_ext portnb`", spread([fresh(load) for _ in range(7)])
    elif part == "once":
        runs = [fresh(once) for _ in range(3)]
        yield "a healthy cell, once: the kernel's first", spread([run[0] for run in runs])
        yield "a healthy cell, once: later ones", spread([value for run in runs for value in run[1:]])
    elif part == "python":
        for name, ratios in fresh(python).items():
            yield f"no torch, ported over plain: {name}", spread(ratios, "times", 1, digits=2)
    elif part == "temporaries":
        plain, ported = (peak / 1e6 for peak in fresh(temporaries))
        yield "the peak of a NumPy expression", f"plain {plain:.0f} MB; ported {ported:.0f} MB"
    elif part == "session":
        for cells, costs in zip(("100", "1,000"), fresh(session), strict=True):
            yield f"a cell of one step, after {cells} cells", spread(costs)
    elif part == "step":
        plain, ported = (spread(costs, "µs", 1e6) for costs in fresh(step))
        yield "a settled step of a tiny model", f"plain {plain}; ported {ported}"
    elif part == "growth":
        yield "memory that watching gains in 3,000 steps", f"{fresh(growth):,} bytes"
    elif part == "fix":
        runs = [fresh(fix) for _ in range(3)]
        yield "from an error to running on, with two fixes", spread([run[0] for run in runs])
        yield "that whole cell, with its text report", spread([run[1] for run in runs])
    else:
        for name, width, depth in (("10M", 1024, 10), ("100M", 2048, 24)):
            runs = [[fresh(large, width, depth, prefix) for prefix in ("", MAGIC)] for _ in range(2)]
            for index, label, unit, scale in (
                (0, "20 steps", "s", 1),
                (1, "a step", "ms", 1000),
                (2, "peak", "MB", 1),
            ):
                plain, ported = (spread([run[side][index] for run in runs], unit, scale) for side in (0, 1))
                yield f"{name} parameters, {label}", f"plain {plain}; ported {ported}"


if __name__ == "__main__":
    if sys.argv[1:2] == ["--call"]:
        name, *arguments = json.loads(sys.argv[2])
        print(json.dumps(globals()[name](*arguments)))
    else:
        print("| what | median (range) |\n| --- | --- |")
        for part in sys.argv[1:] or PARTS:
            for row in rows(part):
                print("| {} | {} |".format(*row), flush=True)
