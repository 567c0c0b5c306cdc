"""A boolean mask gives a shape that depends on the data, which `torch.compile(fullgraph=True)` refuses.

    -return (guess - truth)[known].pow(2).mean()
    +return reduce_where("mean", lambda x0: x0.pow(2), known, guess - truth)

The fix is that of `boolean-mask`, and is safe: it sums the same elements, and NaN outside the mask reaches neither the
value nor the gradient. The edited code is first compared with the old on several inputs.
"""

from __future__ import annotations

import ast
from contextlib import suppress

from portnb.facts import dataflow, effects
from portnb.facts.profile import Fact, fact_of
from portnb.fixes.masks import Rewrite
from portnb.live import moves
from portnb.rules import Editor, Evidence, Findings, on_error
from portnb.rules.tracing import _errors, _graphs, _reads, _rewrites, _trials
from portnb.source import tree

SIGN = "The message names `aten.nonzero`, and the line that it quotes indexes with a boolean tensor."
SOURCES = ("https://github.com/pytorch/pytorch/issues/173915",)


@on_error(_errors.DATA_DEPENDENT, needs="torch", after="captured-item")
def captured_mask(evidence: Evidence) -> Findings:
    if not (tracing := _errors.failed(evidence, "export", "compile")):
        return
    seen = _reads.watch(tracing)
    for read in seen.of("mask"):
        with tracing.untouched():
            rewrite = _rewritten(evidence, read)
        if rewrite and (trial := _rewrites.tried(tracing, rewrite.edit, seen, _trials.export)):
            node = min(rewrite.done, key=tree.span)
            cause = (
                f"The size of `{tree.brief(node)}` depends on the data, which a fixed graph cannot follow."
            )
            fix = rewrite.edit.fix("Compute over the mask with fixed shapes.", **trial.fix_arguments())
            graphs = _graphs.comparison(_rewrites.as_it_stands(tracing, [node]), trial)
            yield evidence.finding(node, "A boolean mask cannot be captured", cause, fix, graphs)
            return


def _rewritten(evidence: Evidence, read: _reads.Read) -> Rewrite | None:
    """The statement of a read and, where a variable takes the selection, those that use that."""
    assert read.node is not None
    evidence, statement = read.seen_in(evidence), tree.statement_of(read.node)

    def fact(node: ast.AST) -> Fact | None:
        with suppress(Exception):  # as for a variable that has no value yet
            if effects.of(evidence, node).only("statistics", "draw").is_yes:
                return fact_of(read.value(node))
        return None

    rewrite, target = Rewrite(evidence, fact, Editor(evidence)), moves.target_of(read.node)
    uses = dataflow.uses(evidence.program, target) if isinstance(target, ast.Name) else []
    for one in dict.fromkeys([statement, *map(tree.statement_of, uses)]):
        rewrite.statement(one)
    return rewrite if rewrite.is_complete else None
