"""An `if` on a tensor makes the host wait for the device in the middle of each step.

Python needs the condition's value to choose a branch, so XLA runs the graph so far, and then a second one
for the rest of the step. Hand-written gradient clipping is the usual case.

    -if norm > limit:
    -    for p in model.parameters():
    -        p.grad.mul_(limit / norm)
    +factor = torch.where(norm > limit, limit / norm, 1)
    +for p in model.parameters():
    +    p.grad.mul_(factor)

The fix is safe. It is made where the branch only scales or shifts tensors, or chooses a factor, as `min`,
`max` and a conditional expression do too. A branch that prints, skips the step or needs a gradient through
its factor stays, and `host-read` names it. So does one whose tensors another caller could replace by numbers.
"""

from __future__ import annotations

import ast

from portnb.facts import dataflow, effects, sharing
from portnb.facts.profile import Profile, TensorFact
from portnb.rules import Editor, Evidence, Findings, on_loop
from portnb.source import tree
from portnb.source.layout import with_variables

SOURCES = ("https://github.com/pytorch/xla/issues/1777",)
_METHODS = {"mul_": 1, "div_": 1, "add_": 0, "sub_": 0}  # each with the operand that changes nothing
_OPERATORS = {ast.Mult: 1, ast.Div: 1, ast.Add: 0, ast.Sub: 0}
_REDUCTIONS = ("norm", "sum", "mean", "max", "min", "std")
_POINTWISE = ("abs", "square", "sqrt", "detach")
Change = tuple[ast.expr, int]  # an operand, and what stands for it where the condition is false


@on_loop()
def branch_on_tensor(evidence: Evidence, profile: Profile) -> Findings:
    for statement, cost in profile.statements():
        if not cost.executions or cost.syncs or tree.text(statement).startswith("elif"):
            continue
        edit = Editor(evidence)
        if _scale_always(edit, profile, statement) or _choose_on_device(evidence, edit, profile, statement):
            cause = (
                f"Python has to compare tensors for `{tree.brief(getattr(statement, 'test', statement))}`, "
                "so the host waits for the device in the middle of each step, which runs as several graphs."
            )
            fix = edit.fix("Choose on the device, with `torch.where`.")
            yield evidence.finding(statement, "A branch waits for the device", cause, fix)


def _scale_always(edit: Editor, profile: Profile, branch: ast.stmt) -> bool:
    """Run a branch's body in every step, with a factor that changes nothing where it would not have run."""
    if not isinstance(branch, ast.If) or branch.orelse:
        return False
    condition, changes = _condition(profile, branch.test), _changes(profile, branch.body)
    if not (condition and changes):
        return False
    evidence, operands = edit.evidence, [operand for operand, _ in changes]
    targets = (
        node for statement in branch.body for node in tree.walk(statement) if isinstance(node, ast.expr)
    )
    if _varies(evidence, profile, [branch.test, *(node for node in targets if _is_changed(node)), *operands]):
        return False
    # The factors are computed first, and the loops run in every step.
    body, loops = (
        effects.of(evidence, *branch.body),
        [n.iter for n in tree.walk(branch) if isinstance(n, ast.For)],
    )
    is_single = len(changes) == 1 and not loops
    if not (is_single or effects.can_swap(effects.of(evidence, *operands), body).is_yes):
        return False
    if body.of_kind("unknown") or any(effect.node in loops for effect in body.of_kind("write")):
        return False
    renewed = [node.value.left for node in tree.walk(branch) if isinstance(node, ast.Assign)]  # type: ignore[attr-defined]
    if not all(_can_renew(evidence, old) for old in renewed):
        return False
    lines: list[str] = []
    names: dict[ast.expr, str] = {}
    for operand, neutral in changes:
        stem = ("factor" if neutral else "shift") + (str(len(lines) + 1) if lines else "")
        names[operand], where = edit.fresh(stem, branch), edit.name("torch.where", branch)
        lines.append(f"{names[operand]} = {where}({condition}, {tree.text(operand)}, {neutral})")
    edit.replace(branch, "\n".join([*lines, *(with_variables(item, names) for item in branch.body)]))
    return True


