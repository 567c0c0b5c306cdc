"""On XLA a complex quotient loses its imaginary part, `einsum` has a wrong gradient, and `abs` stays complex.

The `einsum` raises nothing: the loss is right, and the model does not train. The `abs` fails if it needs a
gradient, and otherwise gives a complex tensor where the CPU gives a real one.

    -mixed = torch.einsum("bim,iom->bom", modes, filters)
    +mixed = einsum_by_matmul("bim,iom->bom", modes, filters)
    -magnitude = spectrum.abs()
    +magnitude = complex_abs_by_parts(spectrum)

Division, the gradients of `tanh` and `sigmoid`, `linalg.inv`, and complex128 on its way to the CPU, as for an
FFT, raise nothing either. They get a pasted
kernel, as in `op-differs`, in a notebook that speaks of complex numbers, Fourier transforms or torchaudio.

The fix is safe: values and gradients become those of the CPU, also where a magnitude is zero. It is made only
where a complex tensor is seen on the device.
"""

from __future__ import annotations

import ast
from typing import Any

from portnb.facts.dataflow import operands
from portnb.fixes import kernels
from portnb.live import autograd_graph, objects
from portnb.live.kernel_faults import COMPLEX
from portnb.model import Comparison, Finding
from portnb.rules import Editor, Evidence, Findings, on_error, on_kernel, on_leave, on_reach
from portnb.rules.autograd._failure import NEVER_RAN, Backward, refused_op
from portnb.source import tree
from portnb.source.program import Program

SIGN = "The tensor is complex and on the XLA device."
SOURCES = ("https://github.com/pytorch/xla/issues/3302",)
_ABS = ("abs", "absolute")
_SIGNS = r"fft|complex|cfloat|cdouble|polar|stft|eig|torchaudio|\b[\d.]+j\b"
_MAKES_COMPLEX = {"fft", "fft2", "fftn", "ifft", "ifft2", "ifftn", "rfft", "rfft2", "rfftn", "stft"}
_MAKES_COMPLEX |= {"complex", "polar", "view_as_complex"}


def _uses(program: Program) -> list[ast.Call]:
    """Code that never mentions complex numbers is not stopped at."""
    if not program.mentions(_SIGNS):
        return []
    methods = [call for call in program.methods(*_ABS) if not program.called(call)]
    return program.calls("torch.einsum", "abs", *(f"torch.{name}" for name in _ABS)) + methods


def _is_complex_on_xla(value: Any) -> bool:
    return any(tensor.is_complex() and tensor.device.type == "xla" for tensor in objects.tensors_in(value))


@on_reach(_uses)
def before_it_runs(evidence: Evidence, call: ast.Call) -> Findings:
    parts = operands(call)
    values = [evidence.value(node) for part in parts for node in ast.walk(part) if isinstance(node, ast.expr)]
    tensors = [value for value in values if objects.is_tensor(value)]
    made = any(evidence.program.callee(part) in _MAKES_COMPLEX for part in parts)
    on_xla = bool(tensors) and all(tensor.device.type == "xla" for tensor in tensors)
    certain = (made and on_xla) or any(_is_complex_on_xla(evidence.value(part)) for part in parts)
    if certain and (not _is_einsum(evidence, call) or any(tensor.requires_grad for tensor in tensors)):
        yield from _finding(evidence, call, NEVER_RAN)


@on_leave(_uses)
def after_it_ran(evidence: Evidence, call: ast.Call) -> Findings:
    result = evidence.value(call)
    if not objects.is_tensor(result) or not _is_complex_on_xla(result):
        return
    if not _is_einsum(evidence, call):
        yield from _finding(evidence, call, refused_op(evidence, call, "abs", operands(call)), redo=True)
    elif result.grad_fn and autograd_graph.op_name(result.grad_fn) == "Einsum":
        yield from _finding(
            evidence, call, Backward(evidence, call, result).graphs([result.grad_fn]), redo=True
        )


@on_kernel(*COMPLEX, "correct_complex128", mentioning=_SIGNS)
def when_called(evidence: Evidence, call: kernels.Call) -> Findings:
    cause = f"`{tree.brief(call.node, 50)}` runs `{call.op}`, which XLA gets wrong for complex numbers."
    fix = kernels.register(evidence, [call.kernel], call.statement)
    yield evidence.finding(call.node, "A complex result is wrong on XLA", cause, fix)


@on_error(r"abs does not support automatic differentiation for outputs with complex dtype")
def when_it_fails(evidence: Evidence) -> Findings:
    call = evidence.site.node
    if isinstance(call, ast.Call) and evidence.program.callee(call) in _ABS:
        yield from _finding(evidence, call, refused_op(evidence, call, "abs", operands(call)))
    else:
        cause = f"`{tree.brief(call)}` takes the `abs` of a complex tensor, which stays complex on XLA."
        advice = "Give it real tensors, from `torch.view_as_real`."
        yield evidence.finding(call, "A complex `abs` stays complex on XLA", f"{cause} {advice}")


def _is_einsum(evidence: Evidence, call: ast.Call) -> bool:
    return evidence.program.callee(call) == "einsum"


def _finding(evidence: Evidence, call: ast.Call, graphs: Comparison, redo: bool = False) -> list[Finding]:
    edit = Editor(evidence)
    if _is_einsum(evidence, call):
        title, recipe = "XLA gets the gradient of a complex `einsum` wrong", "einsum.einsum_by_matmul"
        cause = f"`{tree.brief(call)}` is complex, so XLA gives it a wrong gradient, with no error."
        summary, fits = "Compute it by matrix products.", not objects.is_tensor(evidence.value(call.args[0]))
    else:
        title, recipe = "A complex `abs` stays complex on XLA", "elementwise.complex_abs_by_parts"
        cause = f"On XLA `{tree.brief(call)}` gives a complex tensor, which autograd cannot differentiate."
        summary, fits = "Compute it from the real and imaginary parts.", not tree.keyword(call, "out")
    edit.replace_callee(call, edit.recipe(recipe, call))
    return [evidence.finding(call, title, cause, edit.fix(summary, redo=redo) if fits else None, graphs)]
