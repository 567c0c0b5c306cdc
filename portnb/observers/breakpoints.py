"""Asks the `on_reach`, `on_leave` and `on_move` rules, at the statements that they want to see."""

from __future__ import annotations

import ast
from collections import Counter, defaultdict
from types import FrameType
from typing import Any

from portnb.facts import placement
from portnb.live import moves
from portnb.observers.base import Observer, RunView
from portnb.rules.registry import Moment, Trigger
from portnb.source import edits, pasting, tree

_MOVES_SEEN = 20  # for each call and each kind of module


class RuleBreakpoints(Observer):
    def __init__(self, run: RunView):
        super().__init__(run)
        self._asked: Counter[Any] = Counter()

    def starting(self) -> None:
        cell = self.run.program.cell
        for first, _ in cell.too_deep:
            line = cell.original_line(cell.position(first))
            self.run.note(
                f"The statement at line {line} is nested too deeply to be checked, and ran as it is."
            )

    def entering(self, statement: ast.stmt, frame: FrameType) -> bool:
        return self._stop("reach", statement)

    def leaving(self, statement: ast.stmt, frame: FrameType) -> bool:
        return self._stop("leave", statement)

    def moving(self, statement: ast.stmt, frame: FrameType, call: ast.Call, module: Any) -> None:
        if placement.is_pasted_move(self.run.program, call):  # by a fix, in a comprehension that is under way
            device = placement.device_argument(self.run.program, call)
            if device and (goal := placement.kind_of(self.run.evidence(), device)):
                moves.in_place(module, goal)
            return
        key = call, type(module), len(parameters := list(module.parameters()))
        is_known = self._asked[key] >= _MOVES_SEEN or pasting.is_pasted(call)
        goal = "" if is_known else placement.destination(self.run.evidence(), call)
        moves.watched.update(module.modules() if is_known or goal else ())
        if is_known or all(parameter.device.type == goal for parameter in parameters):
            return
        self._asked[key] += 1
        for trigger in self.run.triggers("move"):
            now = edits.follow(call, self.run.latest(tree.cell_of(call)))
            if now and tree.method_name(now) == tree.method_name(call):
                self.run.ask(trigger, now, module)

    def _selected(self, moment: Moment) -> dict[ast.stmt, list[tuple[Trigger, ast.AST]]]:
        program = self.run.program
        if moment not in program.cache:
            program.cache[moment] = selected = defaultdict(list)
            for trigger in self.run.triggers(moment):
                assert trigger.select is not None
                with self.run.contained(trigger.rule):
                    for node in trigger.select(program):
                        selected[tree.statement_of(node)].append((trigger, node))
        return program.cache[moment]

    def _stop(self, moment: Moment, statement: ast.stmt) -> bool:
        """Returns whether a rule wants to see this statement at its next visit."""
        again = False
        for trigger, node in self._selected(moment).get(statement, ()):
            key = trigger.function, node
            if self._asked[key] >= trigger.times or self.run.has_crashed(trigger.rule):
                continue
            self._asked[key] += 1
            again = again or self._asked[key] < trigger.times
            # An earlier rule may have edited the statement.
            if now := edits.follow(node, self.run.latest(tree.cell_of(node))):
                self.run.ask(trigger, now)
        return again
