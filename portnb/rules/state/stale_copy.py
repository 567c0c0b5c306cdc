"""A fix has made two copies of what was one memory on the CPU, and a change of one no longer reaches the other.

On the CPU `register_buffer("mask", mask)` and `Embedding.from_pretrained(table)` share the variable's memory. Once a
fix has moved the model, they are two copies, and so are a tensor and its `numpy()`. So a change of either in a ported
cell is passed on:

     mask[pruned] = 0
    +model.mask.data.copy_(mask.data)  # they are two copies since the port

The fix is safe: after it both hold what they would on the CPU. The cell stops before a change that cannot be passed on
in time: the same call goes on to read the other copy, that is only a part, or the top level has no name for it.
"""

from __future__ import annotations

import ast
import itertools
import re
from dataclasses import replace

from portnb.facts import effects, parted, sharing
from portnb.facts import values as known
from portnb.fixes import added, write_back
from portnb.live import holders, objects
from portnb.rules import Editor, Evidence, Findings, on_leave, on_reach
from portnb.source import pasting, tree
from portnb.source.program import Program

_ADDED = re.compile(r"\.cpu\(\)|\.to\(\S*device(\(\))?\)")
_TITLE = "A change would reach only one of two copies"


def _statements(program: Program) -> list[ast.stmt]:
    found = (
        program.nodes(ast.Assign, ast.AugAssign, ast.Expr, ast.Return) if program.mentions("torch") else []
    )
    return [statement for statement in found if not pasting.is_pasted(statement)]


def _added_copies(program: Program) -> list[ast.Assign]:
    """At the top level. In a notebook that named no device, the user's own `.cpu()` made no copy either."""
    found = [s for s in program.cell.tree.body if isinstance(s, ast.Assign) and _ADDED.search(tree.text(s))]
    if not found or (added.device_variable(program) and not program.mentions(r"\b(cuda|mps)\b|_xla\b")):
        return found
    own = set(map(tree.text, program.cell.original.tree.body))
    return [s for s in found if tree.text(s) not in own and _ADDED.sub("", tree.text(s)) in own]


@on_leave(_added_copies)
def copied(evidence: Evidence, statement: ast.Assign) -> Findings:
    ends = [evidence.value(_whole(evidence, node)) for node in (statement.value, statement.targets[0])]
    parted.note_copy(*ends)
    yield from ()


def _whole(evidence: Evidence, node: ast.expr) -> ast.expr:
    """`w` of `w.data.cpu().numpy()`, and of `torch.from_numpy(w).to(device)`."""
    if isinstance(node, ast.Attribute) and node.attr == "data":
        return _whole(evidence, node.value)
    if isinstance(node, ast.Call) and evidence.program.called(node) in ("torch.from_numpy", "numpy.asarray"):
        return _whole(evidence, node.args[0])
    is_alike = tree.method_name(node) in ("detach", "cpu", "numpy", "to")
    return _whole(evidence, tree.receiver(node)) if is_alike else node


@on_reach(_statements)
def about_to_write(evidence: Evidence, statement: ast.stmt) -> Findings:
    if not parted.groups() or write_back.is_one(statement):
        return
    done = effects.of(evidence, statement).all
    writes = [effect for effect in done if sharing.changes_values(effect) or effect.kind == "statistics"]
    edit, cause = Editor(evidence), ""
    for change in parted.changes(evidence, statement, writes):
        first, second = _called(evidence, change.changed), _called(evidence, change.stale)
        cause = f"On the CPU {first} and {second} were in one memory. `{tree.brief(statement)}` changes only the first."
        if write_back.add(edit, change) or not _is_about_to_happen(evidence, statement, change):
            continue
        if (is_needed := _is_needed(evidence, change.stale)) is not False:
            finding = evidence.finding(statement, _TITLE, f"{cause} Keep one, or make the other a clone.")
            yield replace(finding, halts=bool(is_needed))
            return
    if edit.edits:
        yield evidence.finding(statement, _TITLE, cause, edit.fix("Copy the change to the other."))


def _is_about_to_happen(evidence: Evidence, statement: ast.stmt, change: parted.Change) -> bool:
    """A function's statements are asked in their turn, and a live target can veto what the source suggests."""
    own = (e for e in change.writes if tree.contains(statement, e.node) or tree.enclosing(e.node, ast.Lambda))
    targets = [] if change.is_unlikely else [parted.target_of(evidence, effect) for effect in own]
    return any(not target or known.overlap(target, change.changed[0].memory) for target in targets)


def _called(evidence: Evidence, copies: list[parted.Copy]) -> str:
    slots = (f"`{copy.slot}` in `{type(copy.layer).__name__}`" for copy in copies if copy.slot)
    paths = (f"`{path}`" for path, value in objects.survey(evidence.variables) if value is copies[0].value)
    return next(itertools.chain(slots, paths), "another tensor")


def _is_needed(evidence: Evidence, stale: list[parted.Copy]) -> bool | None:
    """None if only a later cell could read it."""
    if any(copy.slot or copy.learns for copy in stale):
        return True
    own, answers = {id(copy.value) for copy in stale}, set()
    for site in evidence.stack:
        names = {name for name, item in holders.by_variable(site.variables) if id(item) in own}
        answers |= {sharing.is_still_read(evidence, name, site.statement) for name in names}
    return True in answers or (None if None in answers else False)
