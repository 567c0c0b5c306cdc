"""A tensor that should learn is moved after it is made, so what is left is a copy that cannot.

On the CPU `.to(device)` returns the same tensor. On XLA its result is no leaf: a module does not register it, an
optimizer refuses it, and its `.grad` stays None.

    -self.gain = nn.Parameter(torch.ones(8)).to(device)
    +self.gain = nn.Parameter(torch.ones(8).to(device))
     images.requires_grad = True
    +move_in_place(images, device)
     images = images.to(device)

That function is pasted above it. It keeps the tensor the object that it was, so a caller or an optimizer that holds it
gets the gradient too.

The fix is safe: it is what the same code does on the CPU. If the move may also change the dtype, the result is no leaf
on the CPU either, and the fix is offered.
"""

from __future__ import annotations

import ast
import re
from typing import Any

from portnb.facts import dataflow, placement, training
from portnb.facts.answer import unknown
from portnb.live import moves
from portnb.rules import Editor, Evidence, Findings, on_source
from portnb.source import flow, pasting, scopes, tree
from portnb.source.program import Program

MESSAGES = ("can't optimize a non-leaf Tensor",)
_KEEPERS = (ast.Assign, ast.AnnAssign, ast.NamedExpr, ast.Return, ast.List, ast.ListComp, ast.Tuple, ast.Dict)
_FACTORIES = re.compile(
    r"torch\.((randn?|zeros|ones|full|empty)(_like)?|tensor|from_numpy|linspace|arange|eye)"
)
_FLOATS = re.compile(r"torch\.(randn?|zeros|ones|empty|eye|linspace)")
_REQUEST = r"requires_grad( = True|_\((True)?\))"
_PLAIN_METHODS = ("clone", "float", "view", "reshape", "unsqueeze")
_PARAMETERS = ("torch.nn.Parameter", "torch.nn.parameter.Parameter")


@on_source()
def moved_leaf(evidence: Evidence) -> Findings:
    program = evidence.program
    for call in program.methods("to"):
        if not _is_kept(call) or pasting.is_pasted(call) or program.has_run(call):
            continue
        given = tree.receiver(call)
        while tree.method_name(given) == "float":
            given = tree.receiver(given)
        made, edit = _made_for(program, given), Editor(evidence)
        is_new = _is_made_a_leaf(program, made)
        if (
            not (is_new or _must_stay_a_leaf(evidence, call))
            or placement.destination(evidence, call) != "xla"
        ):
            continue
        if is_new:
            _make_on_device(edit, call, given, made)
        else:
            device, statement = placement.device_argument(program, call) or call, tree.statement_of(call)
            move = edit.recipe("placement.move_in_place", statement)
            edit.before(statement, f"{move}({tree.text(given)}, {tree.text(device)})")
        cause = f"`{tree.brief(call)}` gives a copy that is no leaf, so it would get no gradient of its own."
        yield evidence.finding(
            call, "The moved tensor cannot learn", cause, edit.fix("Make the leaf on the device.")
        )


def _is_kept(node: ast.AST) -> bool:
    around = tree.parent(node)
    if isinstance(around, ast.IfExp):
        return _is_kept(around)
    return isinstance(around, _KEEPERS) or tree.method_name(around) == "append"


def _make_on_device(edit: Editor, call: ast.Call, given: ast.expr, made: ast.expr) -> None:
    data = tree.argument(made, 0, "data") if isinstance(made, ast.Call) else None
    data = data if edit.program.called(made) in _PARAMETERS else None
    if not data:
        edit.append(call, ".detach().requires_grad_()")
    elif made is given:
        move = tree.span(given)[1], tree.span(call)[1]
        edit.append(data, tree.cell_of(call).text[move[0] : move[1]])
        edit.splice(call, *move, "")
    else:
        edit.wrap(call, f"{edit.name(_PARAMETERS[0], call)}(", f", {tree.text(given)}.requires_grad)")
    if _may_convert(edit.program, call, data or made):
        edit.require(unknown(f"`{tree.brief(call)}` may change the dtype, and then it learns on no device"))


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


def _has_no_history(program: Program, node: ast.expr) -> bool:
    while tree.method_name(node) in _PLAIN_METHODS and not program.called(node):
        node = tree.receiver(node)
    return tree.method_name(node) == "detach" or bool(_FACTORIES.fullmatch(program.called(node)))


def _is_made_a_leaf(program: Program, made: ast.expr) -> bool:
    if not isinstance(made, ast.Call):
        return False
    if tree.method_name(made) == "requires_grad_":
        is_on = tree.constant(tree.argument(made, 0, "requires_grad"), not tree.arguments(made)) is True
        return is_on and _has_no_history(program, tree.receiver(made))
    asks = tree.constant(tree.argument(made, None, "requires_grad")) is True
    return program.called(made) in _PARAMETERS or (asks and program.called(made).startswith("torch."))


def _must_stay_a_leaf(evidence: Evidence, call: ast.Call) -> bool:
    """For `y = x.to(device)`: whether `x` is a leaf that learns and has not moved, and a copy will not do."""
    program, name, target = evidence.program, tree.receiver(call), moves.target_of(call)
    if not (isinstance(name, (ast.Name, ast.Attribute)) and target) or tree.argument(call, 1, "dtype"):
        return False
    stores = program.bindings(name.id, name) if isinstance(name, ast.Name) else program.stores(name.attr)
    bindings = [b for b in stores if b is not target and (isinstance(name, ast.Name) or tree.same(b, name))]
    uses = [use for binding in bindings for use in dataflow.uses(program, binding)]
    requests = (use for use in uses if program.order(use) < program.order(call))
    is_leaf = any(
        re.fullmatch(rf"{re.escape(ast.unparse(name))}\.{_REQUEST}", ast.unparse(tree.statement_of(u)))
        for u in requests
    )
    values = [o for o in flow.origins(program, name) if o is not call and not isinstance(o, ast.Constant)]
    if not (is_leaf or (values and all(_is_made_a_leaf(program, value) for value in values))):
        return False
    if all(placement.on_device(evidence, value).is_yes for value in values or [name]):
        return False
    later = dataflow.uses(program, target)
    takers = [
        around for use in uses + later for around in tree.ancestors(use) if isinstance(around, ast.Call)
    ]
    read = {getattr(tree.parent(use), "attr", "") for use in later}
    if "retain_grad" in read or any(placement.is_pasted_move(program, taker) for taker in takers):
        return False
    is_replaced = tree.same(target, name) and not any(isinstance(binding, ast.arg) for binding in bindings)
    is_copied_once = not (tree.function_of(call) or tree.loops_around(call))
    is_stepped = any(training.builds_optimizer(program, taker) for taker in takers)
    return "grad" in read or is_replaced or (is_copied_once and is_stepped)
