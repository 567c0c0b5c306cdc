"""A model's buffer was made from a variable, and a change of one no longer reaches the other.

On the CPU `register_buffer("mask", mask)` and `Embedding.from_pretrained(table)` share the variable's memory. Once a
fix has moved the model, they are two copies. So a change of either in a ported cell is passed on:

     mask[pruned] = 0
    +model.mask.data.copy_(mask)  # they are two copies since the move

The fix is safe: after it both hold what they would on the CPU. The cell stops before a change that cannot be passed on
in time, because the same call goes on to read the other copy, or no variable holds the whole of it.
"""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from portnb.facts import effects, origins, sharing
from portnb.facts import values as known
from portnb.facts.interpreter import Effect
from portnb.facts.origins import Origin
from portnb.live import holders, objects
from portnb.rules import Editor, Evidence, Findings, on_reach
from portnb.source import pasting, tree
from portnb.source.program import Program

_REMARK = "  # they are two copies since the move"
_TITLE = "A change would reach only one of two copies"


class _Change(NamedTuple):
    is_inward: bool  # of the variable, and not of the model's tensor
    is_direct: bool  # and not by a function that the statement calls
    stale: known.Memory  # none for a write to all of a model, which seldom changes this tensor and can wait


def _statements(program: Program) -> list[ast.stmt]:
    found = program.nodes(ast.Assign, ast.AugAssign, ast.Expr) if program.mentions(r"\btorch\b") else []
    return [statement for statement in found if not pasting.is_pasted(statement)]


@on_reach(_statements)
def about_to_write(evidence: Evidence, statement: ast.stmt) -> Findings:
    if not (parted := list(origins.on_device())) or _passes_on(statement):
        return
    done = effects.of(evidence, statement).all
    writes = [effect for effect in done if sharing.changes_values(effect) or effect.kind == "statistics"]
    edit, cause = Editor(evidence), ""
    for layer, origin in parted:
        change = _change(statement, layer, origin, writes)
        if not change or not (names := _holders(evidence, origin)):
            continue
        cause = (
            f"`{names[0]}` shared its memory with `{origin.slot}` of a `{type(layer).__name__}` until that moved. "
            f"`{tree.brief(statement)}` changes only one of them."
        )
        code = next(_copies(edit, layer, origin, change.is_inward), "")
        if code and (place := _place(evidence, code, change.stale)):
            if not _is_followed_by(place, code):
                edit.after(place, code + _REMARK)
        elif change.stale and change.is_direct:
            halts = change.is_inward or any(
                sharing.is_read_later(evidence, name, statement) for name in names
            )
            yield replace(evidence.finding(statement, _TITLE, f"{cause} Use the model's own."), halts=halts)
            return
    if edit.edits:
        yield evidence.finding(statement, _TITLE, cause, edit.fix("Copy the change to the other."))


def _change(statement: ast.stmt, layer: Any, origin: Origin, writes: list[Effect]) -> _Change | None:
    tensor = getattr(layer, origin.slot)
    own = frozenset(known.memory_of(tensor))
    inward = [effect for effect in writes if known.overlap(effect.memory, origin.memory)]
    found = inward or [effect for effect in writes if _reaches(effect, layer, tensor)]
    is_direct = any(tree.contains(statement, effect.node) for effect in found)
    if origin.tensor is None and any(effect.name == ".data" for effect in found):
        if is_direct:
            origins.forget(layer, origin)  # they come apart on the CPU too
        return None
    is_general = not inward and all(e.kind == "write" and id(layer) in e.memory for e in found)
    stale = own if inward else frozenset() if is_general else origin.memory
    return _Change(bool(inward), is_direct, stale) if found else None


def _reaches(effect: Effect, layer: Any, tensor: Any) -> bool:
    if effect.kind == "statistics":
        return effect.layer is layer and layer.training
    if tree.last_name(effect.node) in ("step", "optimizer_step") and not tensor.requires_grad:
        return False
    return bool(known.overlap(effect.memory, frozenset(known.memory_of(tensor))))


def _holders(evidence: Evidence, origin: Origin) -> list[str]:
    held, memory = holders.by_variable(evidence.variables), origin.memory
    return [name for name, item in held if known.overlap(frozenset(known.memory_of(item)), memory)]


def _copies(edit: Editor, layer: Any, origin: Origin, is_inward: bool) -> Iterator[str]:
    """Code for the top level that copies to the model, or from it."""
    variables, at = edit.evidence.namespace or {}, edit.evidence.stack[0].statement
    for name, value in origins.wholes(variables, origin.layout).items():
        source = name if objects.is_tensor(value) else f"{edit.name('torch.from_numpy', at)}({name})"
        for path, module in objects.modules(variables).items():
            for inner in (inner for inner, part in module.named_modules() if part is layer):
                own = path + re.sub(r"\.(\d+)\b", r"[\1]", f".{inner}.{origin.slot}".replace("..", "."))
                yield f"{own}.data.copy_({source})" if is_inward else f"{source}.data.copy_({own}.data)"


def _place(evidence: Evidence, code: str, stale: known.Memory) -> ast.stmt | None:
    """The cell's statement, or else the one that is running in it, if it does not go on to read the other copy."""
    top = tree.top_statement(running := evidence.stack[0].statement)
    stores = (n for n in tree.walk(top) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
    if tree.names_read(ast.parse(code)) & {
        n.id for n in stores if not isinstance(tree.parent(n), ast.AugAssign)
    }:
        return None
    for statement in (top, running):
        done = effects.of(evidence, statement)
        is_read = known.overlap(done.memory("read", "unknown"), stale) is not False
        if not is_read or (statement is evidence.site.statement and not done.functions):
            return statement
    return None


def _passes_on(statement: ast.stmt) -> bool:
    return tree.cell_of(statement).text.startswith(_REMARK, tree.span(statement)[1])


def _is_followed_by(statement: ast.stmt, code: str) -> bool:
    block = tree.block_of(statement)
    return code in map(tree.text, itertools.takewhile(_passes_on, block[block.index(statement) + 1 :]))
