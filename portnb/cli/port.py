"""`portnb port`: run a notebook in a fresh kernel, port each cell, and write a plain notebook."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import re
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from textwrap import indent
from typing import TextIO

from portnb import options as flags
from portnb.cli import kernel as kernels
from portnb.cli import outputs
from portnb.cli.terminal import printable
from portnb.model import Finding, Options, Report
from portnb.notebook import files as notebook
from portnb.notebook.additions import Draft
from portnb.notebook.export import Export
from portnb.notebook.files import FileError, Json
from portnb.notebook.helper_files import Copy
from portnb.source.cell import Cell
from portnb.source.plain import Stripper, first_line, with_ending_of
from portnb.views import text, wording

_UNPARSED = ("SyntaxError", "IndentationError", "TabError")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


@dataclass
class Job:
    """A cell to run."""

    cell: Json
    count: int
    text: str
    options: str


def run(given: argparse.Namespace) -> int:
    book = notebook.read(given.input)
    outputs.require_sound_paths(given.input, given.output, given.report)
    options, ported = flags.from_arguments(given), Export(book)
    porting = Porting(_plan(ported, options, given.input), given.timeout, options.quiet)
    finished = False
    try:
        finished = asyncio.run(porting.run(given.input.absolute().parent))
    except kernels.KernelError as error:
        porting.failures.append(str(error))
    finally:
        path = given.output if finished else outputs.place_for_unfinished(given.output)
        try:
            ported.copies = porting.copies
            outputs.write_notebook(path, ported)
        finally:
            if given.report:
                outputs.write_report(given.report, porting.reports)
    kept = "" if path == given.output else f" {given.output} is left as it was."
    _say(" ".join([f"Wrote {path}: {porting.summary()}.{kept}", *ported.notes]), sys.stdout)
    for failure in porting.failures:
        _say(f"portnb: {failure}", sys.stderr)
    return 1 if porting.failures else 0


def _say(line: str, stream: TextIO, end: str = "\n") -> None:
    with contextlib.suppress(OSError):  # the terminal has gone, and the work must still be saved
        print(printable(line), end=end, file=stream, flush=True)


def _plan(ported: Export, options: Options, path: Path) -> list[Job]:
    """Make the notebook plain, clear what an earlier run left in it, and list the cells to run."""
    strip, jobs, kept = Stripper(), list[Job](), []
    for number, cell in enumerate(ported.book["cells"], 1):
        if cell["cell_type"] == "code":
            plain = strip(notebook.source(cell))
            if plain.spent:
                continue
            notebook.set_source(cell, plain.text)
            cell.update(execution_count=None, outputs=[])
            ported.drafts.append(Draft(cell, plain.text))
            if plain.text.strip() and "skip-execution" not in notebook.tags(cell):
                try:
                    own = flags.to_line(flags.parse(plain.options))
                    chosen = flags.parse(f"{own} {flags.to_line(options)}")
                except flags.OptionError as error:
                    raise FileError(f"cannot port {path}: in cell {number}, {error}") from None
                jobs.append(Job(cell, len(jobs) + 1, plain.text, flags.to_line(replace(chosen, write=False))))
        kept.append(cell)
    ported.book["cells"] = kept
    return jobs


class Porting:
    """Runs the cells in order, and keeps the notebook up to date after each."""

    def __init__(self, jobs: list[Job], timeout: float | None, quiet: bool):
        self.jobs, self.timeout, self.quiet = jobs, timeout, quiet
        self.reports: list[Report] = []
        self.failures: list[str] = []
        self.copies: list[Copy] = []

    async def run(self, folder: Path) -> bool:
        """Returns whether the run reached the notebook's end."""
        if not self.jobs:
            return True
        async with kernels.started(folder) as kernel:
            for job in self.jobs:
                self._progress(f"In [{job.count}] of {len(self.jobs)}: {first_line(job.text)} ... ", end="")
                start = time.monotonic()
                ran = await kernel.run(job.text, job.options, self.timeout)
                report = self._keep(job, ran, kernel)
                self._progress(f"{report.status} ({time.monotonic() - start:.1f} s)")
                if self._is_worth_showing(report):
                    _say(indent(text.render(report), "  "), sys.stdout, end="\n\n")
                if not self._may_go_on(job, ran):
                    return False
        return True

    def _progress(self, line: str, end: str = "\n") -> None:
        if not self.quiet:
            _say(line, sys.stderr, end)

    def _is_worth_showing(self, report: Report) -> bool:
        settled = ("clean", "repaired") if self.quiet else ("clean",)
        checked = wording.differs(report) if self.quiet else bool(report.checks)
        return report.status not in settled or bool(report.notes) or checked

    def _keep(self, job: Job, ran: kernels.Ran, kernel: kernels.Kernel) -> Report:
        job.cell.update(execution_count=job.count, outputs=ran.outputs)
        self.copies = kernel.copies
        for earlier in self.jobs[: job.count]:
            if earlier.count in ran.edited:
                notebook.set_source(earlier.cell, with_ending_of(earlier.text, ran.edited[earlier.count]))
        report = ran.report or Report(job.count, job.text, device="unknown")
        report = replace(report, source=notebook.source(job.cell))
        if ran.stopped:
            title = ran.stopped[0].upper() + ran.stopped[1:]
            words = kernel.last_words() if ran.report is None else ""
            cause = "The fixes so far are kept, and no later cell ran."
            finding = Finding(
                title, cause + (f" The kernel last wrote:\n{words}" if words else ""), job.count
            )
            report = replace(report, findings=(*report.findings, finding), error=title, unfixed=True)
        elif ran.error and not report.error:
            report = replace(report, error=_COLOUR.sub("", ran.error), unfixed=True)
        self.reports.append(report)
        return report

    def _may_go_on(self, job: Job, ran: kernels.Ran) -> bool:
        if not ran.stopped and (not ran.error or "raises-exception" in notebook.tags(job.cell)):
            return True
        place = f"In [{job.count}] (`{first_line(job.text)}`)"
        error = _COLOUR.sub("", ran.error).partition("\n")[0][:300]
        if not ran.stopped and ran.error.startswith(_UNPARSED) and not Cell(job.text).parses:
            self.failures.append(f"{place} does not parse, and is left as it is: {error}")
            return True  # none of it ran, so the cells after it are worth porting
        rest = len(self.jobs) - job.count
        after = f" {wording.count(rest, 'later cell')} did not run." if rest else ""
        self.failures.append(f"stopped at {place}: {(ran.stopped or error).rstrip('.')}.{after}")
        return False

    def summary(self) -> str:
        fixes = [finding.fix for report in self.reports for finding in report.findings if finding.fix]
        applied = sum(fix.applied for fix in fixes)
        changed = sum(notebook.source(job.cell) != job.text for job in self.jobs)
        parts = [
            f"ran {len(self.reports)} of {wording.count(len(self.jobs), 'cell')}",
            f"applied {wording.count(applied, 'fix', 'fixes')} in {wording.count(changed, 'cell')}",
        ]
        if waiting := len(fixes) - applied:
            parts.append(f"{wording.count(waiting, 'fix waits', 'fixes wait')} for you")
        if differed := sum(check.outcome == "differed" for report in self.reports for check in report.checks):
            parts.append(f"{wording.count(differed, 'check')} differed")
        return ", ".join(parts)
