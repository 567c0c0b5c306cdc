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

from portnb.facts import dataflow, placement
from portnb.rules import Editor, Evidence, Findings, on_source
from portnb.source import pasting, tree
from portnb.source.program import Program

MESSAGES = ("can't optimize a non-leaf Tensor",)
_PARAMETERS = ("torch.nn.Parameter", "torch.nn.parameter.Parameter")


@on_source()
def moved_leaf(evidence: Evidence) -> Findings:
    program = evidence.program
    for call in program.methods("to"):
        made, edit = tree.receiver(call), Editor(evidence)
        is_whole = isinstance(tree.parent(call), ast.Assign) and not pasting.is_pasted(call)
        if (
            not is_whole
            or program.has_run(call)
            or not (_is_made_a_leaf(program, made) or _is_read_back(program, call))
        ):
            continue
        if placement.destination(evidence, call) != "xla":
            continue
        data = tree.argument(made, 0, "data") if isinstance(made, ast.Call) else None
        if data and program.called(made) in _PARAMETERS:
            move = tree.span(made)[1], tree.span(call)[1]
            edit.append(data, tree.cell_of(call).text[move[0] : move[1]])
            edit.splice(call, *move, "")
        else:
            edit.append(call, ".detach().requires_grad_()")
        cause = f"`{tree.brief(call)}` gives a copy that is no leaf, so it would get no gradient of its own."
        yield evidence.finding(
            call, "The moved tensor cannot learn", cause, edit.fix("Make the leaf on the device.")
        )


def _is_made_a_leaf(program: Program, made: ast.expr) -> bool:
    if not isinstance(made, ast.Call):
        return False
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
