"""Times `portnb port --rehearse` on five GPU notebooks, beside one plain run of ten steps. Prints a Markdown table.

Each loop gets a loop of epochs around it. The plain run is the reference port, in a fresh kernel.
"""

import re
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import nbformat

NOTEBOOKS = Path(__file__).parent / "notebooks"
STEPS = {"mlp": 300, "cnn": 300, "transformer": 80, "lstm": 80, "generation": 200}
PLAIN = "import sys, nbclient, nbformat; nbclient.execute(nbformat.read(sys.argv[1], 4))"


def seconds(cells, folder, *command):
    book = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbformat.write(book, Path(folder, "in.ipynb"))
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *command], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.perf_counter() - start


def with_epochs(cell, epochs):
    start = re.search(r"(?m)^(for |results = generate)", cell).start()
    return f"{cell[:start]}for epoch in range({epochs}):\n{textwrap.indent(cell[start:], '    ')}"


if __name__ == "__main__":
    print(
        "| workload | plain, 10 steps | rehearsal, 10 epochs | rehearsal, 1,000 epochs | over plain |\n|"
        + " --- |" * 5
    )
    for name in sys.argv[1:] or STEPS:
        _, *parts = re.split(r"(?m)^# %% (\w+)\n", (NOTEBOOKS / f"{name}.py").read_text())
        cell = dict(zip(parts[::2], parts[1::2], strict=True))
        setup = "STEPS = {}\ndef tick(): pass\n".format
        with tempfile.TemporaryDirectory() as folder:
            plain = seconds([setup(10) + cell["setup"], cell["reference"]], folder, "-c", PLAIN, "in.ipynb")
            command = "-m", "portnb", "port", "in.ipynb", "-o", "out.ipynb", "--rehearse", "--fix", "all"
            few, many = (
                seconds(
                    [setup(STEPS[name]) + cell["setup"], with_epochs(cell["gpu"], epochs)], folder, *command
                )
                for epochs in (10, 1000)
            )
        print(f"| {name} | {plain:.1f} s | {few:.1f} s | {many:.1f} s | {many / plain:.1f} |", flush=True)
