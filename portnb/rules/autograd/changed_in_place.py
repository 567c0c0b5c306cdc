"""A tensor that the backward pass needs was changed in place after it was saved.

The error comes from `backward()`, but the fault is the `+=`, the assignment to a slice, the method ending in
`_`, the layer with `inplace=True` or the optimizer step before it. portnb finds that line from the tensor's
version counter and its place in the autograd graph.

     out = torch.relu(self.dense(x))
    -out += x
    +out = out + x

The fix is safe. If another variable holds the tensor too, the op that saved it gets a `.clone()` instead, so
that both still see the change. Where an optimizer stepped too early, as in old GAN loops, running the forward pass
again with the new weights is offered.
"""

from __future__ import annotations

import ast
import math
import re
from dataclasses import dataclass
from typing import Any

from portnb.facts import training
from portnb.facts.answer import Answer
from portnb.live import autograd_graph, autograd_trail, objects
from portnb.live.autograd_graph import inputs, number, op_name, with_bases
from portnb.live.autograd_trail import Change
from portnb.model import Finding, Fix
from portnb.rules import Editor, Evidence, Findings, on_error
from portnb.rules.autograd import _out_of_place
from portnb.rules.autograd._carried import carried_state
from portnb.rules.autograd._failure import Backward, optimizer_of
from portnb.source import tree

SOURCES = ("https://github.com/AggMan96/RK-Net/issues/9", "https://github.com/leftthomas/SRGAN/issues/89")
_MESSAGE = "modified by an inplace operation"
_DETAILS = re.compile(r"\[([\d, ]*)\]\].*is at version (\d+); expected version (\d+)", re.DOTALL)
_TITLE = "A saved tensor was changed in place"
# The layers behind ops whose name is not their own.
_LAYERS = {"Mul": r"\w*Dropout\w*", "Hardtanh": "Hardtanh|ReLU6", "Elu": "S?ELU", "RreluWithNoise": "RReLU"}


@dataclass(frozen=True)
class _Stale:
    """A tensor that a node saved, and that has changed since."""

    node: Any
    shape: tuple[int, ...]
    version: int
    expected: int
    has_history: bool

    @property
    def origins(self) -> list[Any]:
        """The nodes that may have made it: the saver itself, its inputs, and what they view."""
        return [self.node, *(base for source in inputs(self.node) for base in with_bases(source))]

    @property
    def weight(self) -> Any:
        """The tensor that learns, if that is what has changed."""
        leaves = (leaf for origin in self.origins if (leaf := autograd_graph.leaf(origin)) is not None)
        return next(
            (x for x in leaves if x._version == self.version and x.numel() == math.prod(self.shape)), None
        )


@on_error(_MESSAGE, needs="torch")
def changed_in_place(evidence: Evidence) -> Findings:
    if (backward := Backward.failed(evidence)) is None:
        return
    stale = [
        _Stale(
            node,
            tuple(map(int, re.findall(r"\d+", said[1]))),
            int(said[2]),
            int(said[3]),
            "output" in said[0],
        )
        for node, message in backward.complaining(_MESSAGE).items()
        if (said := _DETAILS.search(message))
    ]
    culprits: dict[ast.expr, tuple[Change, list[_Stale]]] = {}
    for one in stale:
        if one.weight is None and (change := _culprit(backward, one)):
            culprits.setdefault(change.node, (change, []))[1].append(one)
    if culprits:
        yield from (_by_statement(backward, change, victims) for change, victims in culprits.values())
    else:
        yield (
            _by_optimizer(backward, stale)
            or _by_layer(backward, stale)
            or _by_earlier_iteration(backward, stale)
            or _unexplained(backward, stale)
        )


def _culprit(backward: Backward, stale: _Stale) -> Change | None:
    """The first recorded change, after the tensor was saved, that fits its version and its place or shape."""
    origins = set(map(number, stale.origins))
    timely = [
        change
        for change in backward.trail.changes
        if change.visit.end > number(stale.node) and stale.expected < change.version <= stale.version
    ]
    linked = (change for change in timely if change.previous in origins)
    alike = (
        change
        for change in timely
        if change.previous is None and stale.shape in change.shapes and change.tracked == stale.has_history
    )
    return next(linked, None) or next(alike, None)


def _saved_by(backward: Backward, stale: _Stale) -> str:
    makers = backward.trail.makers(stale.node)
    where = f" ({autograd_trail.place(makers[-1])})" if makers else ""
    return f"a {stale.shape} tensor that `{op_name(stale.node)}`{where} saved for the backward pass"


def _by_statement(backward: Backward, change: Change, victims: list[_Stale]) -> Finding:
    edit, node = Editor(backward.evidence), change.node
    shown = node if isinstance(node, ast.Call) else tree.statement_of(node)
    cause = f"`{tree.brief(shown)}` overwrites {_saved_by(backward, victims[0])}."
    summary, savers = _out_of_place.SUMMARY, {number(victim.node) for victim in victims}
    if change.sharing and all(_out_of_place.clone_what_was_saved(edit, n, change.previous) for n in savers):
        summary = "Let the op keep a copy of its own."
    else:
        edit = Editor(backward.evidence)
        _out_of_place.rewrite(edit, node, Answer(not change.sharing, change.sharing, "observed"))
    is_recorded = change.visit.grad_enabled or not change.tracked
    can_fix = edit.edits and is_recorded and backward.can_redo(victim.node for victim in victims)
    fix = edit.fix(summary, redo=True) if can_fix else None
    return backward.evidence.finding(node, _TITLE, cause, fix, backward.graphs([v.node for v in victims]))


