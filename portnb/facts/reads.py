"""Where does the host read a tensor that XLA has yet to compute? These are guesses, which only find faults."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from portnb.facts import training
from portnb.facts.evidence import Evidence
from portnb.facts.models import is_model
from portnb.facts.training import is_backward
from portnb.source import flow, tree

READ_METHODS = ("item", "tolist", "cpu", "numpy")
_READ_CALLS = ("float", "int", "bool")
_SHOWING_CALLS = ("print", "str", "repr", "format")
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
    if root and root.id == "self" and isinstance(around, ast.Attribute):
        return f"self.{around.attr}"
    return root.id if root else ""


def is_in_place(node: ast.AST) -> bool:
    return re.fullmatch(r"[a-z]\w*[a-z]_", tree.method_name(node)) is not None


class StepReads:
    """Follows statements in order. `pending` holds the variables that are computed tensors so far."""

    def __init__(self, evidence: Evidence, statements: Iterable[ast.stmt]):
        self.evidence, self.program = evidence, evidence.program
        self.pending: set[str] = set()
        self._derived: set[str] = set()  # computed from a batch alone, as a mask is
        self._batch: set[str] = set()
        self.reads: dict[ast.stmt, list[Read]] = {}
        self.computes: set[ast.stmt] = set()  # those that leave a new tensor in a variable or a container
        statements = list(statements)
        calls = [c for c in self.program.methods("backward") if any(tree.contains(s, c) for s in statements)]
        roots = (call.args[0] if call.args else tree.receiver(call) for call in calls)
        self._losses = {root.id for root in roots if isinstance(root, ast.Name)}
        for statement in statements:
            self.reads[statement] = []
            for inner in (node for node in tree.walk(statement) if isinstance(node, ast.stmt)):
                if not isinstance(inner, tree.SCOPES):
                    self.reads[statement] += self._reads_in(inner)
                    if self._follow(inner):
                        self.computes |= {statement, inner}

    def _follow(self, statement: ast.stmt) -> bool:
        if isinstance(statement, (ast.Assign, ast.AugAssign, ast.AnnAssign)) and statement.value:
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            names = {path(part) for target in targets for part in getattr(target, "elts", [target])}
            if any(
                tree.method_name(node) == "to" for node in getattr(statement.value, "elts", [statement.value])
            ):
                self._batch |= names
            elif self._is_derived(statement.value):
                self._derived |= names
            if self.is_tensor(statement.value) or (names & self._losses and not self._read(statement.value)):
                self.pending |= names
                return True
            if not isinstance(statement, ast.AugAssign):
                self.pending -= names
        elif isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call):
            if tree.method_name(call) == "backward":
                self.pending |= self._losses
            return tree.method_name(call) in ("append", "extend", "update") and any(
                map(self.is_tensor, call.args)
            )
        return False

    def _is_derived(self, node: ast.expr) -> bool:
        if any(tree.method_name(part) in READ_METHODS for part in ast.walk(node)):
            return False
        sources = self._derived if isinstance(node, ast.Name) else self._derived | self._batch
        return bool(tree.names_read(node) & sources)

    def is_tensor(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Name):
            return node.id in self.pending
        if isinstance(node, ast.Attribute):
            known = node.attr in _WEIGHTS or tree.text(node) in self.pending or self.is_tensor(node.value)
            return known and node.attr not in ABOUT and not self.program.qualified(node)
        if isinstance(node, ast.Call):
            return self._gives_tensor(node)
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.Is, ast.IsNot, ast.In, ast.NotIn)):
            return False
        if isinstance(node, (ast.JoinedStr, ast.Lambda)) or is_percent_format(node):
            return False
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
            return True
        return any(map(self.is_tensor, ast.iter_child_nodes(node)))

    def _gives_tensor(self, call: ast.Call) -> bool:
        name, method = self.program.called(call), tree.method_name(call)
        if method in READ_METHODS or self._reading_function(call) or _moves_to_cpu(call):
            return False
        if name.startswith(("torch.nn.functional.", "torch.nn.utils.clip_grad")):
            return True
        if name and not name.startswith("torch.") and name not in ("sum", "abs"):
            return False
        if method and not name and self.is_tensor(call.func):
            return True
        if is_model(self.evidence, call.func):
            return True
        if call.args and call in training.optimizer_steps(self.evidence):  # it returns its closure's loss
            return True
        own = name or flow.definitions(self.program, call.func)
        if own and not name and training.runs_backward(self.program, [call]):
            return True
        return bool(own) and any(map(self.is_tensor, call.args))

    def _reading_function(self, call: ast.Call) -> bool:
        """A function of the user's, such as `accuracy(scores, labels)`, that returns a number."""
        functions = [f for f in flow.definitions(self.program, call.func) if isinstance(f, tree.FUNCTIONS)]
        nodes = [node for function in functions for node in tree.walk(function)]
        if any(is_backward(self.program, node) for node in nodes):  # it may log, and return its loss
            nodes = [inner for node in nodes if isinstance(node, ast.Return) for inner in ast.walk(node)]
        return any(tree.method_name(node) in READ_METHODS for node in nodes)

    def _read(self, node: ast.AST) -> list[Read]:
        if isinstance(node, ast.FormattedValue) and self.is_tensor(node.value):
            return [Read(node.value, node.value, shown=node.format_spec is None)]
        parts: list[ast.expr] = []
        if is_percent_format(node):
            parts = getattr(node.right, "elts", [node.right])  # type: ignore[attr-defined]
        elif isinstance(node, ast.Call):
            name, method = self.program.called(node), tree.method_name(node)
            if (method in READ_METHODS or _moves_to_cpu(node)) and self.is_tensor(tree.receiver(node)):
                return [Read(node, tree.receiver(node))]
            if method == "cpu" and self._is_derived(tree.receiver(node)):
                return [Read(node, tree.receiver(node))]
            if name in _READ_CALLS or self._reading_function(node):
                return [Read(node, part) for part in node.args if self.is_tensor(part)]
            if name in _SHOWING_CALLS or method in _SHOWING_METHODS or name == "wandb.log":
                given = [*node.args, *(word.value for word in node.keywords)]
                parts = [p for part in given for p in (part.values if isinstance(part, ast.Dict) else [part])]
        return [Read(part, part, shown=True) for part in parts if self.is_tensor(part)]

    def _reads_in(self, statement: ast.stmt) -> Iterator[Read]:
        for node in tree.header(statement):
            yield from self._read(node)
        if isinstance(statement, (ast.If, ast.While, ast.Assert)) and self.is_tensor(statement.test):
            yield Read(statement.test, statement.test)


def is_percent_format(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(tree.constant(node.left), str)


def _moves_to_cpu(call: ast.Call) -> bool:
    return tree.method_name(call) == "to" and tree.constant(tree.argument(call, 0, "device")) == "cpu"
