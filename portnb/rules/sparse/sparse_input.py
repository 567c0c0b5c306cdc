"""A layer or function that takes only dense tensors is given a sparse one.

Convolutions, normalisation, dropout, recurrent layers and most losses have no sparse kernel. The input
becomes dense where it is used, so the variable that holds it stays sparse.

    -scores = model(rows)
    +scores = model(rows.to_dense())

The fix is safe. It is made for a batch, or a tensor of up to 16 MB when dense. A larger one is only
explained.
"""

from __future__ import annotations

import ast

from portnb.rules import Editor, Evidence, Findings, on_error
from portnb.rules.sparse import _tensors
from portnb.source import tree

MESSAGES = (_tensors.NO_CPU_KERNEL,)
SIGN = "A sparse tensor is an argument of the failing layer or function."
SOURCES = ("https://github.com/pytorch/pytorch/issues/10043",)
_TITLE = "A sparse tensor is given to a dense operation"


@on_error(
    rf"{_tensors.NO_CPU_KERNEL}|unsupported memory format option", needs="torch", after="sparse-indexing"
)
def sparse_input(evidence: Evidence) -> Findings:
    node = evidence.site.node
    name = _tensors.callee(evidence.program, node)
    writes = (
        isinstance(node, ast.stmt) or isinstance(getattr(node, "ctx", None), ast.Store) or name.endswith("_")
    )
    for part in [] if writes else tree.operands(node):
        if (tensor := _tensors.sparse_value(evidence, part)) is None:
            continue
        cause = f"`{tree.brief(part)}` is sparse, and `{tree.brief(node)}` works only on dense tensors."
        if _tensors.may_become_dense(evidence, part, tensor):
            edit = Editor(evidence)
            edit.append(part, ".to_dense()")
            yield evidence.finding(part, _TITLE, cause, edit.fix("Make it dense where it is used."))
        else:
            advice = (
                f"It would take {_tensors.dense_size(tensor)} if dense, so pass one batch of rows at a time."
            )
            yield evidence.finding(part, _TITLE, f"{cause} {advice}")
