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
from portnb.live import objects
from portnb.model import Finding
from portnb.rules import Editor, Evidence, Findings, on_reach, on_source
from portnb.source import tree
from portnb.source.program import Program
from portnb.targets import xla

ELUS = ("nn.functional.elu", "nn.functional.selu", "nn.functional.celu")
_LAYERS = ("torch.nn.ELU", "torch.nn.SELU", "torch.nn.CELU")


def _passes(program: Program) -> list[ast.Call]:
    calls = [*training.backward_passes(program), *program.methods(*training.TRAINER_METHODS)]
    return [] if kernels.is_written(program.cell, kernels.ELU) else calls


@on_source(phase="reads")
def in_source(evidence: Evidence) -> Findings:
    program = evidence.program
    if program.whole:
        uses = program.references(*_LAYERS, *(f"torch.{name}" for name in ELUS), "torch.selu", "torch.celu")
        is_written = any(kernels.is_written(cell, kernels.ELU) for cell in program.cells)
        if uses and not is_written and (passes := _passes(program)) and library_objects.reaches_xla(evidence):
            yield _finding(evidence, uses[0], min(passes, key=program.order), f"`{tree.brief(uses[0])}`")


@on_reach(_passes, times=2, for_each_model=True)
def before_a_backward_pass(evidence: Evidence, call: ast.Call) -> Findings:
    program = evidence.program
    if not (_passes(program) and library_objects.reaches_xla(evidence)):
        return
    has_run = any(xla.counter(f"xla::{name}") for name in ("elu", "selu", "celu"))
    mentioned = program.references(*_LAYERS, *(f"torch.{name}" for name in ELUS), "torch.selu", "torch.celu")
    if has_run or mentioned or any(objects.is_instance(layer, *_LAYERS) for layer in evidence.layers()):
        yield _finding(evidence, call, evidence.stack[0].node, "an ELU, SELU or CELU")


def _finding(evidence: Evidence, at: ast.AST, before: ast.AST, what: str) -> Finding:
    live = kernels.register(edit := Editor(evidence), before, kernels.ELU)
    cause = f"The backward pass goes through {what}, whose gradient on XLA is wrong for every negative input."
    return evidence.finding(
        at, "XLA's gradient of ELU is wrong", cause, edit.fix("Use torch's formula.", live=live)
    )
