"""Starts the contained kernels of `portnb port --rehearse` and `portnb verify`."""

from __future__ import annotations

import asyncio
import contextlib
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator
from functools import partial
from pathlib import Path

from portnb.cli import kernel as kernels
from portnb.cli.terminal import say
from portnb.notebook import files as notebook
from portnb.notebook.files import Json
from portnb.rehearsal import plan, verification
from portnb.rehearsal.plan import Outcome, Plan
from portnb.rehearsal.verification import Run, Script, Verification
from portnb.source.plain import Stripper


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="portnb-", ignore_cleanup_errors=True) as folder:
        yield Path(folder).resolve()


@contextlib.asynccontextmanager
async def started(folder: Path, given: Plan) -> AsyncIterator[kernels.Kernel]:
    given.folder.mkdir()
    plan.save(given.folder / "plan", given)
    launcher = ["-P", "-m", "portnb.rehearsal.kernel", str(given.folder / "plan")]
    try:
        async with kernels.started(folder, launcher, {"PYTHONHASHSEED": "0"}) as kernel:
            yield kernel
    except kernels.KernelError as error:
        raise kernels.KernelError(plan.load(given.folder / "uncontained") or error) from None


def runnable(book: Json) -> list[tuple[Json, str]]:
    """The cells to run, each with its text without portnb's own lines."""
    strip = Stripper()
    cells = [(cell, strip(notebook.source(cell)).text) for cell in notebook.code_cells(book)]
    return [
        (cell, text) for cell, text in cells if text.strip() and "skip-execution" not in notebook.tags(cell)
    ]


def script(book: Json, folder: Path) -> Script:
    cells = runnable(book)
    may_fail = (index for index, (cell, _) in enumerate(cells) if "raises-exception" in notebook.tags(cell))
    return Script([text.lstrip("\r\n") for _, text in cells], folder, frozenset(may_fail))


def verify(
    original: Script, ported: Script, steps: int, folder: Path, timeout: float | None, quiet: bool
) -> Verification:
    return verification.verify(original, ported, steps, folder, partial(run, timeout=timeout, quiet=quiet))


def run(code: Script, given: Plan, timeout: float | None, quiet: bool) -> Run:
    if not quiet:
        say(f"Rehearsing the {given.folder.name} ...", sys.stderr)
    errors = asyncio.run(_run_cells(code, given, timeout))
    return Run(code, given, plan.load(given.folder / "outcome") or Outcome(), errors)


async def _run_cells(code: Script, given: Plan, timeout: float | None) -> dict[int, str]:
    errors = {}
    async with started(code.folder, given) as kernel:
        for index, text in enumerate(code.cells):
            ran = await kernel.run(text, None, timeout)
            if kernel.is_interrupted:
                raise KeyboardInterrupt
            if ran.stopped:
                errors[index] = f"{verification.STOPPED}: {ran.stopped}, and no later cell ran"
                break
            if ran.error not in ("", *kernels.CLEAN_EXITS) and index not in code.may_fail:
                errors[index] = kernels.COLOUR.sub("", ran.error)
    return errors