def _can_renew(evidence: Evidence, old: ast.expr) -> bool:
    """`x = x * 1` parts `x` from the others that hold its tensor."""
    if isinstance(old, ast.Name):
        return sharing.can_rebind(evidence, old).is_yes
    return _is_gradient(old) and not sharing.keeps_gradients(evidence)


def _is_gradient(node: ast.expr) -> bool:
    return ast.unparse(node).endswith((".grad", ".grad.data"))


def _choose_on_device(evidence: Evidence, edit: Editor, profile: Profile, statement: ast.stmt) -> bool:
    """For `a = b if test else c`, its form as a statement, and `a = min(b, c)`."""
    blocks = [statement.body, statement.orelse] if isinstance(statement, ast.If) else [[statement]]
    parts = [part for block in blocks for part in block if isinstance(part, ast.Assign) and len(block) == 1]
    if len(parts) != len(blocks) or len({ast.unparse(t) for part in parts for t in part.targets}) != 1:
        return False
    target, value = parts[0].targets[0], parts[0].value
    if isinstance(statement, ast.If):
        condition, sides = _condition(profile, statement.test), [part.value for part in parts]
    elif isinstance(value, ast.IfExp):
        condition, sides = _condition(profile, value.test), [value.body, value.orelse]
    elif isinstance(value, ast.Call) and (name := evidence.program.called(value)) in ("min", "max"):
        sides = [] if value.keywords else value.args[::-1]
        condition = (" < " if name == "min" else " > ").join(map(tree.text, sides))
    else:
        return False
    if not (condition and len(sides) == 2 and all(_is_factor(profile, side) for side in sides)):
        return False
    if not any(_tensors(profile, side) for side in sides) or not _only_multiplies(evidence, profile, target):
        return False
    if not all(sharing.can_copy(evidence, side).is_yes for side in sides if profile.tensor(side)):
        return False
    if _varies(
        evidence, profile, [*sides, *filter(None, [getattr(statement, "test", getattr(value, "test", None))])]
    ):
        return False
    chosen = f"{edit.name('torch.where', statement)}({condition}, {', '.join(map(tree.text, sides))})"
    edit.replace(statement, f"{tree.text(target)} = {chosen}")
    return True


def _only_multiplies(evidence: Evidence, profile: Profile, target: ast.expr) -> bool:
    """Whether a variable only meets tensors in arithmetic, where a new tensor does as well as a number."""

    def meets_a_tensor(use: ast.expr) -> bool:
        around = tree.parent(use)
        if not (isinstance(around, (ast.BinOp, ast.AugAssign)) or tree.method_name(around) in _METHODS):
            return False
        others = [part for part in tree.operands(around) if part is not use]  # type: ignore[arg-type]
        is_met = any(_tensors(profile, part) or _is_gradient(part) for part in others)
        return is_met or (isinstance(around, ast.BinOp) and meets_a_tensor(around))

    uses = dataflow.uses(evidence.program, target)
    return isinstance(target, ast.Name) and all(
        isinstance(u.ctx, ast.Load) and meets_a_tensor(u) for u in uses
    )


def _varies(evidence: Evidence, profile: Profile, nodes: list[ast.expr]) -> bool:
    """Whether another caller could put a number, or what needs a gradient, in the place of one of the tensors."""

    def is_gradient(node: ast.expr) -> bool:
        return getattr(node, "attr", "") == "grad" or evidence.program.called(node).startswith(
            "torch.nn.utils."
        )

    tensors = (part for node in nodes for part in _tensors(profile, node))
    return any(dataflow.depends_on_caller(evidence.program, part, stop=is_gradient) for part in tensors)


