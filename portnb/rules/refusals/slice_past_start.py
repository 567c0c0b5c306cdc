"""A slice reaches back past the start of a tensor, which the CPU forgives and XLA does not.

`tokens[:, -window:]` means "at most the last `window`" on the CPU. On XLA it raises "Value out of range"
while the tensor is shorter than that, as a prompt is at the start of text generation.

    -context = tokens[:, -window:]
    +context = tokens[:, -min(window, tokens.shape[1]):]

Where a library takes the slice, a pasted kernel does the same for every slice.

The fix is safe: it is what the CPU does.
"""

from __future__ import annotations

import ast
import linecache
import re

from portnb.facts import effects
from portnb.fixes import kernels
from portnb.live import objects
from portnb.rules import MISSING, Editor, Evidence, Findings, on_error
from portnb.source import tree

SIGN = "The failing line has a slice with a negative bound."
SOURCES = ("https://docs.python.org/3/library/stdtypes.html#common-sequence-operations",)


_REFUSED = r"Value out of range \(expected to be in range of \[-\d+, -?\d+\], but got -\d+\)"
_TITLE, _KERNEL = "A slice reaches past the start", "correct_slices"


@on_error(_REFUSED)
def in_a_library(evidence: Evidence) -> Findings:
    if not evidence.library_calls() or kernels.is_written(evidence.program, _KERNEL):
        return
    frame, node = evidence.raised_through[-1], evidence.site.node
    if re.search(r"\[[^\]]*:", linecache.getline(frame.f_code.co_filename, frame.f_lineno)):
        cause = (
            f"Inside `{tree.brief(node)}`, a slice in `{frame.f_code.co_name}` counts back past the start."
        )
        yield evidence.finding(
            node, _TITLE, cause, kernels.register(evidence, [_KERNEL], evidence.stack[0].node)
        )


@on_error(_REFUSED)
def negative_bound(evidence: Evidence) -> Findings:
    node = evidence.site.node
    node = node.target if isinstance(node, ast.AugAssign) else node
    if not isinstance(node, ast.Subscript):
        return
    bounds = [
        (bound, axis) for part, axis in _slices(evidence, node) for bound in (part.lower, part.upper) if bound
    ]
    bounds = [(bound, axis) for bound, axis in bounds if _may_be_negative(evidence, bound)]
    if not bounds:
        return
    edit, tensor = Editor(evidence), tree.operand(node.value)
    is_computed = any(isinstance(part, (ast.Call, ast.BinOp)) for part in ast.walk(node.value))
    if is_computed or not effects.of(evidence, node.value).only().is_yes:
        tensor = edit.fresh("whole", node)  # so that it is computed once
        edit.wrap(node.value, f"({tensor} := ", ")")
    for bound, axis in bounds:
        size = f"{tensor}.shape[{axis}]" if axis else f"len({tensor})"  # another caller may pass a list
        if isinstance(bound, ast.UnaryOp) and isinstance(bound.op, ast.USub):
            edit.wrap(bound.operand, "min(", f", {size})")
        else:
            edit.wrap(bound, "max(", f", -{size})")
    value = evidence.value(node.value)
    shape = f", whose shape is {tuple(value.shape)}" if objects.is_tensor(value) else ""
    cause = (
        f"`{tree.brief(node)}` counts back past the start of `{tree.brief(node.value)}`{shape}. The CPU "
        "stops at the start, and XLA raises."
    )
    fix = edit.fix("Limit the bound to the tensor's size.")
    yield evidence.finding(node, _TITLE, cause, fix)


def _slices(evidence: Evidence, node: ast.Subscript) -> list[tuple[ast.Slice, int]]:
    """Each slice with the axis that it cuts. Those after a `...` count from the end."""
    parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    values = [evidence.value(part) for part in parts]
    widths = [_axes_taken(value) for value in values]
    found = []
    for index, part in enumerate(parts):
        if isinstance(part, ast.Slice):
            from_end = any(value is ... for value in values[:index])
            found.append((part, -sum(widths[index:]) if from_end else sum(widths[:index])))
    return found


def _axes_taken(index: object) -> int:
    if objects.is_tensor(index) and str(index.dtype) == "torch.bool":  # type: ignore[attr-defined]
        return index.ndim  # type: ignore[attr-defined]
    return 0 if index is None or index is ... else 1


def _may_be_negative(evidence: Evidence, bound: ast.expr) -> bool:
    value = evidence.value(bound)
    if isinstance(bound, ast.UnaryOp):
        return tree.constant(bound) != -1 and not tree.text(bound.operand).startswith("min(")
    return (value is MISSING and not tree.text(bound).startswith("max(")) or (
        isinstance(value, int) and value < -1
    )
