"""What earlier fixes have added to a notebook, so that a later fix can move it up instead of repeating it."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator

from portnb.facts import placement
from portnb.model import Edit, Need
from portnb.source import layout, scopes, tree
from portnb.source.cell import Cell
from portnb.source.program import Program

_DEVICE = "torch_xla.device()"
_ACCELERATOR = r"cuda|gpu|(?<![a-z])(mlu|npu|mps|xla)(?![a-z])"


def _cells_given(program: Program, code: str) -> Iterator[Cell]:
    """The cells that hold some code only since they were ported."""
    return (c for c in program.cells if c.previous and code in c.text and code not in c.original.text)


def devices(program: Program) -> list[ast.Call]:
    """Each `torch_xla.device()` that a fix wrote as an argument."""
    nodes = (n for cell in _cells_given(program, _DEVICE) for s in cell.tree.body for n in tree.all_nodes(s))
    calls = (node for node in nodes if isinstance(node, ast.Call) and tree.text(node) == _DEVICE)
    return [c for c in calls if isinstance(tree.parent(c), ast.keyword) or tree.method_name(tree.parent(c))]


def is_added_move(program: Program, call: ast.Call) -> bool:
    """Whether a move or a copy is one only since the port: a fix wrote it, or chose the only device."""
    cell = tree.cell_of(call)
    taken_out = cell.written_for(tree.span(call.func)[1] - 1)
    if taken_out is None or re.search(rf"{_ACCELERATOR}|\b(to|cpu)\b", taken_out):
        return only_fixes_placed(program)
    return True


def only_fixes_placed(program: Program) -> bool:
    """Whether fixes have chosen a device, in a notebook that named none."""
    if not (device_variable(program) or devices(program)):
        return False
    return not any(placement.asks_for_device(cell.original.tree) for cell in program.cells)


def device_variable(program: Program) -> ast.Name | None:
    """The name in a `device = torch_xla.device()` that a fix wrote."""
    for cell in _cells_given(program, _DEVICE):
        for name, (first, *_) in scopes.bound_in(cell.tree).items():
            is_new = isinstance(first, ast.Name) and name not in scopes.bound_in(cell.original.tree)
            if is_new and tree.text(tree.top_statement(first)) == f"{name} = {_DEVICE}":
                return first  # type: ignore[return-value]
    return None


def uses_in_functions(program: Program, name: str) -> list[ast.Name]:
    """Where fixes have a function read a global variable that the user's own version of it does not name."""
    found = []
    for cell in (cell for cell in program.cells if cell.previous):
        functions = (node for node in ast.walk(cell.original.tree) if isinstance(node, tree.FUNCTIONS))
        own = {function.name for function in functions if name in tree.names_read(function)}
        for node in (n for statement in cell.tree.body for n in tree.all_nodes(statement)):
            if isinstance(node, ast.Name) and node.id == name and (function := tree.function_of(node)):
                found += [] if function.name in own or scopes.local_bindings(name, node) else [node]
    return found


def imports_below(program: Program, needs: Iterable[Need]) -> list[ast.stmt]:
    """The imports that fixes added to later cells, and that these needs make needless."""
    found = []
    for need in needs:
        if need.code.startswith("import ") and need.cell in program.places:
            cells = _cells_given(program, need.code)
            later = (cell for cell in cells if program.places[cell.key] > program.places[need.cell])
            found += [s for cell in later for s in cell.tree.body if tree.text(s) == need.code]
    return list(dict.fromkeys(found))


def removal(statements: list[ast.stmt]) -> list[Edit]:
    """Edits that take added statements out again, with the blank lines that they would leave atop a cell."""
    edits = layout.removal(statements)
    for cell in {tree.cell_of(statement) for statement in statements}:
        end = 0
        for edit in sorted((e for e in edits if e.cell == cell.key), key=lambda e: e.start):
            if edit.start == end:
                end = len(cell.text) - len(cell.text[edit.end :].lstrip("\r\n"))
                edits[edits.index(edit)] = layout.edit(cell, edit.start, end, "")
    return edits
