"""The state that lasts between cells: the ledger, the fixes in force, and what can be undone."""

from __future__ import annotations

import ast
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from portnb.model import Finding, Options, Report
from portnb.runtime.compiler import Compiler
from portnb.runtime.host import Host
from portnb.source import edits, pasting, scopes, tree
from portnb.source.cell import Cell
from portnb.source.ledger import Ledger

if (
    TYPE_CHECKING
):  # the rest of the engine is imported by the first ported cell, which keeps `%load_ext` quick
    from portnb.engine.accepting import Accepted
    from portnb.engine.patcher import Patcher
    from portnb.engine.run import Outcome, Run

_UNDO_DEPTH = 20


@dataclass(eq=False)
class Port:
    """One run of a cell under the magic, and what has been done to it since. A panel shows only this."""

    key: int
    options: Options
    report: Report
    outdated: str = ""  # why its offers can no longer be applied


@dataclass(eq=False)
class _Action:
    """A run or a click, which is what one undo takes back."""

    port: Port
    patcher: Patcher
    fixes: list[Finding] = field(default_factory=list)
    accepted: list[Accepted] = field(default_factory=list)
    before: Report | None = None  # None for the run itself


class Session:
    def __init__(self, host: Host):
        self.ledger = Ledger()
        self.compiler = Compiler(host, self.ledger)
        self.report: Report | None = None
        self.reports: dict[int, Report] = {}  # of each ported cell, without its graphs
        self.latest: Port | None = None
        self.running: Run | None = None
        self.added: dict[str, str] = {}  # by name, the imports and definitions that fixes have ever added
        self._fixes: list[
            tuple[int, Finding]
        ] = []  # those in force, each with the cell that was being ported
        self._accepted: dict[int, list[Accepted]] = {}
        self._measured: dict[int, list[Finding]] = {}  # the offers that no later run could find again
        self._actions: deque[_Action] = deque(maxlen=_UNDO_DEPTH)
        self._options: dict[int, Options] = {}

    def admit(self, text: str, count: int | None, offset: int = 0, options: Options | None = None) -> Cell:
        """Enter a cell in the ledger. Text that has been ported before starts from its ported version."""
        cell = Cell(text, count, offset=offset)
        known = self.ledger.ported(text)
        if known and self._may_keep(known, options):
            cell = Cell(known.original.text, count, offset=offset)
            for version in known.since(known.key) or ():
                cell = cell.edited(
                    [replace(edit, cell=cell.key, version=cell.version) for edit in version.edits]
                )
            for finding in self.fixes(known.key):
                if finding.unit == known.key:
                    line = finding.line and finding.line + offset - known.offset
                    finding = replace(finding, cell=count, unit=cell.key, line=line)
                self._fixes.append((cell.key, finding))
        self.ledger.add(cell)
        return cell

    def _may_keep(self, known: Cell, options: Options | None) -> bool:
        if options is None:
            return self.was_fixed_from_afar(known)
        return _same_choices(options, self._options.get(known.key, options))

    def was_fixed_from_afar(self, cell: Cell) -> bool:
        """Whether a cell's edits came from porting another. A user who drops the magic gets the plain cell."""
        return cell.key not in self._options

    def fixes(self, key: int) -> list[Finding]:
        """The fixes in force that stand in a cell, or that porting it made elsewhere."""
        return list({id(f): f for owner, f in self._fixes if key in (owner, f.unit)}.values())

    async def run(self, cell: Cell, options: Options, previous: int | None = None) -> Outcome:
        """Port and run a cell of the ledger. `previous` is the key of the same cell's last run, in any text."""
        from portnb.engine import accepting

        self._options[cell.key] = options
        if previous in self._accepted:
            self._accepted[cell.key] = accepting.carried(
                self._accepted[previous], self.ledger[previous], cell
            )
        self.latest = Port(cell.key, options, Report(cell.count, cell.text))
        run, action = self._begin(self.latest)
        if cell.previous:
            run.patcher.changes.append((cell.original, cell))
            action.fixes += [finding for finding in self.fixes(cell.key) if finding.unit == cell.key]
        else:
            accepting.apply_again(run, self._accepted.get(cell.key, ()))
        measured = self._measured.pop(previous or 0, [])
        offers = accepting.standing(measured, self.ledger, self.ledger[previous or cell.key], cell)
        offers = [offer for offer in offers if offer.rule not in options.ignore]
        for offer in offers:
            if not run.rules.reason_to_wait(offer):
                accepting.apply(run, offer)
        return await self._execute(run, action, offers)

    async def apply_and_run(self, port: Port, chosen: Sequence[Finding]) -> Outcome:
        """`chosen` are offers of the port's report."""
        from portnb.engine import accepting

        run, action = self._begin(port, chosen)
        for finding in chosen:
            if finding.fix and not finding.fix.live:  # the others are found again as the cell runs
                accepting.apply(run, finding)
        return await self._execute(run, action)

    def apply(self, port: Port, chosen: Sequence[Finding]) -> None:
        """Put offers into effect, and leave the cell for the user to run."""
        from portnb.engine import accepting, revision

        run, action = self._begin(port, chosen)
        accepting.apply_without_running(run, chosen)
        self._conclude(run, action, revision.without_running(port.report, run.rules.findings, chosen))

    def _begin(self, port: Port, chosen: Sequence[Finding] = ()) -> tuple[Run, _Action]:
        from portnb.engine import accepting
        from portnb.engine.run import Run

        self.ledger.helpers.refresh()
        run = Run(self.compiler, self.ledger[port.key], port.options)
        action = _Action(port, run.patcher, before=port.report if chosen else None)
        if chosen:
            action.accepted = [accepting.accept(run, finding) for finding in chosen]
            self._accepted.setdefault(port.key, []).extend(action.accepted)
        run.rules.findings += self.fixes(port.key)
        run.rules.accepted = accepting.keys(self._accepted.get(port.key, ()))
        return run, action

    async def _execute(self, run: Run, action: _Action, offers: Sequence[Finding] = ()) -> Outcome:
        """`offers` stand from an earlier run, unless this one makes them afresh."""
        self.running = run
        try:
            outcome = await run.execute()
        finally:
            self.running = None
        found = outcome.report.findings
        found += tuple(offer for offer in offers if all(offer.rule != finding.rule for finding in found))
        self._conclude(run, action, replace(outcome.report, findings=found))
        return replace(outcome, report=action.port.report)

    def _conclude(self, run: Run, action: _Action, made: Report) -> None:
        port, known = action.port, set(map(id, self.fixes(action.port.key)))
        applied = (f for f in run.rules.findings if f.fix and f.fix.applied and id(f) not in known)
        fresh = [replace(finding, graphs=None) for finding in applied]
        action.fixes += fresh
        self._fixes += [(port.key, finding) for finding in fresh]
        for _, new in run.patcher.changes:
            self.added |= {} if new.path else _additions(new)
        if run.patcher.changes or run.patcher.undos or action.accepted:
            run.patcher.note = lambda sentence: None  # so that the action does not keep the run alive
            self._actions.append(action)
        self._publish(port, made)

    def _publish(self, port: Port, made: Report) -> None:
        from portnb.engine import accepting, revision

        port.report = revision.with_changes(made, self.ledger, port.key)
        self._measured[port.key] = [replace(f, graphs=None) for f in made.offers if accepting.is_measured(f)]
        light = tuple(replace(finding, graphs=None) for finding in port.report.findings)
        self.reports[port.key] = replace(port.report, findings=light)
        if port is self.latest:
            self.report = port.report

    @property
    def undoable(self) -> Port | None:
        """The port whose latest fixes `undo` would take back."""
        return self._actions[-1].port if self._actions else None

    def undo(self) -> list[str]:
        """Take back the latest run's fixes, or the latest Apply. Returns the places that are as they were."""
        from portnb.engine import revision

        if not self._actions:
            return []
        action = self._actions.pop()
        port, gone = action.port, set(map(id, action.fixes))
        touched = {old.key for old, _ in action.patcher.changes} or {port.key}
        action.patcher.undo()
        self._fixes = [(owner, finding) for owner, finding in self._fixes if id(finding) not in gone]
        for accepted in self._accepted.values():  # later runs of the cell took them over
            accepted[:] = [
                item for item in accepted if item.origin not in [a.origin for a in action.accepted]
            ]
        if action.before is None:
            self._accepted.pop(port.key, None)
        if self.latest and self.latest is not port:
            self.latest.outdated = self.latest.outdated or "An undo has changed the code since."
        restored = action.before or revision.as_offers(port.report, action.fixes)
        self._publish(
            port, revision.after_undo(restored, self.ledger[port.key], self.compiler.host.namespace)
        )
        return sorted(edits.label(self.ledger[unit]) for unit in touched)


def _additions(cell: Cell) -> dict[str, str]:
    """What a cell has gained that could stand in any other."""
    own, found = scopes.bound_in(cell.original.tree), {}
    for name, (first, *_) in scopes.bound_in(cell.tree).items():
        statement = tree.top_statement(first)
        code = tree.text(statement).replace("\r", "")
        is_import = isinstance(statement, (ast.Import, ast.ImportFrom))
        if name not in own and (
            is_import or pasting.is_pasted(first) or code == f"{name} = torch_xla.device()"
        ):
            found[name] = code
    return found


def _same_choices(first: Options, second: Options) -> bool:
    """Whether edits that were made under the second options may stand under the first."""
    fewer = first.fix == "none" or bool(first.ignore - second.ignore)
    return not fewer and (first.target, first.cores) == (second.target, second.cores)
