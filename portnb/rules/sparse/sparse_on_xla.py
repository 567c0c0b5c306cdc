"""XLA has no sparse tensors, so one cannot be moved there, made there, or multiplied with a tensor there.

The fix goes by size. A batch, or a tensor of up to 16 MB when dense, becomes dense. A larger matrix goes to
the device as its indices and values, and its products become a gather and a scatter. A data set stays on the
CPU, so that only its batches become dense.

    -rows = rows.to(device)
    +rows = rows.to_dense().to(device)
    -graph = adjacency.to(device)
    +graph = SparseByIndex.of(adjacency).to(device)

The fixes are safe: the products and their gradients are the same. `SparseByIndex` does products, sums,
scaling and linear layers, and says so for any other operation. A sparse `Parameter` is only explained, because a
dense one would also learn its zeros. For that reason a `to_sparse` of what needs a gradient gets an offer.
"""

from __future__ import annotations

import ast
from typing import Any

from portnb.facts import dataflow, effects, makers, optional, placement, sharing
from portnb.facts.answer import no
from portnb.facts.values import memory_of
from portnb.fixes import catch_up, copies
from portnb.fixes.following import FollowingEditor
from portnb.fixes.reclassing import recipe_object
from portnb.live import moves, objects
from portnb.model import Finding, Fix, Undo
from portnb.rules import MISSING, Editor, Evidence, Findings, on_error
from portnb.rules.sparse import _buffers, _tensors
from portnb.source import flow, scopes, tree
from portnb.targets import xla

SIGN = "The failing line moves, builds or multiplies a sparse tensor, and is not a `backward()`."
SOURCES = ("https://github.com/pytorch/xla/issues/6853", "https://github.com/pytorch/xla/issues/1369")
_TITLE = "XLA has no sparse tensors"
_BY_INDEX = "sparse.SparseByIndex"
_DENSE = "Make it dense on its way to the device."
_INDEXED = "Send its indices and values, and multiply by gather and scatter."


@on_error(_tensors.NO_XLA_KERNEL, after="sparse-gradient")
def sparse_on_xla(evidence: Evidence) -> Findings:
    node, program = evidence.site.node, evidence.program
    name = _tensors.callee(program, node)
    given = [(part, _tensors.sparse_value(evidence, part)) for part in tree.operands(node)]
    sparse = [(part, tensor) for part, tensor in given if tensor is not None]
    if any(called.endswith("Module._apply") for called, _ in evidence.library_calls()):
        yield from _buffers.moved_module(evidence, _TITLE)
    elif not isinstance(node, ast.Call):
        yield from (_mixed(evidence, node, part, tensor) for part, tensor in sparse)
    elif name.startswith("to_sparse") and not sparse:
        yield _converted(evidence, node)
    elif name.startswith("sparse_") and name.endswith("_tensor") or _is_legacy(program.called(node)):
        yield _built(evidence, node)
    elif name in ("to", "type_as") and sparse and sparse[0][0] is tree.receiver(node):
        yield _moved(evidence, node, sparse[0][1])
    else:
        yield from (_mixed(evidence, node, part, tensor) for part, tensor in sparse)


def _is_legacy(name: str) -> bool:
    return name.startswith("torch.sparse.") and name.endswith("Tensor")


def _about(node: ast.expr, tensor: Any) -> str:
    size = _tensors.dense_size(tensor)
    return f"`{tree.brief(node)}` is a sparse {tuple(tensor.shape)} tensor ({size} if dense)"


def _wants_entries(evidence: Evidence, node: ast.expr) -> bool:
    """Whether later code needs it to be sparse, also in a function that it is passed to."""
    program = evidence.program
    readers = [tree.receiver(call) for call in program.methods(*_tensors.NEED_ENTRIES)]
    readers += [call.args[0] for call in program.calls(_tensors.SUM) if call.args]
    return any(_tensors.needs_entries(program, use) for use in dataflow.takers(program, node)) or any(
        node in flow.origins(program, reader) for reader in readers
    )


def _convert(edit: Editor, node: ast.expr, dense: bool, then: str = "") -> str:
    """Returns the fix's summary."""
    if dense:
        edit.wrap(node, *copies.each_tensor(edit, node, MISSING, f".to_dense(){then}") or ("", ""))
    else:
        edit.wrap(node, f"{edit.recipe(_BY_INDEX, node)}.of(", f"){then}")
    return _DENSE if dense else _INDEXED


