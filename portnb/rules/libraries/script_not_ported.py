"""The notebook starts a PyTorch script that knows nothing of XLA, so the TPU stays idle.

`!python train.py` runs in another process, and `%run train.py` outside the cell's own code. Port the file, and start
the copy:

    !portnb port train.py -o train_tpu.py --rehearse -- --epochs 90
    !python train_tpu.py --epochs 90

There is no fix in the notebook, since a script has to run to be ported. Your own file is never changed.
"""

from __future__ import annotations

import re
import shlex
from contextlib import suppress
from pathlib import Path

from portnb.rules import Evidence, Findings, on_source
from portnb.source import tree
from portnb.source.helpers import written_files

_STARTS = re.compile(
    r"\s*(?:%run|!.*?\b(?:python[\d.]*|torchrun|accelerate launch))(?: +-\S+)* +(\S+\.py)\b(.*)"
)
_NEEDS_A_DEVICE = re.compile(r"\bcuda\b|\.backward\(")
_FINDS_XLA = re.compile(r"torch_xla|\bAccelerator\(|\bTrainer\(")


@on_source()
def started_script(evidence: Evidence) -> Findings:
    program = evidence.program
    for cell in program.cells if program.whole else [program.cell]:
        for statement, line in tree.ipython_statements(cell).items():
            if not (match := _STARTS.match(line)):
                continue
            path, text = Path(match[1]), written_files(program.cells).get(Path(match[1]), "")
            with suppress(OSError):
                text = path.read_text(errors="replace") if evidence.namespace is not None else text
            if "torch" in text and _NEEDS_A_DEVICE.search(text) and not _FINDS_XLA.search(text):
                copy, arguments = path.with_stem(f"{path.stem}_tpu"), match[2].strip()
                command = shlex.join(["portnb", "port", str(path), "-o", str(copy), "--rehearse"])
                cause = (
                    f"`{path}` does not use XLA, so it runs on the CPU or fails. "
                    f"`{command}{arguments and ' -- ' + arguments}` writes a ported copy to start in its place."
                )
                yield evidence.finding(statement, "The TPU would stay idle", cause)
