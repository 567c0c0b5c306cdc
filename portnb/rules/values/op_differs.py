"""An op gives another value, gradient or dtype on XLA than on the CPU, and nothing raises.

    -positions = mask.cumsum(1)
    +positions = mask.long().cumsum(1)

| op | on XLA | the fix |
| --- | --- | --- |
| `cumsum` of booleans or small integers | keeps their dtype | widen them first, or a kernel |
| `clamp`, `where`, `%`, `addcmul`, `<<`, `&`, `^`, `bitwise_or` | keep the narrower of two dtypes | a kernel |
| `//` | divides as float32, so is wrong from 2²⁴ on | a kernel, where the data is that large |
| `>>` | rounds a negative number up | a kernel |
| `binary_cross_entropy`, `clamp`, `triplet_margin_loss` | ignore a weight, bound or sample on the CPU | a kernel |
| `norm`, `normalize`, `dist`, `pairwise_distance` with `p=inf` | take the norm for 1 | a kernel |
| `==`, `>=` and their kind with a number like 0.1, also as a tensor | compare as float64, so none is equal | a kernel |
| `relu6`, `hardtanh` | pass a gradient at exactly a bound | a kernel |
| `smooth_l1_loss` | has a finite gradient for a NaN | a kernel, if the notebook tests for NaN |
| `embedding`, `index_select` and their kind | die of indices straight from `max` or `sort` | a kernel |
| `x[rows, 1:, columns]`, or such indices of a slice | takes other elements | a kernel |
| circular padding, after a change in place | pads wrongly, or kills the process | a kernel |
| `index_fill` | ignores a negative index | a kernel |
| `celu`, `pixel_shuffle`, `index_add`, `index_copy` | may take the option of an earlier graph | a kernel |
| `copy_` between the CPU and the device | does not broadcast | a kernel |
| `bernoulli_` of integers or booleans | draws only zeros, or fails | a kernel |
| dropout under `torch.compile(backend="openxla")` | divides by p, and not by 1 - p | a kernel |
| `fill_diagonal_` of a slice | fails, or fills other places | a kernel |
| `histc` of integers | fails | a kernel |
| `grouped_mm`, in a mixture of experts | kills the process | a kernel, in which every expert takes every row |
| `cross_entropy`, `nll_loss` with no batch axis; `roll` of nothing | kill the process | a kernel |
| singular values of a batch, `pdist`, a frozen `EmbeddingBag(mode="max")` | other values | a kernel |
| `slogdet`, `logdet` | fail in the backward pass | a kernel, or a call on the CPU |
| `inverse`, `linalg.inv`, `torch.cholesky` in a `try` | give NaN in place of an error | call it on the CPU |
| `data_ptr` | is 0 for every storage | add the storage's own address |
| `arange` with a step like 0.1 | may give one value more | make it on the CPU |
| `linspace` that is cut to integers, as for time steps | some are one too small | make it on the CPU |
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

from portnb.facts import dataflow, effects, placement
from portnb.fixes import kernels
from portnb.model import Finding
from portnb.rules import Editor, Evidence, Findings, on_kernel, on_reach, on_source
from portnb.rules.values._ops import Call, Op, dtype_of, listed_calls, widen
from portnb.source import tree
from portnb.source.program import Program

_TITLE = "`{}` gives another result on XLA"
_HIDES_NAN = "correct_smooth_l1_gradient"
_TO_INTEGERS = {"long", "int", "int32", "int64", "floor", "ceil", "trunc"}
_KERNELS = {
    "correct_cumsum": "keeps the dtype of booleans and small integers",
    "correct_promotion": "chooses the wrong one of two dtypes",
    "correct_floor_division": "divides integers as float32, and these are too large for that",
    "correct_right_shift": "rounds a negative number up, and not down",
    "correct_devices": "ignores the argument that is on the CPU",
    "correct_max_norm": "gives 1 for `p=inf`, whatever the values",
    "correct_comparisons": "compares with this number as float64, so that nothing equals it",
    "correct_hardtanh_gradient": "passes a gradient at exactly a bound, where torch stops it",
    _HIDES_NAN: "is finite for a NaN, so that a test of the gradients would pass",
    "correct_index_ops": "dies of indices straight from `max` or `sort`, and may misread a negative one or `dim`",
    "correct_indexing": "takes other elements of a slice, if its indices are not side by side",
    "correct_circular_padding": "may pad wrongly or kill the process, after a change in place",
    "correct_reused_graphs": "may run with the option of an earlier call",
    "correct_copy": "does not broadcast between the CPU and the device",
    "correct_bernoulli": "cannot draw into integers or booleans",
    "correct_dropout": "divides by p, and not by 1 - p",
    "correct_fill_diagonal": "fails on a slice, or fills other places",
    "correct_histc": "fails on integers",
    "correct_grouped_mm": "kills the process",
    "correct_unbatched_loss": "kills the process if the scores have no batch axis",
    "compute_on_cpu _linalg_svd": "mixes up the axes of a batch of matrices",
    "compute_on_cpu _embedding_bag_forward_only": "gives 0 for a maximum that is negative",
    "compute_on_cpu _linalg_slogdet": "has no gradient, and no complex phase",
    "compute_on_cpu pdist": "gives other values for this `p`",
    "compute_on_cpu roll": "kills the process if the tensor is empty",
}


@on_source()
def in_source(evidence: Evidence) -> Findings:
    for node, op in listed_calls(evidence.program).items():
        is_plain = op.repair is widen and isinstance(Call(evidence, node).argument(0, "input"), ast.Compare)
        if (is_plain or not op.needs_values) and not evidence.program.has_run(node):
            yield from _finding(evidence, node, op)


@on_reach(listed_calls, times=3)
def when_reached(evidence: Evidence, node: ast.Call) -> Findings:
    if op := listed_calls(evidence.program).get(node):
        yield from _finding(evidence, node, op)


@on_kernel(*(kernel for kernel in _KERNELS if kernel != _HIDES_NAN))
@on_kernel(_HIDES_NAN, mentioning=r"(?i)nan\b|nan_|finite|GradScaler|detect_anomaly")
def when_called(evidence: Evidence, call: kernels.Call) -> Findings:
    cause = f"`{tree.brief(call.node, 50)}` runs `{call.op}`, which on XLA {_KERNELS[call.kernel]}."
    fix = kernels.register(evidence, [call.kernel], call.statement)
    yield evidence.finding(call.node, _TITLE.format(call.op), cause, fix)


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
    if not is_exact and (
        isinstance(evidence.known_value(step), float) or dtype_of(evidence, step) == "float"
    ):
        yield _made_on_cpu(evidence, call, device, "may give one value more")


@on_source(phase="reads")
def truncated_points(evidence: Evidence) -> Findings:
    program = evidence.program
    for call in program.calls("torch.linspace"):
        device = tree.argument(call, None, "device")
        if not device or program.has_run(call) or placement.on_device(evidence, call).is_no:
            continue
        takers = (node for node in (call, *dataflow.downstream(program, call)) if isinstance(node, ast.Call))
        parts = (part for node in takers for part in (node.func, *tree.arguments(node)))
        words = {part.attr for part in parts if isinstance(part, ast.Attribute)}
        if words & _TO_INTEGERS and placement.uses_xla(evidence) and not tree.keyword(call, "requires_grad"):
            yield _made_on_cpu(
                evidence, call, device, "rounds in another way, and its integers may be one off"
            )


def _made_on_cpu(evidence: Evidence, call: ast.Call, device: ast.expr, how: str) -> Finding:
    (edit := Editor(evidence)).drop_arguments(call, device)
    edit.append(call, f".to({tree.text(device)})")
    title, cause = _TITLE.format(evidence.program.callee(call)), f"On XLA `{tree.brief(call, 50)}` {how}."
    return evidence.finding(call, title, cause, edit.fix("Compute what the CPU computes."))


def _is_on_a_tensor(evidence: Evidence, receiver: ast.expr) -> bool:
    """One on the device. A model there may have a method of the same name."""
    kinds = {value.kind for value in effects.values_of(evidence, receiver)}
    return bool(placement.on_device(evidence, receiver).value and kinds - {"module", "instance", "object"})


def _finding(evidence: Evidence, node: ast.Call, op: Op) -> Findings:
    call = Call(evidence, node)
    if (given := call.argument(0, "input")) is None or not placement.uses_xla(evidence):
        return
    applies = (
        _is_on_a_tensor(evidence, given) if call.is_method else not placement.on_device(evidence, given).is_no
    )
    if not (applies and op.differs(call)):
        return
    edit = Editor(evidence)
    if op.repair:
        op.repair(edit, call)
    fix = edit.fix("Compute what the CPU computes.") if op.repair else None
    cause = f"On XLA `{tree.brief(node, 50)}` {op.how}."
    yield evidence.finding(node, _TITLE.format(evidence.program.callee(node)), cause, fix)
