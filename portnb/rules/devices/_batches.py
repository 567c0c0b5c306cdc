"""Moves a training step's batch where it meets the model and the loss."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable

from portnb.rules import Editor
from portnb.source import flow, tree
from portnb.source.program import Program

_LOSS = re.compile(r"loss|criterion|entropy|kl_div", re.IGNORECASE)


def step_statements(program: Program) -> list[ast.stmt]:
    """The simple statements of the loops and functions that run a backward pass."""
    units: dict[ast.AST, None] = {}
    for call in program.methods("backward"):
        function = tree.function_of(call)
        places = [call, *(flow.callers(program, function) if function else ())]
        for place in places:
            units[next(iter(tree.loops_around(place)), None) or tree.scope_of(place)] = None
    statements = (node for unit in units for node in tree.walk(unit) if isinstance(node, ast.stmt))
    return [s for s in dict.fromkeys(statements) if not tree.blocks(s) and not program.has_run(s)]


def is_loss(call: ast.Call) -> bool:
    return len(call.args) > 1 and _LOSS.search(tree.text(call.func).rpartition(".")[2]) is not None


def move(
    edit: Editor, statement: ast.stmt, given: list[ast.expr], on_host: Callable[[ast.expr], bool]
) -> None:
    """Send these arguments to the device. The variables of a batch go together, on a line of their own."""
    device, batch = edit.device(statement), _batch(statement)
    rooted = {part: root.id for part in given if (root := tree.root_name(part)) and root.id in batch}
    names = [name for name, read in batch.items() if on_host(read)] if rooted else []
    if names:
        edit.before(statement, f"{', '.join(names)} = {', '.join(f'{name}.to({device})' for name in names)}")
    for part in given:
        if rooted.get(part) not in names:
            edit.append(part, f".to({device})")


def _batch(statement: ast.stmt) -> dict[str, ast.Name]:
    """The loop's variables, or the function's, that go into calls from here on and never index anything."""
    loops, function = tree.loops_around(statement), tree.function_of(statement)
    if loops:
        unit: ast.AST = loops[0]
        target = getattr(loops[0], "target", None)
        names = [node.id for node in tree.walk(target) if isinstance(node, ast.Name)] if target else []
    elif function:
        unit, names = function, [parameter.arg for parameter in function.args.args]
    else:
        return {}
    if tree.parent(statement) is not unit:
        return {}
    start = tree.span(statement)[0]
    reads = [n for n in tree.walk(unit) if isinstance(n, ast.Name) and tree.span(n)[0] >= start]
    indices = {
        name for n in tree.walk(unit) if isinstance(n, ast.Subscript) for name in tree.names_read(n.slice)
    }
    usable = {read.id: read for read in reversed(reads) if isinstance(read.ctx, ast.Load)}
    return {name: usable[name] for name in names if name in usable and name not in indices}
