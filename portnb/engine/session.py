"""The state that lasts between cells: the ledger, the latest report, and what can be undone."""

from __future__ import annotations

import ast
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from portnb.engine.patcher import Patcher
from portnb.engine.rule_runner import choice_key
from portnb.engine.run import Outcome, Run
from portnb.model import Finding, Options, Report
from portnb.runtime.compiler import Compiler
from portnb.runtime.host import Host
from portnb.source import edits, pasting, scopes, tree
from portnb.source.cell import Cell
from portnb.source.ledger import Ledger

_UNDO_DEPTH = 20


class Session:
    def __init__(self, host: Host):
        self.ledger = Ledger()
        self.compiler = Compiler(host, self.ledger)
        self.report: Report | None = None
        self.options = Options()  # those of the latest ported cell
        self.added: dict[str, str] = {}  # by name, the imports and definitions that fixes have ever added
        self._history: deque[tuple[int, Patcher]] = deque(maxlen=_UNDO_DEPTH)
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
            moved = {"cell": count, "unit": cell.key}
            self.ledger.applied[cell.key] = tuple(
                replace(finding, line=finding.line and finding.line + offset - known.offset, **moved)  # type: ignore[arg-type]
                for finding in self.ledger.applied.get(known.key, ())
            )
        self.ledger.add(cell)
        return cell

    def _may_keep(self, known: Cell, options: Options | None) -> bool:
        if options is None:
            return self.was_fixed_from_afar(known)
        return _same_choices(options, self._options.get(known.key, options))

    async def run(self, cell: Cell, options: Options, chosen: Sequence[Finding] = ()) -> Outcome:
        """Port and run a cell of the ledger. `chosen` are offers from its last run, which the user accepts."""
        self.ledger.helpers.refresh()
        self._options[cell.key] = self.options = options
        run = Run(self.compiler, cell, options)
        run.rules.findings += self.ledger.applied.get(cell.key, ())
        run.rules.accepted = frozenset(map(choice_key, chosen))
        for finding in chosen:
            if finding.fix and not finding.fix.live and (changes := run.rules.preview(finding.fix)):
                run.apply(finding, changes)
        outcome = await run.execute()
        self.report = outcome.report
        for key in {new.key for _, new in run.patcher.changes}:
            applied = [f for f in self.report.findings if f.unit == key and f.fix and f.fix.applied]
            kept = () if key == cell.key else self.ledger.applied.get(key, ())
            self.ledger.applied[key] = (*kept, *(replace(finding, graphs=None) for finding in applied))
        for _, new in run.patcher.changes:
            self.added |= {} if new.path else _additions(new)
        if run.patcher.changes or run.patcher.undos or cell.previous:
            run.patcher.note = lambda sentence: None  # so that the history does not keep the run alive
            if cell.previous:
                run.patcher.changes.insert(0, (cell.original, cell))
            self._history.append((cell.key, run.patcher))
        return outcome

    def was_fixed_from_afar(self, cell: Cell) -> bool:
        """Whether a cell's edits came from porting another. A user who drops the magic gets the plain cell."""
        return cell.key not in self._options

    @property
    def undoable(self) -> int | None:
        """The key of the cell whose fixes `undo` would take back."""
        return self._history[-1][0] if self._history else None

    def undo(self) -> list[str]:
        """Take back the fixes of the latest cell that had any. Returns the places that are as they were."""
        if not self._history:
            return []
        key, patcher = self._history.pop()
        touched = {key, *(old.key for old, _ in patcher.changes)}
        patcher.undo()
        for unit in touched:
            if self.ledger[unit].previous is None:
                self.ledger.applied.pop(unit, None)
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
