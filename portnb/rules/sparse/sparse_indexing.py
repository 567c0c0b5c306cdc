"""A sparse tensor cannot be sliced, indexed with a list, or viewed in another shape.

These work by strides, which a sparse tensor does not have. The fix does the same work on its indices, so
nothing becomes dense.

    -batch = frames[first : first + 2].view(-1, 12)
    +batch = sparse_reshape(sparse_getitem(frames, slice(first, first + 2)), -1, 12)

The fix is safe. The result is a COO tensor and a copy. It declines an assignment to a slice, a new axis, and
several lists of indices at once.
"""

from __future__ import annotations

import ast
from typing import Any

from portnb.live import objects
from portnb.rules import Editor, Evidence, Findings, on_error
from portnb.rules.sparse import _tensors
from portnb.source import tree

SIGN = "The failing line slices, indexes or reshapes a sparse tensor."
SOURCES = ("https://github.com/pytorch/pytorch/issues/10043",)
_GETITEM, _RESHAPE = "sparse.sparse_getitem", "sparse.sparse_reshape"


@on_error(_tensors.NO_CPU_KERNEL, needs="torch", after="sparse-batch")
def sparse_indexing(evidence: Evidence) -> Findings:
    node, edit = evidence.site.node, Editor(evidence)
    parts = tree.operands(node)
    if parts and evidence.program.called(node):  # `torch.reshape(x, ...)`
        parts = parts[bool(tree.method_name(node)) :]
    tensor = _tensors.sparse_value(evidence, parts[0]) if parts else None
    if tensor is None:
        return
    if isinstance(node, ast.Subscript):
        _index(evidence, edit, node)
    elif isinstance(node, ast.Call):
        _call(evidence, edit, node, parts, tensor)
    if edit.edits:
        cause = (
            f"`{tree.brief(parts[0])}` is sparse, so it has no strides for `{tree.brief(node)}` to work by."
        )
        fix = edit.fix("Work on its indices instead, so that it stays sparse.")
        yield evidence.finding(node, "A sparse tensor cannot be sliced or viewed", cause, fix)


def _index(evidence: Evidence, edit: Editor, node: ast.Subscript) -> None:
    parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    values = [evidence.value(part) for part in parts]
    ranks = [1 if isinstance(v, list) else v.ndim if _is_array(v) else 0 for v in values]
    adds_axis = any(value is None or isinstance(value, bool) for value in values)
    if isinstance(node.ctx, ast.Load) and not adds_axis and sum(ranks) <= 1:
        index = ", ".join(map(_spelled, parts))
        index = f"({index})" if len(parts) > 1 else index
        edit.replace(node, f"{edit.recipe(_GETITEM, node)}({tree.text(node.value)}, {index})")


def _is_array(value: Any) -> bool:
    return objects.is_instance(value, "torch.Tensor", "numpy.ndarray")


def _spelled(part: ast.expr) -> str:
    if not isinstance(part, ast.Slice):
        return tree.text(part)
    bounds = [part.lower, part.upper, *filter(None, [part.step])] if part.lower or part.step else [part.upper]
    return f"slice({', '.join(tree.text(bound) if bound else 'None' for bound in bounds)})"


def _call(evidence: Evidence, edit: Editor, call: ast.Call, parts: list[ast.expr], tensor: Any) -> None:
    name, source, rest = _tensors.callee(evidence.program, call), parts[0], parts[1:]
    values = [evidence.value(part) for part in rest]
    if name == "narrow" and not call.keywords:
        edit.replace(
            call, f"{tree.operand(source)}.to_sparse_coo().narrow_copy({', '.join(map(tree.text, rest))})"
        )
    elif name == "index_select" and not tensor.is_sparse:
        edit.append(source, ".to_sparse_coo()")
    elif tensor.dense_dim() or any(objects.is_instance(value, "torch.dtype") for value in values):
        return
    elif name in ("view", "reshape") and rest:
        edit.replace(call, f"{edit.recipe(_RESHAPE, call)}({', '.join(map(tree.text, parts))})")
    elif name == "flatten" and not rest:
        edit.replace(call, f"{edit.recipe(_RESHAPE, call)}({tree.text(source)}, -1)")
    elif name == "flatten" and values == [1] and not tree.keyword(call, "end_dim"):
        text = tree.text(source)
        if isinstance(source, (ast.Name, ast.Attribute)):  # it is written twice
            edit.replace(call, f"{edit.recipe(_RESHAPE, call)}({text}, {text}.shape[0], -1)")
