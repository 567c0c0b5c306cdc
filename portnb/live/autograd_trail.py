"""A record of which of the user's statements made which autograd nodes, and what they changed in place.

A failure in `backward()` names no line of the forward pass. The trail does, and it keeps no tensors.
"""

from __future__ import annotations

import ast
from dataclasses import dataclass, field
from typing import Any

from portnb.live import autograd_graph, objects
from portnb.source import tree
from portnb.source.program import Program

_MOST_ITEMS = 64
FUNCTIONAL = tuple(
    f"torch.autograd.functional.{name}" for name in ("hessian", "hvp", "vhp", "jacobian", "vjp", "jvp")
)


@dataclass(frozen=True)
class Seen:
    """What an expression gave: a tensor, a list of tensors, a module, or something else."""

    kind: str
    tracked: bool = False  # it requires a gradient; for a module, a parameter does
    op: str = ""
    number: int = -1
    shape: tuple[int, ...] = ()
    device: str = ""
    dtype: str = ""

    @classmethod
    def of(cls, value: Any) -> Seen:
        if objects.is_tensor(value) and not value.is_nested:
            if objects.is_instance(value, "torch.nn.parameter.UninitializedTensorMixin"):
                return cls("other")
            try:
                node = value.grad_fn
            except RuntimeError:  # a view that was made and changed under `no_grad`
                node = None
            op, number = (autograd_graph.op_name(node), autograd_graph.number(node)) if node else ("", -1)
            return cls(
                "tensor",
                value.requires_grad,
                op,
                number,
                tuple(value.shape),
                str(value.device),
                str(value.dtype),
            )
        if objects.is_module(value):
            if next(value.parameters(), None) is not None:
                return cls("module", any(parameter.requires_grad for parameter in value.parameters()))
        elif isinstance(value, (list, tuple, dict)) and value:
            items = value[:_MOST_ITEMS] if isinstance(value, (list, tuple)) else dict.values(value)
            tensors = [
                item for item, _ in zip(items, range(_MOST_ITEMS), strict=False) if objects.is_tensor(item)
            ]
            tracked = any(tensor.requires_grad for tensor in tensors)
            is_list = not isinstance(value, dict) and len(tensors) == len(items)
            if tracked and is_list and not objects.is_lazy(tensors[0]):
                return cls("list", True, shape=tuple(tensors[0].shape))
            return cls("other", tracked)
        return cls("number" if isinstance(value, (int, float)) else "other")


@dataclass
class Visit:
    """One run of a simple statement. It made the nodes numbered from `start` up to `end`."""

    statement: ast.stmt
    start: int
    grad_enabled: bool
    end: int = -1
    seen: dict[int, Seen] = field(default_factory=dict)  # by position in `expressions(statement)`


@dataclass(frozen=True)
class Change:
    """A tensor that has just been changed in place."""

    visit: Visit
    position: int  # in `expressions`, of the call or the assignment's target
    version: int
    shapes: tuple[tuple[int, ...], ...]  # its own, and that of the tensor that it views
    previous: int | None  # the number of the node that gave its old value
    tracked: bool  # it requires a gradient now
    is_weight: bool
    sharing: str  # how other code sees the change, if any does

    @property
    def node(self) -> ast.expr:
        return expressions(self.visit.statement)[self.position]


@dataclass(frozen=True)
class Pass:
    """A backward pass that has run, with the numbers of the nodes behind it."""

    visit: Visit
    position: int
    numbers: frozenset[int]

    @property
    def call(self) -> Any:
        return expressions(self.visit.statement)[self.position]


@dataclass
class Trail:
    visits: list[Visit] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    passes: list[Pass] = field(default_factory=list)

    def seen(self, node: ast.expr) -> Seen | None:
        """What an expression gave when it last ran with gradients on, if that was recorded."""
        statement = tree.statement_of(node)
        if node not in expressions(statement):
            return None
        position = expressions(statement).index(node)
        visits = (v for v in reversed(self.visits) if v.statement is statement and v.grad_enabled)
        return next((visit.seen[position] for visit in visits if position in visit.seen), None)

    def makers(self, node: Any) -> list[ast.stmt]:
        """The statements that were running when an autograd node was made, outermost first."""
        if autograd_graph.op_name(node) == "NotImplemented":  # it has no number of its own
            made = (v for v in self.visits for at, seen in v.seen.items() if _is_underivable(v, at, seen))
            return [visit.statement for visit in made][:1]
        number = autograd_graph.number(node)
        return [visit.statement for visit in self.visits if visit.start <= number < visit.end]


def _is_underivable(visit: Visit, position: int, seen: Seen) -> bool:
    return seen.op == "NotImplemented" and not isinstance(expressions(visit.statement)[position], ast.Name)


def place(node: ast.AST) -> str:
    """`In [3], line 7`."""
    cell = tree.cell_of(node)
    unit = cell.path or (f"In [{cell.count}]" if cell.count is not None else "")
    return f"{unit}, line {cell.original_line(tree.span(node)[0])}".lstrip(", ")


def expressions(statement: ast.stmt) -> list[ast.expr]:
    if "expressions" not in statement.__dict__:
        statement.__dict__["expressions"] = [n for n in tree.header(statement) if isinstance(n, ast.expr)]
    return statement.__dict__["expressions"]


def differentiated(program: Program, node: ast.AST) -> ast.expr | None:
    """`loss` for `loss.backward()`, `torch.autograd.grad(loss, ...)` and `accelerator.backward(loss)`."""
    if not isinstance(node, ast.Call):
        return None
    if program.called(node) in ("torch.autograd.grad", "torch.autograd.backward"):
        return tree.argument(node, 0, "outputs") or tree.argument(node, None, "tensors")
    if tree.method_name(node) == "backward":
        helper = node.args and "accelerat" in tree.text(tree.receiver(node)).lower()
        return node.args[0] if helper else tree.receiver(node)
    return None


def backward_calls(program: Program) -> list[ast.Call]:
    named = program.calls("torch.autograd.grad", "torch.autograd.backward")
    return list(dict.fromkeys([*program.methods("backward"), *named]))


def changed_by(node: ast.AST) -> ast.expr | None:
    """What an assignment's target or a call changes in place, if it is a tensor."""
    if isinstance(node, ast.Call):
        name = tree.method_name(node)
        if name.endswith("_") and not name.endswith("__") and name not in ("requires_grad_", "detach_"):
            return node.args[0] if node.args and _is_function(node) else tree.receiver(node)
        if (word := tree.keyword(node, "inplace")) and tree.constant(word.value, True):
            return tree.argument(node, 0, "input")
        return tree.argument(node, None, "out")
    if not isinstance(getattr(node, "ctx", None), ast.Store):
        return None
    if isinstance(node, ast.Subscript):
        return node.value
    return node if isinstance(tree.parent(node), ast.AugAssign) else None  # type: ignore[return-value]


def _is_function(call: ast.Call) -> bool:
    """`torch.relu_(x)` and `nn.init.normal_(x)`, as against `x.add_(y)`."""
    return tree.text(tree.receiver(call)).rpartition(".")[2] in ("torch", "F", "functional", "init")
