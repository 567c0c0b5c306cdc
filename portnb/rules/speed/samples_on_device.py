"""A DataLoader takes its samples one by one from tensors on the device, so each batch compiles.

Each sample's offset becomes part of the graph. A loader asks for a whole batch if the data set has `__getitems__`, and
the pasted one picks the rows by a tensor of indices.

    +TensorDataset.__getitems__ = rows_at_once
     for x, y in DataLoader(TensorDataset(inputs.to(device), labels.to(device)), 64, shuffle=True):

The fix is safe: the batches are the same, in the same order. It is for `TensorDataset`, and for a class of yours whose
`__getitem__` only returns rows of its tensors. Subclasses, data on the CPU and loaders with a `collate_fn` of their
own are read as before. Any other data set is best kept on the CPU, with each batch moved.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import partial
from typing import Any

from portnb.facts import placement
from portnb.fixes.reclassing import recipe_object
from portnb.live import objects
from portnb.model import Undo
from portnb.rules import Editor, Evidence, Findings, on_reach
from portnb.source import pasting, tree
from portnb.source.program import Program

SOURCES = ("https://docs.pytorch.org/docs/stable/data.html#torch.utils.data.Dataset",)
_RECIPE, _DATA = "shapes.rows_at_once", "torch.utils.data."
_CASTS = ("float", "long", "clone", "detach", "to")


def _iterables(program: Program) -> list[ast.expr]:
    if not program.mentions("Loader"):
        return []
    loops: list[Any] = [*program.nodes(ast.For), *program.nodes(ast.comprehension)]
    return [*(loop.iter for loop in loops), *program.calls("iter")]


@on_reach(_iterables)
def about_to_load(evidence: Evidence, iterable: ast.expr) -> Findings:
    top = tree.top_statement(evidence.stack[0].statement)
    for kind in dict.fromkeys(_kinds(evidence, iterable)):
        is_torchs = kind is objects.lookup(_DATA + "TensorDataset")
        is_named = is_torchs or (evidence.namespace or {}).get(kind.__name__) is kind
        edit, given = Editor(evidence), getattr(kind, "__getitems__", None)
        name = edit.name(_DATA + "TensorDataset", top) if is_torchs else kind.__name__
        # An earlier cell's line does not count: that text may not be in the notebook any more.
        is_written = f"{name}.__getitems__ = " in evidence.program.cell.text
        if is_written or not is_named or (given and not pasting.is_pasted_function(given)):
            continue
        edit.before(top, f"{name}.__getitems__ = {edit.recipe(_RECIPE, top)}")
        fix = edit.fix(
            "Pick each batch by one tensor of indices.", live=partial(_give, kind, evidence.namespace)
        )
        cause = (
            f"`{tree.brief(iterable, 40)}` takes samples one by one from a `{kind.__name__}` on the device. Their "
            "offsets become part of the graph, so each batch compiles."
        )
        yield evidence.finding(iterable, "Samples on the device compile for every batch", cause, fix)


def _give(kind: Any, namespace: dict[str, Any] | None) -> Undo | None:
    if "__getitems__" in vars(kind):
        return None
    kind.__getitems__ = recipe_object(_RECIPE, namespace)
    return partial(delattr, kind, "__getitems__")


def _kinds(evidence: Evidence, iterable: ast.expr) -> Iterator[type]:
    """The classes of the data sets in an expression that give rows of tensors on the device."""
    for node in tree.walk(iterable):
        called = evidence.program.called(node)
        if called == _DATA + "DataLoader" and tree.argument(node, 6, "collate_fn"):  # type: ignore[arg-type]
            return
        if called == _DATA + "TensorDataset" and isinstance(node, ast.Call):
            on_device = any(placement.on_device(evidence, part).is_yes for part in node.args)
            yield from [objects.lookup(called)] * on_device
        data = evidence.value(node)
        data = data.iterable if objects.is_instance(data, "tqdm.tqdm") else data
        is_loaded = objects.is_instance(data, _DATA + "DataLoader")
        if is_loaded and data.collate_fn is not objects.lookup(_DATA + "default_collate"):
            continue
        if is_loaded or evidence.program.called(tree.parent(node)) == _DATA + "DataLoader":
            while objects.is_instance(data, _DATA + "DataLoader", _DATA + "Subset"):
                data = data.dataset
            sources = list(_sources(evidence, data))
            if all(map(objects.is_tensor, sources)) and any(tensor.is_xla for tensor in sources):
                yield type(data)


def _sources(evidence: Evidence, data: Any) -> Iterator[Any]:
    """What each part of a sample is a row of. None for a part that is anything else."""
    if type(data) is objects.lookup(_DATA + "TensorDataset"):
        yield from data.tensors
        return
    method = evidence.definition(vars(type(data)).get("__getitem__"))
    if not isinstance(method, ast.FunctionDef) or len(method.args.args) != 2 or method.decorator_list:
        return
    *steps, last = method.body[ast.get_docstring(method) is not None :] or method.body
    if not isinstance(last, ast.Return) or not all(isinstance(step, ast.Assign) for step in steps):
        return
    (owner, index), rows = (parameter.arg for parameter in method.args.args), set[str]()
    for statement in (*steps, last):
        value = getattr(statement, "value", None)
        is_record = isinstance(value, ast.Dict) and all(isinstance(key, ast.Constant) for key in value.keys)
        parts: Any = getattr(value, "values" if is_record else "elts", [value])
        for part in parts:
            part = _operand(part, index)
            if not (isinstance(part, ast.Name) and part.id in rows):
                yield _row_of(part, owner, index, data)
        targets = [
            t for target in getattr(statement, "targets", ()) for t in getattr(target, "elts", [target])
        ]
        if not all(isinstance(target, ast.Name) and target.id not in (owner, index) for target in targets):
            yield None
        rows |= tree.names_written(statement)


def _operand(node: Any, index: str) -> Any:
    """`x` of `x.float() / 255`, which treats each element alike."""
    if isinstance(node, ast.BinOp) and isinstance(node.right, ast.Constant):
        return _operand(node.left, index)
    is_cast = tree.method_name(node) in _CASTS and not any(
        index in tree.names_read(a) for a in tree.arguments(node)
    )
    return _operand(tree.receiver(node), index) if is_cast else node


def _row_of(node: ast.AST | None, owner: str, index: str, data: Any) -> Any:
    """The live `self.x` of `self.x[i]`, or of `self.x[i, :]`."""
    if not (isinstance(node, ast.Subscript) and isinstance(node.value, ast.Attribute)):
        return None
    first, *rest = map(tree.text, getattr(node.slice, "elts", None) or [node.slice])
    is_row = tree.text(node.value.value) == owner and first == index and set(rest) <= {":", "..."}
    return getattr(data, "__dict__", {}).get(node.value.attr) if is_row else None
