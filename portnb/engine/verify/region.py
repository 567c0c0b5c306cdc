"""Chooses the statements to compare: one training step, or else the first call of a model."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from portnb.engine.effects import Effect, Effects
from portnb.engine.instrument import Copier
from portnb.live import objects
from portnb.rules import Evidence, training
from portnb.source import flow, tree
from portnb.source.cell import Cell


class Unverifiable(Exception):
    """Says why the comparison cannot be made."""


@dataclass(frozen=True)
class Region:
    block: list[ast.stmt]  # neighbours, from the first that is run to the last
    # Statements among or inside them that touch the outside:
    skipped: frozenset[ast.stmt]  # those that give nothing that the rest needs
    barred: Mapping[ast.stmt, str]  # those in a branch that the step may not take, each with the reason


def step_block(evidence: Evidence) -> list[ast.stmt] | None:
    """The statements of the cell's training step, up to its last optimizer step or backward pass."""
    program = evidence.program
    called = [s for s in program.cell.tree.body if not isinstance(s, tree.SCOPES)]
    running = set(flow.runs(program, called))
    steps = [step for step in training.optimizer_steps(evidence) if step in running]
    ends = steps or [call for call in program.methods("backward") if call in running]
    if not ends:
        return None
    around = tree.loops_around(ends[0])
    loops = [
        loop
        for loop in around
        if any(tree.method_name(n) == "backward" for n in flow.runs(program, loop.body))
    ]
    if not loops and ends[0].args:  # `optimizer.step(closure)`, where the closure makes the backward pass
        loops = around
    body = (loops[0] if loops else tree.scope_of(ends[0])).body  # type: ignore[attr-defined]
    last = max(
        index for index, statement in enumerate(body) if any(tree.contains(statement, end) for end in ends)
    )
    return [s for s in body[: last + 1] if not isinstance(s, (ast.Global, ast.Nonlocal))]


def calls_a_model(evidence: Evidence, statement: ast.stmt) -> bool:
    calls = [] if tree.blocks(statement) else [n for n in tree.header(statement) if isinstance(n, ast.Call)]
    return any(objects.is_module(evidence.value(call.func)) for call in calls)


def trim(block: list[ast.stmt], evidence: Evidence) -> Region:
    """Start after the last statement that cannot run again and is needed, such as `batch = next(stream)`."""
    effects, needed, skipped, barred = Effects(evidence), set[str](), set(), {}
    for index in range(len(block) - 1, -1, -1):
        for statement in reversed(list(_pieces(block[index], effects))):
            nodes = [] if isinstance(statement, tree.SCOPES) else list(tree.walk(statement))
            if not (culprit := effects.culprit(nodes, ~Effect.OUTSIDE)):
                continue
            running = flow.runs(evidence.program, [statement])
            works = any(tree.method_name(node) in ("backward", "step") for node in running)
            works |= any(Effect.MODULE in effects.of_node(node) for node in nodes)
            shown = culprit.iter if isinstance(culprit, (ast.For, ast.comprehension)) else culprit
            reason = f"running the step again would repeat `{tree.brief(shown)}`"
            nested = statement is not block[index]
            wanted = needed | tree.names_read(block[index]) if nested else needed
            if not (works or statement is block[-1] or tree.names_written(statement) & wanted):
                skipped.add(statement)
            elif nested:
                barred[statement] = reason
            elif works or statement is block[-1]:
                raise Unverifiable(reason)
            else:
                return Region(block[index + 1 :], frozenset(skipped), barred)
        needed |= set() if block[index] in skipped else tree.names_read(block[index])
    return Region(block, frozenset(skipped), barred)


def _pieces(statement: ast.stmt, effects: Effects) -> Iterator[ast.stmt]:
    """A statement, or those in its branches if it is an `if` whose test can run again."""
    if isinstance(statement, ast.If) and not effects.culprit(tree.header(statement), ~Effect.OUTSIDE):
        for inner in (*statement.body, *statement.orelse):
            yield from _pieces(inner, effects)
    else:
        yield statement


class Rehearsal(Copier):
    """Copies a region's statements, in any version, without those that must not run again."""

    def __init__(self, translate: Callable[[str], str], region: Region):
        super().__init__(translate)
        self._instead = {(lines_of(s), type(s)): "pass" for s in region.skipped}
        self._instead |= {
            (lines_of(s), type(s)): f"raise RuntimeError({why!r})" for s, why in region.barred.items()
        }

    def node(self, node: Any) -> Any:
        if isinstance(node, ast.stmt) and (code := self._instead.get((lines_of(node), type(node)))):
            return ast.parse(code).body[0]
        return super().node(node)


def lines_of(statement: ast.stmt) -> int:
    """The line of the user's own text that a statement of any version starts at."""
    return tree.cell_of(statement).original_line(tree.span(statement)[0])


def in_version(region: Region, cell: Cell) -> list[ast.stmt]:
    """The region's statements in another version of their cell, found by the lines that they came from."""
    first, last = lines_of(region.block[0]), lines_of(region.block[-1])
    skipped = set(map(lines_of, region.skipped.intersection(region.block)))
    owner = tree.parent(region.block[0])
    if isinstance(owner, ast.stmt):
        alike = [n for n in ast.walk(cell.tree) if type(n) is type(owner) and lines_of(n) == lines_of(owner)]
        blocks = [block for node in alike for block in tree.blocks(node)]
    else:
        blocks = [cell.tree.body]
    found = [
        s for block in blocks for s in block if first <= lines_of(s) <= last and lines_of(s) not in skipped
    ]
    if not found:
        raise Unverifiable("a fix rewrote the whole step")
    return found
