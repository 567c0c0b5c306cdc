"""Offers that the user has accepted: putting them into effect, and keeping them when the cell is edited."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from portnb.engine.rule_runner import choice_key
from portnb.engine.run import Run
from portnb.model import Finding
from portnb.rules import registry
from portnb.source import edits, merge, tree
from portnb.source.cell import Cell
from portnb.source.ledger import Change, Ledger


@dataclass(frozen=True)
class Accepted:
    finding: Finding
    # The cell without and with the fix, if a run could not find or apply it again. Any other is found again,
    # since an edit elsewhere may have made it wrong.
    change: Change | None = None
    origin: object = field(default_factory=object)  # the same for each later run that inherits it


def is_measured(finding: Finding) -> bool:
    """Whether a finding comes from counting compiles. XLA keeps what it compiled, so no later run shows it."""
    rule = registry.all_rules().get(finding.rule)
    in_loop = rule is not None and any(trigger.moment == "loop" for trigger in rule.triggers)
    return in_loop and finding.fix is not None and not finding.fix.live


def accept(run: Run, finding: Finding) -> Accepted:
    fix = finding.fix
    needs_new_run = fix and fix.safety == "safe" and not fix.live and run.options.fix != "none"
    changes = run.rules.preview(fix) if fix and (needs_new_run or is_measured(finding)) else None
    own = (change for change in changes or () if change[0].key == run.key)
    return Accepted(replace(finding, graphs=None), next(own, None))


def keys(accepted: Iterable[Accepted]) -> frozenset[Any]:
    return frozenset(choice_key(item.finding) for item in accepted)


def carried(accepted: Iterable[Accepted], old: Cell, new: Cell) -> list[Accepted]:
    """What stays accepted in another text of a cell: all whose own line is as it was."""
    lines, kept = merge.same_lines(old.original, new.original), []
    for item in accepted:
        if item.finding.unit != old.key:
            kept.append(item)
        elif (index := lines.get((item.finding.line or 0) - 1 - old.offset)) is not None:
            moved = replace(item.finding, unit=new.key, cell=new.count, line=index + 1 + new.offset)
            kept.append(replace(item, finding=moved))
    return kept


def apply(run: Run, finding: Finding) -> None:
    """Apply an offer of an earlier run, before the cell starts."""
    if finding.fix and (changes := run.rules.preview(finding.fix)):
        run.notify("found", finding, run.evidence())
        run.apply(finding, changes)


def apply_again(run: Run, accepted: Iterable[Accepted]) -> None:
    for item in accepted:
        if item.change and item.finding.fix:
            _look_ahead(run)  # it was made for a cell that had those fixes
            if carried := merge.carried(*item.change, run.ledger[run.key]):
                apply(
                    run, replace(item.finding, fix=replace(item.finding.fix, edits=tuple(carried), needs=()))
                )


def _look_ahead(run: Run) -> None:
    with run.contained("look ahead"):
        run.rules.look_ahead(run.evidence, run.apply, partial(run.notify, "found"))


def apply_without_running(run: Run, chosen: Sequence[Finding]) -> None:
    """A fix that must change what an earlier cell made, and that only a run can find, waits for the next."""
    for finding in chosen:
        if finding.fix and not finding.fix.live:
            apply(run, finding)
    _look_ahead(run)
    applied = {choice_key(finding) for finding in run.rules.findings if finding.fix and finding.fix.applied}
    for finding in chosen:
        fix = finding.fix
        if fix and choice_key(finding) not in applied and all(edit.cell == run.key for edit in fix.edits):
            apply(run, replace(finding, fix=replace(fix, live=None)))


def standing(offers: Sequence[Finding], ledger: Ledger, old: Cell, new: Cell) -> list[Finding]:
    """The measured offers of a cell's last run, for its next, if the code that it reaches is the same."""
    reached = ([tree.text(s) for s in ledger.program(cell.key).statements] for cell in (old, new))
    if not offers or old.text != new.text or operator.ne(*reached):
        return []
    found = []
    here: dict[str, Any] = {"cell": new.key, "version": new.version}
    for finding in offers:
        assert finding.fix is not None
        with suppress(edits.Conflict):
            moved = [
                replace(edits.rebase(e, old), **here) if e.cell == old.key else e for e in finding.fix.edits
            ]
            needs = [
                replace(n, offset=edits.carry_position(n.offset, n.version, old), **here)
                if n.cell == old.key
                else n
                for n in finding.fix.needs
            ]
            own = replace(finding, unit=new.key, cell=new.count) if finding.unit == old.key else finding
            found.append(replace(own, fix=replace(finding.fix, edits=tuple(moved), needs=tuple(needs))))
    return found