def _is_changed(node: ast.expr) -> bool:
    is_target = isinstance(getattr(node, "ctx", None), ast.Store) and not isinstance(
        tree.parent(node), ast.For
    )
    return is_target or tree.method_name(tree.method_call_on(node)) in _METHODS


def _condition(profile: Profile, test: ast.expr) -> str:
    """A comparison of a scalar tensor, without any `.item()`. It is "" for other conditions."""
    if not (isinstance(test, ast.Compare) and len(test.ops) == 1):
        return ""
    if not isinstance(test.ops[0], (ast.Lt, ast.LtE, ast.Gt, ast.GtE)):
        return ""
    text = tree.text(test)
    for side in (test.left, test.comparators[0]):
        if tree.method_name(side) == "item":
            text, side = text.replace(tree.text(side), tree.operand(tree.receiver(side))), tree.receiver(side)
        if not _is_scalar(profile, side):
            return ""
    return text if _tensors(profile, test) else ""


def _tensors(profile: Profile, node: ast.expr) -> dict[ast.expr, TensorFact]:
    """The tensors that an expression is computed from: `p.grad` for `p.grad.norm()`, and not `p`."""
    if isinstance(node, (ast.Name, ast.Attribute)) and (tensor := profile.tensor(node)):
        return {node: tensor}
    return {inner: fact for part in tree.operands(node) for inner, fact in _tensors(profile, part).items()}


def _is_scalar(profile: Profile, node: ast.expr) -> bool:
    """Arithmetic that gives one number, and is harmless to work out whichever way the branch goes."""
    if isinstance(node, ast.BinOp):
        divides = isinstance(node.op, (ast.Div, ast.FloorDiv, ast.Mod))
        if divides and not _tensors(profile, node) and not tree.constant(node.right):
            return False
        return _is_scalar(profile, node.left) and _is_scalar(profile, node.right)
    if (
        isinstance(node, ast.Call)
        and tree.method_name(node) in _REDUCTIONS
        and not (node.args or node.keywords)
    ):
        inner = tree.receiver(node)
        while tree.method_name(inner) in _POINTWISE:
            inner = tree.receiver(inner)
        return isinstance(inner, (ast.Name, ast.Attribute)) and profile.tensor(inner) is not None
    fact = profile.fact(node) if isinstance(node, (ast.Name, ast.Attribute)) else tree.constant(node)
    return isinstance(fact, (int, float)) or (isinstance(fact, TensorFact) and fact.shape == ())


def _is_factor(profile: Profile, node: ast.expr) -> bool:
    """A gradient through the side that is not taken could be NaN."""
    return _is_scalar(profile, node) and not any(
        tensor.requires_grad for tensor in _tensors(profile, node).values()
    )


def _changes(profile: Profile, block: list[ast.stmt]) -> list[Change]:
    """What a block does, if it only scales or shifts tensors. Otherwise it is empty."""
    found: list[Change] = []
    for statement in block:
        if isinstance(statement, ast.For) or (
            isinstance(statement, ast.If) and tree.text(statement.test).endswith(".grad is not None")
        ):
            inner = [] if statement.orelse else _changes(profile, statement.body)
        else:
            inner = _change(profile, statement)
        if not inner:
            return []
        found += inner
    return found


def _change(profile: Profile, statement: ast.stmt) -> list[Change]:
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(target, method), [operand], [])):
            neutral = _METHODS.get(method)
        case ast.AugAssign(target, operator, operand):
            neutral = _OPERATORS.get(type(operator))
        case ast.Assign([stored], ast.BinOp(target, operator, operand)) if tree.same(stored, target):
            neutral = _OPERATORS.get(type(operator))
        case _:
            return []
    known = profile.tensor(target)
    floating = "float" in known.dtype if known else _is_gradient(target)
    return [(operand, neutral)] if neutral is not None and floating and _is_factor(profile, operand) else []