def _by_optimizer(backward: Backward, stale: list[_Stale]) -> Finding | None:
    evidence = backward.evidence
    weights = {one: one.weight for one in stale if one.weight is not None}
    if not weights:
        return None
    nodes = [one.node for one in weights]
    if finding := carried_state(backward, nodes):
        return finding
    held = optimizer_of(evidence, weights.values())
    steps: list[ast.AST] = [
        step
        for step in training.optimizer_steps(evidence)
        if held and any(evidence.value(n) is held[1] for n in ast.walk(step) if isinstance(n, ast.expr))
    ]
    steps += [change.visit.statement for change in backward.trail.changes if change.is_weight]
    if not steps:
        return None
    step = next(
        (s for s in reversed(steps) if evidence.program.order(s) < evidence.program.order(backward.call)),
        steps[0],
    )
    cause = (
        f"`{tree.brief(step)}` changes the weights in {_saved_by(backward, next(iter(weights)))}, "
        f"and `{tree.brief(backward.call)}` still needs the old ones."
    )
    stepped = set(map(id, objects.tensors_in(held[1]) if held else weights.values()))
    users = [n for n in backward.nodes if any(id(autograd_graph.leaf(one)) in stepped for one in inputs(n))]
    fix = _forward_again(backward, tree.statement_of(step), nodes + users)
    return evidence.finding(step, "The weights were stepped too early", cause, fix, backward.graphs(nodes))


def _forward_again(backward: Backward, step: ast.stmt, nodes: list[Any]) -> Fix | None:
    """Repeat, after the step, the assignments from the stepped weights to the loss."""
    block = tree.block_of(step)
    makers = {statement for node in nodes for statement in backward.trail.makers(node)}
    needed = {tree.statement_of(node) for node in backward.upstream}
    again: list[ast.stmt] = []
    for statement in block[: block.index(step)]:
        renewed = {name for earlier in again for name in tree.names_written(earlier)}
        if statement in makers or (statement in needed and tree.names_read(statement) & renewed):
            reads, writes = tree.names_read(statement), tree.names_written(statement)
            if not isinstance(statement, ast.Assign) or (reads & writes) - renewed:
                return None
            again.append(statement)
    if not again:
        return None
    edit = Editor(backward.evidence)
    edit.after(step, "\n".join(ast.unparse(s) if "\n" in tree.text(s) else tree.text(s) for s in again))
    risk = "The loss is then that of the stepped weights. To use the old ones, step later instead."
    return edit.offer("Run that part of the forward pass again after the step.", risk, redo=True)


def _by_layer(backward: Backward, stale: list[_Stale]) -> Finding | None:
    """A layer with `inplace=True` shows in the graph as a later op on the saved tensor."""
    evidence, suspects = backward.evidence, {}
    for one in stale:
        origins = set(one.origins)
        for node in backward.nodes:
            if number(node) > number(one.node) and origins.intersection(inputs(node)[:1]):
                suspects[_LAYERS.get(op_name(node), op_name(node))] = one
    pattern = re.compile("|".join(suspects), re.IGNORECASE)
    layers = _out_of_place.in_place_layers(evidence, lambda name: bool(pattern.fullmatch(name)))
    if not layers:
        return None
    edit, name = Editor(evidence), next(iter(layers)).rpartition(".")[2]
    calls, live = _out_of_place.rewrite_layers(edit, layers)
    victim = next(one for kind, one in suspects.items() if re.fullmatch(kind, name, re.IGNORECASE))
    cause = f"`{name}(inplace=True)` overwrites {_saved_by(backward, victim)}."
    fix = edit.fix("Turn `inplace` off.", live=live, redo=True) if calls else None
    graphs = backward.graphs([one.node for one in stale])
    return evidence.finding(calls[0] if calls else backward.call, _TITLE, cause, fix, graphs)


def _by_earlier_iteration(backward: Backward, stale: list[_Stale]) -> Finding | None:
    """Only a statement's first runs are recorded. It may have been harmless then, as on a frozen layer."""
    for one in stale:
        suspects = {
            change.node: change
            for change in backward.trail.changes
            if not change.tracked
            and one.shape in change.shapes
            and one.expected < change.version <= one.version
        }
        if one.has_history and len(suspects) == 1:
            return _by_statement(backward, suspects.popitem()[1], [one])
    return None


def _unexplained(backward: Backward, stale: list[_Stale]) -> Finding:
    makers = backward.trail.makers(stale[0].node) if stale else []
    saved = _saved_by(backward, stale[0]) if stale else "a tensor that was saved for the backward pass"
    cause = f"Something changed {saved}. The change may be in a library or an earlier cell."
    at = makers[-1] if makers else backward.call
    return backward.evidence.finding(at, _TITLE, cause, None, backward.graphs([one.node for one in stale]))