def _moved(evidence: Evidence, call: ast.Call, tensor: Any) -> Finding:
    source, edit = tree.receiver(call), Editor(evidence)
    cause = f"{_about(source, tensor)}, and the device cannot hold one."
    device = placement.device_argument(evidence.program, call)
    if device is not None and _tensors.is_data_set(evidence.program, call):
        edit.replace(device, '"cpu"')
        summary = "Keep the data set on the CPU, so that only its batches become dense."
        return evidence.finding(call, _TITLE, cause, edit.fix(summary))
    dense = _tensors.may_become_dense(evidence, source, tensor)
    if not dense and not _tensors.is_matrix(tensor):
        return evidence.finding(call, _TITLE, f"{cause} Keep it on the CPU, and move one batch at a time.")
    dense = dense and not (_tensors.is_matrix(tensor) and _wants_entries(evidence, call))
    if dense and tensor.is_leaf and tensor.requires_grad:  # its gradient must stay sparse
        dense = not _tensors.is_matrix(tensor)
    return evidence.finding(call, _TITLE, cause, edit.fix(_convert(edit, source, dense)))


def _converted(evidence: Evidence, call: ast.Call) -> Finding:
    source, edit = tree.receiver(call), Editor(evidence)
    cause = f"`{tree.brief(source)}` is on the device, where `{tree.method_name(call)}` has nothing to make."
    if getattr(evidence.value(source), "requires_grad", True):
        edit.require(no("its zeros may then get another gradient"))
    if _wants_entries(evidence, call):
        edit.append(source, ".cpu()")  # `to_sparse` copies in any case
        return evidence.finding(call, _TITLE, cause, edit.fix("Make the sparse tensor on the CPU."))
    edit.replace(call, f"{tree.operand(source)}.clone()")
    edit.discard(*tree.arguments(call))
    return evidence.finding(call, _TITLE, cause, edit.fix("Leave it dense, as it already is."))


def _built(evidence: Evidence, call: ast.Call) -> Finding:
    """A constructor. With its parts on the device it becomes `SparseByIndex`; else it is built on the CPU."""
    program, edit = evidence.program, Editor(evidence)
    cause = f"`{tree.brief(call.func)}` would make a sparse tensor on the device."
    parts = [tree.argument(call, index, name) for index, name in enumerate(("indices", "values", "size"))]
    indices, values = map(evidence.value, parts[:2])
    device = tree.keyword(call, "device")
    coo = _is_legacy(program.called(call)) or "coo" in _tensors.callee(program, call)
    plain = (
        coo and all(parts) and {word.arg for word in call.keywords} <= {"indices", "values", "size", "device"}
    )
    matrix = (
        objects.is_tensor(indices) and len(indices) == 2 and objects.is_tensor(values) and values.dim() == 1
    )
    if plain and matrix and values.device.type == "xla":
        edit.replace(call.func, edit.recipe(_BY_INDEX, call))
        if device:
            edit.drop_arguments(call, device)
        return evidence.finding(call, _TITLE, cause, edit.fix(_INDEXED))
    on_xla = [part for part in tree.operands(call) if "xla" in objects.devices_of(evidence.value(part))]
    for part in on_xla:
        copies.to_host(edit, part)
    if device:
        edit.drop_arguments(call, device)
    if not edit.edits:
        return evidence.finding(call, _TITLE, f"{cause} Build it on the CPU.")
    edit.wrap(call, "", f".to({tree.text(device.value) if device else edit.device(call)})")
    return evidence.finding(call, _TITLE, cause, edit.fix("Build it on the CPU, and then move it."))


def _mixed(evidence: Evidence, operation: ast.AST, node: ast.expr, tensor: Any) -> Finding:
    """A sparse tensor on the CPU meets a tensor or a layer on the device."""
    program, edit = evidence.program, FollowingEditor(evidence)
    cause = f"{_about(node, tensor)} on the CPU, and `{tree.brief(operation)}` runs on the device."
    dense = _tensors.may_become_dense(evidence, node, tensor)
    layer = isinstance(operation, ast.Call) and objects.is_module(evidence.value(operation.func))
    if not dense and not (_tensors.is_matrix(tensor) and (layer or _tensors.is_product(program, operation))):
        return evidence.finding(node, _TITLE, f"{cause} Do this step on the CPU, and move its result.")
    places = [] if tensor.requires_grad else _holders(evidence, node)
    if not places and not tensor.requires_grad and (loop := _constant_in_loop(evidence, node)):
        return evidence.finding(node, _TITLE, cause, _before_loop(evidence, node, loop, tensor, dense))
    where = makers.of(evidence, node)[0] if places else node
    edit.require(sharing.can_copy(edit.evidence, where))
    summary = _convert(edit, where, dense, f".to({edit.device(where)})")
    live = (lambda: _send(places, dense, evidence.namespace or {})) if places else None
    return evidence.finding(node, _TITLE, cause, edit.fix(summary, live=live))


