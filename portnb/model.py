"""The frozen values that pass between portnb's parts: edits, fixes, findings, graphs and reports."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Safety = Literal["safe", "unsafe"]
Status = Literal["failed", "offered", "repaired", "warned", "clean"]
Undo = Callable[[], None]


@dataclass(frozen=True)
class Options:
    """The flags of `%%port_tpu` and `portnb port`."""

    fix: Literal["safe", "all", "none"] = "safe"
    ignore: frozenset[str] = frozenset()
    verify: bool = False
    write: bool = False
    quiet: bool = False
    target: str = "xla"
    cores: Literal["one", "all"] = "one"
    rehearses: bool = (
        False  # no flag of the magic: all that the run does is thrown away, and may happen twice
    )


@dataclass(frozen=True)
class Edit:
    """Put `text` in place of the characters from `start` to `end` of one version of a cell."""

    cell: int  # Cell.key
    version: int
    start: int
    end: int
    text: str


@dataclass(frozen=True)
class Need:
    """An import or a definition that edited code relies on. It is added once, above `offset`."""

    cell: int
    version: int
    offset: int
    code: str


@dataclass(frozen=True)
class Fix:
    """A source edit, and what it takes to go on running after it."""

    safety: Safety
    summary: str  # what the edit does, as an imperative sentence
    edits: tuple[Edit, ...] = ()
    needs: tuple[Need, ...] = ()
    risk: str = ""  # for an unsafe fix: how it changes results, or what it guesses
    # Brings live objects to where the edits would have left them, had they been there from the start.
    # It may return a function that takes this back.
    live: Callable[[], Undo | None] | None = field(default=None, compare=False, repr=False)
    redo: bool = False  # the statements that lead from the edit to this place must run again
    retry: int | None = None  # the index in `Evidence.stack` of the statement to run again
    live_suffices: bool = False  # for its edits of the callers' statements, which need not run again
    # Filled in by the engine.
    applied: bool = False
    waiting: str = ""  # why it was not applied
    diff: str = ""


@dataclass(frozen=True)
class Node:
    """One op in a graph. `inputs` holds the ids of the nodes that feed it."""

    id: int
    op: str
    shape: str = ""
    device: str = ""
    inputs: tuple[int, ...] = ()
    mark: Literal["", "failing", "removed", "added"] = ""
    kind: Literal["op", "input", "boundary"] = "op"  # a boundary is where a step ends
    where: str = ""  # the user's line behind it, where that is known


@dataclass(frozen=True)
class Graph:
    title: str
    nodes: tuple[Node, ...]  # every node comes after its inputs
    derived: bool = False  # worked out, because this side never ran


@dataclass(frozen=True)
class Comparison:
    """What ran before a fix, beside what ran after it. An empty side has a reason in its note."""

    before: tuple[Graph, ...] = ()
    after: tuple[Graph, ...] = ()
    before_note: str = ""
    after_note: str = ""


@dataclass(frozen=True)
class Finding:
    """One fault. In `title`, `cause` and a fix's sentences, `backticks` mark code."""

    title: str
    cause: str
    cell: int | None = None  # the execution count, as in `In [3]`
    line: int | None = None  # as the editor numbers it, so the magic's own line counts
    path: str = ""  # the helper file, where the fault is not in a cell
    fix: Fix | None = None
    graphs: Comparison | None = None
    rule: str = ""  # filled in from the rule's file name
    unit: int = 0  # Cell.key
    halts: bool = False  # going on without the fix would destroy something, so the cell stops here

    @property
    def key(self) -> tuple[str, str, str, int | None, int | None]:
        return self.rule, self.title, self.path, self.cell, self.line

    @property
    def place(self) -> str:
        unit = self.path or (f"In [{self.cell}]" if self.cell is not None else "")
        return ", ".join(part for part in (unit, f"line {self.line}" if self.line else "") if part)

    def to_dict(self) -> dict[str, Any]:
        names = ("safety", "applied", "diff", "summary", "waiting")
        return {
            "rule": self.rule,
            "title": self.title,
            "cause": self.cause,
            "cell": self.cell,
            "line": self.line,
            "path": self.path or None,
            "fix": {name: getattr(self.fix, name) for name in names} if self.fix else None,
        }


@dataclass(frozen=True)
class Check:
    """Something that was compared or tested, and how it came out."""

    item: str
    outcome: Literal["matched", "differed", "not checked"]
    detail: str = ""


@dataclass(frozen=True)
class Step:
    """What one iteration of a loop cost."""

    index: int
    seconds: float
    compiles: int = 0
    executions: int = 0
    fallbacks: int = 0
    after_fix: bool = False  # it ran after a fix that was made while the loop was running


@dataclass(frozen=True)
class Report:
    """What portnb found and did in one cell."""

    cell: int | None
    source: str  # the cell as it ran, without the magic's line
    device: str = "cpu"
    device_note: str = ""  # a sentence, such as that this is XLA's CPU backend and not a TPU
    findings: tuple[Finding, ...] = ()
    error: str = ""  # "Type: message" of the error that ended the cell
    unfixed: bool = False  # no fix is known for that error
    # One line each: a rule that crashed, a missing package, where a stop left things.
    notes: tuple[str, ...] = ()
    checks: tuple[Check, ...] = ()
    steps: tuple[Step, ...] = ()
    earlier: tuple[tuple[int, str], ...] = ()  # the count and ported source of each earlier cell that changed
    files: tuple[tuple[str, str], ...] = ()  # the path and ported source of each helper file that changed
    diff: str = ""  # of all the applied fixes together
    explained: bool = False  # the first finding is the cause of the error

    @property
    def offers(self) -> tuple[Finding, ...]:
        return tuple(f for f in self.findings if f.fix and not f.fix.applied)

    @property
    def status(self) -> Status:
        if self.offers and not self.unfixed:
            return "offered"
        if self.error:
            return "failed"
        if any(f.fix for f in self.findings):
            return "repaired"
        return "warned" if self.findings else "clean"

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON-ready data."""
        return {
            "status": self.status,
            "cell": self.cell,
            "device": self.device,
            "device_note": self.device_note,
            "source": self.source,
            "error": self.error or None,
            "findings": [finding.to_dict() for finding in self.findings],
            "checks": [asdict(check) for check in self.checks],
            "notes": list(self.notes),
        }
