"""Brings a cell's report up to date with the session: the net changes, an Apply without a run, an undo."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from portnb.engine.rule_runner import choice_key
from portnb.live import objects
from portnb.model import Finding, Report
from portnb.source import edits
from portnb.source.cell import Cell
from portnb.source.ledger import Ledger
from portnb.targets import xla

_ACCEPTED = "You have accepted it, and it goes in when the cell next runs."
_TAKEN_BACK = "It was applied, and then taken back."
_NOT_RUN = "The cell has not run with these fixes. Its output and any error are from before them."
_UNDONE = "Undo took back the latest fixes. What the code computed, such as learned weights, stays."


def with_changes(report: Report, ledger: Ledger, key: int) -> Report:
    """The report with the text of each cell and file that its applied fixes have changed, and their net diff."""
    first = {key: 0}  # for each, the earliest version that was edited
    for fix in (finding.fix for finding in report.findings if finding.fix and finding.fix.applied):
        for unit, version in [(e.cell, e.version) for e in fix.edits] + [
            (n.cell, n.version) for n in fix.needs
        ]:
            first[unit] = min(version, first.get(unit, version))
    # A cell that ran again took its fixes along, and has a new key.
    versions = [(_version(ledger[unit], first[unit]), ledger[unit]) for unit in sorted(first)]
    changed = [(old, new) for old, new in versions if old.text != new.text]
    changed = [(old, new) for old, new in changed if new.key == key or not _is_same(new, ledger[key])]
    others = [new for _, new in changed if new.key != key]
    return replace(
        report,
        source=ledger[key].text,
        earlier=tuple((cell.count or 0, cell.text) for cell in others if not cell.path),
        files=tuple((cell.path, cell.text) for cell in others if cell.path),
        diff="".join(edits.diff(old, new) for old, new in changed),
    )


def _version(cell: Cell, version: int) -> Cell:
    while cell.previous and cell.version > version:
        cell = cell.previous
    return cell


def _is_same(first: Cell, second: Cell) -> bool:
    return first.original.text.strip() == second.original.text.strip()


def without_running(report: Report, now: Sequence[Finding], chosen: Sequence[Finding]) -> Report:
    """`now` is what a look at the source has found and applied since the report was made."""
    applied = {choice_key(f): f for f in now if f.fix and f.fix.applied}
    waiting = {choice_key(f): f for f in now if f.fix and not f.fix.applied}
    findings = []
    for finding in report.findings:
        key = choice_key(finding)
        if finding.fix and not finding.fix.applied and key in applied:
            finding = _noting(replace(applied[key], graphs=finding.graphs), "The fixed code has not run yet.")
        elif finding.fix and any(finding is other for other in chosen):
            finding = replace(finding, fix=replace(finding.fix, waiting=_ACCEPTED))
        findings.append(finding)
    listed = set(map(choice_key, findings))
    findings += [finding for key, finding in (waiting | applied).items() if key not in listed]
    return replace(report, findings=tuple(findings), notes=_with_note(report, _NOT_RUN))


def as_offers(report: Report, taken_back: Sequence[Finding]) -> Report:
    keys = {finding.key for finding in taken_back}

    def offered(finding: Finding) -> Finding:
        if not (finding.fix and finding.fix.applied and finding.key in keys):
            return finding
        # Its edits were made for a version that has gone, so it must be found again.
        fix = replace(finding.fix, applied=False, waiting=_TAKEN_BACK, live=_found_again)
        return replace(finding, fix=fix)

    return replace(report, findings=tuple(map(offered, report.findings)))


def _found_again() -> None:
    """Stands for whatever the fix did to live objects."""


def after_undo(report: Report, cell: Cell, namespace: Mapping[str, Any]) -> Report:
    """The device is the one on which the cell's models, or else its tensors, are now."""
    names = dict.fromkeys(node.id for node in ast.walk(cell.tree) if isinstance(node, ast.Name))
    values = {name: namespace[name] for name in names if name in namespace}
    held = {
        name: value
        for name, value in values.items()
        if objects.is_module(value) and objects.devices_of(value)
    }
    held = held or {name: value for name, value in values.items() if objects.is_tensor(value)}
    on_xla = [name for name, value in held.items() if "xla" in objects.devices_of(value)]
    if on_xla:
        device, note = xla.describe()
        note = f"`{on_xla[0]}` is on this device. {note}"
    else:
        device, note = (
            "cpu",
            f"`{next(iter(held))}` is on the CPU." if held else "The cell holds nothing on XLA.",
        )
    return replace(report, device=device, device_note=note, notes=_with_note(report, _UNDONE))


def _with_note(report: Report, note: str) -> tuple[str, ...]:
    kept = (_NOT_RUN,) if note == _UNDONE else ()
    return (*(old for old in report.notes if old in kept or old not in (_NOT_RUN, _UNDONE)), note)


def _noting(finding: Finding, note: str) -> Finding:
    if finding.graphs and not finding.graphs.after:
        return replace(finding, graphs=replace(finding.graphs, after_note=note))
    return finding
