"""A fix has made two copies of what was one memory on the CPU, and a change of one no longer reaches the other.

On the CPU `register_buffer("mask", mask)` and `Embedding.from_pretrained(table)` share the variable's memory. Once a
fix has moved the model, they are two copies, and so are a tensor and its `numpy()`. So a change of either in a ported
cell is passed on:

     mask[pruned] = 0
    +model.mask.data.copy_(mask.data)  # they are two copies since the port

The fix is safe: after it both hold what they would on the CPU. The cell stops before a change that cannot be passed on
in time: the same call goes on to read the other copy, that is only a part, or the top level has no name for it.
"""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Iterator
from dataclasses import replace

from portnb.facts import effects, parted, sharing
from portnb.facts import values as known
from portnb.facts.interpreter import Effect
from portnb.facts.parted import Copy
from portnb.live import holders, objects
from portnb.rules import Editor, Evidence, Findings, on_leave, on_reach
from portnb.source import pasting, tree
from portnb.source.program import Program

_REMARK = "  # they are two copies since the port"
_ADDED = re.compile(r"\.cpu\(\)|\.to\(\S*device(\(\))?\)")
_TITLE = "A change would reach only one of two copies"


def _statements(program: Program) -> list[ast.stmt]:
    found = (
        program.nodes(ast.Assign, ast.AugAssign, ast.Expr, ast.Return) if program.mentions("torch") else []
    )
    return [statement for statement in found if not pasting.is_pasted(statement)]


def _added_copies(program: Program) -> list[ast.Assign]:
    """In a loop or a function, `can_copy` has seen the code that goes with them."""
    own = set(map(tree.text, program.cell.original.tree.body))
    found = (s for s in program.cell.tree.body if isinstance(s, ast.Assign) and tree.text(s) not in own)
    return [statement for statement in found if _ADDED.sub("", tree.text(statement)) in own]


@on_leave(_added_copies)
def copied(evidence: Evidence, statement: ast.Assign) -> Findings:
    ends = [evidence.value(_whole(evidence, node)) for node in (statement.value, statement.targets[0])]
    parted.note_copy(*ends)
    yield from ()


def _whole(evidence: Evidence, node: ast.expr) -> ast.expr:
    """`w` of `w.data.cpu().numpy()`, and of `torch.from_numpy(w).to(device)`."""
    if isinstance(node, ast.Attribute) and node.attr == "data":
        return _whole(evidence, node.value)
    if isinstance(node, ast.Call) and evidence.program.called(node) == "torch.from_numpy":
        return _whole(evidence, node.args[0])
    is_alike = tree.method_name(node) in ("detach", "cpu", "numpy", "to")
    return _whole(evidence, tree.receiver(node)) if is_alike else node


@on_reach(_statements)
def about_to_write(evidence: Evidence, statement: ast.stmt) -> Findings:
    if not (groups := parted.groups()) or _passes_on(statement):
        return
    done = effects.of(evidence, statement).all
    writes = [effect for effect in done if sharing.changes_values(effect) or effect.kind == "statistics"]
    edit, cause = Editor(evidence), ""
    for changed, stale, why in (
        found for group in groups for found in _left_behind(statement, group, writes)
    ):
        cause = (
            f"On the CPU {_called(evidence, changed)} and {_called(evidence, stale)} were in one memory. "
            f"`{tree.brief(statement)}` changes only the first."
        )
        # A write to all of a model seldom changes a tensor that does not learn, so that can wait.
        can_wait = all(_is_general(effect, changed[0]) for effect in why)
        code = next(_copies(edit, changed, stale), "")
        if code and (place := _place(evidence, code, frozenset() if can_wait else stale[0].memory)):
            if not _is_followed_by(place, code):
                edit.after(place, code + _REMARK)
        elif not can_wait and any(_is_about_to(evidence, statement, effect, changed[0]) for effect in why):
            is_needed = _is_needed(evidence, stale)
            if is_needed is not False:
                finding = evidence.finding(statement, _TITLE, f"{cause} Keep one, or make the other a clone.")
                yield replace(finding, halts=bool(is_needed))
                return
    if edit.edits:
        yield evidence.finding(statement, _TITLE, cause, edit.fix("Copy the change to the other."))


def _left_behind(
    statement: ast.stmt, group: list[Copy], writes: list[Effect]
) -> Iterator[tuple[list[Copy], list[Copy], list[Effect]]]:
    """The copies in a memory that is written, those in each memory that is not, and the writes."""
    why = {copy: [effect for effect in writes if _reaches(effect, copy)] for copy in group}
    if not (first := next((copy for copy in group if why[copy]), None)):
        return
    others = [copy for copy in group if not why[copy]]
    if rebinding := [
        effect for effect in why[first] if effect.name == ".data"
    ]:  # as on the CPU, only for one object
        others = [copy for copy in others if copy.identity == first.identity]
        if any(tree.contains(statement, effect.node) for effect in rebinding):
            group[:] = [copy for copy in group if copy.identity == first.identity]
    changed = [copy for copy in group if known.overlap(copy.memory, first.memory)]
    others = [copy for copy in others if copy not in changed]
    while others:
        stale = [copy for copy in others if known.overlap(copy.memory, others[0].memory)]
        others = [copy for copy in others if copy not in stale]
        yield changed, stale, why[first]


