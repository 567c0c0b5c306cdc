"""Where does the host read a tensor that XLA has yet to compute? These are guesses, which only find faults."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass

from portnb.facts import effects, placement, training, values
from portnb.facts.evidence import Evidence
from portnb.source import flow, tree

READ_METHODS = ("item", "tolist", "cpu", "numpy")
_READ_CALLS = ("float", "int", "bool")
_SHOWING_CALLS = ("print", "str", "repr", "format", "wandb.log")
_SHOWING_METHODS = ("format", "add_scalar", "set_postfix", "info", "debug", "warning", "write")
ABOUT = ("shape", "size", "dim", "ndim", "numel", "nelement", "dtype", "device", "requires_grad", "grad_fn")
_CONDITIONAL = (ast.IfExp, ast.BoolOp, ast.Lambda, *tree.COMPREHENSIONS)
_WEIGHTS = ("grad", "weight", "bias", "parameters")


@dataclass(frozen=True)
class Read:
    node: ast.expr  # such as `loss.item()`
    tensor: ast.expr  # such as `loss`
    shown: bool = False  # its text is what is wanted, which names its `grad_fn`

    @property
    def is_computed(self) -> bool:
        """Whether it is of something new, such as `(guess == y).sum()`, which takes a graph of its own."""
        node = self.tensor
        while tree.method_name(node) == "detach":
            node = tree.receiver(node)
        return not isinstance(node, (ast.Name, ast.Attribute))

    def always_runs_with(self, statement: ast.stmt) -> bool:
        simple = tree.statement_of(self.node) is statement and not tree.blocks(statement)
        return simple and not any(isinstance(around, _CONDITIONAL) for around in tree.ancestors(self.node))


def path(node: ast.AST) -> str:
    """The variable that an expression starts from: `x` for `x.a[0].b()`, and `self.x` for `self.x.a`."""
    root = tree.root_name(node)
    around = root and tree.parent(root)
    if root and tree.is_self(root) and isinstance(around, ast.Attribute):
        return f"{root.id}.{around.attr}"
    return root.id if root else ""


def is_in_place(node: ast.AST) -> bool:
    return re.fullmatch(r"[a-z]\w*[a-z]_", tree.method_name(node)) is not None


class StepReads:
    """For statements that run one after another, with no sync between them."""

    def __init__(self, evidence: Evidence, statements: Sequence[ast.stmt]):
        self.evidence, self.program = evidence, evidence.program
        self._step = set(flow.runs(self.program, statements))
        self.reads = {
            statement: []
            if isinstance(statement, tree.SCOPES)
            else [r for n in tree.walk(statement) for r in self._reads(n)]
            for statement in statements
        }

    def is_pending(self, node: ast.expr) -> bool:
        """Whether an expression may hold a tensor that the step computes on the device, or one that it updates."""
        held = effects.values_of(self.evidence, node)
        tensors = [v for value in held for v in (value, *value.parts) if v.kind in ("tensor", "unknown")]
        if not tensors or any(
            value.kind not in ("tensor", "unknown", "container", "constant") for value in held
        ):
            return False
        where, places = placement.on_device(self.evidence, node), values.own(tensors)
        if all(value.kind == "unknown" for value in tensors) and not where.value:
            return False
        computed = (
            place in self._step and tree.method_name(place) not in ("to", "detach") for place in places
        )
        is_weight = any(getattr(part, "attr", "") in _WEIGHTS for part in ast.walk(node))
        return not where.is_no and (is_weight or values.ANYWHERE in places or any(computed))

    def computes(self, statement: ast.stmt) -> bool:
        """Whether a statement leaves such a tensor in a variable or a container."""
        for node in tree.walk(statement):
            if isinstance(node, (ast.Assign, ast.AugAssign)) and self.is_pending(node.value):
                return True
            if tree.method_name(node) in ("append", "extend", "update") and any(
                map(self.is_pending, tree.operands(node)[1:])
            ):
                return True
        return False

    def _reads(self, node: ast.AST) -> list[Read]:
        found: list[Read] = []
        if isinstance(node, ast.FormattedValue):
            found = [Read(node.value, node.value, shown=node.format_spec is None)]
        elif isinstance(node, (ast.If, ast.While, ast.Assert)) and not _compares_identity(node.test):
            found = [Read(node.test, node.test)]
        elif isinstance(node, ast.BinOp) and is_percent_format(node):
            found = [Read(part, part, shown=True) for part in getattr(node.right, "elts", [node.right])]
        elif isinstance(node, ast.Call):
            name, method = self.program.called(node), tree.method_name(node)
            if method in READ_METHODS or (
                method == "to" and tree.constant(tree.argument(node, 0, "device")) == "cpu"
            ):
                found = [Read(node, tree.receiver(node))]
            elif name in _READ_CALLS or self._is_reading_function(node):
                found = [Read(node, part) for part in node.args]
            elif name in _SHOWING_CALLS or method in _SHOWING_METHODS:
                given = (
                    p
                    for part in tree.arguments(node)
                    for p in (part.values if isinstance(part, ast.Dict) else [part])
                )
                found = [Read(part, part, shown=True) for part in given]
        return [read for read in found if self.is_pending(read.tensor)]

    def _is_reading_function(self, call: ast.Call) -> bool:
        """A function of the user's, such as `accuracy(scores, labels)`, that brings its arguments to the host."""
        functions = [f for f in flow.definitions(self.program, call.func) if isinstance(f, tree.FUNCTIONS)]
        reads = any(tree.method_name(node) in READ_METHODS for f in functions for node in tree.walk(f))
        return reads and not training.runs_backward(self.program, functions)


def _compares_identity(test: ast.expr) -> bool:
    return isinstance(test, ast.Compare) and isinstance(test.ops[0], (ast.Is, ast.IsNot, ast.In, ast.NotIn))


def is_percent_format(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(tree.constant(node.left), str)
