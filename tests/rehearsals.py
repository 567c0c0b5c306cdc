"""Rehearsals in forked shells, which start in a fraction of a kernel's time. They are not contained."""

import textwrap
from pathlib import Path

from shells import Shell

from portnb.rehearsal import plan, verification
from portnb.rehearsal.verification import Run, Script

_STAGE = "bool(__import__('portnb.rehearsal.stage').rehearsal.stage.Stage(shell, __import__('pickle').loads({!r})))"


def run(script, given):
    given.folder.mkdir()
    plan.save(given.folder / "plan", given)
    (folder := given.folder / "files").mkdir()
    shell, errors = Shell(folder, portnb=None), {}
    try:
        shell._ask("evaluate", _STAGE.format((given.folder / "plan").read_bytes()))
        for index, text in enumerate(script.cells):
            if error := shell.attempt(text).error:
                errors[index] = error
            if error == "the kernel died":
                break
    finally:
        shell.close()
    return Run(script, given, plan.load(given.folder / "outcome") or plan.Outcome(), errors)


def script(cells):
    return Script([textwrap.dedent(cell).strip("\n") for cell in cells], Path())


def rehearse(cells, folder, steps=3):
    return run(script(cells), plan.Plan(folder / "run", steps, len(cells), recorded=True, on_cpu=True))


def verify(original, ported, folder, steps=3, runner=run):
    return verification.verify(script(original), script(ported), steps, folder, runner)
