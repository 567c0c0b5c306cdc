"""Defers reads past a sync: the statements that only print, log or accumulate move below it."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass

from portnb.facts import effects, sharing, training
from portnb.facts.answer import Answer, every, no
from portnb.facts.effects import Effects
from portnb.facts.evidence import Evidence
from portnb.facts.reads import Read, StepReads, is_in_place, path
from portnb.fixes.editor import Editor
from portnb.source import flow, layout, tree

_MOVABLE = (ast.Expr, ast.Assign, ast.AugAssign, ast.If, ast.With)


@dataclass(frozen=True)
class _Move:
    statement: ast.stmt
    kept: dict[Read, bool]  # tensors that get a variable in the old place, and whether each is cloned
    effects: Effects  # of the rest, which moves
    is_safe: Answer


class Deferral:
    """For the statements that run before a sync. `sync` is its statement, if it is written already."""

    def __init__(self, evidence: Evidence, statements: Sequence[ast.stmt], sync: ast.stmt | None = None):
        self.evidence, self.program = evidence, evidence.program
        self.reads = StepReads(evidence, statements).reads
        first = next((index for index, s in enumerate(statements) if self.reads[s]), len(statements))
        # Backwards, since a statement has to pass all that stays below it.
        passed = [effects.of(evidence, sync)] if sync else []
        movable: list[_Move] = []
        for statement in reversed(statements[first:]):
            move = self._move(statement, passed)
            if move.is_safe.is_yes:
                movable.insert(0, move)
                passed.append(effects.of(evidence, *(read.tensor for read in move.kept)))
            else:
                passed.append(effects.of(evidence, statement))
        # One that reads nothing moves only to stay behind another, as the second of two prints does.
        self._moves: list[_Move] = []
        for move in movable:
            follows = (not effects.can_swap(earlier.effects, move.effects).is_yes for earlier in self._moves)
            if self.reads[move.statement] or any(follows):
                self._moves.append(move)
        self.moved = [move.statement for move in self._moves]
        self.stuck = [s for s in statements if self.reads[s] and s not in self.moved]

    def _move(self, statement: ast.stmt, passed: list[Effects]) -> _Move:
        kept = self._kept(statement, Effects(tuple(effect for other in passed for effect in other.all)))
        tensors = [read.tensor for read in kept]
        moving = set(flow.runs(self.program, [statement])) - set(flow.runs(self.program, tensors))
        if not isinstance(statement, _MOVABLE) or any(map(self._trains, moving)):
            return _Move(statement, {}, Effects(()), no("it is part of the step"))
        methods = [tree.parent(t) or t for t in tensors if tree.method_call_on(t)]
        rest = effects.of(self.evidence, statement, without=[*tensors, *methods])
        conditions = [rest.only("bind", "store", "write", "output")]
        conditions += [
            effects.can_swap(rest, other) for other in (*passed, effects.of(self.evidence, *tensors))
        ]
        if flow.is_guarded(self.program, statement, "RuntimeError", "ValueError", "OutOfMemoryError"):
            conditions.append(no("a caught error would skip it"))
        return _Move(statement, kept, rest, every(conditions))

    def _trains(self, node: ast.AST) -> bool:
        updates = node in training.optimizer_steps(self.evidence) or is_in_place(node)
        return updates or training.is_backward(self.program, node) or training.is_sync(self.program, node)

    def _kept(self, statement: ast.stmt, passed: Effects) -> dict[Read, bool]:
        """What is computed joins the step's graph. What the step would change or rebind is saved from it."""
        kept: dict[Read, bool] = {}
        for read in self.reads[statement]:
            tensor = read.tensor
            if not read.always_runs_with(statement) or any(tree.contains(k.tensor, tensor) for k in kept):
                continue
            changes = not passed.changes(sharing.memory(self.evidence, tensor)).is_no
            is_tensor = {value.kind for value in effects.values_of(self.evidence, tensor)} == {"tensor"}
            if _is_labelled(tensor) or (changes and (read.shown or not is_tensor)):
                continue
            if (
                changes
                or read.is_computed
                or not effects.can_swap(effects.of(self.evidence, tensor), passed).is_yes
            ):
                kept[read] = changes
        return kept

    def apply(self, edit: Editor, sync: ast.stmt) -> None:
        below, taken = [], set[str]()
        for move in self._moves:
            edit.require(move.is_safe)
            statement, names, lines = move.statement, {}, []
            for read, cloned in move.kept.items():
                tensor = read.tensor
                names[tensor] = _name_for(edit, statement, tensor, taken)
                text = tree.text(tensor) if tensor.lineno == tensor.end_lineno else ast.unparse(tensor)
                operand = text if tree.is_atom(tensor) else f"({text})"
                lines.append(f"{names[tensor]} = {f'{operand}.detach().clone()' if cloned else text}")
            code = layout.with_variables(statement, names)
            comment = tree.cell_of(statement).text[tree.span(statement)[1] : layout.line_end(statement)]
            if lines:
                edit.replace(statement, "\n".join(lines))
            else:
                edit.supersede(statement, move.is_safe)
            below.append(code if lines or "#" not in comment else code + comment.lstrip(";"))
        edit.after(sync, "\n".join(below))


def _is_labelled(node: ast.expr) -> bool:
    """`f"{loss=}"` prints the expression's own text."""
    string = tree.enclosing(node, ast.JoinedStr)
    return string is not None and re.search(r"(?<![=!<>])=\s*[}:!]", tree.text(string)) is not None


def _name_for(edit: Editor, statement: ast.stmt, tensor: ast.expr, taken: set[str]) -> str:
    target = getattr(statement, "target", None) or getattr(statement, "targets", [None])[0]
    value = getattr(statement, "value", None)
    about = target or (value if value and tree.method_name(value) else tensor)
    name = f"step_{path(about).rpartition('.')[2] or 'value'}"
    number = 1
    while (fresh := edit.fresh(name if number == 1 else f"{name}_{number}", statement)) in taken:
        number += 1
    taken.add(fresh)
    return fresh
