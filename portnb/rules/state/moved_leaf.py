"""A tensor that should learn is moved after it is made, so what is left is a copy that cannot.

On the CPU `.to(device)` returns the same tensor. On XLA its result is no leaf: a module does not register it, an
optimizer refuses it, and its `.grad` stays None.

    -self.gain = nn.Parameter(torch.ones(8)).to(device)
    +self.gain = nn.Parameter(torch.ones(8).to(device))
    -images = images.to(device)
    +images = images.to(device).detach().requires_grad_()

The fix is safe: it is what the same code does on the CPU, and no other name holds the tensor that was moved.
"""

from __future__ import annotations

import ast
import re

from portnb.facts import dataflow, placement
from portnb.rules import Editor, Evidence, Findings, on_source
from portnb.source import pasting, scopes, tree
from portnb.source.program import Program

MESSAGES = ("can't optimize a non-leaf Tensor",)
_KEEPERS = (ast.Assign, ast.AnnAssign, ast.Return, ast.List, ast.ListComp, ast.Tuple, ast.Dict)
_FACTORIES = re.compile(
    r"torch\.((randn?|zeros|ones|full|empty)(_like)?|tensor|from_numpy|linspace|arange|eye)"
)
_PLAIN_METHODS = ("clone", "float", "view", "reshape", "unsqueeze")
_PARAMETERS = ("torch.nn.Parameter", "torch.nn.parameter.Parameter")


@on_source()
def moved_leaf(evidence: Evidence) -> Findings:
    program = evidence.program
    for call in program.methods("to"):
        if not isinstance(tree.parent(call), _KEEPERS) or pasting.is_pasted(call) or program.has_run(call):
            continue
        given = tree.receiver(call)
        while tree.method_name(given) == "float":
            given = tree.receiver(given)
        made, edit = _made_for(program, given), Editor(evidence)
        if not (_is_made_a_leaf(program, made) or _is_read_back(program, call)):
            continue
        if placement.destination(evidence, call) != "xla":
            continue
        data = tree.argument(made, 0, "data") if isinstance(made, ast.Call) else None
        if data and program.called(made) in _PARAMETERS:
            move = tree.span(given)[1], tree.span(call)[1]
            if made is given:
                edit.append(data, tree.cell_of(call).text[move[0] : move[1]])
                edit.splice(call, *move, "")
            else:
                edit.wrap(call, f"{edit.name(_PARAMETERS[0], call)}(", f", {tree.text(given)}.requires_grad)")
        else:
            edit.append(call, ".detach().requires_grad_()")
        cause = f"`{tree.brief(call)}` gives a copy that is no leaf, so it would get no gradient of its own."
        yield evidence.finding(
            call, "The moved tensor cannot learn", cause, edit.fix("Make the leaf on the device.")
        )


def _made_for(program: Program, given: ast.expr) -> ast.expr:
    """What a function's variable was assigned, if nothing else reads it. Otherwise the expression itself."""
    bindings = (isinstance(given, ast.Name) and scopes.local_bindings(given.id, given)) or []
    if len(bindings) != 1 or dataflow.uses(program, bindings[0]) != [given]:
        return given
    is_beside = tree.statement_of(bindings[0]) in tree.block_of(tree.statement_of(given))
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


def _is_read_back(program: Program, call: ast.Call) -> bool:
    """`x = x.to(device)` just after `x` has asked for a gradient, where `x.grad` is read later."""
    statement, name = tree.statement_of(call), tree.receiver(call)
    block = tree.block_of(statement)
    if not (isinstance(name, ast.Name) and isinstance(statement, ast.Assign) and statement is not block[0]):
        return False
    asks = (
        f"{name.id}.requires_grad = True",
        f"{name.id}.requires_grad_()",
        f"{name.id}.requires_grad_(True)",
    )
    if (
        not tree.same(statement.targets[0], name)
        or ast.unparse(block[block.index(statement) - 1]) not in asks
    ):
        return False
    return any(
        getattr(tree.parent(use), "attr", "") == "grad"
        for use in dataflow.uses(program, statement.targets[0])
    )
