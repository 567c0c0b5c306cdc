"""`import torch_xla` fails, because it is absent or does not fit this Python or this torch.

torch-xla declares no torch, and its binary imports only beside the torch of the same number; beside another
it reports an `undefined symbol`. It also needs a shared `libpython`, which some builds of Python lack.

    +%pip install torch==2.9.0 torch-xla==2.9.0
     import torch_xla

There is no automatic fix: portnb installs nothing, and the kernel must be restarted afterwards.
"""

from __future__ import annotations

import re

from portnb.rules import Evidence, Findings, on_error
from portnb.targets import xla

MESSAGES = (
    r"No module named '(torch_xla|_XLAC)'",
    r"_XLAC.*undefined symbol",
    r"libpython[\w.]*: cannot open shared object",
)
SOURCES = ("https://github.com/pytorch/xla#tpu",)


@on_error("|".join([*MESSAGES, "No module named 'torch_xla_py'"]), needs="torch", phase="explanation")
def import_fails(evidence: Evidence) -> Findings:
    inside = any(name.startswith("torch_xla.") for name, _ in evidence.library_calls())
    absent = "No module named 'torch_xla" in evidence.message and xla.problem()
    if inside or absent:
        yield evidence.finding(evidence.site.node, *diagnosis(evidence.message))


def diagnosis(message: str) -> tuple[str, str]:
    """A title and a cause for the error of a failed import."""
    install = f"`{xla.install()}`, then restart the kernel."
    if library := re.search(r"libpython(\d\.\d+)[\w.]*", message):
        return "torch-xla cannot find Python's shared library", (
            f"Its binary needs `{library[0]}`. Install it (on Debian and Ubuntu, `apt install "
            f"libpython{library[1]}`), or add the folder that holds it to `LD_LIBRARY_PATH`, and start "
            "Jupyter again."
        )
    if "undefined symbol" in message or "_XLAC" in message:
        return "torch-xla does not match torch", xla.problem() or (
            f"The binary of torch-xla was built for another torch or another Python. To match them: {install}"
        )
    return "torch-xla is not installed", (
        f"This runtime has no `torch_xla`. On Colab, choose a TPU runtime, which has it. Elsewhere (Linux on "
        f"x86-64 only): {install} A TPU also needs the extra `torch-xla[tpu]`."
    )
