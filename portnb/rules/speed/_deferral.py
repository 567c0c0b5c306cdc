"""Which statements that read the device can move below a sync, and still print and log the same."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from portnb.facts import training
from portnb.facts.models import is_model, unchained
from portnb.facts.training import is_backward
from portnb.live import objects
from portnb.rules import Evidence
from portnb.rules.speed._values import Read, Values, is_in_place, path
from portnb.source import flow, scopes, tree

EXITS = (ast.Return, ast.Break, ast.Continue, ast.Raise, ast.Yield, ast.YieldFrom, ast.Await)
_OUTPUT = "<output>"  # stands for the screen and the logs, which are written in order
_WRITERS = ("print", "display", "write", "info", "debug", "warning", "log", "add_scalar")
_CONDITIONAL = (ast.IfExp, ast.BoolOp, ast.Lambda, *tree.COMPREHENSIONS)
_VIEWS = ("detach", "view", "reshape", "flatten", "squeeze", "unsqueeze", "t", "float", "to", "contiguous")


@dataclass
class Deferral:
    moved: list[ast.stmt] = field(default_factory=list)
    kept: dict[ast.stmt, list[Read]] = field(default_factory=dict)  # tensors to compute where the read was
    stuck: list[ast.stmt] = field(default_factory=list)  # reads that have to stay


def unviewed(node: ast.expr) -> ast.expr:
    """What an expression may share its memory with."""
    while True:
        if tree.method_name(node) in _VIEWS:
            node = tree.receiver(node)
        elif isinstance(node, ast.Subscript) or (
            isinstance(node, ast.Attribute) and node.attr in ("data", "T")
        ):
            node = node.value
        else:
            return node


def is_computed(read: Read) -> bool:
    """Whether a read is of something new, such as `(guess == y).sum()`, which takes a graph of its own."""
    return not isinstance(unviewed(read.tensor), (ast.Name, ast.Attribute))


def is_unconditional(read: Read, statement: ast.stmt) -> bool:
    simple = tree.statement_of(read.node) is statement and not tree.blocks(statement)
    return simple and not any(isinstance(around, _CONDITIONAL) for around in tree.ancestors(read.node))


def leaves(statement: ast.stmt) -> bool:
    return not isinstance(statement, tree.SCOPES) and any(isinstance(n, EXITS) for n in tree.walk(statement))


class Planner:
    """For statements that run one after another, up to a sync. `updates` says that the sync steps too."""

    def __init__(self, evidence: Evidence, statements: Sequence[ast.stmt], updates: bool = False):
        self.updates = updates
        self.evidence, self.program, self.statements = evidence, evidence.program, statements
        self.values = Values(evidence, statements)
        self._written: dict[ast.stmt, set[str]] = {}

    def plan(self) -> Deferral:
        pinned: set[ast.stmt] = set()
        while True:
            plan, blamed = self._attempt(pinned)
            if not blamed:
                return plan
            pinned |= blamed

    def _attempt(self, pinned: set[ast.stmt]) -> tuple[Deferral, set[ast.stmt]]:
        """A statement that depends on a moved one moves too. If it cannot, that one is blamed."""
        plan = Deferral()
        for index, statement in enumerate(self.statements):
            reads = self.values.reads[statement]
            crossed = {moved for moved in plan.moved if self._depend(moved, plan.kept[moved], statement)}
            if not (reads or crossed):
                continue
            kept = [read for read in reads if self._keeps(read, index)]
            if statement not in pinned and self._can_move(index, kept):
                plan.moved.append(statement)
                plan.kept[statement] = kept
            elif crossed:
                return plan, crossed
            else:
                plan.stuck.append(statement)
        # A tensor that is kept is computed in its old place, so it cannot use what has moved.
        for statement in plan.moved:
            used = {name for read in plan.kept[statement] for name in tree.names_read(read.tensor)}
            earlier = plan.moved[: plan.moved.index(statement)]
            if any(used & self._writes(other) for other in earlier):
                return plan, {statement}
        return plan, set()

    def _keeps(self, read: Read, index: int) -> bool:
        """Whether a read's tensor is to be put in a variable of its own before the sync."""
        if not is_unconditional(read, self.statements[index]):
            return False
        if is_computed(read):
            return True
        later = set().union(*map(self._writes, self.statements[index + 1 :]))
        rebound = path(read.tensor) in later
        return not read.shown and (rebound or any(map(self._outlives_step, tree.walk(read.tensor))))

    def _can_move(self, index: int, kept: list[Read]) -> bool:
        statement = self.statements[index]
        passes_work = self.updates or index + 1 < len(self.statements)
        if not isinstance(statement, (ast.Expr, ast.Assign, ast.AugAssign, ast.If, ast.With)) or leaves(
            statement
        ):
            return False
        if tree.cell_of(statement).escaped.keys() & range(statement.lineno, (statement.end_lineno or 0) + 1):
            return False
        steps = training.optimizer_steps(self.evidence)
        for node in self._nodes(statement, kept):
            if is_backward(self.program, node) or is_in_place(node) or node in steps:
                return False
            if "rand" in self.program.called(node) or training.is_sync(self.program, node):
                return False
            if passes_work and self._outlives_step(node):
                return False
        return True

    def _outlives_step(self, node: ast.AST) -> bool:
        """Whether a node is a model, a weight or a gradient, which the rest of the step may change."""
        if not isinstance(node, (ast.Name, ast.Attribute)) or not isinstance(node.ctx, ast.Load):
            return False
        if isinstance(node, ast.Attribute) and node.attr in ("grad", "weight", "bias"):
            return True
        if self.program.qualified(node) or tree.text(node) == "self" or tree.text(node) != path(node):
            return False
        own = [v for v in self.program.values(node) if any(tree.contains(s, v) for s in self.statements)]
        if own:
            shared = (unviewed(value) for value in own)
            return any(
                isinstance(value, ast.Attribute) and value.attr not in ("loss", "logits") for value in shared
            )
        if any(path(node) in tree.names_written(statement) for statement in self.statements):
            return False
        if is_model(self.evidence, node) or objects.is_optimizer(value := self.evidence.value(node)):
            return True
        if objects.is_tensor(value):
            return value.is_leaf and value.requires_grad
        origins = flow.origins(self.program, node)
        made = (self.program.called(unchained(origin, self.program)) for origin in origins)
        return any(name.startswith("torch.") and not name.startswith("torch.utils") for name in made)

    def _nodes(self, statement: ast.stmt, kept: Sequence[Read] = ()) -> Iterator[ast.AST]:
        skipped = {node for read in kept for node in flow.runs(self.program, [read.tensor])}
        return (node for node in flow.runs(self.program, [statement]) if node not in skipped)

    def _shared(self, node: ast.AST, statement: ast.stmt) -> str:
        """The variable behind a node, unless it is an import, or local to a function that is called."""
        root = tree.root_name(node)
        if root is None or self.program.qualified(root):
            return ""
        local = not tree.contains(statement, root) and scopes.local_bindings(root.id, root)
        return "" if local and root.id != "self" else path(node)

    def _writes(self, statement: ast.stmt) -> set[str]:
        if statement not in self._written:
            found = self._written[statement] = set()
            for node in self._nodes(statement):
                if isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del)):
                    found.add(self._shared(node, statement))
                elif isinstance(node, ast.Call):
                    method = tree.method_name(node)
                    if (method or self.program.called(node).rpartition(".")[2]) in _WRITERS:
                        found.add(_OUTPUT)
                    discarded = isinstance(tree.parent(node), ast.Expr) and method != "backward"
                    if method and (discarded or is_in_place(node) or method.startswith("pop")):
                        found.add(self._shared(node, statement))
            found.discard("")
        return self._written[statement]

    def _uses(self, statement: ast.stmt, kept: Sequence[Read] = ()) -> set[str]:
        names = (node for node in self._nodes(statement, kept) if isinstance(node, ast.Name))
        return {self._shared(name, statement) for name in names}

    def _depend(self, moved: ast.stmt, kept: list[Read], later: ast.stmt) -> bool:
        if leaves(later) or self._writes(later) & (self._uses(moved, kept) | self._writes(moved)):
            return True
        return bool(self._writes(moved) & self._uses(later))
