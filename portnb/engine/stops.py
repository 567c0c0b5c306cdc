"""Stops before and after the statements that `on_reach` and `on_leave` rules have asked to see."""

from __future__ import annotations

import ast
from collections import Counter, defaultdict
from types import FrameType
from typing import Any

from portnb.engine.observer import Observer, RunView
from portnb.rules.registry import Moment, Trigger
from portnb.source import edits, tree


class Stops(Observer):
    def __init__(self, run: RunView):
        super().__init__(run)
        self._asked: Counter[Any] = Counter()

    def starting(self) -> None:
        self._asked.clear()

    def entering(self, statement: ast.stmt, frame: FrameType) -> bool:
        return self._stop("reach", statement)

    def leaving(self, statement: ast.stmt, frame: FrameType) -> bool:
        return self._stop("leave", statement)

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
        """Returns whether a rule wants to see this statement again."""
        again = False
        for trigger, node in self._selected(moment).get(statement, ()):
            if self._asked[trigger, node] >= trigger.times or trigger not in self.run.triggers(moment):
                continue
            self._asked[trigger, node] += 1
            again = again or self._asked[trigger, node] < trigger.times
            if now := edits.follow(
                node, self.run.latest(tree.cell_of(node))
            ):  # an earlier rule may have edited it
                self.run.ask(trigger, now)
        return again
