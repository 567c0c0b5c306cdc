"""A class label, an embedding id or an index is out of range, and XLA returns a plausible number.

The CPU raises an IndexError here. XLA does not check, so the model trains on nonsense without a word.

portnb checks the first batches at each loss, embedding, `gather`, `index_select` and tensor index, and after
that a sample. It reads only values that are already computed, so it adds no compile and never waits for a step.
The report says how many batches were checked.

There is no fix: the data or the layer's size is wrong, and only the user knows which.
"""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass, field
from typing import Any

from portnb.live import objects
from portnb.model import Check
from portnb.rules import MISSING, Evidence, Findings, on_end, on_leave
from portnb.source import flow, tree
from portnb.source.program import Program
from portnb.targets import xla

FIRST_BATCHES = 12
_F = "torch.nn.functional"
_LOSSES = (f"{_F}.cross_entropy", f"{_F}.nll_loss")
_LAYERS = re.compile(r"torch\.nn\.(CrossEntropyLoss|NLLLoss|Embedding|EmbeddingBag)\b|transformers\.")
_LAYER_NAMES = re.compile(r"crit|loss|emb|cost", re.IGNORECASE)
_SAME_VALUES = ("to", "view", "reshape", "flatten", "long", "int", "squeeze", "unsqueeze", "contiguous")


@dataclass
class _Tally:
    checked: int = 0
    unread: int = 0
    faulty: set[ast.AST] = field(default_factory=set)


@dataclass(frozen=True)
class _Use:
    node: ast.expr  # the indices
    size: int
    noun: str
    what: str  # what has `size` entries
    lowest: int = 0
    ignored: int | None = None


def _candidates(program: Program) -> list[ast.expr]:
    found: list[ast.expr] = [
        *program.calls(*_LOSSES, f"{_F}.embedding", f"{_F}.one_hot", "torch.gather", "torch.index_select")
    ]
    found += [call for call in program.methods("gather", "index_select") if not program.called(call)]
    for call in program.nodes(ast.Call):
        if (
            call.args + call.keywords
            and not program.called(call)
            and isinstance(call.func, (ast.Name, ast.Attribute))
        ):
            made = [node for origin in flow.origins(program, call.func) for node in ast.walk(origin)]
            if _LAYER_NAMES.search(tree.text(call.func)) or any(
                _LAYERS.match(program.called(node)) for node in made
            ):
                found.append(call)
    for node in program.nodes(ast.Subscript):
        if isinstance(node.ctx, ast.Load) and any(
            _may_be_tensor(program, part) for part in _index_parts(node)
        ):
            found.append(node)
    return found


def _index_parts(node: ast.Subscript) -> list[ast.expr]:
    return list(node.slice.elts) if isinstance(node.slice, ast.Tuple) else [node.slice]


def _may_be_tensor(program: Program, index: ast.expr) -> bool:
    if not isinstance(index, (ast.Name, ast.Call, ast.Attribute)):
        return False
    made = (node for origin in flow.origins(program, index) for node in ast.walk(origin))
    return any(program.called(node).startswith("torch.") or tree.method_name(node) == "to" for node in made)


@on_leave(_candidates, times=FIRST_BATCHES, sampled=True)
def bounds(evidence: Evidence, node: Any) -> Findings:
    if not xla.started() or not (use := _use(evidence, node)):
        return
    indices = evidence.value(use.node)
    if not objects.is_tensor(indices) or indices.is_floating_point() or "int" not in str(indices.dtype):
        return
    if "xla" not in objects.devices_of(evidence.value(node)) or not indices.numel():
        return
    tally = evidence.observations.of(_Tally)
    values = _computed(evidence, use.node)
    if values is not None and use.ignored is not None:
        values = values[values != use.ignored]
    low, high = map(int, values.aminmax()) if values is not None and values.numel() else (0, 0)
    outside = [bound for bound in (low, high) if not use.lowest <= bound < use.size]
    if values is None:
        tally.unread += 1
        return
    tally.checked += 1
    if outside and node not in tally.faulty:
        tally.faulty.add(node)
        cause = (
            f"`{tree.brief(use.node, 40)}` holds {outside[-1]}, which is out of range for {use.what} "
            f"({use.lowest} to {use.size - 1}). The CPU would raise an error; XLA gives a plausible number."
        )
        yield evidence.finding(node, f"{use.noun} is out of range", cause)


