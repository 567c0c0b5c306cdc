"""XLA cannot run `backward()` through a BatchNorm layer that is in evaluation mode.

That is met in fine-tuning with frozen statistics, saliency maps, adversarial examples and style transfer. The
message speaks of "the size of mean" and an "offset factor".

    +correct_batch_norm()
     model(images).sum().backward()

That short function, pasted above, registers a kernel for XLA tensors which computes the evaluation-mode output by
its formula. The layers and the checkpoint's keys stay as they are.

The fix is safe: values and gradients are the same.
"""

from __future__ import annotations

import ast

from portnb.fixes import kernels
from portnb.rules import Evidence, Findings, on_error
from portnb.source import tree

_KERNEL = "correct_batch_norm"
_RUN_NO_MODEL = (ast.Import, ast.ImportFrom, *tree.SCOPES)


@on_error(r"size of mean should be compatible with feature count, but the size of offset factor is 0")
def in_evaluation_mode(evidence: Evidence) -> Findings:
    program, fix = evidence.program, None
    if not kernels.is_written(program, _KERNEL):
        first = next(
            statement for statement in program.cell.tree.body if not isinstance(statement, _RUN_NO_MODEL)
        )
        fix = kernels.register(evidence, [_KERNEL], first, redo=True)
    cause = "The model holds BatchNorm in evaluation mode, and XLA's backward pass needs a training batch's statistics."
    yield evidence.finding(evidence.site.node, "XLA cannot differentiate frozen BatchNorm", cause, fix)
