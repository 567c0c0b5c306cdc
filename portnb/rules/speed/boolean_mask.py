"""Indexing with a boolean mask gives a shape that depends on the data, so XLA compiles again and again.

So do `masked_select`, `nonzero`, `unique` and `torch.where(condition)`. To learn the shape, the host reads
the data, and each new count is a new graph. Masked sums, means, losses and assignments can all be written
with fixed shapes.

    -loss = F.mse_loss(scores[known], y[known])
    +loss = loss_where(F.mse_loss, scores, y, known)
    -x[x < 0] = 0
    +x.masked_fill_(x < 0, 0)

A result that goes only to metrics, lists, NumPy or the screen is selected on the host, after the step's sync.

    -guesses.extend(best[real])
     torch_xla.sync()
    +guesses.extend(best.cpu()[real.cpu()])

The fix is safe: values and gradients are the same, even with NaN outside the mask, and a function that is
given indices or arrays by another caller handles them as before. It is only offered where a notebook-level
variable would keep the full shape. A selection that is used in any other way is named.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import partial

from portnb.facts.host_flow import host_flow, operands
from portnb.facts.profile import Fact, Profile
from portnb.fixes.masks import Rewrite
from portnb.model import Finding
from portnb.rules import Editor, Evidence, Findings, on_loop
from portnb.rules.speed._fallbacks import SIZED_BY_DATA
from portnb.rules.speed._to_host import bring_stores, crossings, to_host
from portnb.source import tree

SOURCES = ("https://github.com/pytorch/xla/issues/6015",)
_TITLE = "A mask changes the shape"
_CAUSE = "has a shape that depends on the data: the host reads each mask, and each new count compiles."
_SELECTORS = ("masked_select", "nonzero", "argwhere", "unique", "unique_consecutive", "repeat_interleave")


@on_loop()
def masked_selection(evidence: Evidence, profile: Profile) -> Findings:
    slow = [
        statement
        for statement, cost in profile.statements()
        if any(map(SIZED_BY_DATA.moved, cost.fallbacks))
        and "backward" not in map(tree.method_name, tree.header(statement))
    ]

    def fact(node: ast.AST) -> Fact | None:
        """Only a tensor on the device is worth a rewrite."""
        found = profile.fact(node)
        return found if getattr(found, "on_xla", True) else None

    rewrites = []
    for statement, _ in profile.statements() if slow else ():
        (rewrite := Rewrite(evidence, fact, Editor(evidence))).statement(statement)
        rewrites += [rewrite] if rewrite.is_complete else []
    done = {node for rewrite in rewrites if not rewrite.kept_whole for node in rewrite.done}
    left = [node for s in slow for node in _selections(evidence, profile, s) if node not in done]
    hosted, finding = _on_the_host(evidence, profile, left)
    yield from filter(None, [finding])
    for rewrite in (rewrite for rewrite in rewrites if not rewrite.done & hosted):
        done |= rewrite.done
        first, summary = min(rewrite.done, key=tree.span), "Compute the same values at a fixed shape."
        risk = f"What held `{', '.join(rewrite.kept_whole)}` keeps its full shape, also for later cells."
        fix = rewrite.edit.offer(summary, risk) if rewrite.kept_whole else rewrite.edit.fix(summary)
        yield evidence.finding(first, _TITLE, f"`{tree.brief(first)}` {_CAUSE}", fix)
    for statement in slow:
        if not any(tree.contains(statement, node) for node in done | hosted):
            shown = tree.brief(getattr(statement, "test", statement))
            cause = f"Part of `{shown}` {_CAUSE} Keep the full shape, and use `torch.where`."
            yield evidence.finding(statement, _TITLE, cause)


def _selections(evidence: Evidence, profile: Profile, statement: ast.stmt) -> Iterator[ast.expr]:
    """The expressions of a statement whose size depends on data that is on the device."""
    for node in tree.header(statement):
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
            facts = map(profile.tensor, operands(node)[1:])
            if any(fact and fact.dtype == "bool" for fact in facts):
                yield node
        elif isinstance(node, ast.Call) and any(map(profile.tensor, operands(node))):
            name = evidence.program.called(node).removeprefix("torch.") or tree.method_name(node)
            if name in _SELECTORS or (name == "where" and len(node.args) + len(node.keywords) == 1):
                yield node


def _on_the_host(
    evidence: Evidence, profile: Profile, selections: list[ast.expr]
) -> tuple[set[ast.AST], Finding | None]:
    """The expressions that can be computed on the CPU, since only the host reads them, and the finding."""
    flows = {node: found for node in selections if (found := host_flow(evidence, [node]))}
    given = [part for node in flows for part in operands(node)]
    if not (copied := crossings(evidence, list(flows.values()), given, profile)):
        return set(), None
    edit, first = Editor(evidence), next(iter(flows))
    for node in copied:
        to_host(edit, node)
    fix = edit.fix("Select on the CPU.", live=partial(bring_stores, evidence, list(flows.values())))
    if fix.safety != "safe":
        return set(), None
    cause = f"`{tree.brief(first)}` {_CAUSE} Nothing on the device needs the result."
    reached = set[ast.AST]().union(*(found.reached for found in flows.values()))
    return reached, evidence.finding(first, _TITLE, cause, fix)
