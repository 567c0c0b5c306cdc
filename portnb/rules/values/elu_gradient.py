"""XLA's gradient of ELU, SELU and CELU is wrong for every negative input, and nothing raises.

Its kernel takes the input for the output: at -3 it gives -2, where torch gives 0.05. Libraries use these too, so
the pasted function registers torch's formula for XLA tensors, in place of that one kernel.

    +correct_elu_gradient()
     for images, labels in loader:

The fix is safe: it gives the CPU's gradients, and changes nothing off XLA.
"""

from __future__ import annotations

import ast

from portnb.facts import library_objects, training
from portnb.fixes import kernels
from portnb.model import Finding
from portnb.rules import Evidence, Findings, on_kernel, on_source
from portnb.source import tree

ELUS = ("nn.functional.elu", "nn.functional.selu", "nn.functional.celu")
_NAMES = (*ELUS, "nn.ELU", "nn.SELU", "nn.CELU", "selu", "celu")
_KERNEL = "correct_elu_gradient"


@on_source(phase="reads")
def in_source(evidence: Evidence) -> Findings:
    program = evidence.program
    if program.whole and not any(f"\n{_KERNEL}()" in cell.text for cell in program.cells):
        uses = program.references(*(f"torch.{name}" for name in _NAMES))
        passes = [*training.backward_passes(program), *program.methods(*training.TRAINER_METHODS)]
        if uses and passes and library_objects.reaches_xla(evidence):
            yield _finding(evidence, uses[0], min(passes, key=program.order), f"`{tree.brief(uses[0])}`")


@on_kernel(_KERNEL)
def in_a_backward_pass(evidence: Evidence, call: kernels.Call) -> Findings:
    yield _finding(evidence, call.node, call.statement, "an ELU, SELU or CELU")


def _finding(evidence: Evidence, at: ast.AST, before: ast.AST, what: str) -> Finding:
    cause = f"The backward pass goes through {what}, whose gradient on XLA is wrong for every negative input."
    return evidence.finding(
        at, "XLA's gradient of ELU is wrong", cause, kernels.register(evidence, [_KERNEL], before)
    )
