"""The runs of cells in a session, and which cell of a document each belongs to."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from portnb.notebook import files, locate
from portnb.notebook.files import Json
from portnb.source.header import body_of
from portnb.source.ledger import Ledger


@dataclass(eq=False)
class Execution:
    """One run of one cell."""

    count: int
    key: int  # in the ledger
    raw: str  # as the front end sent it
    ported: bool = False  # it ran under the magic
    cell_id: str | None = None  # the front end's, where it sends one
    started: float = field(default_factory=time.time)
    error: str = ""  # the name of the one that ended it
    failed_at: int | None = None  # the line of top-level code, in the cell as the user wrote it
    fixes: frozenset[object] = frozenset()  # the keys of those that it ran with

    @property
    def interrupted(self) -> bool:
        return self.error == "KeyboardInterrupt"

    @property
    def failed(self) -> bool:
        return bool(self.error) and not self.interrupted


def match(cells: Sequence[Json], executions: Sequence[Execution], ledger: Ledger) -> list[Execution | None]:
    """For each code cell, the latest run of the text that it holds."""

    def was_sent(text: str, run: Execution) -> bool:
        return run.raw.strip() == text.strip()

    def was_ported_to(text: str, run: Execution) -> bool:
        """As after `--write`, or once the user has taken the magic's line away."""
        latest = ledger[run.key]
        versions = (latest.original, *(latest.since(latest.key) or ()))
        return body_of(text).strip() in (version.text.strip() for version in versions)

    ids = {locate.cell_id(cell) for cell in cells} - {None}
    found: list[Execution | None] = [None] * len(cells)
    taken: set[object] = set()
    tests: tuple[Callable[[str, Execution], bool], ...] = (was_sent, was_ported_to)
    for fits in tests:
        for index, cell in reversed(list(enumerate(cells))):
            if found[index] is None:
                own, text = locate.cell_id(cell), files.source(cell)
                free = (run for run in executions if (run.cell_id or run) not in taken)
                runs = [r for r in free if (r.cell_id == own or r.cell_id not in ids) and fits(text, r)]
                if runs:
                    found[index] = best = max(reversed(runs), key=lambda r: bool(own) and r.cell_id == own)
                    taken.add(best.cell_id or best)
    return found
