"""Chooses the statements to compare: each training step, or else the first call of a model."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from portnb.facts import training
from portnb.facts.evidence import Evidence
from portnb.live import objects
from portnb.source import flow, tree
from portnb.source.cell import Cell
from portnb.source.program import Program
from portnb.verify.errors import Unverifiable

Line = tuple[int, int]  # a cell's key and a line of the user's own text, which no fix changes


@dataclass(frozen=True)
class Region:
    block: list[ast.stmt]  # neighbours, from the first that is run to the last
    steps: frozenset[ast.stmt] = frozenset()  # the optimizer steps that it may run, in any function
    passes: frozenset[ast.stmt] = frozenset()  # and the backward passes
    once: bool = False  # it holds a whole loop of steps, and is run only to the end of the first


def step_regions(evidence: Evidence, watches: Callable[[tree.Function], bool]) -> dict[Line, list[Region]]:
    """For each training step of the cell, ever wider regions. A wider one has more of the forward pass."""
    program = evidence.program
    running = set(flow.runs(program, [s for s in program.cell.tree.body if not isinstance(s, tree.SCOPES)]))
    steps = [step for step in training.optimizer_steps(evidence) if step in running]
    passes = [call for call in training.backward_passes(program) if call in running]
    passes = [call for call in passes if program.called(call) != training.GRAD] or passes
    finder = _Finder(program, running, set(steps), set(passes), watches)
    found: dict[Line, list[Region]] = {}
    for end in steps or passes:
        if regions := finder.around(end):
            found.setdefault(line_of(regions[0].block[-1]), regions)
    # A step in a function is compared there, unless the step of its caller takes it in.
    for line, (first, *_) in list(found.items()):
        others = (regions[0].block for other, regions in found.items() if other != line)
        if any(first.block[-1] in flow.runs(program, block) for block in others):
            del found[line]
    return found


@dataclass
class _Finder:
    program: Program
    running: set[ast.AST]
    steps: set[ast.Call]
    passes: set[ast.Call]
    watches: Callable[[tree.Function], bool]

    def around(self, end: ast.Call) -> list[Region]:
        blocks = [self._to_last_update(block) for block in self._blocks(end)]
        if self.steps:  # the closure of `optimizer.step(closure)` makes the backward pass
            whole = [block for block in blocks if self._run(block, self.passes) or end.args]
        else:
            whole = [block for block in blocks if self._updates_by_hand(block[-1], block)]
        blocks = blocks[blocks.index(whole[0]) :] if whole else blocks
        if not blocks:
            return []
        loops = [index for index, statement in enumerate(blocks[0][:-1]) if self._loops_over_steps(statement)]
        blocks[:0] = [blocks[0][loops[-1] + 1 :]] if loops else []
        return [
            Region(
                block,
                self._run(block, self.steps),
                self._run(block, self.passes),
                once=block is not blocks[0] and any(map(self._loops_over_steps, block)),
            )
            for block in blocks
        ]

    def _blocks(self, node: ast.AST) -> Iterator[list[ast.stmt]]:
        """The bodies of the loops and functions that lead to a node, from the innermost to the cell's own."""
        seen = set()
        while (scope := tree.function_of(node) or tree.cell_of(node).tree) not in seen:
            seen.add(scope)
            if isinstance(scope, ast.Module) or self.watches(scope):
                for owner in (*tree.loops_around(node), scope):
                    yield [s for s in owner.body if not _is_declaration(s)]
            callers = [] if isinstance(scope, ast.Module) else flow.callers(self.program, scope)
            outer = (call for call in callers if call in self.running and tree.function_of(call) not in seen)
            node = next(outer, node)

    def _run(self, block: list[ast.stmt], calls: set[ast.Call]) -> frozenset[ast.stmt]:
        code = [s for s in block if not isinstance(s, tree.SCOPES)]
        return frozenset(tree.statement_of(node) for node in flow.runs(self.program, code) if node in calls)

    def _to_last_update(self, block: list[ast.stmt]) -> list[ast.stmt]:
        ends = (
            index
            for index, statement in enumerate(block)
            if self._run([statement], self.steps or self.passes)
            or (not self.steps and self._updates_by_hand(statement, block))
        )
        return block[: max(ends, default=len(block)) + 1]

    def _updates_by_hand(self, statement: ast.stmt, block: list[ast.stmt]) -> bool:
        nodes = [] if isinstance(statement, tree.SCOPES) else list(flow.runs(self.program, [statement]))
        results = [s for s in block if any(self.program.called(n) == training.GRAD for n in tree.header(s))]
        names = {name for s in results if s is not statement for name in tree.names_written(s)}
        reads = any(getattr(n, "attr", "") == "grad" or getattr(n, "id", "") in names for n in nodes)
        return reads and any(
            isinstance(n, (ast.AugAssign, ast.Assign)) or tree.method_name(n).endswith("_") for n in nodes
        )

    def _loops_over_steps(self, statement: ast.stmt) -> bool:
        nodes = [] if isinstance(statement, tree.SCOPES) else flow.runs(self.program, [statement])
        loops = (node for node in nodes if isinstance(node, tree.LOOPS))
        return any(self._run(loop.body, self.steps) and self._run(loop.body, self.passes) for loop in loops)


def _is_declaration(statement: ast.stmt) -> bool:
    """These do not run, so nothing is heard of them."""
    is_text = isinstance(statement, ast.Expr) and isinstance(tree.constant(statement.value), str)
    return is_text or isinstance(statement, (ast.Global, ast.Nonlocal))


def calls_a_model(evidence: Evidence, statement: ast.stmt) -> bool:
    calls = [] if tree.blocks(statement) else [n for n in tree.header(statement) if isinstance(n, ast.Call)]
    called = (tree.receiver(call) if tree.method_name(call) == "forward" else call.func for call in calls)
    return any(objects.is_module(evidence.value(node)) for node in called)


def line_of(statement: ast.stmt) -> Line:
    return tree.cell_of(statement).key, tree.line_of(statement)


def in_version(region: Region, cell: Cell) -> list[ast.stmt]:
    """The region's statements in another version of their cell, found by the lines that they came from."""
    first, last = tree.line_of(region.block[0]), tree.line_of(region.block[-1])
    owner = tree.parent(region.block[0])
    if isinstance(owner, ast.stmt):
        line = tree.line_of(owner)
        alike = [n for n in ast.walk(cell.tree) if type(n) is type(owner) and tree.line_of(n) == line]
        blocks = [block for node in alike for block in tree.blocks(node)]
    else:
        blocks = [cell.tree.body]
    found = [s for block in blocks for s in block if first <= tree.line_of(s) <= last]
    if not found:
        raise Unverifiable("a fix rewrote the whole step")
    return [s for s in found if not _is_declaration(s)]
