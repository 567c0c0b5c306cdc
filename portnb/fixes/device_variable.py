"""Gives a notebook one variable for the device, however many fixes name it and in whatever order they come."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from portnb.facts import placement
from portnb.facts.evidence import Evidence
from portnb.fixes import added
from portnb.fixes.editor import Editor, Live
from portnb.live import moves
from portnb.model import Fix, Undo
from portnb.source import flow, scopes, tree
from portnb.source.program import Program
from portnb.targets import xla

_NAMES = ("device", "xla_device")
_SETTINGS = re.compile(r"spmd|environ\b|putenv|%env|[%!]pip", re.IGNORECASE)
_STARTS_PROCESSES = re.compile(r"spawn|launch|multiprocessing|lightning|accelerate", re.IGNORECASE)


@dataclass(frozen=True)
class _Variable:
    name: str
    above: ast.stmt  # the top-level statement above which it is assigned
    inline: tuple[ast.Call, ...]  # where earlier fixes spelled the device out
    old: ast.stmt | None  # an earlier fix's assignment, which stands too low


class DeviceEditor(Editor):
    """Names the device by a variable, which it assigns if none is in sight.

    `places` are where other fixes are about to name it. Of several fixes that assign the variable, one
    applies. The others conflict with it, and are found afresh. With `alone`, a notebook's first mention of
    the device is spelled out.
    """

    def __init__(self, evidence: Evidence, places: Sequence[ast.AST] = (), alone: bool = False):
        super().__init__(evidence)
        self._places, self._alone = dict.fromkeys(places), alone
        self._variable: _Variable | None = None

    def device(self, at: ast.AST) -> str:
        if name := _in_sight(self.evidence, at):
            return name
        if not tree.cell_of(at).path and not (self._alone and not added.devices(self.program)):
            places = self._places | {at: None}
            if (key := ("device variable", *places)) not in self.program.cache:
                self.program.cache[key] = _plan(self.evidence, list(places))
            variable = self.program.cache[key]
            if variable and variable.name == (self._variable or variable).name:
                self._places, self._variable = places, variable
                return variable.name
        return super().device(at)

    def _finish(self, fix: Fix) -> Fix:
        variable, namespace = self._variable, self.evidence.namespace
        if variable:
            self._assign(variable)
            if namespace is not None and (self.evidence.ran or self.program.has_run(variable.above)):
                fix = replace(
                    fix, live=partial(_set, moves.Variable.item(namespace, variable.name), fix.live)
                )
        fix = super()._finish(fix)
        needless = added.imports_below(self.program, fix.needs)
        needless += [variable.old] if variable and variable.old else []
        return replace(fix, edits=(*fix.edits, *added.removal(needless)))

    def _assign(self, variable: _Variable) -> None:
        above, others = variable.above, self.edits
        self.edits = []  # it goes above what else this fix puts there
        code = f"{variable.name} = {self.name('torch_xla.device', above)}()"
        code += "\n\n" if isinstance(above, tree.SCOPES) else ""
        if (start := _start_of_comments(above)) is None:
            self.before(above, code)
        else:
            self.splice(above, start, start, f"{code}\n")
        self.edits += others
        for call in variable.inline:
            if not any(
                e.cell == tree.cell_of(call).key and e.start <= tree.span(call)[0] < e.end for e in others
            ):
                self.replace(call, variable.name)


def _start_of_comments(statement: ast.stmt) -> int | None:
    """Where the comments that lead a top-level statement start. A Colab `#@title` is not one of them."""
    cell, index = tree.cell_of(statement), tree.block_of(statement).index(statement)
    floor = tree.span(cell.tree.body[index - 1])[1] if index else 0
    comments = re.compile(r"(?m)(^#(?! ?[@!])[^\n]*\n)+\Z").search(cell.text, floor, tree.span(statement)[0])
    return comments.start() if comments else None


def _set(variable: moves.Variable, live: Live | None) -> Undo:
    return moves.together([live() if live else None, variable.set(xla.device())])


def _in_sight(evidence: Evidence, at: ast.AST) -> str:
    """The variable that holds the device at a place, or "". A function sees one that is set before its use."""
    program = evidence.program
    if (name := Editor(evidence).device(at)).isidentifier():
        return name
    top = tree.top_statement(at)
    if tree.cell_of(at).path or not tree.function_of(at) or not isinstance(top, tree.SCOPES):
        return ""
    for name in _NAMES:
        bindings = [] if scopes.local_bindings(name, at) else program.bindings(name, at)
        value = scopes.assigned(bindings[0]) if len(bindings) == 1 else None
        if value and scopes.is_certain(bindings[0]) and placement.device_kinds(program, value) == {"xla"}:
            lost = (
                evidence.namespace is not None and program.has_run(value) and name not in evidence.namespace
            )
            if not lost and not _is_used_before(program, top, value):
                return name
    return ""


def _is_used_before(program: Program, definition: ast.stmt, end: ast.AST) -> bool:
    """Whether top-level code above a place names a definition, or another definition that does."""
    names = {getattr(definition, "name", "")}
    above = [s for cell in program.cells for s in cell.tree.body if program.order(s) < program.order(end)]
    words = {statement: set(re.findall(r"\w+", tree.text(statement))) for statement in above}
    while users := [statement for statement, used in words.items() if used & names]:
        for statement in users:
            if not isinstance(statement, (*tree.FUNCTIONS, ast.ClassDef)):
                return True
            names.add(statement.name)
            del words[statement]
    return False


def _plan(evidence: Evidence, places: Sequence[ast.AST]) -> _Variable | None:
    """A variable for these places. None if no name is free, or if the device must not start so early."""
    program, edit = evidence.program, Editor(evidence)
    places = [place for place in places if not tree.cell_of(place).path and not _in_sight(evidence, place)]
    if evidence.options.cores == "all" or not (evidence.stack or _any_runs(program, places)):
        return None
    own = added.device_variable(program)
    inline = [call for call in added.devices(program) if not _is_too_early(program, tree.top_statement(call))]
    places += inline
    first = tree.top_statement(min([*places, *filter(None, [own])], key=program.order))
    if _is_too_early(program, first) or (own and tree.contains(first, own)):
        return None
    for name in [own.id] if own else _NAMES:
        free = own or (name not in (evidence.namespace or {}) and edit.fresh(name, first) == name)
        if free and all(program.bindings(name, place) in ([], [own]) for place in places):
            return _Variable(name, first, tuple(inline), tree.statement_of(own) if own else None)
    return None


def _is_too_early(program: Program, first: ast.stmt) -> bool:
    index, start = program.order(first)
    texts = [cell.text for cell in program.cells]
    below = [texts[index][start:], *texts[index + 1 :]]
    return any(map(_SETTINGS.search, below)) or any(map(_STARTS_PROCESSES.search, texts))


def _any_runs(program: Program, places: Sequence[ast.AST]) -> bool:
    """A cell that only defines functions must not start the device."""
    running = flow.runs(program, [s for s in program.statements if not isinstance(s, tree.SCOPES)])
    return not set(places).isdisjoint(running)
