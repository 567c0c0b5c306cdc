"""`portnb port`: run a notebook in a fresh kernel, port each cell, and write a plain notebook."""

from __future__ import annotations

import argparse
import asyncio
import sys
import time
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from textwrap import indent

from portnb import options as flags
from portnb.cli import kernel as kernels
from portnb.cli import outputs, rehearse
from portnb.cli.terminal import say
from portnb.model import Finding, Options, Report
from portnb.notebook import files as notebook
from portnb.notebook import scripts
from portnb.notebook.additions import Draft
from portnb.notebook.export import Export
from portnb.notebook.files import FileError, Json
from portnb.notebook.helper_files import Copy
from portnb.rehearsal.plan import Plan
from portnb.source.cell import Cell
from portnb.source.plain import Stripper, first_line, with_ending_of
from portnb.views import table, text, wording
from portnb.views.summary import summarise

_UNPARSED = ("SyntaxError", "IndentationError", "TabError")


@dataclass
class Job:
    """A cell to run."""

    cell: Json
    count: int
    text: str
    options: str


def run(given: argparse.Namespace) -> int:
    book, folder = scripts.read(given.input, given.arguments), scripts.folder_of(given.input)
    outputs.require_sound_paths(given.input, given.output, given.report)
    options, ported, original = flags.from_arguments(given), Export(book), rehearse.script(book, folder)
    porting = Porting(_plan(ported, options, given.input), given.timeout, options.quiet, bool(given.rehearse))
    verified, numbers, obstacles = None, list[int](), list[str]()
    with rehearse.scratch() as scratch:
        try:
            plan = Plan(scratch / "porting", given.rehearse, len(porting.jobs))
            kernel = rehearse.started(folder, plan) if given.rehearse else kernels.started(folder)
            path = _port(porting, kernel, ported, given.output)
            if given.rehearse and porting.finished and porting.jobs:
                numbers = _numbers(ported.book, porting.jobs)
                # Fixed modules are imported from beside the output. Data lies beside the input.
                script = rehearse.script(ported.book, path.absolute().parent if ported.copies else folder)
                verified = rehearse.verify(
                    original, script, given.rehearse, scratch, given.timeout, options.quiet
                )
        except kernels.KernelError as error:
            porting.failures.append(str(error))
            obstacles.append(str(error).partition("\n")[0].rstrip("."))
        finally:
            may_fail = {job.count for job in porting.jobs if "raises-exception" in notebook.tags(job.cell)}
            summary = summarise(porting.reports, verified, numbers, obstacles, may_fail)
            if given.report:
                outputs.write_report(given.report, porting.reports, summary)
    if verified is None:  # else the table tells the causes from their consequences
        for failure in porting.failures:
            say(f"portnb: {failure}", sys.stderr)
    say(f"\n{table.text(summary)}", sys.stdout)
    return int(not verified.matched if verified else bool(porting.failures))


def _port(
    porting: Porting, kernel: AbstractAsyncContextManager[kernels.Kernel], ported: Export, output: Path
) -> Path:
    """Run the cells, and write the notebook however that ends. Returns where."""
    try:
        asyncio.run(porting.run(kernel))
    finally:
        path = output if porting.finished else outputs.place_for_unfinished(output)
        ported.copies = porting.copies
        (scripts.write if scripts.is_script(path) else outputs.write_notebook)(path, ported)
        kept = "" if path == output else f" {output} is left as it was."
        say(" ".join([f"Wrote {path}: {porting.summary()}.{kept}", *ported.notes]), sys.stdout)
    return path


def _numbers(book: Json, jobs: list[Job]) -> list[int]:
    """For each cell of the output, its number in the reports. An added cell has that of the next."""
    counts, numbers = {id(job.cell): job.count for job in jobs}, [len(jobs)]
    for cell, _ in reversed(rehearse.runnable(book)):
        numbers.append(counts.get(id(cell), numbers[-1]))
    return numbers[:0:-1]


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

    def __init__(self, jobs: list[Job], timeout: float | None, quiet: bool, rehearses: bool):
        self.jobs, self.timeout, self.quiet, self.rehearses = jobs, timeout, quiet, rehearses
        self.finished = not jobs  # the run has reached the notebook's end
        self.reports: list[Report] = []
        self.failures: list[str] = []
        self.copies: list[Copy] = []

    async def run(self, starting: AbstractAsyncContextManager[kernels.Kernel]) -> None:
        if not self.jobs:
            return
        async with starting as kernel:
            for job in self.jobs:
                self._progress(f"In [{job.count}] of {len(self.jobs)}: {first_line(job.text)} ... ", end="")
                start = time.monotonic()
                ran = await kernel.run(job.text, job.options, self.timeout, self.rehearses)
                if ran.error in kernels.CLEAN_EXITS and job is self.jobs[-1]:
                    ran.error, ran.report = "", ran.report and replace(ran.report, error="", unfixed=False)
                report = self._keep(job, ran, kernel)
                self._progress(f"{report.status} ({time.monotonic() - start:.1f} s)")
                if self._is_worth_showing(report):
                    say(indent(text.render(report), "  "), sys.stdout, end="\n\n")
                if not self._may_go_on(job, ran):
                    return
        self.finished = True

    def _progress(self, line: str, end: str = "\n") -> None:
        if not self.quiet:
            say(line, sys.stderr, end)

    def _is_worth_showing(self, report: Report) -> bool:
        if self.rehearses:  # the closing table has what is open, and the report has the rest
            return False
        settled = ("clean", "repaired") if self.quiet else ("clean",)
        checked = wording.differs(report) if self.quiet else bool(report.checks)
        return report.status not in settled or bool(report.notes) or checked

    def _keep(self, job: Job, ran: kernels.Ran, kernel: kernels.Kernel) -> Report:
        if not self.rehearses:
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
            report = replace(report, error=kernels.COLOUR.sub("", ran.error), unfixed=True)
        self.reports.append(report)
        return report

    def _may_go_on(self, job: Job, ran: kernels.Ran) -> bool:
        if not ran.stopped and (not ran.error or "raises-exception" in notebook.tags(job.cell)):
            return True
        place = f"In [{job.count}] (`{first_line(job.text)}`)"
        error = kernels.COLOUR.sub("", ran.error).partition("\n")[0][:300]
        if not ran.stopped and ran.error.startswith(_UNPARSED) and not Cell(job.text).parses:
            self.failures.append(f"{place} does not parse, and is left as it is: {error}")
            return True  # none of it ran, so the cells after it are worth porting
        if self.rehearses and not ran.stopped:
            self.failures.append(f"{place} failed: {error}")
            return True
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
        return ", ".join(parts)
