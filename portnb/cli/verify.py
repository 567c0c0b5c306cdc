"""`portnb verify`: rehearse an original and its port, and compare what they compute."""

from __future__ import annotations

import argparse
import sys

from portnb.cli import kernel as kernels
from portnb.cli import outputs, rehearse
from portnb.cli.terminal import say
from portnb.model import Report
from portnb.notebook import scripts
from portnb.notebook.files import FileError
from portnb.views import table
from portnb.views.summary import summarise


def run(given: argparse.Namespace) -> int:
    paths = given.original, given.ported
    original, ported = (
        rehearse.script(scripts.read(path, given.arguments), scripts.folder_of(path)) for path in paths
    )
    for path, script in zip(paths, (original, ported), strict=True):
        if not script.cells:
            raise FileError(f"cannot verify {path}: it has no code")
        outputs.require_sound_report(path, given.report)
    try:
        with rehearse.scratch() as folder:
            found = rehearse.verify(original, ported, given.steps, folder, given.timeout, quiet=False)
    except kernels.KernelError as error:
        say(f"portnb: {error}", sys.stderr)
        return 1
    summary = summarise([], found, range(1, len(ported.cells) + 1))
    say(table.text(summary), sys.stdout)
    if given.report:
        devices = {row.cell: row.device for row in summary.rows}
        reports = [
            Report(index + 1, "", devices.get(index + 1) or "cpu", error=found.port.errors.get(index, ""))
            for index in range(len(ported.cells))
        ]
        outputs.write_report(given.report, reports if given.report.suffix.lower() == ".json" else [], summary)
    return 0 if found.matched else 1
