"""A second backward pass goes through a graph that the first has freed.

Where two losses share a trunk, the first pass must keep the graph. Where a loop carries a state such as an
RNN's into its next iteration, the state must be detached: `retain_graph=True` there only turns into an in-place
error.

    -fit.backward()
    +fit.backward(retain_graph=True)
     sparsity.backward()

Keeping the graph is safe. Detaching is unsafe, and is offered, because it decides how far back gradients
flow. A value that is computed once, from weights that the loop then steps, is explained.
"""

from __future__ import annotations

from typing import Any

from portnb.live import autograd_graph, autograd_trail
from portnb.rules import Editor, Evidence, Findings, on_error
from portnb.rules.autograd._carried import carried_state
from portnb.rules.autograd._failure import Backward, optimizer_of
from portnb.source import tree

SOURCES = (
    "https://discuss.pytorch.org/t/can-not-create-a-new-calculation-graph-after-the-backward-propagation/45026",
    "https://github.com/MorvanZhou/PyTorch-Tutorial/issues/57",
)
_TITLE = "The graph was freed by an earlier backward pass"


@on_error(r"Trying to backward through the graph a second time", needs="torch")
def backward_twice(evidence: Evidence) -> Findings:
    if (backward := Backward.failed(evidence)) is None:
        return
    freed = backward.complaining("a second time")
    numbered = {autograd_graph.number(node): node for node in freed or backward.nodes}
    passes = [p for p in backward.trail.passes if p.numbers & numbered.keys() and not _keeps_graph(p.call)]
    if not passes:
        yield carried_state(backward, freed) or _freed_elsewhere(backward, list(freed))
        return
    first = next((done for done in passes if done.call is backward.call), passes[0])
    shared = [node for number, node in numbered.items() if number in first.numbers]
    graphs, edit = backward.graphs(shared), Editor(evidence)
    if first.call is backward.call:
        if finding := carried_state(backward, shared):
            yield finding
            return
        makers = backward.trail.makers(shared[-1])
        made = f"`{tree.brief(makers[0])}`" if makers else "Part of the loss"
        cause = f"{made} is computed once, and the first `{tree.brief(first.call)}` frees its graph."
        leaves = map(autograd_graph.leaf, autograd_graph.behind(shared))
        if stepped := optimizer_of(evidence, [leaf for leaf in leaves if leaf is not None]):
            advice = (
                f"`{stepped[0]}` steps the weights behind it, so compute it inside the loop, or detach it."
            )
            yield evidence.finding(
                makers[0] if makers else first.call, _TITLE, f"{cause} {advice}", None, graphs
            )
            return
    else:
        cause = (
            f"`{tree.brief(first.call)}` frees the part of the graph that it shares with "
            f"`{tree.brief(backward.call)}` ({autograd_trail.place(backward.call)})."
        )
    if not backward.can_redo(shared):
        yield evidence.finding(first.call, _TITLE, f"{cause} {_RUN_AGAIN}", None, graphs)
        return
    edit.set_keyword(first.call, "retain_graph", "True")
    fix = edit.fix("Keep the graph for the later pass.", redo=True)
    yield evidence.finding(first.call, _TITLE, cause, fix, graphs)


_RUN_AGAIN = "An earlier cell made it. Give the first pass `retain_graph=True`, and run both cells again."


def _keeps_graph(call: Any) -> bool:
    word = tree.keyword(call, "retain_graph") or tree.keyword(call, "create_graph")
    return bool(word and tree.constant(word.value))


def _freed_elsewhere(backward: Backward, freed: list[Any]) -> Any:
    cause = f"Another backward pass has already been through the graph behind `{tree.brief(backward.call)}`."
    advice = "Run the forward pass again, or give the first pass `retain_graph=True`."
    return backward.evidence.finding(backward.call, _TITLE, f"{cause} {advice}", None, backward.graphs(freed))
