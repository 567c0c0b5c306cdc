"""Which cells have run and how they ended. Plain cells enter the ledger here, so that rules can read them."""

from __future__ import annotations

import ast
import sys
import traceback
import warnings
from dataclasses import dataclass
from types import TracebackType
from typing import Any

from portnb.engine.session import Session
from portnb.source.header import split_header


@dataclass
class Entry:
    """One execution of a cell."""

    count: int
    key: int  # in the ledger
    ported: bool = False  # it ran under the magic
    cell_id: str | None = None  # the front end's, where it sends one
    succeeded: bool | None = None  # not known for a cell before `%load_ext`, unless IPython kept its error
    interrupted: bool = False
    failed_at: int | None = None  # the line of top-level code

    def ended(self, error_name: str) -> None:
        self.succeeded, self.interrupted = not error_name, error_name == "KeyboardInterrupt"


class History:
    def __init__(self, shell: Any, session: Session):
        self.shell, self.session = shell, session
        self.entries: list[Entry] = []
        self.exports: dict[str, int] = {}  # by path, a hash of what `export` wrote there
        manager = shell.history_manager
        running = shell.displayhook.exec_result
        raws, parsed = manager.input_hist_raw, manager.input_hist_parsed
        stored = running is not None and running.info.store_history and running.execution_count is not None
        latest = running.execution_count if stored else shell.execution_count - 1
        for count, raw, transformed in zip(
            range(latest - len(raws) + 1, latest + 1), raws, parsed, strict=True
        ):
            if raw.strip() and not (stored and count == latest):
                names = self._record(raw, transformed, count)
                self._recall_error(self.entries[-1], names)

    @property
    def count(self) -> int:
        """The execution count of the cell that is running."""
        result = self.shell.displayhook.exec_result
        if result is not None and result.info.store_history and result.execution_count is not None:
            return result.execution_count
        # Under `%%capture`, which runs a cell in a cell.
        return self.entries[-1].count + 1 if self.entries else 1

    def ported(self, key: int, count: int) -> None:
        self.entries.append(Entry(count, key, ported=True))

    def after_cell(self, result: Any) -> None:
        if result is None or not result.info.store_history or result.execution_count is None:
            return
        if not (self.entries and self.entries[-1].count == result.execution_count):
            transformed = self.shell.history_manager.input_hist_parsed[-1]
            self._record(result.info.raw_cell, transformed, result.execution_count)
        entry, report = self.entries[-1], self.session.report
        entry.cell_id = getattr(result.info, "cell_id", None)
        error = result.error_before_exec or result.error_in_exec
        # `%%capture` swallows an error, which the report still knows.
        swallowed = report.error if entry.ported and report and report.cell == entry.count else ""
        entry.ended(swallowed.partition(":")[0] if error is None else type(error).__name__)
        frames = _top_level_frames(error and error.__traceback__, self.shell.user_ns)
        entry.failed_at = frames[-1][1] if frames else None

    def _record(self, raw: str, transformed: str, count: int) -> list[str]:
        """Returns the file names that the cell's code may have."""
        header = split_header(raw)
        cell = self.session.admit(
            header.body if header else raw, count, offset=header.offset if header else 0
        )
        self.entries.append(Entry(count, cell.key))
        blank = next((index for index, line in enumerate(cell.lines) if line.strip()), 0)
        # The history drops trailing newlines, which the code's name was made with.
        names = [self.shell.compile.get_code_name(raw + end, transformed + "\n", count) for end in ("", "\n")]
        for name in names:
            self.session.compiler.ran_as(cell, name, blank)
        return names

    def _recall_error(self, entry: Entry, names: list[str]) -> None:
        """IPython 9 keeps every cell's error. Before it, only the latest is known."""
        if error := getattr(self.shell.history_manager, "exceptions", {}).get(entry.count):
            entry.ended(error["ename"])
        for name, line in _top_level_frames(getattr(sys, "last_traceback", None), self.shell.user_ns):
            if name in names:
                entry.ended(type(sys.last_value).__name__)
                entry.failed_at = line

    def is_python(self, text: str) -> bool:
        """Whether IPython can read a cell, which it can for more than portnb does."""
        with warnings.catch_warnings(action="ignore"):
            try:
                ast.parse(self.shell.input_transformer_manager.transform_cell(text))
            except (SyntaxError, ValueError, RecursionError):
                return False
        return True


def _top_level_frames(start: TracebackType | None, namespace: dict[str, Any]) -> list[tuple[str, int]]:
    return [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(start)
        if frame.f_globals is namespace and frame.f_code.co_name.startswith(("<module", "<cell"))
    ]
