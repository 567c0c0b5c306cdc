"""A tensor that should learn is moved after it is made, so what is left is a copy that cannot.

On the CPU `.to(device)` returns the same tensor. On XLA its result is no leaf: a module does not register it, an
optimizer refuses it, and its `.grad` stays None.

    -self.gain = nn.Parameter(torch.ones(8)).to(device)
    +self.gain = nn.Parameter(torch.ones(8).to(device))
     images.requires_grad = True
    +move_in_place(images, device)
     images = images.to(device)

That function is pasted above it. It keeps the tensor the object that it was, so a caller or an optimizer that holds it
gets the gradient too. A move in an earlier cell is mended as well, in its source and in the live variables.

The fix is safe: it is what the same code does on the CPU. If the move may also change the dtype, the result is no leaf
on the CPU either, and the fix is offered.
"""

from __future__ import annotations

import ast
import re
from functools import partial
from typing import Any

from portnb.facts import dataflow, leaves, placement, sharing
from portnb.facts.answer import no, unknown
from portnb.fixes import catch_up
from portnb.fixes.editor import Live
from portnb.live import autograd_graph, holders, moves, objects
from portnb.model import Undo
from portnb.rules import Editor, Evidence, Findings, on_error, on_source
from portnb.source import pasting, scopes, tree
from portnb.source.program import Program

_TITLE = "The moved tensor cannot learn"
_KEEPERS = (ast.Assign, ast.AnnAssign, ast.NamedExpr, ast.Return, ast.List, ast.ListComp, ast.Tuple, ast.Dict)
_FLOATS = re.compile(r"torch\.(randn?|zeros|ones|empty|eye|linspace)")


@on_source()
def moved_leaf(evidence: Evidence) -> Findings:
    program = placement.as_far_as_fixes_reach(evidence).program
    for call in program.methods("to") if program.mentions("requires_grad|Parameter") else ():
        if _is_kept(call) and not pasting.is_pasted(call):
            is_own = tree.cell_of(call) is program.cell  # an earlier fix may be out of this cell's reach
            yield from _finding(evidence if is_own else placement.of_every_cell(evidence), call, evidence)


@on_error("can't optimize a non-leaf Tensor")
def refused(evidence: Evidence) -> Findings:
    """For a move that the source does not show to be of a leaf."""
    tensors = (pair for pair in holders.by_variable(evidence.variables) if objects.is_tensor(pair[1]))
    if name := next((name for name, t in tensors if autograd_graph.moved_leaf(t) is not None), ""):
        cause = (
            f"`{name}` holds a moved copy of a leaf. Move the tensor first, and then ask for its gradient."
        )
        yield evidence.finding(evidence.site.node, _TITLE, cause)


def _finding(seen: Evidence, call: ast.Call, now: Evidence) -> Findings:
    given = tree.receiver(call)
    while tree.method_name(given) == "float":
        given = tree.receiver(given)
    made, edit = _made_for(seen.program, given), Editor(seen)
    is_new = leaves.is_made_one(seen.program, made)
    if not (is_new or leaves.is_lost_by(seen, call)) or placement.destination(seen, call) != "xla":
        return
    if is_new and _has_a_source(seen, call, made):
        _move_first(edit, call, given)  # `stale-copy` sees that, and keeps the leaf's source up to date
    elif is_new:
        _make_on_device(edit, call, given, made)
    elif leaves.is_request_of_a_temporary(given):
        _move_inwards(edit, call, given, tree.receiver(given))
    else:
        _move_first(edit, call, given)
    live = _after_the_fact(edit, call, is_new) if now.program.has_run(call) else None
    cause = f"`{tree.brief(call)}` gives a copy that is no leaf, so it would get no gradient of its own."
    fix = edit.fix("Make the leaf on the device.", live=live)
    yield now.finding(call, _TITLE, cause, fix)


def _has_a_source(evidence: Evidence, call: ast.Call, made: ast.expr) -> bool:
    """Whether a lasting leaf is in another's memory, as `Parameter(table)` is. A batch is a copy, as on a GPU."""
    converts = tree.argument(call, 1, "dtype") or tree.method_name(tree.receiver(call)) == "float"
    is_repeated = tree.function_of(call) or tree.loops_around(call)
    lasts = evidence.program.called(made) in leaves.PARAMETERS or not is_repeated
    return lasts and not converts and not sharing.is_temporary(evidence, made)


