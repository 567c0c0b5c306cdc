"""An `if` on a tensor's value stops `torch.export` and `torch.compile(fullgraph=True)`.

Both record one graph for every input, so they cannot follow a test whose answer depends on the data.

    -if count == 0:
    -    return values.mean(0)
    -return total / count
    +return traceable_if(
    +    count == 0,
    +    lambda count, total, values: values.mean(0),
    +    lambda count, total, values: total / count,
    +    (count, total, values),
    +)

The fix is safe. A plain call still runs one branch. A graph computes both, and the operands get no gradient from the
one that is not taken, not even a NaN. The graph is first compared with the old code on several inputs. It is an offer
where a branch holds BatchNorm, which would count the batch, or under `torch.compile` weights that learn. Those get a
gradient of zero or NaN instead of none, as they do if an export or a trace is trained.
Branches that give different shapes, raise, draw random numbers or change any state are only explained.

`torch.jit.script` cannot compile the result, nor that of `captured-item` or `captured-mask`. So where the notebook is
seen to call it, all three are offers.
"""

from __future__ import annotations

import ast

from portnb.rules import Editor, Evidence, Findings, on_error
from portnb.rules.tracing import _branches, _errors, _graphs, _lines, _reads, _rewrites, _trials

SIGN = "The traceback ends at an `if` or a conditional expression that tests a tensor."
SOURCES = ("https://github.com/pytorch/pytorch/issues/173915",)


@on_error(_errors.DATA_DEPENDENT, needs="torch")
def captured_branch(evidence: Evidence) -> Findings:
    if not (tracing := _errors.failed(evidence, "export", "compile")):
        return
    seen = _reads.watch(tracing)
    for read in seen.of("branch", "number"):
        edit = Editor(evidence)
        with tracing.untouched():
            replaced: list[ast.AST] = _branches.rewrite(edit, read, tracing)
        if replaced and (trial := _rewrites.tried(tracing, edit, seen, _trials.export)):
            cause = (
                f"`{_lines.headline(replaced[0])}` depends on a tensor's value, and the graph of "
                f"{tracing.name} must serve every input."
            )
            fix = edit.fix("Let the graph compute both branches, and choose.", **trial.fix_arguments())
            graphs = _graphs.comparison(_rewrites.as_it_stands(tracing, replaced), trial)
            yield evidence.finding(replaced[0], "A branch on a tensor cannot be captured", cause, fix, graphs)
            return
