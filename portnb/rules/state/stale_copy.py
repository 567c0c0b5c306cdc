"""A fix has made two copies of what was one memory on the CPU, and a change of one no longer reaches the other.

On the CPU `register_buffer("mask", mask)` and `Embedding.from_pretrained(table)` share the variable's memory. Once a
fix has moved the model, they are two copies, and so are a tensor and its `numpy()`. So a change of either in a ported
cell is passed on:

     mask[pruned] = 0
    +model.mask.data[...] = mask.data  # they are two copies since the port

The fix is safe: after it both hold what they would on the CPU. The cell stops before a change that cannot be passed on
in time: the same call goes on to read the other copy, that is only a part, the top level has no name for it, or
there are over 32. If only a later cell could read the other copy, that cell stops.

The copies' values are also compared, up to 32 MB of them: before a top-level statement that uses one, and as the cell
ends. That shows a change in a plain cell, and one that the source hides, as behind `getattr`. The cell stops before it
uses the copy which missed the change, and the line above is offered. It stops each time, until the two agree or one is
gone. If one statement did both, the cell ends in an error. Such a change goes unseen if one copy is only a part of the
other, or is gone by then. So do a read in a plain cell, and a copy that is made in a lambda or by the pasted `to_cpu`.
"""

from __future__ import annotations

import ast
import itertools
from dataclasses import replace
from functools import partial

from portnb.facts import drift, effects, parted, sharing
from portnb.facts import values as known
from portnb.facts.interpreter import Effect
from portnb.fixes import added, write_back
from portnb.live import holders, objects
from portnb.rules import Editor, Evidence, Findings, on_end, on_reach, on_stop
from portnb.source import pasting, tree
from portnb.source.program import Program

_TITLE = "A change would reach only one of two copies"
_OUTDATED = "This copy is out of date"
_ADVICE = "Keep one of them, or make them from a clone."
_RISK = "Code that has run since the change may have used the old values."


def _statements(program: Program) -> list[ast.stmt]:
    found = (
        program.nodes(ast.Assign, ast.AugAssign, ast.Expr, ast.Return) if program.mentions("torch") else []
    )
    return [statement for statement in found if not pasting.is_pasted(statement)]


def _note_copies(evidence: Evidence) -> None:
    parted.note_copies(evidence, partial(added.is_added_move, evidence.program))


@on_stop()
def ended(evidence: Evidence) -> Findings:
    _note_copies(evidence)
    yield from ()


def _writes(evidence: Evidence, statement: ast.stmt) -> list[Effect]:
    """In all the iterations of the loops around it, since it is asked only in the first."""
    done = effects.of(evidence, statement).all
    own = {effect.node for effect in done}
    is_write = partial(_may_write, evidence)
    if (loops := tree.loops_around(statement)) and any(map(is_write, done)):
        done = tuple(dict.fromkeys([*done, *effects.of(evidence, loops[-1]).all]))
    return [effect for effect in done if effect.node in own and is_write(effect)]


def _may_write(evidence: Evidence, effect: Effect) -> bool:
    """So may an unknown call of arrays, as `rng.shuffle(rows)`. One of a tensor could as well replace its `.data`."""
    if effect.kind == "unknown":
        is_dropped = isinstance(tree.parent(effect.node), ast.Expr)
        given = tree.operands(effect.node) if is_dropped else []
        kinds = {value.kind for node in given for value in effects.values_of(evidence, node)}
        return "array" in kinds and kinds.isdisjoint(("tensor", "module", "container"))
    return sharing.changes_values(effect) or effect.kind == "statistics"


@on_reach(_statements)
def about_to_write(evidence: Evidence, statement: ast.stmt) -> Findings:
    _note_copies(evidence)
    if (
        not parted.has_groups()
        or write_back.is_one(statement)
        or not (writes := _writes(evidence, statement))
    ):
        return
    edit, changes = Editor(evidence), list(parted.changes(evidence, statement, writes))
    left = write_back.add(edit, changes)
    for copy in (copy for change in changes if change not in left for copy in change.stale):
        copy.missed = ""  # it gets all of the other's values
    if edit.edits:
        cause = _cause(evidence, statement, next(change for change in changes if change not in left))
        yield evidence.finding(statement, _TITLE, cause, edit.fix("Copy the change to the other."))
    imminent = [change for change in left if _is_about_to_happen(evidence, statement, change)]
    if imminent and (is_needed := _is_needed(evidence, [c for i in imminent for c in i.stale])) is not False:
        cause = f"{_cause(evidence, statement, imminent[0])} {_ADVICE}"
        for copy in () if is_needed else (copy for change in imminent for copy in change.stale):
            copy.missed = cause
        yield replace(evidence.finding(statement, _TITLE, cause), halts=bool(is_needed))