def _reaches(effect: Effect, copy: Copy) -> bool:
    if effect.kind == "statistics":
        return effect.layer is not None and effect.layer is copy.layer and copy.slot in copy.layer._buffers
    is_step = tree.last_name(effect.node) in ("step", "optimizer_step")
    return (_learns(copy) or not is_step) and bool(known.overlap(effect.memory, copy.memory))


def _learns(copy: Copy) -> bool:
    return getattr(copy.value, "requires_grad", False)


def _is_general(effect: Effect, copy: Copy) -> bool:
    return effect.kind == "write" and id(copy.layer) in effect.memory and not _learns(copy)


def _is_about_to(evidence: Evidence, statement: ast.stmt, effect: Effect, copy: Copy) -> bool:
    """A function's statements are asked in their turn. What a name stands for now can veto what the source suggests."""
    if not (tree.contains(statement, effect.node) or tree.enclosing(effect.node, ast.Lambda)):
        return False
    target = evidence.value(tree.receiver(effect.node) if tree.method_name(effect.node) else effect.node)
    return not objects.is_tensor(target) or bool(
        known.overlap(frozenset(known.memory_of(target)), copy.memory)
    )


def _called(evidence: Evidence, copies: list[Copy]) -> str:
    slots = (f"`{copy.slot}` in `{type(copy.layer).__name__}`" for copy in copies if copy.slot)
    paths = (f"`{path}`" for path, value in objects.survey(evidence.variables) if value is copies[0].value)
    return next(itertools.chain(slots, paths), "a tensor that is kept elsewhere")


def _is_needed(evidence: Evidence, stale: list[Copy]) -> bool | None:
    """None if only a later cell could read it."""
    if any(copy.slot or _learns(copy) for copy in stale):
        return True
    own = {id(copy.value) for copy in stale}
    held = (
        (name, item, site) for site in evidence.stack for name, item in holders.by_variable(site.variables)
    )
    answers = {
        sharing.is_still_read(evidence, name, site.statement) for name, item, site in held if id(item) in own
    }
    return True in answers or (None if None in answers else False)


def _copies(edit: Editor, changed: list[Copy], stale: list[Copy]) -> Iterator[str]:
    """Code for the top level. The source and the target have the same elements, and the target all that is stale."""
    for source, target in itertools.product(changed, stale):
        if source.layout == target.layout and all(parted.covers(target, copy) for copy in stale):
            for new, old in itertools.product(_expressions(edit, source), _expressions(edit, target)):
                yield f"{old}.copy_({new})"


def _expressions(edit: Editor, copy: Copy) -> Iterator[str]:
    variables, at = edit.evidence.namespace or {}, edit.evidence.stack[0].statement
    for path, value in objects.survey(variables):
        if value is copy.value:
            yield (
                f"{path}.data" if objects.is_tensor(value) else f"{edit.name('torch.from_numpy', at)}({path})"
            )
        for name, tensor in (
            (*value.named_parameters(), *value.named_buffers()) if objects.is_module(value) else ()
        ):
            if tensor is copy.value:
                yield path + re.sub(r"\.(\d+)\b", r"[\1]", f".{name}.data")


def _place(evidence: Evidence, code: str, stale: known.Memory) -> ast.stmt | None:
    """The cell's statement, or else the one that is running in it, if it cannot raise or read the other copy."""
    top = tree.top_statement(running := evidence.stack[0].statement)
    stores = (n for n in tree.walk(top) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
    if tree.names_read(ast.parse(code)) & {
        n.id for n in stores if not isinstance(tree.parent(n), ast.AugAssign)
    }:
        return None
    for statement in (top, running):
        done = effects.of(evidence, statement)
        can_wait = known.overlap(done.memory("read", "unknown"), stale) is False and not done.of_kind("exit")
        if can_wait or (statement is evidence.site.statement and not done.functions):
            return statement
    return None


def _passes_on(statement: ast.stmt) -> bool:
    return tree.cell_of(statement).text.startswith(_REMARK, tree.span(statement)[1])


def _is_followed_by(statement: ast.stmt, code: str) -> bool:
    block = tree.block_of(statement)
    return code in map(tree.text, itertools.takewhile(_passes_on, block[block.index(statement) + 1 :]))
