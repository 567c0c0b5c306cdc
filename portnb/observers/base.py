"""The parts of the engine that follow a run, such as measurements, share this shape."""

from __future__ import annotations

import ast
from collections.abc import Container, Iterable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, Protocol

from portnb.facts.evidence import Evidence
from portnb.facts.observations import Observations
from portnb.facts.stack import Place
from portnb.model import Finding, Fix, Options, Report
from portnb.rules.registry import Moment, Trigger
from portnb.runtime.alignment import Successor
from portnb.runtime.compiler import Compiler
from portnb.runtime.functions import Functions
from portnb.runtime.slots import Runtime
from portnb.source import tree
from portnb.source.cell import Cell
from portnb.source.program import Program


class RunView(Protocol):
    """What an observer may ask of the run."""

    options: Options
    namespace: dict[str, Any]
    observations: Observations
    compiler: Compiler
    functions: Functions
    runtime: Runtime

    @property
    def program(self) -> Program:
        """The latest version of the source."""

    def callers(self, frame: FrameType) -> list[Place]:
        """The frames from the cell's own down to the one that called this one."""

    def latest(self, cell: Cell) -> Cell: ...

    def evidence(self) -> Evidence:
        """The evidence at this moment, with the stack if the user's code is running."""

    def arm(self, statements: Container[ast.stmt] | None = None) -> None:
        """Have `entering` and `leaving` called for the next visit to these statements, or to all."""

    def triggers(self, moment: Moment) -> list[Trigger]: ...

    def ask(self, trigger: Trigger, *arguments: Any) -> list[Finding]:
        """Ask one rule, apply what applies itself, and return all that it found."""

    def consult(self, moment: Moment, *arguments: Any) -> list[Finding]:
        """`ask` every rule of a moment."""

    def settle(self, findings: Iterable[Finding]) -> list[Finding]:
        """Report findings that did not come from `consult`, and apply what applies itself."""

    def watches(self, function: tree.Function) -> bool: ...

    def contained(self, part: str) -> AbstractContextManager[None]: ...

    def has_crashed(self, part: str) -> bool: ...

    def note(self, sentence: str) -> None: ...


class Observer:
    """Override what is of interest. An observer that raises is dropped, with a line in the report.

    Statements are those of the latest version. Nothing is heard while TorchScript or dynamo is tracing.
    """

    def __init__(self, run: RunView):
        self.run = run

    def starting(self) -> None:
        """The look ahead is done, and the cell is about to run."""

    def entering(self, statement: ast.stmt, frame: FrameType) -> bool | None:
        """A statement is about to run, for the first time or the first since `arm`. True asks for its next."""
        return None

    def leaving(self, statement: ast.stmt, frame: FrameType) -> bool | None:
        """That statement has run to its end. It is not called after an error, `break` or `continue`."""
        return None

    def on_iteration(self, loop: ast.stmt, frame: FrameType) -> bool:
        """A loop begins an iteration. Return True to hear of its next."""
        return False

    def moving(self, statement: ast.stmt, frame: FrameType, call: ast.Call, module: Any) -> None:
        """A call in a statement is about to move a module, with `.to`, `.cpu` or `.cuda`."""

    def failing(self, evidence: Evidence) -> None:
        """An error that is not left to the user is about to be shown to the rules."""

    def ended_by(self, evidence: Evidence) -> None:
        """An error has ended the cell."""

    def found(self, finding: Finding, evidence: Evidence) -> None:
        """A rule has found something. Its fix has not been applied yet."""

    def edited(self, successors: dict[ast.stmt, Successor], fix: Fix) -> None:
        """A fix has made a new version of a cell."""

    def applied(self, fix: Fix) -> None:
        """A fix is in the source and in the live objects."""

    def finish(self) -> None:
        """The cell has ended, in whatever way. Take back every hook."""

    def amend(self, report: Report) -> Report:
        """Add to the report, after `finish`."""
        return report
