"""`portnb port`: run a notebook in a fresh kernel, port each cell, and write a plain notebook."""

from __future__ import annotations

import argparse
import asyncio
import json
import os
import re
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from textwrap import indent
from typing import Any

from portnb import options as flags
from portnb.cli import kernel as kernels
from portnb.cli.terminal import printable
from portnb.model import Finding, Options, Report
from portnb.notebook import files as notebook
from portnb.notebook.files import FileError, Json
from portnb.source.cell import Cell
from portnb.source.plain import Stripper, with_ending_of
from portnb.views import text, wording

_WIDGET = "application/vnd.jupyter.widget-view+json"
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
    _require_sound_paths(given.input, given.output, given.report)
    options = flags.from_arguments(given)
    porting = Porting(_plan(book, options, given.input), given.timeout, options.quiet)
    try:
        asyncio.run(porting.run(given.input.absolute().parent))
    except kernels.KernelError as error:
        porting.failures.append(str(error))
    finally:
        for cell in notebook.code_cells(book):
            cell["outputs"] = _without_widgets(cell["outputs"])
        notebook.write(given.output, book)
        if given.report:
            notebook.write_text(given.report, _report_file(porting.reports, given.report.suffix.lower()))
    print(f"Wrote {given.output}: {porting.summary()}.")
    for failure in porting.failures:
        print(f"portnb: {printable(failure)}", file=sys.stderr)
    return 1 if porting.failures else 0


def _require_sound_paths(source: Path, output: Path, report: Path | None) -> None:
    if report and report.suffix.lower() not in (".html", ".json"):
        raise FileError(f"cannot write {report}: a report's name ends in .html or .json")
    for path in filter(None, (output, report)):
        notebook.require_writable(path)
        if os.path.exists(path) and path.samefile(source):
            raise FileError(f"cannot write {path}: it is the input, which portnb never changes")
    if report and os.path.realpath(report) == os.path.realpath(output):
        raise FileError(f"cannot write both the notebook and the report to {output}")


def _plan(book: Json, options: Options, path: Path) -> list[Job]:
    """Make the notebook plain, clear what an earlier run left in it, and list the cells to run."""
    strip, jobs, kept = Stripper(), list[Job](), []
    for number, cell in enumerate(book["cells"], 1):
        if cell["cell_type"] == "code":
            plain = strip(notebook.source(cell))
            if plain.spent:
                continue
            notebook.set_source(cell, plain.text)
            cell.update(execution_count=None, outputs=[])
            if plain.text.strip() and "skip-execution" not in notebook.tags(cell):
                try:
                    own = flags.to_line(flags.parse(plain.options))
                    chosen = flags.parse(f"{own} {flags.to_line(options)}")
                except flags.OptionError as error:
                    raise FileError(f"cannot port {path}: in cell {number}, {error}") from None
                jobs.append(Job(cell, len(jobs) + 1, plain.text, flags.to_line(replace(chosen, write=False))))
        kept.append(cell)
    book["cells"] = kept
    return jobs


class Porting:
    """Runs the cells in order, and keeps the notebook up to date after each."""

    def __init__(self, jobs: list[Job], timeout: float | None, quiet: bool):
        self.jobs, self.timeout, self.quiet = jobs, timeout, quiet
        self.reports: list[Report] = []
        self.failures: list[str] = []

    async def run(self, folder: Path) -> None:
        if not self.jobs:
            return
        async with kernels.started(folder) as kernel:
            for job in self.jobs:
                self._progress(f"In [{job.count}] of {len(self.jobs)}: {_first_line(job.text)} ... ", end="")
                start = time.monotonic()
                ran = await kernel.run(job.text, job.options, self.timeout)
                report = self._keep(job, ran, kernel)
                self._progress(f"{report.status} ({time.monotonic() - start:.1f} s)")
                if self._is_worth_showing(report):
                    print(indent(text.render(report), "  "), end="\n\n", flush=True)
                if not self._may_go_on(job, ran):
                    break

    def _progress(self, line: str, end: str = "\n") -> None:
        if not self.quiet:
            print(printable(line), end=end, file=sys.stderr, flush=True)

    def _is_worth_showing(self, report: Report) -> bool:
        settled = ("clean", "repaired") if self.quiet else ("clean",)
        checked = wording.differs(report) if self.quiet else bool(report.checks)
        return report.status not in settled or bool(report.notes) or checked

    def _keep(self, job: Job, ran: kernels.Ran, kernel: kernels.Kernel) -> Report:
        job.cell.update(execution_count=job.count, outputs=ran.outputs)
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
        place = f"In [{job.count}] (`{_first_line(job.text)}`)"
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


def _first_line(source: str) -> str:
    line = source.strip().splitlines()[0]
    return line if len(line) <= 50 else f"{line[:49]}…"


def _without_widgets(outputs: list[Any]) -> list[Any]:
    """A widget's state dies with its kernel, so only its text is worth keeping."""
    for output in outputs:
        output.get("data", {}).pop(_WIDGET, None)
    return [output for output in outputs if output.get("data", True)]


def _report_file(reports: list[Report], suffix: str) -> str:
    if suffix == ".json":
        return json.dumps([report.to_dict() for report in reports], indent=1, ensure_ascii=False) + "\n"
    from portnb.views import html  # it brings matplotlib

    return html.page(reports)
