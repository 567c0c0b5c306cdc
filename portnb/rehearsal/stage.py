"""Sets an IPython shell up for a rehearsal. The code that `rewriting` makes calls back here."""

from __future__ import annotations

import builtins
import contextlib
import errno
import itertools
import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any, NoReturn

from portnb.facts.evidence import message_of
from portnb.rehearsal import imports, libraries, plan
from portnb.rehearsal.loops import Cutter
from portnb.rehearsal.plan import CellOutcome, Outcome, Plan
from portnb.rehearsal.recording import Recording
from portnb.rehearsal.rewriting import RUNTIME, Rewriter
from portnb.targets import xla

_SHELL_LINE = re.compile(r"""get_ipython\(\)\.system\((['"])(.*)\1\)""")


class Skipped(BaseException):
    """Raised in place of what a rehearsal must not do. As no `Exception`, it passes a library's retries."""


class Stage:
    next = staticmethod(builtins.next)  # the user may have a variable of that name

    def __init__(self, shell: Any, given: Plan):
        self._shell, self._plan, self._outcome = shell, given, Outcome()
        self._cutter = Cutter(given.steps, self._cut)
        self.items, self.chances = self._cutter.items, self._cutter.chances
        self.is_due, self.takes = self._cutter.is_due, self._cutter.takes
        self._activity = xla.activity()
        self._hooks = contextlib.ExitStack()  # they stay for as long as the process lives
        self._hooks.enter_context(self._cutter.watching())
        self._recording = None
        if given.recorded:
            os.environ["TORCHDYNAMO_DISABLE"] = "1"
            self._recording = Recording(given, self._outcome, shell.user_ns, self._cutter.by_hand)
            self._hooks.enter_context(self._recording.watching())
        setattr(builtins, RUNTIME, self)
        noted = self._outcome.notes.append
        imports.install(libraries.adapters(given.steps, given.on_cpu, given.recorded, self._skipped, noted))
        shell.ast_transformers.append(Rewriter())
        self._text = ""  # of the cell that is running
        self._shown: BaseException | None = None  # the latest error whose traceback IPython showed before it
        self._nesting = 0  # `%%capture` runs its body as a cell of its own
        shell.events.register("pre_run_cell", self._cell_begins)
        shell.events.register("post_run_cell", self._cell_ended)

    def refuse(self, reason: str) -> NoReturn:
        self._skipped(reason)
        raise Skipped(reason)

    def refusal(self) -> tuple[type[BaseException], ...]:
        """The type of the error that is being handled, if its statement is one to skip."""
        error = sys.exception()
        if isinstance(error, OSError) and error.errno in (errno.EROFS, errno.EBUSY) and error.filename:
            self._skipped("it writes where no copy can be made")
            return (OSError,)
        return (Skipped,)

    def _skipped(self, reason: str) -> None:
        frames = (
            pair for pair in traceback.walk_stack(sys._getframe()) if pair[0].f_globals is self._shell.user_ns
        )
        lines = (linecache.getline(frame.f_code.co_filename, line).strip() for frame, line in frames)
        if self._outcome.cells:
            line = _SHELL_LINE.sub(r"!\2", next(lines, "a background thread"))
            self._outcome.cells[-1].skipped.setdefault(line, reason)

    def _cell_line(self, frames: Iterable[tuple[FrameType, int]]) -> int:
        """The line of the innermost frame that runs a cell's own statements."""
        own = (line for f, line in frames if f.f_globals is self._shell.user_ns and f.f_locals is f.f_globals)
        return next(itertools.chain(own, [0]))

    def _cut(self) -> None:
        self._outcome.cells[-1].cuts.add(self._cell_line(traceback.walk_stack(sys._getframe())))

    def _cell_begins(self, info: Any) -> None:
        self._nesting += 1
        if self._nesting == 1:
            self._cutter.reset()
            self._text, self._shown = info.raw_cell, getattr(sys, "last_value", None)
            if self._recording:
                self._recording.recorder.cell = len(self._outcome.cells)
            self._outcome.cells.append(CellOutcome())

    def _cell_ended(self, result: Any) -> None:
        self._nesting -= 1
        if self._nesting:
            return
        cell = self._outcome.cells[-1]
        error, shown = result and result.error_in_exec, getattr(sys, "last_value", None)
        if not error and shown is not self._shown and isinstance(shown, Exception):
            error, cell.swallowed = shown, message_of(shown)
        if error:
            cell.failed_at = self._cell_line(reversed(list(traceback.walk_tb(error.__traceback__))))
        cell.used_xla = xla.activity() != self._activity
        try:
            if self._recording:
                self._recording.cell_ended(len(self._outcome.cells) - 1, self._text)
        except Exception as failure:
            self._outcome.fault = (
                self._outcome.fault or f"In [{len(self._outcome.cells)}], {message_of(failure)}"
            )
        self._activity, self._outcome.untrained = xla.activity(), self._cutter.untrained
        plan.save(self._plan.folder / "outcome", self._outcome)
