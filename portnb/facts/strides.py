"""Would a `reshape` copy its input on the CPU? That depends on strides, which XLA's tensors do not have."""

from __future__ import annotations

import ast
import contextlib
from typing import Any

from portnb.facts.evidence import MISSING, Evidence
from portnb.live import objects
from portnb.source import flow, tree

_VIEWS = (
    "t",
    "T",
    "mT",
    "transpose",
    "permute",
    "movedim",
    "reshape",
    "flatten",
    "view",
    "unsqueeze",
    "squeeze",
)
_UNKNOWN = (LookupError, TypeError, RuntimeError)


def copies_on_cpu(evidence: Evidence, call: ast.Call) -> bool:
    """The views that lead to it are taken again of a tensor with no data. False where they are not known."""
    with contextlib.suppress(*_UNKNOWN):
        given = _replayed(evidence, _parts(evidence, call)[0])
        result = _applied(evidence, given, call)
        return result.untyped_storage() is not given.untyped_storage()
    return False


def _replayed(evidence: Evidence, node: ast.expr) -> Any:
    if isinstance(node, ast.Subscript) and not objects.is_tensor(evidence.value(node)):
        return _replayed(evidence, node.value)[_known(evidence, node.slice)]
    if isinstance(node, ast.Attribute) and node.attr in _VIEWS:
        return getattr(_replayed(evidence, node.value), node.attr)
    if isinstance(node, ast.Call) and evidence.program.callee(node) in _VIEWS:
        return _applied(evidence, _replayed(evidence, _parts(evidence, node)[0]), node)
    if not objects.is_tensor(value := evidence.value(node)):
        raise LookupError
    origins = flow.origins(evidence.program, node)
    if len(origins) == 1 and evidence.program.order(origins[0]) < evidence.program.order(node):
        with contextlib.suppress(*_UNKNOWN):
            if (view := _replayed(evidence, origins[0])).shape == value.shape:
                return view
    return objects.lookup("torch.empty")(value.shape, device="meta")


def _applied(evidence: Evidence, tensor: Any, call: ast.Call) -> Any:
    keywords = {str(word.arg): _known(evidence, word.value) for word in call.keywords}
    arguments = (_known(evidence, part) for part in _parts(evidence, call)[1:])
    return getattr(tensor, evidence.program.callee(call))(*arguments, **keywords)


def _parts(evidence: Evidence, call: ast.Call) -> list[ast.expr]:
    """The input and then the other arguments, of a method or of torch's function."""
    is_method = tree.method_name(call) and not evidence.program.called(call)
    return [tree.receiver(call), *call.args] if is_method else call.args


def _known(evidence: Evidence, node: ast.expr | None) -> Any:
    if isinstance(node, ast.Slice):
        return slice(*(_known(evidence, part) for part in (node.lower, node.upper, node.step)))
    if isinstance(node, ast.Tuple):
        return tuple(_known(evidence, part) for part in node.elts)
    value = node and evidence.value(node)
    if value is MISSING or objects.is_tensor(value):
        raise LookupError
    return value
