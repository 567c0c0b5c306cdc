"""An op gives another value, gradient or dtype on XLA than on the CPU, and nothing raises.

    -positions = mask.cumsum(1)
    +positions = mask.long().cumsum(1)

| op | on XLA | the fix |
| --- | --- | --- |
| `cumsum` of booleans or small integers | keeps their dtype | widen them first, or a kernel |
| `clamp`, `where`, `%`, `addcmul`, `<<`, `^`, `bitwise_or` | keep the narrower of two dtypes | a kernel |
| `//` | divides as float32, so is wrong from 2²⁴ on | a kernel, where the data is that large |
| `>>` | rounds a negative number up | a kernel |
| `binary_cross_entropy`, `clamp`, `triplet_margin_loss` | ignore a weight, bound or sample on the CPU | a kernel |
| `norm`, `normalize`, `dist`, `pairwise_distance` with `p=inf` | take the norm for 1 | a kernel |
| `==`, `!=` with a number like 0.1 | compare as float64, so nothing is equal | a kernel |
| `copy_` between the CPU and the device | does not broadcast | a kernel |
| `bernoulli_` of integers or booleans | draws only zeros, or fails | a kernel |
| `cross_entropy`, `nll_loss` with no batch axis; `roll` of nothing | kill the process | a kernel |
| singular values of a batch, `pdist`, a frozen `EmbeddingBag(mode="max")` | other values | a kernel |
| `slogdet`, `logdet` | fail in the backward pass | a kernel, or a call on the CPU |
| `data_ptr` | is 0 for every storage | add the storage's own address |
| `arange` with a step like 0.1 | may give one value more | make it on the CPU |
| `count_nonzero` | counts in the input's dtype | a sum |
| `contiguous`, `reshape`, `flatten` of a transposition or columns | give a view, so a change reaches both | `clone` |
| `diagonal` of three or more axes | other elements | move the axes last |
| `amax`, `amin` with no `dim` | reduces nothing | name every axis |
| the rest of [the survey](checks.md#ops-that-differ) | other values | call it on the CPU |

A kernel is a pasted function that takes the place of XLA's own. Its calls are heard in libraries too.

The fixes are safe: each gives the CPU's values. Where torch leaves the result open, as for the order of ties in
`topk` and the signs of `linalg.svd`'s vectors, there is only a finding.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from portnb.facts import dataflow, placement, sharing, strides
from portnb.fixes import host_call, kernels
from portnb.live import objects
from portnb.rules import Editor, Evidence, Findings, on_kernel, on_reach, on_source
from portnb.source import flow, pasting, tree
from portnb.source.program import Program

_TITLE = "An op gives another result on XLA"
_KERNELS = {
    "correct_cumsum": "keeps the dtype of booleans and small integers",
    "correct_promotion": "keeps the narrower of two dtypes, and so drops fractions or bits",
    "correct_floor_division": "divides integers as float32, and these are too large for that",
    "correct_right_shift": "rounds a negative number up, and not down",
    "correct_devices": "ignores the argument that is on the CPU",
    "correct_max_norm": "gives 1 for `p=inf`, whatever the values",
    "correct_equality": "compares with this number as float64, so that nothing equals it",
    "correct_copy": "does not broadcast between the CPU and the device",
    "correct_bernoulli": "cannot draw into integers or booleans",
    "correct_unbatched_loss": "kills the process if the scores have no batch axis",
    "compute_on_cpu _linalg_svd": "mixes up the axes of a batch of matrices",
    "compute_on_cpu _embedding_bag_forward_only": "gives 0 for a maximum that is negative",
    "compute_on_cpu _linalg_slogdet": "has no gradient, and no complex phase",
    "compute_on_cpu pdist": "gives other values for this `p`",
    "compute_on_cpu roll": "kills the process if the tensor is empty",
}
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


def _is_narrow_for_all(call: _Call) -> bool:
    """What other callers may pass, or what is not known, is left to the kernel."""
    given = call.argument(0, "input")
    if given is None or tree.keyword(call.node, "dtype") or not _is_bool(call):
        return False
    return isinstance(given, ast.Compare) or not dataflow.depends_on_caller(call.evidence.program, given)


def _is_whole(call: _Call) -> bool:
    return _dtype(call.evidence, call.argument(0, "input")) in ("narrow", "int64")


def _is_bool(call: _Call) -> bool:
    return _dtype(call.evidence, call.argument(0, "input")) == "narrow"


def _is_complex(call: _Call) -> bool:
    values = map(call.evidence.value, ast.walk(call.node))
    return any(objects.is_tensor(value) and value.is_complex() for value in values)


def _may_learn(call: _Call) -> bool:
    return bool(objects.lookup("torch").is_grad_enabled() and getattr(call.tensor, "requires_grad", True))


def _is_not_last_two(call: _Call, dim1: int = 0, dim2: int = 1) -> bool:
    axes, rank = (
        (call.value(2, "dim1", dim1), call.value(3, "dim2", dim2)),
        getattr(call.tensor, "ndim", None),
    )
    return axes != (-2, -1) and (rank is None or (rank > 2 and axes != (rank - 2, rank - 1)))


def _has_several_factors(call: _Call) -> bool:
    calls = call.evidence.program.calls("torch.nn.functional.pixel_shuffle", "torch.pixel_shuffle")
    return len({tree.constant(tree.argument(other, 1, "upscale_factor")) for other in calls}) > 1


def _shows_as_a_view(call: _Call) -> bool:
    """XLA has no strides, so there every tensor is contiguous already."""
    given = call.argument(0, "input")
    origins = flow.origins(call.evidence.program, given) if given and not tree.arguments(call.node) else []
    return bool(origins) and all(map(_skips_memory, origins)) and _is_changed_afterwards(call)


def _copies_to_reshape(call: _Call) -> bool:
    return _is_changed_afterwards(call) and strides.copies_on_cpu(call.evidence, call.node)


def _is_changed_afterwards(call: _Call) -> bool:
    """Whether its input or its result is changed in place, so that a view would change the other too."""
    given = call.argument(0, "input")
    if given is None or getattr(tree.parent(call.node), "attr", "") == "clone":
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


def _clone(edit: Editor, call: _Call) -> None:
    edit.append(call.node, ".clone()")


def _widen(edit: Editor, call: _Call) -> None:
    given = call.argument(0, "input")
    assert given is not None
    edit.append(given, ".long()")


def _name_axes(edit: Editor, call: _Call) -> None:
    given = call.argument(0, "input")
    assert given is not None
    edit.append(given, ".flatten()")
    edit.add_argument(call.node, "dim=0")


def _formula(name: str) -> Callable[[Editor, _Call], None]:
    return lambda edit, call: edit.replace_callee(call.node, edit.recipe(f"cpu_values.{name}", call.node))


def _by_indices(edit: Editor, call: _Call) -> None:
    name = edit.program.callee(call.node)
    edit.replace_callee(call.node, edit.recipe(f"max_pooling.{name}_by_indices", call.node))


def _on_cpu(edit: Editor, call: _Call) -> None:
    host_call.on_cpu(edit, call.node)


@dataclass(frozen=True)
class _Op:
    names: str  # as in torch's operator database
    how: str
    repair: Callable[[Editor, _Call], None] | None
    differs: Callable[[_Call], Any] = lambda call: True
    needs_values: bool = False  # so it is asked as the call is reached, and not before the cell runs


_OTHER = "gives other values"
OPS = (
    _Op("cumsum", "keeps the dtype of booleans and small integers", _widen, _is_narrow_for_all, True),
    _Op("contiguous", "gives a view where the CPU makes a copy", _clone, _shows_as_a_view),
    _Op("reshape flatten", "gives a view where the CPU makes a copy", _clone, _copies_to_reshape, True),
    _Op("count_nonzero", "counts in the dtype of its input", _formula("count_nonzero_by_sum")),
    _Op("diagonal", "takes other elements", _formula("diagonal_by_move"), _is_not_last_two, True),
    _Op(
        "amax amin",
        "reduces nothing",
        _name_axes,
        lambda call: len(tree.arguments(call.node)) + call.is_method == 1,
    ),
    _Op("nn.functional.pixel_shuffle", "may take one factor for another", _on_cpu, _has_several_factors),
    _Op("data_ptr", "is the same for tensors that share nothing", _formula("address_of")),
    _Op("diag_embed linalg.diagonal", _OTHER, _on_cpu, lambda call: _is_not_last_two(call, -2, -1)),
    _Op("inverse linalg.lstsq", _OTHER, _on_cpu, _is_complex, True),
    _Op(
        "logdet",
        "has no gradient, and no complex phase",
        _on_cpu,
        lambda call: _is_complex(call) or _may_learn(call),
        True,
    ),
    _Op(
        "cdouble float_power",
        "gives complex128, whose imaginary part is lost on the way to the CPU",
        None,
        _is_complex,
        True,
    ),
    _Op("asin isneginf", _OTHER, _on_cpu, _is_bool, True),
    _Op("linalg.inv_ex svd diagonal_copy as_strided_scatter _chunk_cat", _OTHER, _on_cpu),
    _Op("masked.amax masked.amin masked.argmax masked.argmin masked.logsumexp", _OTHER, _on_cpu),
    _Op("native_dropout native_dropout_backward", _OTHER, _on_cpu),
    _Op(
        "native_batch_norm _native_batch_norm_legit", "tracks the variance over n values and not n - 1", None
    ),
    _Op(
        "nn.functional.max_pool2d nn.functional.max_pool3d",
        "leaves the dilation out of its gradient",
        _by_indices,
        lambda call: call.value(4, "dilation", 1) not in (1, (1, 1), (1, 1, 1)),
    ),
    _Op("topk kthvalue cummax", "breaks ties in another way", None, _is_whole, True),
    _Op("linalg.svd linalg.eigh", "may give its vectors the other sign", None),
    _Op("__rpow__", "gives 0 for some negative integer powers", None),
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


@on_kernel(*_KERNELS)
def when_called(evidence: Evidence, call: kernels.Call) -> Findings:
    cause = f"`{tree.brief(call.node, 50)}` runs `{call.op}`, which on XLA {_KERNELS[call.kernel]}."
    yield evidence.finding(call.node, _TITLE, cause, kernels.register(evidence, call.kernel, call.statement))


def _stepped_ranges(program: Program) -> list[ast.Call]:
    calls = (call for call in program.calls("torch.arange") if not tree.keyword(call, "requires_grad"))
    return [call for call in calls if tree.argument(call, 2, "step") and tree.keyword(call, "device")]


@on_source(phase="reads")
def written_steps(evidence: Evidence) -> Findings:
    for call in _stepped_ranges(evidence.program):
        yield from () if evidence.program.has_run(call) else fractional_step(evidence, call)


@on_reach(_stepped_ranges, times=3)
def fractional_step(evidence: Evidence, call: ast.Call) -> Findings:
    """XLA adds the step up until it has reached the end, and ten times 0.1 falls short of 1."""
    step, device = tree.argument(call, 2, "step"), tree.argument(call, None, "device")
    if not (step and device) or placement.on_device(evidence, call).is_no or not placement.uses_xla(evidence):
        return
    is_exact = isinstance(written := tree.constant(step), float) and written * 1024 % 1 == 0
    if not is_exact and (isinstance(evidence.known_value(step), float) or _dtype(evidence, step) == "float"):
        (edit := Editor(evidence)).drop_arguments(call, device)
        edit.append(call, f".to({tree.text(device)})")
        cause = f"On XLA `{tree.brief(call, 50)}` may give one value more."
        yield evidence.finding(call, _TITLE, cause, edit.fix("Compute what the CPU computes."))


def _finding(evidence: Evidence, node: ast.Call, op: _Op) -> Findings:
    call = _Call(evidence, node)
    if (given := call.argument(0, "input")) is None or not placement.uses_xla(evidence):
        return
    on_xla = placement.on_device(evidence, given)
    if on_xla.is_no or (call.is_method and not on_xla.value) or not op.differs(call):
        return
    edit = Editor(evidence)
    if op.repair:
        op.repair(edit, call)
    fix = edit.fix("Compute what the CPU computes.") if op.repair else None
    cause = f"On XLA `{tree.brief(node, 50)}` {op.how}."
    yield evidence.finding(node, _TITLE, cause, fix)
