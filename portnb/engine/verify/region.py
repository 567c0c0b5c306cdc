"""Chooses the statements to compare: one training step, or else the first call of a model."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from portnb.engine.effects import Effect, Effects
from portnb.live import objects
from portnb.rules import Evidence, training
from portnb.source import flow, tree
from portnb.source.cell import Cell


class Unverifiable(Exception):
    """Says why the comparison cannot be made."""


@dataclass(frozen=True)
class Region:
    block: list[ast.stmt]  # neighbours, from the first that is run to the last
    skipped: frozenset[
        ast.stmt
    ]  # those among them that touch the outside, and give nothing that the rest needs

    @property
    def statements(self) -> list[ast.stmt]:
        return [statement for statement in self.block if statement not in self.skipped]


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
    effects, needed, skipped = Effects(evidence), set[str](), set()
    for index in range(len(block) - 1, -1, -1):
        statement = block[index]
        nodes = [] if isinstance(statement, tree.SCOPES) else list(tree.walk(statement))
        if culprit := effects.culprit(nodes, ~Effect.OUTSIDE):
            works = any(
                tree.method_name(n) in ("backward", "step") for n in flow.runs(evidence.program, [statement])
            )
            computes = any(Effect.MODULE in effects.of_node(node) for node in nodes)
            if works or computes or index == len(block) - 1:
                shown = culprit.iter if isinstance(culprit, (ast.For, ast.comprehension)) else culprit
                raise Unverifiable(f"running the step again would repeat `{tree.brief(shown)}`")
            if tree.names_written(statement) & needed:
                return Region(block[index + 1 :], frozenset(skipped))
            skipped.add(statement)
        else:
            needed |= tree.names_read(statement)
    return Region(block, frozenset(skipped))


def lines_of(statement: ast.stmt) -> int:
    """The line of the user's own text that a statement of any version starts at."""
    return tree.cell_of(statement).original_line(tree.span(statement)[0])


def in_version(region: Region, cell: Cell) -> list[ast.stmt]:
    """The region's statements in another version of their cell, found by the lines that they came from."""
    first, last = lines_of(region.block[0]), lines_of(region.block[-1])
    skipped = set(map(lines_of, region.skipped))
    owner = tree.parent(region.block[0])
    if isinstance(owner, ast.stmt):
        alike = [n for n in ast.walk(cell.tree) if type(n) is type(owner) and lines_of(n) == lines_of(owner)]  # type: ignore[arg-type]
        blocks = [block for node in alike for block in tree.blocks(node)]
    else:
        blocks = [cell.tree.body]
    found = [
        s for block in blocks for s in block if first <= lines_of(s) <= last and lines_of(s) not in skipped
    ]
    if not found:
        raise Unverifiable("a fix rewrote the whole step")
    return found