def _move_first(edit: Editor, call: ast.Call, given: ast.expr) -> None:
    """The user's move stays, for a tensor that turns out to have a history."""
    move = edit.recipe("placement.move_in_place", tree.statement_of(call))
    device = tree.text(placement.device_argument(edit.program, call) or call)
    if not isinstance(given, (ast.Name, ast.Attribute)):
        edit.wrap(given, f"{move}(", f", {device})")
    else:
        edit.before(tree.statement_of(call), f"{move}({tree.text(given)}, {device})")


def _is_kept(node: ast.AST) -> bool:
    around = tree.parent(node)
    if isinstance(around, ast.IfExp):
        return _is_kept(around)
    return isinstance(around, _KEEPERS) or tree.method_name(around) == "append"


def _make_on_device(edit: Editor, call: ast.Call, given: ast.expr, made: ast.expr) -> None:
    data = tree.argument(made, 0, "data") if isinstance(made, ast.Call) else None
    data = data if edit.program.called(made) in leaves.PARAMETERS else None
    if not data:
        edit.append(call, ".detach().requires_grad_()")
    elif made is given:
        _move_inwards(edit, call, given, data)
    else:
        edit.wrap(call, f"{edit.name(leaves.PARAMETERS[0], call)}(", f", {tree.text(given)}.requires_grad)")
    if _may_convert(edit.program, call, data or made):
        edit.require(unknown(f"`{tree.brief(call)}` may change the dtype, and then it learns on no device"))


def _move_inwards(edit: Editor, call: ast.Call, leaf: ast.expr, data: ast.expr) -> None:
    text, end = tree.cell_of(call).text, tree.span(call)[1]
    start = end - len(re.sub(r"^(\s*\))*", "", text[tree.span(leaf)[1] : end]))  # after the leaf's brackets
    edit.append(data, text[start:end].lstrip(" \\\n"))
    edit.splice(call, start, end, "")


def _may_convert(program: Program, call: ast.Call, data: Any) -> bool:
    dtype = tree.argument(call, 1, "dtype")
    if dtype is None and tree.method_name(tree.receiver(call)) != "float":
        return False
    data = tree.receiver(data) if tree.method_name(data) == "requires_grad_" else data
    is_default = _FLOATS.fullmatch(program.called(data)) and not tree.keyword(data, "dtype")
    asks_for_float32 = dtype is None or program.qualified(dtype) in ("torch.float", "torch.float32")
    return not (asks_for_float32 and (is_default or tree.method_name(data) == "float"))


def _made_for(program: Program, given: ast.expr) -> ast.expr:
    """What a function's variable was assigned, if nothing else reads it. Otherwise the expression itself."""
    bindings = (isinstance(given, ast.Name) and scopes.local_bindings(given.id, given)) or []
    if len(bindings) != 1 or dataflow.uses(program, bindings[0]) != [given]:
        return given
    is_beside = tree.scope_of(bindings[0]) is tree.scope_of(given)
    is_beside &= tree.loops_around(bindings[0]) == tree.loops_around(given)
    return program.value(given) if is_beside and not tree.enclosing(given, tree.COMPREHENSIONS) else given


def _after_the_fact(edit: Editor, call: ast.Call, is_new: bool) -> Live | None:
    """An earlier cell has made the move. Where that was to XLA, its variables hold copies."""
    target = moves.target_of(call)
    targets = [target] if target else getattr(tree.statement_of(call), "targets", [])
    held = [v for target in targets for v in catch_up.variables(edit.evidence, target)]
    copies = [
        t for v in held for t in objects.tensors_in(v.read()) if autograd_graph.moved_leaf(t) is not None
    ]
    if not copies or is_new:
        return partial(_cut_off, copies) if copies else None
    for name in sharing.holders(edit.evidence, copies):
        if name != getattr(tree.root_name(targets[0]), "id", ""):
            edit.require(no(f"`{name}` holds the copy too, until the earlier cells run again"))
    if not copies[0].cpu().equal(autograd_graph.moved_leaf(copies[0])):
        edit.require(no("the leaf or its copy has changed since, and the copy's values are dropped"))
    return partial(_take_back, held[0], copies[0])


def _cut_off(copies: list[Any]) -> None:
    for copy in copies:
        gradient = autograd_graph.moved_leaf(copy).grad
        copy.detach_().requires_grad_().grad = None if gradient is None else gradient.to(copy.device)


def _take_back(variable: moves.Variable, copy: Any) -> Undo:
    leaf = autograd_graph.moved_leaf(copy)
    return moves.together([moves.in_place(leaf, copy.device), variable.set(leaf)])