def _use(evidence: Evidence, node: ast.Call | ast.Subscript) -> _Use | None:
    value = evidence.value

    def size(tensor: ast.expr | None, dimension: Any) -> int:
        known = (
            objects.is_tensor(found := value(tensor))
            and type(dimension) is int
            and found.dim() > max(dimension, -1 - dimension)
        )
        return found.shape[dimension] if known else 0

    if isinstance(node, ast.Subscript):
        parts = _index_parts(node)
        plain = not any(tree.constant(part, 0) in (None, ...) for part in parts)
        axes = [axis for axis, part in enumerate(parts) if objects.is_tensor(value(part))]
        count = size(node.value, axes[-1]) if axes and plain else 0
        return (
            _Use(parts[axes[-1]], count, "An index", f"`{tree.brief(node.value, 30)}`", -count)
            if count
            else None
        )
    name, layer = evidence.program.called(node), value(node.func)
    while objects.is_instance(layer, "torch.nn.Sequential") and len(layer):
        layer = layer[0]
    if (
        objects.is_module(layer)
        and hasattr(layer, "get_input_embeddings")
        and not objects.is_users(type(layer))
    ):
        layer = next((m for m in layer.modules() if objects.is_instance(m, "torch.nn.Embedding")), None)
    first = tree.argument(node, 0, "input") or tree.argument(node, None, "input_ids")
    if name in _LOSSES or objects.is_instance(layer, "torch.nn.CrossEntropyLoss", "torch.nn.NLLLoss"):
        given, labels = tree.argument(node, None, "ignore_index"), tree.argument(node, 1, "target")
        ignored = value(given) if given else getattr(layer, "ignore_index", -100)
        count = size(first, 1) or size(first, 0)
        return (
            _Use(labels, count, "A class label", f"{count} classes", 0, ignored)
            if labels and count and type(ignored) is int
            else None
        )
    if objects.is_instance(layer, "torch.nn.Embedding", "torch.nn.EmbeddingBag") or name == f"{_F}.embedding":
        count = size(tree.argument(node, 1, "weight"), 0) if name else layer.num_embeddings
        return _Use(first, count, "An embedding id", f"a table of {count} rows") if first and count else None
    if name == f"{_F}.one_hot":
        count = value(tree.argument(node, 1, "num_classes"))
        return (
            _Use(first, count, "A class label", f"{count} classes")
            if first and type(count) is int and count > 0
            else None
        )
    if (name.rpartition(".")[2] or tree.method_name(node)) in ("gather", "index_select"):
        source, shift = (first, 1) if name else (tree.receiver(node), 0)
        count, index = (
            size(source, value(tree.argument(node, shift, "dim"))),
            tree.argument(node, shift + 1, "index"),
        )
        return (
            _Use(index, count, "An index", f"`{tree.brief(source, 30)}`")
            if source and index and count
            else None
        )
    return None


def _computed(evidence: Evidence, node: ast.expr, depth: int = 6) -> Any:
    """The indices on the CPU, worked out there from the nearest form of them that is computed. Else None."""
    value = evidence.value(node)
    if not depth or (value is not MISSING and not objects.is_tensor(value)):
        return None
    if value is not MISSING and value.device.type == "cpu":
        return value
    found = None
    if tree.method_name(node) in _SAME_VALUES:
        found = _computed(evidence, tree.receiver(node), depth - 1)
    if found is None and value is not MISSING and not xla.is_pending(value):
        return objects.copy_to(value)
    if isinstance(node, ast.Subscript) and objects.is_tensor(whole := evidence.value(node.value)):
        index = [_plain_index(evidence, part) for part in _index_parts(node)]
        base = None if MISSING in index else _computed(evidence, node.value, depth - 1)
        found = None if base is None or base.numel() != whole.numel() else _sliced(base, whole.shape, index)
    elif isinstance(node, ast.Name) and (source := evidence.program.value(node)) is not node:
        found = None if node.id in tree.names_read(source) else _computed(evidence, source, depth - 1)
    return found


def _plain_index(evidence: Evidence, node: ast.expr) -> Any:
    if not isinstance(node, ast.Slice):
        value = evidence.value(node)
        return value if value is None or value is ... or type(value) is int else MISSING
    bounds = [part and _plain_index(evidence, part) for part in (node.lower, node.upper, node.step)]
    return MISSING if MISSING in bounds else slice(*bounds)


def _sliced(values: Any, shape: Any, index: list[Any]) -> Any:
    return values.reshape(shape)[tuple(index)]


@on_end()
def coverage(evidence: Evidence) -> Findings:
    if (tally := evidence.observations.of(_Tally)) != _Tally():
        detail = f"{tally.checked} batches of labels, ids or indices were read: "
        detail += f"the first {FIRST_BATCHES} at each place, then a sample."
        detail += (
            f" {tally.unread} were computed on the device, and reading them would have split the step."
            * bool(tally.unread)
        )
        outcome = "differed" if tally.faulty else "matched" if tally.checked else "not checked"
        evidence.observations.checks.append(Check("indices in range", outcome, detail))  # type: ignore[arg-type]
    yield from ()