def _constant_in_loop(evidence: Evidence, node: ast.expr) -> ast.stmt | None:
    """The top-level loop around a variable from outside it, if that loop only multiplies with it."""
    program, loop = evidence.program, tree.top_statement(node)
    if not isinstance(node, ast.Name) or not isinstance(loop, tree.LOOPS):
        return None
    if scopes.local_bindings(node.id, node):
        return None
    if not _stays_the_same(evidence, node):
        return None
    mentions = [n for n in flow.runs(program, [loop]) if isinstance(n, ast.Name) and n.id == node.id]
    return loop if all(_tensors.is_product(program, dataflow.taker(n)) for n in mentions) else None


def _stays_the_same(evidence: Evidence, node: ast.expr) -> bool:
    """Whether the running statement leaves a sparse tensor alone, and the values that it was built from."""
    if not _tensors.is_sparse(tensor := evidence.value(node)):
        return False
    parts = [tensor._values(), tensor._indices()] if tensor.is_sparse else [tensor.values()]
    memory = frozenset([id(tensor), *(place for part in parts for place in memory_of(part))])
    return effects.of(evidence, tree.top_statement(evidence.stack[0].node)).changes(memory).is_no


def _before_loop(evidence: Evidence, node: ast.expr, loop: ast.stmt, tensor: Any, dense: bool) -> Fix:
    """The variable itself stays as it is, for the cells that use it on the CPU."""
    edit, namespace, given = Editor(evidence), evidence.namespace, tree.text(node)
    assert namespace is not None
    name = edit.fresh(f"{given}_on_device", loop)
    converted = f"{given}.to_dense()" if dense else f"{edit.recipe(_BY_INDEX, loop)}.of({given})"
    edit.before(loop, f"{name} = {converted}.to({edit.device(loop)})")
    edit.replace(node, name)

    def live() -> Undo:
        namespace[name] = tensor
        _send([moves.Variable.item(namespace, name)], dense, namespace)
        return lambda: namespace.__delitem__(name)

    return edit.fix(f"{(_DENSE if dense else _INDEXED)[:-1]}, once before the loop.", live=live)


def _holders(evidence: Evidence, node: ast.expr) -> list[moves.Variable]:
    """The live places of a matrix that is assigned once and only multiplied with."""
    program = evidence.program
    values = makers.of(evidence, node)
    local = isinstance(node, ast.Name) and scopes.local_bindings(node.id, node)
    if len(values) != 1 or local or (target := moves.target_of(values[0])) is None:
        return []
    if optional.may_be_no_tensor(evidence, values[0]):
        return []
    if program.has_run(values[0]) or not _stays_the_same(evidence, node):  # other cells may use it on the CPU
        return []
    uses = dataflow.takers(program, values[0])
    if not all(_tensors.is_product(program, use) for use in uses):
        return []
    first = min(uses, key=program.order, default=None)
    if first is not dataflow.taker(node):  # an earlier one ran on the CPU
        return []
    places = catch_up.variables(evidence, target) if isinstance(node, ast.Attribute) else []
    if len(places) > 1:  # that line has made the matrix of other instances, which may work on the CPU
        kind = tree.enclosing(target, ast.ClassDef)
        instances = evidence.instances(kind) if kind else [None]
        return places if all(placement.has_moved(evidence, one) for one in instances) else []
    return list(filter(None, [evidence.variable(node)]))


def _send(places: list[moves.Variable], dense: bool, namespace: dict[str, Any]) -> Undo:
    undos = []
    for place in places:
        if (value := place.read()) is not MISSING and _tensors.is_sparse(value):
            converted = value.to_dense() if dense else recipe_object(_BY_INDEX, namespace).of(value)
            undos.append(place.set(converted.to(xla.device())))
    return moves.together(undos)
