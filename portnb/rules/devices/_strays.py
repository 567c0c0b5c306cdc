"""Finds, from the live values at a failure, the operands that are on the wrong device."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from portnb.live import objects
from portnb.rules import MISSING, Evidence
from portnb.source import tree

_TO_HOST = ("cpu", "item", "numpy", "tolist", "size")


@dataclass(frozen=True)
class Operand:
    node: ast.expr
    value: Any
    devices: frozenset[str]


def operands(evidence: Evidence, node: ast.AST) -> list[Operand]:
    """The parts of a failed operation that hold tensors, and those whose value is not known."""
    found = []
    for part in _parts(evidence, node):
        inherited = evidence.program.called(part) == "super"  # as in `super().forward(x)`
        value = evidence.site.variables.get(tree.self_name(part)) if inherited else evidence.value(part)
        devices = frozenset(objects.devices_of(value))
        if value is MISSING and not isinstance(part, ast.Name):  # in a comprehension: judge by what it reads
            inside = [evidence.value(node) for node in ast.walk(part)]
            to_host = any(tree.method_name(node) in _TO_HOST for node in ast.walk(part))
            devices = frozenset() if to_host else frozenset(objects.devices_of(inside) & {"xla"})
        unknown = value is MISSING and isinstance(part, (ast.Name, ast.Call, ast.Subscript, ast.Attribute))
        if (devices and not objects.is_optimizer(value)) or unknown:
            found.append(Operand(part, value, devices))
    return found


def _parts(evidence: Evidence, node: ast.AST) -> Iterator[ast.expr]:
    parts: list[ast.expr] = []
    if isinstance(node, ast.Call):
        if objects.is_module(evidence.value(node.func)):
            parts.append(node.func)
        elif tree.method_name(node) and not evidence.program.called(node):
            parts.append(tree.receiver(node))
        parts += [*node.args, *(word.value for word in node.keywords)]
    elif isinstance(node, ast.BinOp):
        parts = [node.left, node.right]
    elif isinstance(node, ast.Compare):
        parts = [node.left, *node.comparators]
    elif isinstance(node, ast.AugAssign):
        parts = [node.target, node.value]
    elif isinstance(node, ast.Subscript):
        stored = getattr(tree.statement_of(node), "value", None) if isinstance(node.ctx, ast.Store) else None
        parts = [node.value, node.slice, *filter(None, [stored])]
    for part in parts:
        yield from unpacked(part)


def unpacked(node: ast.expr) -> Iterator[ast.expr]:
    if isinstance(node, (ast.List, ast.Tuple, ast.Dict)):
        for item in node.values if isinstance(node, ast.Dict) else node.elts:
            yield from unpacked(item)
    else:
        yield node.value if isinstance(node, ast.Starred) else node


def given_to_library(evidence: Evidence, device: str) -> bool:
    """Whether the library call under the user's line was handed a tensor on this device."""
    for _, variables in evidence.library_calls()[:1]:
        given = [value for name, value in variables.items() if name != "self"]
        return device in objects.devices_of(given)
    return False


def on_cpu(evidence: Evidence, found: list[Operand]) -> list[Operand]:
    """The operands that are on the CPU while another is on XLA. A 0-d tensor is let be, if that is enough."""
    if not any("xla" in operand.devices for operand in found):
        return []
    strays = [operand for operand in found if "cpu" in operand.devices]
    if sized := [s for s in strays if any(t.is_cpu and t.dim() for t in objects.tensors_in(s.value))]:
        return sized
    unknown = [operand for operand in found if not operand.devices]
    direct = not evidence.error or not evidence.library_calls()
    return strays or (unknown if len(unknown) == 1 and (direct or given_to_library(evidence, "cpu")) else [])
