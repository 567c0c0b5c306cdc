"""An `if` on a tensor's value stops `torch.export` and `torch.compile(fullgraph=True)`.

Both record one graph for every input, so they cannot follow a test whose answer depends on the data.

    -if count == 0:
    -    return values.mean(0)
    -return total / count
    +condition = count == 0
    +return torch.where(condition, values.mean(0), total / torch.where(condition, 1, count))

The fix is safe. Both branches are then computed, so divisors, roots and logarithms get a harmless operand
while their branch is not taken, and no NaN reaches the gradient. The edited code is first compared with the
old on several inputs. It is an offer where a branch holds BatchNorm, or weights that an optimizer trains: in
training, the branch that is not taken would count the batch, and get a gradient of zero instead of none.
Branches that give different shapes, raise, draw random numbers or change any state are only explained.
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
            replaced: list[ast.AST] = _branches.rewrite(edit, read)
        if replaced and (trial := _rewrites.tried(tracing, edit, seen, _trials.export)):
            cause = (
                f"`{_lines.headline(replaced[0])}` depends on a tensor's value, and the graph of "
                f"{tracing.name} must serve every input."
            )
            fix = edit.fix("Compute both branches, and choose with `torch.where`.", **trial.fix_arguments())
            graphs = _graphs.comparison(_rewrites.as_it_stands(tracing, replaced), trial)
            yield evidence.finding(replaced[0], "A branch on a tensor cannot be captured", cause, fix, graphs)
            return
