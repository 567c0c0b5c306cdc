"""An op gives another value, gradient or dtype on XLA than on the CPU, and nothing raises.

    -positions = mask.cumsum(1)
    +positions = widened(mask).cumsum(1)

| op | on XLA | the fix |
| --- | --- | --- |
| `cumsum` of booleans or small integers | keeps their dtype | widen them first |
| `batch_norm` | tracks a smaller variance | as in `layer-differs` |
| `binary_cross_entropy` | ignores a `weight` that is on the CPU | move the weight |
| `clamp` between two tensors | ignores the one that is on the CPU | move it |
| `triplet_margin_loss` with `swap` | gives 0 for a sample on the CPU | move it |
| `>>` | rounds a negative number up | a pasted kernel |
| `count_nonzero` | counts in the input's dtype | a sum |
| `contiguous` of a transposed or sliced tensor | gives a view, so a change in place reaches both | `clone` |
| `diagonal` of three or more axes | other elements | move the axes last |
| `amax`, `amin` with no `dim` | reduces nothing | name every axis |
| `avg_pool` with `divisor_override` | other values at a padded edge | call it on the CPU |
| `interpolate` by a factor that gives no whole size | other pixels | the same |
| the rest of [the survey](checks.md#ops-that-differ) | other values | the same |

The fixes are safe: each gives the CPU's values. Where torch leaves the result open, as for the order of ties in
`topk` and the signs of `svd`'s vectors, there is only a finding.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from portnb.facts import dataflow, effects, placement, sharing
from portnb.fixes import host_call, kernels
from portnb.fixes.editor import Live
from portnb.live import objects
from portnb.rules import MISSING, Editor, Evidence, Findings, on_reach, on_source
from portnb.source import flow, pasting, tree
from portnb.source.program import Program

_TITLE, _ONE_DEVICE = "An op gives another result on XLA", "cpu_values.on_one_device"
_SHIFT = "correct_right_shift"
_FLOAT_RESULTS = ("float", "double", "half", "softmax", "sigmoid", "exp", "log", "rand", "randn", "linspace")
_KEEP_DTYPE = (
    "to",
    "view",
    "reshape",
    "flatten",
    "squeeze",
    "unsqueeze",
    "flip",
    "clone",
    "detach",
    "contiguous",
)


@dataclass(frozen=True)
class _Call:
    """A call of an op as a function or as a method. Positions count the input as 0."""

    evidence: Evidence
    node: ast.Call

    @property
    def is_method(self) -> bool:
        return not self.evidence.program.called(self.node)

    def argument(self, index: int, name: str) -> ast.expr | None:
        if self.is_method and not index:
            return tree.receiver(self.node)
        return tree.argument(self.node, index - self.is_method, name)

    def value(self, index: int, name: str, default: Any = None) -> Any:
        given = self.argument(index, name)
        return default if given is None else self.evidence.known_value(given)

    @property
    def tensor(self) -> Any:
        """The input, if it is known and no other caller may pass another kind. Else None."""
        given, program = self.argument(0, "input"), self.evidence.program
        function = tree.function_of(self.node)
        if given is None or not objects.is_tensor(value := self.evidence.value(given)):
            return None
        is_shared = function and len(flow.callers(program, function)) > 1
        return None if is_shared and dataflow.depends_on_caller(program, given) else value


def _dtype(evidence: Evidence, node: ast.expr | None) -> str:
    """`float`, `int64`, `narrow` for booleans and small integers, or "" if it is not known."""
    if node is None:
        return ""
    if objects.is_tensor(value := evidence.value(node)):
        is_float = value.is_floating_point() or value.is_complex()
        return "float" if is_float else "int64" if value.element_size() == 8 else "narrow"
    if isinstance(node, ast.Call) and objects.is_instance(evidence.value(node.func), "torch.nn.Module"):
        return "float" * any(p.is_floating_point() for p in evidence.value(node.func).parameters())
    name = evidence.program.callee(node)
    if isinstance(node, ast.Compare) or name in ("bool", "int", "byte", "eq", "ne"):
        return "narrow"
    if name in _FLOAT_RESULTS or name in ("long", "arange"):
        return "float" if name in _FLOAT_RESULTS else "int64"
    if isinstance(node, ast.BinOp):
        sides = {_dtype(evidence, side) for side in (node.left, node.right)}
        return "float" if "float" in sides or isinstance(node.op, ast.Div) else "int64" * ("int64" in sides)
    if isinstance(node, ast.UnaryOp):
        return _dtype(evidence, node.operand)
    if isinstance(node, ast.Constant):
        return "float" * isinstance(node.value, float)
    if (
        isinstance(node, ast.Call)
        and tree.method_name(node) in _KEEP_DTYPE
        and "torch." not in tree.text(node)
    ):
        return _dtype(evidence, tree.receiver(node))
    return _dtype(evidence, node.value) if isinstance(node, ast.Subscript) else ""


def _may_be_narrow(call: _Call) -> bool:
    given = call.argument(0, "input")
    if given is None or tree.last_name(given) == "widened" or tree.keyword(call.node, "dtype"):
        return False
    is_uncertain = call.tensor is None and objects.is_tensor(call.evidence.value(given))
    return is_uncertain or _dtype(call.evidence, given) in ("narrow", "")


def _is_whole(call: _Call) -> bool:
    return _dtype(call.evidence, call.argument(0, "input")) in ("narrow", "int64")


def _is_bool(call: _Call) -> bool:
    return _dtype(call.evidence, call.argument(0, "input")) == "narrow"


def _is_not_last_two(call: _Call, dim1: int = 0, dim2: int = 1) -> bool:
    axes, rank = (
        (call.value(2, "dim1", dim1), call.value(3, "dim2", dim2)),
        getattr(call.tensor, "ndim", None),
    )
    return axes != (-2, -1) and (rank is None or (rank > 2 and axes != (rank - 2, rank - 1)))


def _gives_no_whole_size(call: _Call) -> bool:
    factor = call.value(2, "scale_factor")
    if (
        factor is None
        or factor is MISSING
        or call.value(5, "recompute_scale_factor") is True
        or call.value(4, "align_corners") is True
    ):
        return False
    factors = list(factor) if isinstance(factor, (list, tuple)) else [factor] * 3
    sizes = (1, 1, 1) if call.tensor is None else call.tensor.shape[2:]
    return any(size * each % 1 for size, each in zip(sizes, factors, strict=False))


def _has_several_factors(call: _Call) -> bool:
    calls = call.evidence.program.calls("torch.nn.functional.pixel_shuffle", "torch.pixel_shuffle")
    return len({tree.constant(tree.argument(other, 1, "upscale_factor")) for other in calls}) > 1


def _shows_as_a_view(call: _Call) -> bool:
    """XLA has no strides, so there every tensor is contiguous already."""
    given, is_cloned = call.argument(0, "input"), getattr(tree.parent(call.node), "attr", "") == "clone"
    if given is None or is_cloned or tree.arguments(call.node):
        return False
    origins = flow.origins(call.evidence.program, given)
    if not (origins and all(map(_skips_memory, origins))):
        return False
    names = tree.names_written(tree.statement_of(call.node)) | tree.names_read(given)
    changed = filter(None, map(_changed_in_place, tree.walk(tree.scope_of(given))))
    is_changed = any(getattr(tree.root_name(target), "id", "") in names for target in changed)
    return is_changed and sharing.can_copy(call.evidence, call.node).is_no


def _skips_memory(node: ast.expr) -> bool:
    """As a transposition does, or some columns of all rows."""
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Tuple) and node.slice.elts:
        rows, *others = map(tree.text, node.slice.elts)
        return rows in (":", "...") and any(index not in (":", "...", "None") for index in others)
    return tree.last_name(node) in ("t", "T", "mT", "transpose", "permute", "movedim")


def _changed_in_place(node: ast.AST) -> ast.expr | None:
    if isinstance(node, ast.AugAssign):
        return node.target
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
        return node.value
    is_in_place = isinstance(node, ast.Call) and tree.method_name(node).endswith("_")
    return tree.receiver(node) if is_in_place else None


def _follows_input(call: _Call, given: ast.expr) -> bool:
    """As `weight.to(x.device)` does. `weight.to(torch.float32)` stays where it is."""
    device = placement.device_argument(call.evidence.program, given) if isinstance(given, ast.Call) else None
    if not isinstance(device, ast.Attribute) or device.attr != "device":
        return False
    others = filter(None, (call.argument(0, "input"), call.argument(1, "target")))
    return any(tree.same(device.value, other) for other in others)


def _may_stay_behind(call: _Call, given: ast.expr | None) -> bool:
    """Whether an argument may be a tensor on the CPU."""
    if given is None or _follows_input(call, given) or placement.on_device(call.evidence, given).is_yes:
        return False
    return any(value.kind != "constant" for value in effects.values_of(call.evidence, given))


def _has_a_bound_behind(call: _Call) -> bool:
    """With a number for either, or with both on the CPU, XLA computes the right value or raises."""
    bounds = [call.argument(1, "min"), call.argument(2, "max")]
    is_there = (bound and placement.on_device(call.evidence, bound).value for bound in bounds)
    return any(is_there) and any(_may_stay_behind(call, bound) for bound in bounds)


def _has_a_sample_behind(call: _Call) -> bool:
    samples = call.argument(1, "positive"), call.argument(2, "negative")
    return call.value(6, "swap", False) is not False and any(_may_stay_behind(call, one) for one in samples)


def _move_weight(edit: Editor, call: _Call) -> None:
    given, weight = call.argument(0, "input"), call.argument(2, "weight")
    is_tensor = weight and {value.kind for value in effects.values_of(call.evidence, weight)} == {"tensor"}
    if weight and is_tensor and isinstance(given, ast.Name):
        edit.append(weight, f".to({given.id}.device)")
    else:
        _move_all(edit, call)


def _move_all(edit: Editor, call: _Call) -> None:
    host_call.through(edit, call.node, _ONE_DEVICE)


def _clone(edit: Editor, call: _Call) -> None:
    edit.append(call.node, ".clone()")


def _widen(edit: Editor, call: _Call) -> None:
    given = call.argument(0, "input")
    assert given is not None
    is_shared = dataflow.depends_on_caller(edit.program, given) and not isinstance(given, ast.Compare)
    if _dtype(call.evidence, given) == "narrow" and not is_shared:
        edit.append(given, ".long()")
    else:
        edit.wrap(given, f"{edit.recipe('cpu_values.widened', call.node)}(", ")")


def _name_axes(edit: Editor, call: _Call) -> None:
    given = call.argument(0, "input")
    assert given is not None
    edit.append(given, ".flatten()")
    edit.add_argument(call.node, "dim=0")


def _formula(name: str) -> Callable[[Editor, _Call], None]:
    return lambda edit, call: edit.replace_callee(call.node, edit.recipe(f"cpu_values.{name}", call.node))


def _replace_kernel(edit: Editor, call: _Call) -> Live | None:
    return kernels.register(edit, call.evidence.stack[0].node, kernels.BATCH_NORM)


def _on_cpu(edit: Editor, call: _Call) -> None:
    host_call.on_cpu(edit, call.node)


@dataclass(frozen=True)
class _Op:
    names: str  # as in torch's operator database
    how: str
    repair: Callable[[Editor, _Call], Live | None] | None
    differs: Callable[[_Call], Any] = lambda call: True
    needs_values: bool = False  # so it is asked as the call is reached, and not before the cell runs


_OTHER = "gives other values"
OPS = (
    _Op("cumsum", "keeps the dtype of booleans and small integers", _widen, _may_be_narrow, True),
    _Op("contiguous", "gives a view where the CPU makes a copy", _clone, _shows_as_a_view),
    _Op(
        "nn.functional.binary_cross_entropy",
        "ignores a weight on the CPU",
        _move_weight,
        lambda call: _may_stay_behind(call, call.argument(2, "weight")),
    ),
    _Op("clamp clip clamp_ clip_", "ignores a bound on the CPU", _move_all, _has_a_bound_behind, True),
    _Op(
        "nn.functional.triplet_margin_loss",
        "ignores a sample on the CPU",
        _move_all,
        _has_a_sample_behind,
        True,
    ),
    _Op("count_nonzero", "counts in the dtype of its input", _formula("count_nonzero_by_sum")),
    _Op("diagonal", "takes other elements", _formula("diagonal_by_move"), _is_not_last_two, True),
    _Op(
        "amax amin",
        "reduces nothing",
        _name_axes,
        lambda call: len(tree.arguments(call.node)) + call.is_method == 1,
    ),
    _Op(
        "nn.functional.avg_pool2d nn.functional.avg_pool3d",
        "divides by another number at the edges",
        _on_cpu,
        lambda call: (
            call.value(6, "divisor_override") and (call.value(3, "padding") or call.value(4, "ceil_mode"))
        ),
    ),
    _Op(
        "nn.functional.interpolate nn.functional.upsample",
        "reads other pixels",
        _on_cpu,
        _gives_no_whole_size,
        True,
    ),
    _Op("nn.functional.upsample_nearest", "reads other pixels", _on_cpu, _gives_no_whole_size, True),
    _Op("nn.functional.pixel_shuffle", "may take one factor for another", _on_cpu, _has_several_factors),
    _Op(
        "nn.functional.pdist",
        _OTHER,
        _on_cpu,
        lambda call: call.argument(1, "p") and call.value(1, "p") not in (1, 2),
    ),
    _Op("norm", _OTHER, _on_cpu, lambda call: call.value(1, "p") == "nuc" and call.argument(2, "dim")),
    _Op("diag_embed linalg.diagonal", _OTHER, _on_cpu, lambda call: _is_not_last_two(call, -2, -1)),
    _Op("asin isneginf", _OTHER, _on_cpu, _is_bool, True),
    _Op("linalg.inv_ex linalg.svdvals diagonal_copy as_strided_scatter _chunk_cat", _OTHER, _on_cpu),
    _Op("masked.argmax masked.argmin masked.logsumexp native_dropout_backward", _OTHER, _on_cpu),
    _Op("linalg.matrix_rank", _OTHER, _on_cpu, lambda call: getattr(call.tensor, "ndim", 3) > 2, True),
    _Op("topk kthvalue cummax", "breaks ties in another way", None, _is_whole, True),
    _Op("svd linalg.svd linalg.eigh", "may give its vectors the other sign", None),
    _Op("__rpow__", "gives 0 for some negative integer powers", None),
    _Op(
        "nn.functional.batch_norm",
        "tracks the variance over n values and not n - 1",
        _replace_kernel,
        lambda call: (
            call.value(5, "training")
            and call.value(2, "running_var") is not None
            and not kernels.is_written(call.evidence.program.cell, kernels.BATCH_NORM)
        ),
        True,
    ),
)
_BY_NAME = {name: op for op in OPS for name in op.names.split()}


def _found(program: Program) -> dict[ast.Call, _Op]:
    if _found not in program.cache:
        found = {call: op for name, op in _BY_NAME.items() for call in program.calls(f"torch.{name}")}
        found |= {
            c: op for name, op in _BY_NAME.items() for c in program.methods(name) if not program.called(c)
        }
        plain = (
            c
            for c in found
            if not (tree.unpacks_arguments(c) or tree.keyword(c, "out") or pasting.is_pasted(c))
        )
        program.cache[_found] = {call: found[call] for call in plain}
    return program.cache[_found]


@on_source()
def in_source(evidence: Evidence) -> Findings:
    for node, op in _found(evidence.program).items():
        is_plain = op.repair is _widen and isinstance(_Call(evidence, node).argument(0, "input"), ast.Compare)
        if (is_plain or not op.needs_values) and not evidence.program.has_run(node):
            yield from _finding(evidence, node, op)


@on_reach(_found, times=3)
def when_reached(evidence: Evidence, node: ast.Call) -> Findings:
    if op := _found(evidence.program).get(node):
        yield from _finding(evidence, node, op)


def _may_weigh(program: Program) -> list[ast.Call]:
    """The calls whose function, or whose weight, only the live values show."""
    calls = program.nodes(ast.Call) if program.mentioning(r"binary_cross_entropy\b") else []
    return [
        call
        for call in calls
        if not pasting.is_pasted(call)
        if tree.unpacks_arguments(call)
        or tree.unpacks_keywords(call)
        or (tree.argument(call, 2, "weight") and call not in _found(program))
    ]


@on_reach(_may_weigh, times=3)
def weighted_out_of_sight(evidence: Evidence, node: ast.Call) -> Findings:
    is_loss = evidence.value(node.func) is objects.lookup("torch.nn.functional.binary_cross_entropy")
    if is_loss and any(placement.on_device(evidence, given).value for given in tree.arguments(node)):
        host_call.through(edit := Editor(evidence), node, _ONE_DEVICE, as_function=True)
        cause = f"On XLA `{tree.brief(node, 50)}` ignores a weight on the CPU."
        yield evidence.finding(node, _TITLE, cause, edit.fix("Compute what the CPU computes."))


def _shifts(program: Program) -> list[ast.AST]:
    shifts = (
        n for n in program.nodes(ast.BinOp, ast.AugAssign) if isinstance(getattr(n, "op", None), ast.RShift)
    )
    return [] if kernels.is_written(program.cell, _SHIFT) else list(shifts)


@on_reach(_shifts, times=3)
def shifted(evidence: Evidence, node: ast.BinOp | ast.AugAssign) -> Findings:
    number = node.left if isinstance(node, ast.BinOp) else node.target
    if _shifts(evidence.program) and placement.on_device(evidence, number).value:
        live = kernels.register(edit := Editor(evidence), evidence.stack[0].node, _SHIFT)
        cause = f"On XLA `{tree.brief(node, 50)}` rounds a negative number up, and not down."
        yield evidence.finding(node, _TITLE, cause, edit.fix("Compute what the CPU computes.", live=live))


def _finding(evidence: Evidence, node: ast.Call, op: _Op) -> Findings:
    call = _Call(evidence, node)
    if (given := call.argument(0, "input")) is None or not placement.uses_xla(evidence):
        return
    on_xla = placement.on_device(evidence, given)
    if on_xla.is_no or (call.is_method and not on_xla.value) or not op.differs(call):
        return
    edit = Editor(evidence)
    fix = edit.fix("Compute what the CPU computes.", live=op.repair(edit, call)) if op.repair else None
    cause = f"On XLA `{tree.brief(node, 50)}` {op.how}."
    yield evidence.finding(node, _TITLE, cause, fix)
