"""A function with `out=` is given a tensor that requires a gradient.

Autograd cannot record an op that writes into a tensor of the caller's.

    -torch.matmul(x, w, out=scores)
    +scores = torch.matmul(x, w)

The fix is safe. Where `out` is a slice, or is also held by another variable, the result is copied into it.
Where it is a tensor that learns, the call goes under `no_grad`. That is an offer unless it is an operand too.
"""

from __future__ import annotations

import ast

from portnb.facts import sharing
from portnb.facts.answer import no, yes
from portnb.live import objects
from portnb.rules import Editor, Evidence, Findings, on_error
from portnb.rules.autograd._failure import refused_op
from portnb.source import scopes, tree

SOURCES = ("https://github.com/pytorch/pytorch/pull/4565",)


@on_error(r"functions with out=\.\.\. arguments don't support automatic differentiation", needs="torch")
def out_argument(evidence: Evidence) -> Findings:
    call, statement = evidence.site.node, evidence.site.statement
    if not isinstance(call, ast.Call) or (word := tree.keyword(call, "out")) is None:
        return
    edit, out, fix = Editor(evidence), evidence.value(word.value), None
    alone = isinstance(statement, ast.Expr) and statement.value is call
    if objects.is_tensor(out) and out.is_leaf and out.requires_grad:
        edit.nest([statement], f"with {edit.name('torch.no_grad', statement)}():")
        is_updated = any(
            evidence.value(part) is out for part in tree.operands(call) if part is not word.value
        )
        edit.require(yes() if is_updated else no("no gradient would pass through the call"))
        fix = edit.fix("Update it under `no_grad`.") if alone else None
    elif alone and _can_rebind(evidence, word.value):
        edit.drop_arguments(call, word)
        edit.splice(call, tree.span(call)[0], tree.span(call)[0], f"{tree.text(word.value)} = ")
        fix = edit.fix("Assign the result instead.")
    elif objects.is_tensor(out) and out.numel():
        edit.drop_arguments(call, word)
        edit.wrap(call, f"{tree.operand(word.value)}.copy_(", ")")
        fix = edit.fix("Copy the result into it, which autograd can record.")
    cause = (
        f"`{tree.brief(call)}` writes into `{tree.brief(word.value)}`, and an argument requires a gradient."
    )
    graphs = refused_op(evidence, call, f"{evidence.program.callee(call)}(out=)", call.args)
    yield evidence.finding(call, "`out=` has no gradient", cause, fix, graphs)


def _can_rebind(evidence: Evidence, node: ast.expr) -> bool:
    """Whether nothing but this variable of this scope would miss the result."""
    if isinstance(node, ast.Tuple):
        return all(_can_rebind(evidence, part) for part in node.elts)
    out = evidence.value(node)
    if not isinstance(node, ast.Name) or not objects.is_tensor(out) or out._base is not None:
        return False
    bindings = scopes.bound_in(tree.scope_of(node)).get(node.id, [])
    if tree.function_of(node) and (not bindings or isinstance(bindings[0], ast.arg)):
        return False
    return sharing.is_sole_holder(evidence, node, out).is_yes
