"""Which cells have run and how they ended. Plain cells enter the ledger here, so that rules can read them."""

from __future__ import annotations

import sys
import time
import traceback
from dataclasses import replace
from typing import Any

from portnb.engine.session import Session
from portnb.notebook.executions import Execution
from portnb.source.header import split_header


class History:
    def __init__(self, shell: Any, session: Session):
        self.shell, self.session = shell, session
        self.entries: list[Execution] = []
        self.deleted: dict[str, float] = {}  # by a cell's id, when the front end said that it had gone
        self.exports: dict[str, int] = {}  # by path, a hash of what `export` wrote there
        self.raw = ""  # the running cell, as the user wrote it

    def catch_up(self) -> None:
        """Enter the cells that ran while the extension was not loaded."""
        manager, running = self.shell.history_manager, self.shell.displayhook.exec_result
        raws, parsed = manager.input_hist_raw, manager.input_hist_parsed
        stored = running is not None and running.info.store_history and running.execution_count is not None
        latest = running.execution_count if stored else self.shell.execution_count - 1
        known = max((entry.count for entry in self.entries), default=0)
        for count, raw, transformed in zip(
            range(latest - len(raws) + 1, latest + 1), raws, parsed, strict=True
        ):
            if raw.strip() and known < count < latest + (not stored):
                self._recall_error(self._record(raw, transformed, count))

    @property
    def count(self) -> int:
        """The execution count of the cell that is running."""
        result = self.shell.displayhook.exec_result
        if result is not None and result.info.store_history and result.execution_count is not None:
            return result.execution_count
        # Under `%%capture`, which runs a cell in a cell.
        return max((entry.count for entry in self.entries), default=0) + 1

    def before_cell(self, info: Any) -> None:
        if info.store_history:
            self.raw = info.raw_cell
            self.deleted |= dict.fromkeys(self._request().get("deletedCells") or (), time.time())

    def ported(self, key: int) -> Execution:
        self.entries.append(Execution(self.count, key, self.raw, ported=True, cell_id=self.cell_id))
        return self.entries[-1]

    def after_cell(self, result: Any) -> None:
        if result is None or not result.info.store_history or result.execution_count is None:
            return
        if not (self.entries and self.entries[-1].count == result.execution_count):
            transformed = self.shell.history_manager.input_hist_parsed[-1]
            entry = self._record(result.info.raw_cell, transformed, result.execution_count)
            entry.cell_id = self.cell_id
            self.ended(entry, result.error_before_exec or result.error_in_exec)

    def ended(self, entry: Execution, error: BaseException | None) -> None:
        entry.error = type(error).__name__ if error else ""
        entry.fixes = frozenset(finding.key for finding in self.session.fixes(entry.key))
        entry.failed_at = self._failed_line(entry, error)

    def ran_again(self, key: int, error: BaseException | None) -> None:
        """A button has run a cell."""
        first = next(entry for entry in self.entries if entry.key == key)
        self.entries.append(replace(first, started=time.time()))
        self.ended(self.entries[-1], error)

    def previous(self, entry: Execution) -> int | None:
        """The key of the same cell's last run under the magic. Without ids, only the same text shows that."""
        same = (e for e in self.entries if e.ported and (e.cell_id or e.raw) == (entry.cell_id or entry.raw))
        return next((e.key for e in reversed(list(same)) if e is not entry), None)

    @property
    def cell_id(self) -> str | None:
        """The front end's name for the running cell. JupyterLab and Colab each send it in their own way."""
        metadata = self._request()
        return metadata.get("cellId") or (metadata.get("colab") or {}).get("cell_id")

    def _request(self) -> dict[str, Any]:
        return (getattr(self.shell, "parent_header", None) or {}).get("metadata") or {}

    def _record(self, raw: str, transformed: str, count: int) -> Execution:
        header = split_header(raw)
        cell = self.session.admit(header.body if header else raw, count, header.offset if header else 0)
        self.entries.append(Execution(count, cell.key, raw))
        blank = next((index for index, line in enumerate(cell.lines) if line.strip()), 0)
        # The history drops trailing newlines, which the code's name was made with.
        for end in ("", "\n"):
            name = self.shell.compile.get_code_name(raw + end, transformed + "\n", count)
            self.session.compiler.ran_as(cell, name, blank)
        return self.entries[-1]

    def _recall_error(self, entry: Execution) -> None:
        """IPython 9 keeps every cell's error. Before it, only the latest is known."""
        if error := getattr(self.shell.history_manager, "exceptions", {}).get(entry.count):
            entry.error = error["ename"]
        elif not self.session.ledger[entry.key].parses and not self._is_python(entry.raw):
            entry.error = "SyntaxError"
        if self._failed_line(entry, last := getattr(sys, "last_value", None)):
            self.ended(entry, last)

    def _failed_line(self, entry: Execution, error: BaseException | None) -> int | None:
        """The line, as the user wrote it, of the top-level code that an error came through."""
        for frame, line in traceback.walk_tb(error.__traceback__ if error else None):
            is_top = frame.f_code.co_name.startswith(("<module", "<cell"))
            source = self.session.compiler.source(frame.f_code, frame.f_globals) if is_top else None
            if source and source[0].key == entry.key:
                return source[0].original_line(source[0].position(line + source[1]))
        return None

    def _is_python(self, text: str) -> bool:
        """Whether IPython can read a cell, which it can for more than portnb does."""
        return self.shell.input_transformer_manager.check_complete(f"{text}\n\n")[0] == "complete"
