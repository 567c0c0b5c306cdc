"""Finding the uses of `torch.cuda`, and of the accelerators whose API mirrors it."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar

from portnb.source import tree
from portnb.source.program import Program

NO_GPU = ("Torch not compiled with CUDA enabled", "Found no NVIDIA driver", "No CUDA GPUs are available")
_MODULES = ("torch.cuda", "torch.mlu", "torch.npu", "torch_mlu.mlu", "torch_npu.npu")
_MEMBER = re.compile(rf"(?:{'|'.join(map(re.escape, _MODULES))})\.(.+)")
N = TypeVar("N", bound=ast.expr)


def member(program: Program, node: ast.AST | None) -> str:
    """`amp.autocast` for `torch.cuda.amp.autocast` or `torch.npu.amp.autocast`, called or not. Else ""."""
    match = _MEMBER.fullmatch(program.called(node) or program.qualified(node))
    return match[1] if match else ""


def dotted(*members: str) -> list[str]:
    return [f"{module}.{name}" for module in _MODULES for name in members]


def calls(program: Program, *members: str) -> list[ast.Call]:
    return program.calls(*dotted(*members))


def by_line(nodes: Iterable[N]) -> list[list[N]]:
    """Nodes grouped so that each line gets one finding."""
    lines: dict[tuple[int, int], list[N]] = defaultdict(list)
    for node in nodes:
        lines[tree.cell_of(node).key, node.lineno].append(node)
    return list(lines.values())


def chained(node: ast.AST) -> list[str]:
    """The methods that are called on a value in turn: `cpu` and `numpy` for the `x` of `x.cpu().numpy()`."""
    names = []
    while isinstance(around := tree.parent(node), ast.Attribute) and tree.method_name(tree.parent(around)):
        call = tree.parent(around)
        if not isinstance(call, ast.Call) or call.func is not around:
            break
        names.append(around.attr)
        node = call
    return names
