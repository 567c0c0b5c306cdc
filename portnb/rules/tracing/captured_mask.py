"""A boolean mask gives a shape that depends on the data, which `torch.compile(fullgraph=True)` refuses.

    -return (guess - truth)[known].pow(2).mean()
    +return mean_where(zero_outside_mask(guess - truth, known).pow(2), known)

The fix is safe: it sums the same elements, and NaN outside the mask reaches neither the value nor the
gradient. It covers a selection that goes through pointwise ops into `sum`, `mean` or one of torch's
losses, or is written back under the same mask. The edited code is first compared with the old on several inputs.
"""

from __future__ import annotations

from portnb.rules import Editor, Evidence, Findings, on_error
from portnb.rules.tracing import _errors, _graphs, _masks, _reads, _rewrites, _trials
from portnb.source import tree

SIGN = "The message names `aten.nonzero`, and the line that it quotes indexes with a boolean tensor."
SOURCES = ("https://github.com/pytorch/pytorch/issues/173915",)


@on_error(_errors.DATA_DEPENDENT, needs="torch", after="captured-item")
def captured_mask(evidence: Evidence) -> Findings:
    if not (tracing := _errors.failed(evidence, "export", "compile")):
        return
    seen = _reads.watch(tracing)
    reads = {read.node: read for read in seen.of("mask") if read.node and _masks.parts(read.node)}
    for node, read in reads.items():
        edit, mask = Editor(evidence), _masks.parts(node)[1]
        alike = [other for other in reads if tree.same(_masks.parts(other)[1], mask)]
        if not _masks.rewrite(edit, read, alike):
            continue
        if trial := _rewrites.tried(tracing, edit, seen, _trials.export):
            cause = (
                f"The size of `{tree.brief(node)}` depends on the values in `{tree.brief(mask)}`, "
                f"and the graph of {tracing.name} needs fixed shapes."
            )
            fix = edit.fix("Compute over the mask with fixed shapes.", **trial.fix_arguments())
            graphs = _graphs.comparison(_rewrites.as_it_stands(tracing, [node]), trial)
            yield evidence.finding(node, "A boolean mask cannot be captured", cause, fix, graphs)
            return
