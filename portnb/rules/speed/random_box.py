"""A box at a random place is written into a tensor, as in CutMix and Cutout, so each step is a new graph.

The bounds of a slice are part of XLA's graph. The pasted function makes a mask of them on the CPU.

    -x[:, :, top:bottom, left:right] = 0
    +paste_box(x, (slice(None), slice(None), slice(top, bottom), slice(left, right)), 0)

The fix is safe: values and gradients are the same, and the tensor is still changed in place.
"""

from __future__ import annotations

import ast
import re

from portnb.facts import dataflow, effects, placement
from portnb.rules import Editor, Evidence, Findings, on_reach
from portnb.source import pasting, tree
from portnb.source.program import Program

_DRAWS = re.compile(r"(numpy\.)?random\..+|torch\.rand\w*")


def _parts(node: ast.Subscript) -> list[ast.expr]:
    return list(node.slice.elts) if isinstance(node.slice, ast.Tuple) else [node.slice]


def _is_whole(part: ast.expr) -> bool:
    return isinstance(part, ast.Slice) and not (part.lower or part.upper or part.step)


def _is_random(program: Program, part: ast.expr) -> bool:
    behind = (node for bound in tree.operands(part) for node in dataflow.upstream(program, bound))
    return any(_DRAWS.fullmatch(program.called(node)) for node in behind)


def _boxes(program: Program) -> list[ast.Assign]:
    found = []
    for statement in program.nodes(ast.Assign):
        target, *others = statement.targets
        if others or not isinstance(target, ast.Subscript) or pasting.is_pasted(statement):
            continue
        parts = _parts(target)
        if all(isinstance(part, ast.Slice) for part in parts) and any(_is_random(program, p) for p in parts):
            found += [statement] * bool(tree.function_of(statement) or tree.loops_around(statement))
    return found


def _index(parts: list[ast.expr]) -> str:
    def code(part: ast.expr) -> str:
        if not isinstance(part, ast.Slice):
            return tree.text(part)
        bounds = [part.lower, part.upper, *filter(None, [part.step])][_is_whole(part) :]
        return f"slice({', '.join(tree.text(bound) if bound else 'None' for bound in bounds)})"

    return f"({', '.join(map(code, parts))}{',' * (len(parts) == 1)})"


def _is_the_same_box(target: list[ast.expr], source: list[ast.expr]) -> bool:
    """But for the order of the rows, as in `x[order, :, top:bottom]`."""
    rest = zip(target[1:], source[1:], strict=False)
    first = tree.same(target[0], source[0]) or (_is_whole(target[0]) and not isinstance(source[0], ast.Slice))
    return len(target) == len(source) and first and all(tree.same(ours, theirs) for ours, theirs in rest)


@on_reach(_boxes)
def random_box(evidence: Evidence, statement: ast.Assign) -> Findings:
    target, value = statement.targets[0], statement.value
    assert isinstance(target, ast.Subscript)
    if isinstance(value, ast.Subscript) and _is_the_same_box(_parts(target), _parts(value)):
        source = f"{tree.text(value.value)}, {_index(_parts(value))}"
    elif isinstance(evidence.known_value(value), (int, float)):
        source = tree.text(value)
    else:
        return
    is_pure = effects.of(
        evidence, target.value, *(b for p in _parts(target) for b in tree.operands(p))
    ).only()
    if placement.on_device(evidence, target.value).is_yes and is_pure.is_yes:
        edit = Editor(evidence)
        edit.require(effects.of(evidence, value).only())  # it is now evaluated after the target
        recipe = edit.recipe("shapes.paste_box", statement)
        edit.replace(statement, f"{recipe}({tree.text(target.value)}, {_index(_parts(target))}, {source})")
        cause = f"The bounds of `{tree.brief(target)}` are random, and XLA compiles a graph for each."
        yield evidence.finding(
            statement, "A random box compiles anew", cause, edit.fix("Write it through a mask.")
        )
