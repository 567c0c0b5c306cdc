"""The notebook that `%port_tpu export` writes: the user's document, with the session's fixes put into it."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from portnb import options as flags
from portnb.engine import static
from portnb.engine.session import Session
from portnb.model import Finding, Options
from portnb.notebook import additions, executions, files, helper_files, locate
from portnb.notebook.additions import Draft
from portnb.notebook.executions import Execution
from portnb.notebook.files import Json
from portnb.notebook.helper_files import Copy
from portnb.notebook.locate import Document
from portnb.source import merge, secrets, tree
from portnb.source.cell import Cell
from portnb.source.header import body_of
from portnb.source.plain import Stripper, first_line


@dataclass
class Export:
    book: Json
    drafts: list[Draft] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what the user should know about it

    def note(self, sentence: str, places: Iterable[str]) -> None:
        if places := list(places):
            self.notes.append(f"{sentence}: {', '.join(places)}.")

    def complete(self, path: Path, added: Mapping[str, str]) -> None:
        """Make the cells, which hold their fixes, run from the top of a notebook at `path`."""
        additions.arrange(self.book, self.drafts, added)
        folder = helper_files.folder_beside(path).name
        self.copies = helper_files.put_in(self.book, self.drafts, self.copies, folder)
        self.note(f"Keep {folder}/ beside it, for the fixed copies of", (copy.path for copy in self.copies))

    def write(self, path: Path) -> None:
        files.require_writable(path)
        helper_files.write(helper_files.folder_beside(path), self.copies)
        files.write(path, self.book)


def is_of_session(document: Document, runs: Sequence[Execution], session: Session) -> bool:
    """The name that Jupyter gave the kernel may since have passed to another notebook."""
    cells, strip = files.code_cells(document.book), Stripper()
    runs = [run for run in runs if strip(run.raw).text.strip()]
    shares_id = {run.cell_id for run in runs if run.cell_id} & set(map(locate.cell_id, cells))
    return not runs or bool(shares_id) or any(executions.match(cells, runs, session.ledger))


def from_document(
    document: Document, runs: Sequence[Execution], deleted: Mapping[str, float], session: Session
) -> Export:
    """`deleted` says when the front end reported each deletion of a cell."""
    export, ledger = Export(document.book), session.ledger
    cells = files.code_cells(export.book)
    matched = executions.match(cells, runs, ledger)
    stale = [cell for cell in cells if deleted.get(str(locate.cell_id(cell)), 0) > document.saved_at]
    behind = [*_unsaved(document, runs, matched), *(f"the deletion of {_label(cell)}" for cell in stale)]
    latest = {run.cell_id: run for run in runs if run.cell_id}
    strip_written, strip_ported = Stripper(), Stripper()
    not_run: dict[Draft, str] = {}  # with the options that the notebook gives each
    failed, undone = list[str](), list[str]()
    for cell, run in zip(cells, matched, strict=True):
        text = files.source(cell)
        written = strip_written(text)
        earlier = latest.get(str(locate.cell_id(cell)))
        ported = (
            ledger[run.key].text if run else _with_fixes_of(ledger[earlier.key] if earlier else None, text)
        )
        plain = strip_ported(ported)
        if written.spent:
            export.book["cells"] = [other for other in export.book["cells"] if other is not cell]
            continue
        export.drafts.append(draft := Draft(cell, written.text))
        draft.set(plain.text)
        cell.update(execution_count=None, outputs=[])
        if run and run.failed and _fixes(session, run) > run.fixes:
            run = None  # it has been fixed since, and not run
        if run is None and plain.text.strip() and "skip-execution" not in files.tags(cell):
            not_run[draft] = written.options
        elif run and (run.failed or _is_undone(session, run)) and "raises-exception" not in files.tags(cell):
            cell["metadata"]["tags"] = [*files.tags(cell), "raises-exception"]
            (failed if run.failed else undone).append(f"In [{run.count}]")
    age = _age(time.time() - document.saved_at)
    export.note(
        f"{document.name} was saved {age} ago and is behind. Save it, and export again. It lacks", behind
    )
    export.note("Not run, so with only the fixes that their source shows", (_label(d.cell) for d in not_run))
    export.note("Failed, and tagged `raises-exception`", failed)
    export.note("Left as written after an undo, and tagged `raises-exception` in case that fails", undone)
    export.copies = _fix_from_source(export, not_run, session)
    return export


def _fixes(session: Session, run: Execution) -> set[object]:
    return {finding.key for finding in session.fixes(run.key)}


def _is_undone(session: Session, run: Execution) -> bool:
    return not run.fixes <= _fixes(session, run)


def _unsaved(document: Document, runs: Sequence[Execution], matched: Sequence[Execution | None]) -> list[str]:
    saved = {run.raw.strip() for run in matched if run} | {""}
    latest = {run.cell_id or run.raw: run for run in runs if run.started > document.saved_at}
    texts = {run.count: Stripper()(run.raw).text for run in latest.values() if run.raw.strip() not in saved}
    return [f"In [{count}] (`{first_line(text)}`)" for count, text in texts.items() if text.strip()]


def _with_fixes_of(ran: Cell | None, text: str) -> str:
    """A cell that was edited after it ran keeps its fixes, if the edit left their lines alone."""
    cell = Cell(body_of(text))
    edits = merge.carried(ran.original, ran, cell) if ran and ran.previous else None
    return cell.edited(edits).text if edits else text


def _fix_from_source(export: Export, not_run: Mapping[Draft, str], session: Session) -> list[Copy]:
    """Apply the source rules to the cells that never ran. Returns the helper files that have fixes."""
    helpers = session.ledger.helpers.copy()
    if not_run:
        chosen = {draft.code.key: _parsed(line) for draft, line in not_run.items()}
        waiting: dict[str, None] = {}

        def wanted(finding: Finding) -> bool:
            options = chosen.get(finding.unit, Options() if finding.path else None)
            if options is None or finding.fix is None or finding.rule in options.ignore:
                return False
            applies = options.fix == "all" or options.fix == finding.fix.safety
            waiting.update({} if applies else {f"{finding.title} [{finding.rule}]": None})
            return applies

        latest = session.latest.options if session.latest else Options()
        options = Options("all", target=latest.target, cores=latest.cores)
        checked = static.check([draft.code for draft in export.drafts], options, helpers, wanted)
        for draft, cell in zip(export.drafts, checked.cells, strict=True):
            draft.set(cell.text)
        export.note("In those cells a fix waits for you, and is not applied", waiting)
        export.notes += checked.notes
    statements = (statement for draft in export.drafts for statement in draft.code.tree.body)
    imported = {module for statement in statements for module in helpers.imported_by(statement)}
    return [copy for copy in helper_files.fixed(helpers) if copy.module in imported]


def _parsed(line: str) -> Options:
    try:
        return flags.parse(line)
    except flags.OptionError:
        return Options()


def from_session(runs: Sequence[Execution], session: Session) -> Export:
    """Every run in its order, which is the only order known to give the session's results."""
    export = Export(files.new(), copies=helper_files.fixed(session.ledger.helpers))
    strip_written, strip_ported = Stripper(), Stripper()
    left_out, cut, interrupted, undone, exposed = (list[str]() for _ in range(5))
    for run in runs:
        cell, place = session.ledger[run.key], f"In [{run.count}]"
        written = strip_written(cell.original.text).text.rstrip("\r\n")
        text = strip_ported(_finished_part(cell, run.failed_at) if run.failed else cell.text).text
        if run.failed and written.strip():
            (cut if text.strip() else left_out).append(place)
        if text.strip():
            export.book["cells"].append(new := files.new_cell(export.book, text.rstrip("\r\n")))
            export.drafts.append(Draft(new, written))
            new["metadata"] |= {"tags": ["raises-exception"]} if _is_undone(session, run) else {}
            for places, holds in ((interrupted, run.interrupted), (undone, _is_undone(session, run))):
                places += [place] * holds
            exposed += [place] * secrets.holds_one(text)
    export.note("Left out, having failed", left_out)
    export.note("Cut above the statement that failed", cut)
    export.note("Interrupted here, and written whole", interrupted)
    export.note("Left as written after an undo, and tagged `raises-exception` in case that fails", undone)
    export.note("Look before you share it. There is text that looks like a secret in", exposed)
    return export


def _finished_part(cell: Cell, failed_at: int | None) -> str:
    unfinished = (s for s in cell.tree.body if cell.original_line(tree.span(s)[1] - 1) >= (failed_at or 0))
    first = next(unfinished, None)
    if first is None or first is cell.tree.body[0]:
        return ""
    above = cell.tree.body[cell.tree.body.index(first) - 1]
    return cell.text[: tree.span(above)[1]]


def _label(cell: Json) -> str:
    return f"`{first_line(body_of(files.source(cell)))}`"


def _age(seconds: float) -> str:
    return f"{max(seconds, 0):.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
