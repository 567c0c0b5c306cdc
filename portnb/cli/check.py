"""`portnb check`: findings and a diff from the source alone. It imports neither torch nor IPython."""

from __future__ import annotations

import argparse
import gc
import json
import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from textwrap import indent
from typing import Any

from portnb import options as flags
from portnb.cli.terminal import printable
from portnb.engine import static
from portnb.model import Finding, Options
from portnb.notebook import files as notebook
from portnb.notebook import scripts
from portnb.notebook.files import FileError
from portnb.rules import registry
from portnb.source import edits
from portnb.source.cell import Cell
from portnb.source.header import split_header
from portnb.views.wording import count

_FILES_A_WORKER = 8  # fewer are not worth a process


@dataclass(frozen=True)
class Result:
    """What was found in one notebook."""

    path: Path
    findings: Sequence[Finding] = ()
    diff: str = ""  # of all the fixes that apply themselves
    notes: Sequence[str] = ()
    error: str = ""  # why the file could not be read

    def to_dict(self) -> dict[str, Any]:
        return {
            "path": str(self.path),
            "error": self.error or None,
            "findings": [finding.to_dict() for finding in self.findings],
            "diff": self.diff,
            "notes": list(self.notes),
        }


def run(given: argparse.Namespace) -> int:
    options, results = flags.from_arguments(given), []
    for result in _results(given.inputs, options):
        results.append(result)
        if result.error:
            print(f"portnb: {printable(result.error)}", file=sys.stderr)
        elif given.format == "text" and (result.findings or result.notes):
            print(printable(_as_text(result, brief=options.quiet)))
    if given.format == "json":
        print(json.dumps([result.to_dict() for result in results], indent=1))
    elif not all(result.error for result in results):
        print(_summary(results))
    return 2 if any(r.error for r in results) else 1 if any(r.findings for r in results) else 0


def _results(inputs: Sequence[Path], options: Options) -> Iterator[Result]:
    files: dict[str, tuple[Path, bool]] = {}  # each once, with whether the user named it
    for named in inputs:
        paths = list(_notebooks_in(named)) if os.path.isdir(named) else [named]
        if not paths:
            yield Result(named, error=f"cannot check {named}: the folder holds no .ipynb file")
        for path in paths:
            files.setdefault(os.path.realpath(path), (path, path == named))
    registry.all_rules()
    work = partial(_result, options)
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1  # elsewhere, forking is not safe
    workers = min(cores, len(files) // _FILES_A_WORKER)
    if workers < 2:
        yield from map(work, files.values())
        return
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(workers, context, signal.signal, (signal.SIGINT, signal.SIG_IGN)) as pool:
        yield from pool.map(work, files.values())


def _result(options: Options, file: tuple[Path, bool]) -> Result:
    path, named = file
    try:
        return check_file(path, options)
    except FileError as error:
        if isinstance(error, notebook.OtherLanguage) and not named:
            return Result(path, notes=[f"Skipped: {error}."])
        return Result(path, error=str(error))


def _notebooks_in(folder: Path) -> Iterator[Path]:
    """Hidden folders hold checkpoints and environments, which nobody means."""
    for root, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(root, name) for name in sorted(files) if not name.startswith("."))
        yield from (path for path in paths if path.suffix.lower() == ".ipynb" and path.is_file())


def cells_of(book: notebook.Json) -> list[Cell]:
    """The cells that would run, numbered as a run from the top numbers them."""
    cells = []
    runnable = (cell for cell in notebook.code_cells(book) if "skip-execution" not in notebook.tags(cell))
    for number, text in enumerate(filter(str.strip, map(notebook.source, runnable)), 1):
        header = split_header(text)
        cells.append(Cell(header.body, number, offset=header.offset) if header else Cell(text, number))
    return cells


@contextmanager
def _collecting_once() -> Iterator[None]:
    """Syntax trees live until their notebook is done, so looking for garbage among them is wasted time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_collecting_once()
def check_file(path: Path, options: Options) -> Result:
    cells = [Cell(scripts.text_of(path))] if scripts.is_script(path) else cells_of(notebook.read(path))
    checked = static.check(cells, options, path.absolute().parent)
    unread = [
        f"{f'In [{cell.count}]' if cell.count else 'It'} does not parse as Python, so it was not checked."
        for cell in cells
        if not cell.parses and not cell.text.lstrip().startswith("%%")
    ]
    diff = "".join(edits.diff(c.original, c) for c in (*checked.cells, *checked.helpers) if c.previous)
    findings = sorted(checked.findings, key=lambda f: (f.path, f.cell or 0, f.line or 0))
    return Result(path, [_as_proposed(finding) for finding in findings], diff, [*unread, *checked.notes])


def _as_proposed(finding: Finding) -> Finding:
    """Nothing is applied to a file. A fix that is in the diff is one with no reason to wait."""
    return replace(finding, fix=replace(finding.fix, applied=False, live=None)) if finding.fix else finding


def _as_text(result: Result, brief: bool) -> str:
    lines = []
    for finding in result.findings:
        lines.append(f"{result.path}: {finding.place}: {finding.title} [{finding.rule}]")
        if not brief:
            lines.append(indent("\n".join(_details(finding)), "    "))
    lines += [f"{result.path}: {note}" for note in result.notes]
    if not brief:
        lines += ["", result.diff] if result.diff else [""]
    return "\n".join(lines)


def _details(finding: Finding) -> list[str]:
    fix = finding.fix
    if fix is None:
        return [finding.cause]
    if not fix.waiting:
        return [finding.cause, f"Fix: {fix.summary}", *([f"Risk: {fix.risk}"] if fix.risk else [])]
    return [finding.cause, f"Offered: {fix.summary}", f"Why it waits: {fix.waiting}", fix.diff.rstrip("\n")]


def _summary(results: Sequence[Result]) -> str:
    total = count(sum(not result.error for result in results), "notebook")
    findings = sum(len(result.findings) for result in results)
    if not findings:
        return f"Nothing to change in {total}, as far as the source shows. Nothing was run."
    faulty = sum(bool(result.findings) for result in results)
    return f"{count(findings, 'finding')} in {faulty} of {total}. `portnb port` writes a ported copy."
