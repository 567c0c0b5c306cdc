"""Enters the cells that run without the magic in the ledger, so that rules can read them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from portnb.engine.porter import Porter
from portnb.source.header import split_header


@dataclass
class Entry:
    """One execution of a cell."""

    count: int
    key: int  # in the ledger
    cell_id: str | None = None  # the front end's, where it sends one
    succeeded: bool | None = None  # not known for cells that ran before `%load_ext`


class History:
    def __init__(self, shell: Any, porter: Porter):
        self.shell, self.porter = shell, porter
        self.entries: list[Entry] = []
        manager = shell.history_manager
        running = shell.displayhook.exec_result
        raws, parsed = manager.input_hist_raw, manager.input_hist_parsed
        stored = running is not None and running.info.store_history and running.execution_count is not None
        latest = running.execution_count if stored else shell.execution_count - 1
        for count, raw, transformed in zip(
            range(latest - len(raws) + 1, latest + 1), raws, parsed, strict=True
        ):
            if raw.strip() and not (stored and count == latest):
                self._record(raw, transformed, count)

    @property
    def count(self) -> int:
        """The execution count of the cell that is running."""
        result = self.shell.displayhook.exec_result
        if result is not None and result.info.store_history and result.execution_count is not None:
            return result.execution_count
        return (
            self.entries[-1].count + 1 if self.entries else 1
        )  # under `%%capture`, which runs a cell in a cell

    def ported(self, key: int, count: int) -> None:
        self.entries.append(Entry(count, key))

    def after_cell(self, result: Any) -> None:
        if result is None or not result.info.store_history or result.execution_count is None:
            return
        if not (self.entries and self.entries[-1].count == result.execution_count):
            transformed = self.shell.history_manager.input_hist_parsed[-1]
            self._record(result.info.raw_cell, transformed, result.execution_count)
        self.entries[-1].cell_id = getattr(result.info, "cell_id", None)
        self.entries[-1].succeeded = result.success

    def _record(self, raw: str, transformed: str, count: int) -> None:
        header = split_header(raw)
        cell = self.porter.admit(header.body if header else raw, count, offset=header.offset if header else 0)
        self.entries.append(Entry(count, cell.key))
        blank = next((index for index, line in enumerate(cell.lines) if line.strip()), 0)
        # The history drops trailing newlines, which the code's name was made with.
        for ending in ("", "\n"):
            name = self.shell.compile.get_code_name(raw + ending, transformed + "\n", count)
            self.porter.compiler.ran_as(cell, name, blank)
