"""Go back to the start of a top-level statement, when a fix lies before the failure."""

from __future__ import annotations

import ast
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from portnb.engine.echo import Echo
from portnb.engine.effects import Effect, Effects
from portnb.engine.retry import Refusal
from portnb.engine.snapshot import MOST_BYTES, Snapshot
from portnb.facts.evidence import Evidence
from portnb.model import Fix
from portnb.observers.base import Observer, RunView
from portnb.runtime import instrumentable
from portnb.runtime.alignment import Successor
from portnb.source import flow, scopes, tree

MOST_SECONDS = 30  # of work that a replay repeats
# The calls whose failure can be caused by a statement that has already run.
_LATE = {"backward", "grad", "trace", "trace_module", "script", "export", "add_graph", "compile", "step"}
_LATE |= {"hessian", "hvp", "vhp", "jacobian"}


class Checkpoints(Observer):
    """Holds at most one checkpoint. A new one is taken only once the last can no longer be used."""

    def __init__(self, run: RunView):
        super().__init__(run)
        self.snapshot: Snapshot | None = None
        self.start = 0  # the index of the top-level statement that the checkpoint stands before
        self._spoiled = "no checkpoint had been taken"
        self._taken = 0.0
        self._done: list[
            ast.stmt
        ] = []  # statements that have run since, and whose effects are still to be judged
        self._parts_done: list[ast.AST] = []
        self._through_data = False
        self._lives: list[Callable[[], object]] = []
        self._stepped: set[int] = set()
        self._echo: Echo | None = None
        self._hook: Any = None

    def entering(self, statement: ast.stmt, frame: FrameType) -> None:
        wanted = isinstance(tree.parent(statement), ast.Module) and self._is_wanted(statement)
        if wanted and (self.snapshot is None or self._reason(self.run.evidence())):
            self._take(statement)
        if self.snapshot:
            self._done.append(statement)
            self._watch_optimizers()

    def on_iteration(self, loop: ast.stmt, frame: FrameType) -> bool:
        if self.snapshot and time.monotonic() - self._taken > MOST_SECONDS:
            self._drop(f"more than {MOST_SECONDS} s of work would be repeated")
        in_a_model = getattr(tree.function_of(loop), "name", "") in ("forward", "__call__", "__getitem__")
        return self.snapshot is not None and not in_a_model and not tree.loops_around(loop)

    def _is_wanted(self, statement: ast.stmt) -> bool:
        """Whether this statement or a later one can fail because of what came before."""
        program = self.run.program
        if "last late" not in program.cache:
            body = program.cell.tree.body
            late = (
                index
                for index in reversed(range(len(body)))
                for node in flow.runs(program, [] if isinstance(body[index], tree.SCOPES) else [body[index]])
                if isinstance(node, ast.Call)
                and (program.called(node).rpartition(".")[2] or tree.method_name(node)) in _LATE
            )
            program.cache["last late"] = len(body) if self.run.options.target != "xla" else next(late, -1)
        body = program.cell.tree.body
        return statement in body and body.index(statement) <= program.cache["last late"]

    def _take(self, statement: ast.stmt) -> None:
        self._drop("")
        program = self.run.program
        declared = {name for node in program.nodes(ast.Global) for name in node.names}
        written = declared | scopes.bound_in(program.cell.tree).keys()
        self.snapshot = Snapshot(
            self.run.namespace, written, sorted({node.id for node in program.nodes(ast.Name)})
        )
        self.start, self._taken, self._echo = (
            program.cell.tree.body.index(statement),
            time.monotonic(),
            Echo(),
        )
        self.run.arm()

    def _watch_optimizers(self) -> None:
        module = None if self._hook else sys.modules.get("torch.optim.optimizer")
        if module and instrumentable.may_hook_optimizers(self.run.program):
            self._hook = module.register_optimizer_step_pre_hook(self._before_step)

    def _before_step(self, optimizer: Any, *arguments: Any) -> None:
        if self.snapshot and id(optimizer) not in self._stepped:
            self._stepped.add(id(optimizer))
            with self.run.contained("checkpoint"):
                if not self.snapshot.before_step(optimizer):
                    self._spoiled = (
                        f"the weights that have been stepped are over a checkpoint's {MOST_BYTES >> 20} MB"
                    )

    def _drop(self, reason: str) -> None:
        if self._echo:
            self._echo.close()
        self.snapshot, self._echo, self._spoiled, self._through_data = None, None, reason, False
        self._done, self._lives, self._stepped = [], [], set()

    def _reason(self, evidence: Evidence) -> str:
        """Why the checkpoint cannot be used, or ""."""
        if self.snapshot and not self._spoiled:
            effects = Effects(evidence, follows=lambda function: not self.run.watches(function))
            nodes = [
                node
                for s in dict.fromkeys(self._done)
                if not isinstance(s, tree.SCOPES)
                for node in tree.header(s)
            ]
            nodes, self._done, self._parts_done = nodes + self._parts_done, [], []
            self._through_data |= any(_changes_data(node) for node in nodes)
            if culprit := effects.culprit(nodes, ~Effect.OUTSIDE):
                shown = culprit.iter if isinstance(culprit, (ast.For, ast.comprehension)) else culprit
                self._spoiled = f"`{tree.brief(shown)}` would happen twice"
            elif time.monotonic() - self._taken > MOST_SECONDS:
                self._spoiled = f"more than {MOST_SECONDS} s of work would be repeated"
            elif self._echo and not self._echo.complete:
                self._spoiled = "its output would be printed twice"
            elif lost := self.snapshot.lost(self._through_data):
                self._spoiled = f"`{lost}` has changed, and there is no copy of it"
        return self._spoiled

    def check(self, fix: Fix, evidence: Evidence, failed: ast.stmt | None = None) -> None:
        """Raise `Refusal` unless a replay can bring a fix into effect. The `failed` statement did not finish."""
        if failed in self._done and isinstance(tree.parent(failed), ast.Module) and not tree.blocks(failed):
            self._done.remove(failed)
            self._parts_done = list(evidence.stack[0].values)
        if reason := self._reason(evidence):
            raise Refusal(reason)
        cell = self.run.program.cell
        for statement in [] if fix.live else cell.tree.body[: self.start]:
            start, end = tree.span(statement)
            own = [e for e in fix.edits if e.cell == cell.key and e.version == cell.version]
            if not isinstance(statement, tree.SCOPES) and any(start <= e.start <= end for e in own):
                raise Refusal(f"`{tree.brief(statement)}` ran before the last checkpoint")

    def edited(self, successors: dict[ast.stmt, Successor], fix: Fix) -> None:
        tops = [old for old in successors if isinstance(tree.parent(old), ast.Module)]
        if tops and tree.cell_of(tops[0]).key == self.run.program.cell.key:
            self.start = sum(
                len(successors[old].all) for old in tree.cell_of(tops[0]).tree.body[: self.start]
            )

    def applied(self, fix: Fix) -> None:
        if self.snapshot and fix.live:
            self._lives.append(fix.live)

    def restore(self) -> None:
        assert self.snapshot is not None and self._echo is not None
        self.snapshot.restore()
        self._echo.rewind()
        self._taken, self._done = time.monotonic(), []
        for live in self._lives:  # restoring took these back, and their edits stay
            with suppress(Exception):
                live()

    def finish(self) -> None:
        self._drop("the cell has ended")
        if self._hook:
            self._hook.remove()


def _changes_data(node: ast.AST) -> bool:
    if not (isinstance(node, ast.Attribute) and node.attr == "data"):
        return False
    around = tree.parent(node)
    return isinstance(node.ctx, ast.Store) or (
        isinstance(around, ast.Attribute) and around.attr.endswith("_")
    )