def _used(evidence: Evidence, statement: ast.stmt, copies: list[parted.Copy]) -> list[parted.Copy]:
    if not copies:
        return []
    used = effects.of(evidence, statement).memory("read", "write", "store", "unknown")
    copies = [copy for copy in copies if known.overlap(used, copy.memory)]
    replaced = set() if all(copy.slot for copy in copies) else sharing.replaced_by(evidence, statement)
    return [copy for copy in copies if copy.slot or id(copy.value) not in replaced]


def _observed(evidence: Evidence, ran: list[ast.stmt]) -> list[parted.Copy]:
    """The copies that have missed a change which no statement showed."""
    found = []
    for copies, changed in drift.since_last_time(evidence.variables):
        if not changed and not any(copy.missed for copy in copies):
            # They are new, so the change was made through one that the last statement used.
            changed = next(filter(None, (_used(evidence, s, copies) for s in ran[::-1])), copies)
        stale = [c for c in copies if not c.missed and any(c.storage != one.storage for one in changed)]
        for copy in stale:
            other = next(one for one in changed if one.storage != copy.storage)
            both = f"{_called(evidence, [other])} and {_called(evidence, [copy])}"
            copy.missed = f"On the CPU {both} were in one memory, and now they differ. {_ADVICE}"
        found += stale
    return found


@on_end()
def changed_unseen(evidence: Evidence) -> Findings:
    _note_copies(evidence)
    stale = _observed(evidence, body := evidence.program.cell.tree.body)
    for statement in reversed(body):
        if copies := _used(evidence, statement, stale):
            cause = (
                f"{copies[0].missed} This line may have used {_called(evidence, copies)} without the change."
            )
            yield replace(evidence.finding(statement, _OUTDATED, cause), halts=True)
            return


@on_reach(lambda program: program.cell.tree.body if parted.has_groups() else [])
def about_to_use(evidence: Evidence, statement: ast.stmt) -> Findings:
    used = _used(evidence, statement, [copy for group in parted.groups() for copy in group])
    if write_back.is_one(statement):
        for copy in used:
            copy.missed = ""
    elif used:
        body = evidence.program.cell.tree.body
        _observed(evidence, body[: body.index(statement)])
    if copies := [copy for copy in used if copy.missed]:
        cause = f"This uses {_called(evidence, copies)}, which has missed a change. {copies[0].missed}"
        write_back.catch_up(edit := Editor(evidence), statement, copies[0])
        fix = edit.offer("Copy the change to it.", _RISK) if edit.edits else None
        yield replace(evidence.finding(statement, _OUTDATED, cause, fix), halts=True)


def _cause(evidence: Evidence, statement: ast.stmt, change: parted.Change) -> str:
    first, second = _called(evidence, change.changed), _called(evidence, change.stale)
    return f"On the CPU {first} and {second} were in one memory. `{tree.brief(statement)}` changes only the first."


def _is_about_to_happen(evidence: Evidence, statement: ast.stmt, change: parted.Change) -> bool:
    """A function's statements are asked in their turn, and a live target can veto what the source suggests."""
    writes = (effect for effect in change.writes if effect.kind != "unknown")
    own = (e for e in writes if tree.contains(statement, e.node) or tree.enclosing(e.node, ast.Lambda))
    varying = {name for loop in tree.loops_around(statement) for name in parted.rebound_in(loop)}
    for target in () if change.is_unlikely else (parted.target_of(evidence, write) for write in own):
        is_fixed = varying.isdisjoint(node.id for node in ast.walk(target) if isinstance(node, ast.Name))
        is_known = is_fixed and holders.is_data(value := evidence.value(target))
        if not is_known or known.overlap(frozenset(known.memory_of(value)), change.changed[0].memory):
            return True
    return False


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
