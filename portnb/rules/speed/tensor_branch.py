"""An `if` on a tensor makes the host wait for the device in the middle of each step.

Python needs the condition's value to choose a branch, so XLA runs the graph so far, and then a second one
for the rest of the step. Hand-written gradient clipping is the usual case.

    -if norm > limit:
    -    for p in model.parameters():
    -        p.grad.mul_(limit / norm)
    +factor = torch.where(norm > limit, limit / norm, 1)
    +for p in model.parameters():
    +    p.grad.mul_(factor)

The fix is safe, and is made where the branch only scales or shifts tensors. A branch that prints,
skips the step or needs a gradient through its factor stays, and `host-read` names it.
"""

from __future__ import annotations

import ast

from portnb.rules import Editor, Evidence, Findings, on_loop
from portnb.rules.profile import Profile, TensorFact
from portnb.rules.speed._text import with_variables
from portnb.rules.speed._values import path
from portnb.source import tree

SOURCES = ("https://github.com/pytorch/xla/issues/1777",)
_METHODS = {"mul_": 1, "div_": 1, "add_": 0, "sub_": 0}  # each with the operand that changes nothing
_OPERATORS = {ast.Mult: 1, ast.Div: 1, ast.Add: 0, ast.Sub: 0}
Change = tuple[ast.expr, int]  # an operand, and what stands for it where the condition is false


@on_loop()
def branch_on_tensor(evidence: Evidence, profile: Profile) -> Findings:
    for branch, cost in profile.statements():
        if not (isinstance(branch, ast.If) and cost.executions and not cost.syncs) or branch.orelse:
            continue
        condition, changes = _condition(profile, branch.test), _changes(profile, branch.body)
        if not (condition and changes) or tree.text(branch).startswith("elif"):
            continue
        written = {name for statement in branch.body for name in tree.names_written(statement)}
        if any(tree.names_read(operand) & written for operand, _ in changes):
            continue
        edit, lines, names = Editor(evidence), [], {}
        for operand, neutral in changes:
            stem = ("factor" if neutral else "shift") + (str(len(lines) + 1) if lines else "")
            names[operand] = edit.fresh(stem, branch)
            where = edit.name("torch.where", branch)
            lines.append(f"{names[operand]} = {where}({condition}, {tree.text(operand)}, {neutral})")
        lines += [with_variables(statement, names) for statement in branch.body]
        edit.replace(branch, "\n".join(lines))
        cause = (
            f"Python needs the value of `{tree.brief(branch.test)}` to choose a branch, so the host "
            "waits for the device in the middle of each step, and the step runs as more than one graph."
        )
        fix = edit.safe("Choose on the device, with `torch.where`.")
        yield evidence.finding(branch, "A branch waits for the device", cause, fix)


def _condition(profile: Profile, test: ast.expr) -> str:
    """A comparison of a scalar tensor, without any `.item()`. It is "" for other conditions."""
    if not (isinstance(test, ast.Compare) and len(test.ops) == 1):
        return ""
    if not isinstance(test.ops[0], (ast.Lt, ast.LtE, ast.Gt, ast.GtE)):
        return ""
    text, tensors = tree.text(test), []
    for side in (test.left, test.comparators[0]):
        if tree.method_name(side) == "item":
            text, side = text.replace(tree.text(side), tree.operand(tree.receiver(side))), tree.receiver(side)
        if not _is_plain(profile, side):
            return ""
        tensors += filter(None, map(profile.tensor, ast.walk(side)))
    return text if tensors and all(tensor.shape == () for tensor in tensors) else ""


def _is_plain(profile: Profile, node: ast.expr) -> bool:
    """Arithmetic on numbers and tensors, which is harmless to work out whichever way the branch goes."""
    if isinstance(node, ast.BinOp):
        divides = isinstance(node.op, (ast.Div, ast.FloorDiv, ast.Mod))
        by_tensor = any(map(profile.tensor, ast.walk(node)))
        if divides and not by_tensor and not tree.constant(node.right):
            return False
        return _is_plain(profile, node.left) and _is_plain(profile, node.right)
    return isinstance(profile.fact(node) if path(node) else tree.constant(node), (TensorFact, int, float))


def _changes(profile: Profile, block: list[ast.stmt]) -> list[Change] | None:
    found: list[Change] = []
    for statement in block:
        guard = isinstance(statement, ast.If) and tree.text(statement.test).endswith(".grad is not None")
        if isinstance(statement, (ast.For, ast.If)) and (guard or isinstance(statement, ast.For)):
            inner = None if statement.orelse else _changes(profile, statement.body)
        else:
            inner = (change := _change(profile, statement)) and [change]  # type: ignore[assignment]
        if not inner:
            return None
        found += inner
    return found


def _change(profile: Profile, statement: ast.stmt) -> Change | None:
    value = getattr(statement, "value", None)
    if (
        isinstance(statement, ast.Expr)
        and isinstance(value, ast.Call)
        and tree.method_name(value) in _METHODS
    ):
        if len(value.args) != 1 or value.keywords:
            return None
        target, operand, neutral = tree.receiver(value), value.args[0], _METHODS[tree.method_name(value)]
    elif isinstance(statement, ast.AugAssign) and type(statement.op) in _OPERATORS:
        target, operand, neutral = statement.target, statement.value, _OPERATORS[type(statement.op)]
    elif isinstance(statement, ast.Assign) and len(statement.targets) == 1:
        target, value = statement.targets[0], statement.value
        if isinstance(value, ast.BinOp) and type(value.op) in _OPERATORS and tree.same(value.left, target):
            target, operand, neutral = value.left, value.right, _OPERATORS[type(value.op)]
        else:
            return None
    else:
        return None
    known = profile.tensor(target)
    if not (known.dtype.startswith(("float", "bfloat")) if known else ".grad" in tree.text(target)):
        return None
    tensors = [tensor for node in ast.walk(operand) if (tensor := profile.tensor(node))]
    if not _is_plain(profile, operand) or any(tensor.requires_grad or tensor.shape for tensor in tensors):
        return None
    return operand, neutral
