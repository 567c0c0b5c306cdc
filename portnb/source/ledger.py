"""The cells that have run, each in its latest ported version, and the user's helper files."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from portnb.model import Fix
from portnb.source import edits, forms, needs, overrides
from portnb.source.cell import Cell
from portnb.source.helpers import Helpers
from portnb.source.index import CellIndex
from portnb.source.program import Program

Change = tuple[Cell, Cell]  # a cell before and after
_RESET = re.compile(r"%reset(\s+--?\w+)*\s*(#.*)?")


def resets(cell: Cell) -> bool:
    """Whether a cell deletes every variable, so that nothing above it can be relied on."""
    return "%reset" in cell.text and any(map(_RESET.fullmatch, cell.escaped.values()))


class Ledger:
    def __init__(self, cells: Iterable[Cell] = (), helpers: Helpers | None = None):
        self.cells: dict[int, Cell] = {}  # in the order they ran
        self.helpers = helpers or Helpers()
        self._index = CellIndex()
        for cell in cells:
            self.add(cell)

    def add(self, cell: Cell) -> None:
        self.cells[cell.key] = cell
        self.helpers.known_edits |= {module: pairs for module, (_, pairs) in overrides.calls_in(cell).items()}
        self.helpers.prefer(overrides.folders_in(cell))

    def __getitem__(self, key: int) -> Cell:
        return self.cells.get(key) or self.helpers.cells[key]

    def program(self, key: int, namespace: Mapping[str, Any] | None = None) -> Program:
        """A cell with those before it."""
        cells = list(self.cells.values())[: list(self.cells).index(key) + 1]
        written = cells[-1].original.text.strip()
        while len(cells) > 1 and not cells[-2].previous and cells[-2].text.strip() == written:
            del cells[-2]  # the same cell, as it ran before the user gave it the magic
        start = max((index for index, cell in enumerate(cells) if resets(cell)), default=0)
        return Program(cells[start:], self.helpers.find, namespace, index=self._index)

    def whole(self) -> Program:
        """Every cell, with all of each in reach."""
        return Program(list(self.cells.values()), self.helpers.find, whole=True, index=self._index)

    def ported(self, text: str) -> Cell | None:
        """The latest cell that the user wrote with this text, if it has been edited since."""
        same = (cell for cell in reversed(self.cells.values()) if cell.original.text.strip() == text.strip())
        cell = next(same, None)
        return cell if cell and cell.previous else None

    def preview(self, fix: Fix) -> list[Change]:
        """What a fix would make of each cell that it touches. Raises `edits.Conflict` if it no longer fits."""
        edited: dict[int, Cell] = {}
        self._edit(fix, edited)
        return [(self[key], new) for key, new in edited.items() if new.text != self[key].text]

    def _edit(self, fix: Fix, edited: dict[int, Cell]) -> None:
        for key in dict.fromkeys([edit.cell for edit in fix.edits] + [need.cell for need in fix.needs]):
            old = edited.get(key) or self[key]
            own = [edit for edit in fix.edits if edit.cell == key]
            new = edits.apply(old, own) if own else old
            if wanted := [need for need in fix.needs if need.cell == key]:
                first = min(edits.carry_position(need.offset, need.version, old) for need in wanted)
                # What this fix inserts above the statement stays below the imports.
                first += sum(len(e.text) - (e.end - e.start) for e in new.edits if own and e.end < first)
                added = needs.place(new, first, (need.code for need in wanted))
                new = edits.apply(new, added) if added else new
            fields = forms.corrections(old, new)
            edited[key] = edits.apply(new, fields) if fields else new

    def commit(self, cell: Cell) -> None:
        (self.helpers.cells if cell.path else self.cells)[cell.key] = cell
