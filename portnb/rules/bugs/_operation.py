"""The operation that failed, with the user's names and the live shapes of what it was given."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from typing import Any

from portnb.live import objects
from portnb.rules import MISSING, Evidence
from portnb.source import tree


@dataclass(frozen=True)
class Operand:
    name: str  # a phrase, such as "`logits`" or "the input"
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.name} has shape {self.shape}"


@dataclass(frozen=True)
class Operation:
    message: str
    code: str  # the user's failing expression, in backticks
    name: str  # of the function or method; "" for an operator
    operands: list[Operand]
    layer: Any = None  # the innermost layer of torch.nn that was running
    layer_name: str = ""
    layer_input: tuple[int, ...] | None = None

    @property
    def shapes(self) -> str:
        """A sentence with the operands' shapes, or ""."""
        *others, last = [str(operand) for operand in self.operands[:4]] or [""]
        sentence = f"{', '.join(others)} and {last}" if others else last
        return sentence and f"{sentence[0].upper()}{sentence[1:]}. "


def failed_operation(evidence: Evidence) -> Operation:
    node = evidence.site.node
    called = evidence.program.callee(node)
    operands = [operand for part in _parts(node) for operand in operands_of(evidence, part)]
    facts = evidence.message, f"`{tree.brief(node)}`", called, operands
    for name, variables in reversed(evidence.library_calls()):
        if name.startswith("torch.nn.modules.") and name.endswith(".forward"):
            layer, given = variables.get("self"), variables.get("input")
            shape = tuple(given.shape) if objects.is_tensor(given) else None
            return Operation(*facts, layer, _name_of(evidence, layer), shape)
    return Operation(*facts)


def _parts(node: ast.AST) -> list[ast.expr]:
    is_operation = isinstance(node, (ast.BinOp, ast.AugAssign, ast.Compare, ast.Subscript, ast.Call))
    return tree.operands(node) if is_operation else []


def operands_of(evidence: Evidence, node: ast.expr) -> list[Operand]:
    if isinstance(node, (ast.List, ast.Tuple)):
        return [operand for part in node.elts for operand in operands_of(evidence, part)]
    value, text = evidence.value(node), tree.brief(node, 40)
    if value is MISSING and isinstance(node, ast.Attribute) and node.attr in ("T", "mT", "data"):
        value = (
            getattr(owner, node.attr) if objects.is_tensor(owner := evidence.value(node.value)) else MISSING
        )
    if objects.is_tensor(value):
        return [Operand(f"`{text}`", tuple(value.shape))]
    items = enumerate(value) if isinstance(value, (list, tuple)) else ()
    first_of_each = {
        tuple(item.shape): index for index, item in reversed(list(items)) if objects.is_tensor(item)
    }
    return [
        Operand(f"`{text}[{index}]`", shape)
        for shape, index in sorted(first_of_each.items(), key=lambda p: p[1])
    ]


def _name_of(evidence: Evidence, layer: Any) -> str:
    """`net[3]` or `model.head`, with the layer's class."""
    kind = type(layer).__name__
    for variables in (evidence.namespace or {}, evidence.variables):
        for path, module in objects.modules(variables).items():
            for inner, part in module.named_modules():
                if part is layer:
                    steps = (
                        f"[{step}]" if step.isdigit() else f".{step}" for step in inner.split(".") if step
                    )
                    return f"The {kind} layer `{path}{''.join(steps)}`"
    return f"A {kind} layer"
