"""An install line fetches an XRT-era torch-xla, which would break the one that is installed.

The wheels of torch-xla 2.0 and earlier, `env-setup.py` and `cloud-tpu-client` were made for TPUs on another
machine and for Pythons that Colab no longer has. At best such a line fails. At worst it removes or downgrades
torch, and `import torch_xla` then fails until the runtime is reset.

    -!curl https://raw.githubusercontent.com/pytorch/xla/master/contrib/scripts/env-setup.py -o setup.py
    -!python setup.py --version nightly
    -!pip install cloud-tpu-client==0.10 torch_xla-1.9-cp37-cp37m-linux_x86_64.whl timm
    +!pip install timm

Lines of the same cell that pin or uninstall torch go too. Other packages are still installed. Only `!` and
`%` lines are read, and not `%%bash` cells.

The fix is safe: a TPU runtime comes with a torch and a torch-xla that match.
"""

from __future__ import annotations

import ast
import re

from portnb.facts.removal import expanded
from portnb.rules import Editor, Evidence, Findings, on_source
from portnb.source import tree
from portnb.source.cell import Cell
from portnb.source.program import Program

MESSAGES = (r"torch_xla-\S+\.whl is not a supported wheel",)
SOURCES = ("https://github.com/pytorch/xla/issues/6568", "https://github.com/pytorch/xla/pull/5240")
_OLD = re.compile(
    r"env-setup\.py|tpu-pytorch/wheels|cloud[-_]tpu[-_]client|torch_xla-\S*cp3[5-9]-"
    r"|torch[-_]xla(\[\w+\])?(-|[=~]=)(0\.|1\.|2\.0)"
)
_TORCH = re.compile(r"(\S*/)?torch(vision|audio|text|data|[-_]xla)?(\[\w+\])?($|[=~<>!]=?|-(\d|\{|nightly))")
_PIP = re.compile(r"[!%].*?\bpip3?\s+(-\S+\s+)*(un)?install\s")
_TAKES_VALUE = ("-f", "--find-links", "-i", "--index-url", "--extra-index-url")


@on_source(phase="versions")
def xrt_install(evidence: Evidence) -> Findings:
    program = evidence.program
    for cell in program.cells if program.whole else [program.cell]:
        if "!" in cell.text or "%" in cell.text:
            yield from _cell(evidence, cell)


def _cell(evidence: Evidence, cell: Cell) -> Findings:
    lines = {s: text.replace("\\\n", " ").split(" #")[0] for s, text in tree.ipython_statements(cell).items()}
    old = [s for s, line in lines.items() if _OLD.search(expanded(evidence.program, line, s))]
    if not old:
        return
    scripts = [name for s in old for name in re.findall(r"\s-[oO]\s+(\S+\.py)", lines[s])]
    edit = Editor(evidence)
    for statement, line in lines.items():
        if _PIP.match(line):
            rest = _other_packages(evidence.program, line, statement)
        else:
            commands = [command.strip() for command in re.split(r"&&|;", line[1:])]
            kept = [c for c in commands if not _OLD.search(expanded(evidence.program, c, statement))]
            kept = [command for command in kept if not {*command.split()} & {*scripts}]
            rest = line if kept == commands else "!" * bool(kept) + " && ".join(kept)
        if not rest:
            edit.remove(statement)
        elif rest != line:
            edit.replace(statement, rest)
    first = min(old, key=tree.span)
    cause = (
        f"`{tree.brief(first)}` sets up a torch-xla for XRT, a runtime that no longer exists. It would "
        "fail, or replace the torch that the installed torch-xla needs."
    )
    fix = edit.fix("Keep the torch and torch-xla that are installed.")
    yield evidence.finding(first, "This installs an outdated torch-xla", cause, fix)


def _other_packages(program: Program, line: str, at: ast.AST) -> str:
    """A pip line without torch's own packages. It is "" if that leaves nothing to do."""
    head = _PIP.match(line)
    assert head is not None
    arguments, *tail = re.split(r"(?=\s(?:\d?>|&|\|))|(?=;)", line[head.end() :], maxsplit=1)
    words = arguments.split()
    meanings = [expanded(program, word, at).strip("\"'") for word in words]
    kept = [
        w
        for w, meaning in zip(words, meanings, strict=True)
        if not (_OLD.search(meaning) or _TORCH.match(meaning))
    ]
    if len(kept) == len(words):
        return line
    if any(
        not word.startswith("-") and before not in _TAKES_VALUE
        for before, word in zip(["", *kept], kept, strict=False)
    ):
        return head[0] + " ".join(kept) + "".join(tail)
    following = re.split(r"&&|;", "".join(tail), maxsplit=1)[1:]
    if not following or _OLD.search(following[0]) and not _PIP.match("!" + following[0]):
        return ""
    return "!" + following[0].strip()
