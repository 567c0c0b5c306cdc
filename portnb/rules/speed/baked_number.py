"""A Python number that changes at each step is baked into the graph, so each step compiles.

Most numbers, such as a learning rate, reach XLA as data. An exponent and the bounds of an `arange` on the
device do not.

    -loss = (miss**power).mean()
    +loss = (pow_by_data(miss, power)).mean()
    -positions = torch.arange(start, start + 8, device=device)
    +positions = torch.arange(start, start + 8).to(device)

The fix is safe: the same number arrives as a tensor, and any other operands are handled as before. Other baked
numbers, such as the shift of a `roll` or the exponent of a `pow_`, are named by `keeps-compiling`.
"""

from __future__ import annotations

import ast

from portnb.facts.profile import Profile, TensorFact
from portnb.rules import Editor, Evidence, Findings, on_loop
from portnb.source import tree


@on_loop()
def baked_number(evidence: Evidence, profile: Profile) -> Findings:
    for statement, _ in profile.statements():
        for node in tree.header(statement):
            edit = Editor(evidence)
            if number := _power(evidence, edit, profile, node) or _range(evidence, edit, profile, node):
                before, after = profile.facts(number)[-2:]
                cause = (
                    f"`{tree.brief(number)}` went from {before:.6g} to {after:.6g}, and "
                    f"`{tree.brief(node)}` makes it part of the graph. Each new value compiles."
                )
                fix = edit.fix("Send the number to the device as data.")
                yield evidence.finding(node, "A changing number compiles at every step", cause, fix)


def _power(evidence: Evidence, edit: Editor, profile: Profile, node: ast.AST) -> ast.expr | None:
    name = evidence.program.called(node)
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow):
        pair = [node.left, node.right]
    elif isinstance(node, ast.Call) and name in ("torch.pow", "pow") and not node.keywords:
        pair = node.args
    else:
        pair = tree.operands(node) if tree.method_name(node) == "pow" and not name else []
    for operand, number in (pair, pair[::-1]) if len(pair) == 2 else ():
        if (tensor := profile.tensor(operand)) and "float" in tensor.dtype and profile.moves(number):
            power = edit.recipe("shapes.pow_by_data", node)
            edit.replace(node, f"{power}({tree.text(pair[0])}, {tree.text(pair[1])})")
            return number
    return None


def _range(evidence: Evidence, edit: Editor, profile: Profile, node: ast.AST) -> ast.expr | None:
    if not (
        isinstance(node, ast.Call) and evidence.program.called(node) in ("torch.arange", "torch.linspace")
    ):
        return None
    device, number = tree.keyword(node, "device"), next(filter(profile.moves, node.args), None)
    shapes = [fact.shape for fact in profile.facts(node) if isinstance(fact, TensorFact) and fact.on_xla]
    if not (device and number and len(shapes) > 1 and shapes[-2] == shapes[0]) or tree.keyword(
        node, "requires_grad"
    ):
        return None
    if len(node.args) == 1 or len(set(shapes[:2])) > 1:  # its length is what changes
        return None
    edit.drop_arguments(node, device)
    edit.append(node, f".to({tree.text(device.value)})")
    return number
