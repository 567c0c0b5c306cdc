"""Port source without running it, as `portnb check` does. Only the source rules take part."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from portnb.engine.ledger import Change, Ledger
from portnb.engine.review import Review
from portnb.model import Finding, Options
from portnb.rules import Evidence
from portnb.source.cell import Cell


@dataclass(frozen=True)
class Checked:
    cells: list[Cell]  # the ported version of each cell; `.original` is the one that was given
    helpers: list[Cell]  # the helper files that were edited, in memory only
    findings: list[Finding]
    notes: list[str]


def check(cells: Sequence[Cell], options: Options, folder: Path) -> Checked:
    """Port a whole notebook's cells at once. `folder` is where its helper files are."""
    ledger = Ledger(cells, folder)
    review = Review(ledger, options, has_xla=True)
    latest: list[Evidence] = []

    def evidence() -> Evidence:
        if not latest:
            latest.append(Evidence(ledger.whole(), options))
        return latest[0]

    def apply(finding: Finding, changes: list[Change]) -> None:
        for _, cell in changes:
            ledger.commit(cell)
        review.keep(finding, changes)
        latest.clear()

    if cells:
        review.look_ahead(evidence, apply)
    helpers = [cell for cell in ledger.helpers.cells.values() if cell.previous]
    return Checked(list(ledger.cells.values()), helpers, review.findings, list(review.notes))
