"""After a device variable is edited, moves what earlier cells had put on the old device."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from portnb.facts import placement
from portnb.fixes.catch_up import catch_up, earlier_code, variables
from portnb.fixes.editor import Editor, Live
from portnb.live import moves, objects
from portnb.live.moves import Variable
from portnb.model import Undo
from portnb.rules import Evidence
from portnb.source import scopes, tree
from portnb.targets import xla


def bring_along(edit: Editor, choice: list[ast.AST]) -> Live | None:
    """`choice` is the code that chose the device. No earlier cell runs again."""
    evidence, program = edit.evidence, edit.program
    if evidence.namespace is None or tree.cell_of(choice[0]).key == program.cell.key:
        return None
    live = replace(placement.of_every_cell(evidence), ran=True)

    def is_chosen(node: ast.expr | None) -> bool:
        origins = placement.device_origins(live.program, node) if node else []
        return any(tree.contains(outer, origin) for origin in origins for outer in choice)

    holders: list[Variable] = []
    calls: set[ast.Call] = set()
    for node, _ in earlier_code(evidence):
        if isinstance(getattr(node, "ctx", None), ast.Store) and is_chosen(scopes.assigned(node)):
            holders += variables(live, node)
        elif isinstance(node, (ast.Dict, ast.keyword)):
            holders += _entries(live, node, is_chosen)
        elif isinstance(node, ast.Call) and is_chosen(placement.device_argument(live.program, node)):
            calls.add(node)
    holders = [holder for holder in holders if _is_device(holder.read())]
    placed = catch_up(edit, calls)

    def move() -> Undo:
        undos = [holder.set("xla" if isinstance(holder.read(), str) else xla.device()) for holder in holders]
        return moves.together([*undos, placed() if placed else None])

    return move


def _is_device(value: Any) -> bool:
    return isinstance(value, str) or objects.is_instance(value, "torch.device")


def _entries(evidence: Evidence, node: ast.Dict | ast.keyword, is_chosen: Any) -> Iterator[Variable]:
    """The device inside `config = {"device": ...}` or `config = Config(device=...)`."""
    if isinstance(node, ast.Dict):
        pairs, whole = [(tree.constant(k), v) for k, v in zip(node.keys, node.values, strict=True)], node
    else:
        pairs, whole = [(node.arg, node.value)], tree.parent(node)  # type: ignore[assignment]
    owner = evidence.value(moves.target_of(whole))
    for key, value in pairs:
        if (
            isinstance(key, str)
            and (isinstance(owner, dict) or key in getattr(owner, "__dict__", ()))
            and is_chosen(value)
        ):
            yield Variable.item(owner, key) if isinstance(owner, dict) else Variable.attribute(owner, key)
