"""How a cell goes on after a fix: which statement is tried again, what is redone first, and what is put back."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from portnb.engine import retry
from portnb.engine.redo import Redo, Slicer, Start, put_back_by
from portnb.engine.retry import Refusal, Retry, insist
from portnb.facts import effects
from portnb.facts.effects import Effects
from portnb.facts.evidence import Evidence, Site
from portnb.facts.step_records import FirstTry, StepRecord, StepRecords
from portnb.live import autograd_graph, autograd_trail, frames, objects, step_state
from portnb.live.step_state import Gradients, RandomState
from portnb.model import Fix
from portnb.runtime.alignment import Successor, align
from portnb.source import tree
from portnb.source.ledger import Change

Run = Callable[[list[ast.stmt]], object]
Assign = Callable[[Mapping[str, Any]], object]


@dataclass
class Resumption:
    retry: Retry
    start: Start = field(default_factory=Start)  # of the statement that is tried again
    redo: Redo = field(default_factory=Redo)
    gradients: Gradients | None = None  # from before a backward pass that will run again
    first_try: FirstTry | None = None

    def prepare(self, run: Run) -> list[Any]:
        """Put things back and redo the step. Returns the handles of hooks that wait for the retry."""
        frame = self.retry.site.frame
        perform(self.redo, run, frames.variables(frame), partial(frames.write, frame))
        _put_back(self.start, partial(frames.write, frame))
        if self.retry.failed_layer is not None:
            step_state.uncount(self.retry.failed_layer)
        handles = step_state.skip_statistics(self.retry.layers)
        return handles + (self.gradients.restore() if self.gradients else [])


def perform(redo: Redo, run: Run, variables: Mapping[str, Any], assign: Assign) -> None:
    """Run a redo's statements, each from the state that it first ran in."""
    now, kept = RandomState(), {name: variables[name] for name in redo.kept if name in variables}
    handles = step_state.skip_statistics(dict.fromkeys(redo.layers, math.inf))
    try:
        for statements, start in redo.statements:
            _put_back(start, assign)
            if statements:  # the fix may have taken it out
                run(statements)
    finally:
        for handle in handles:
            handle.remove()
    assign(kept)
    now.restore()


def _put_back(start: Start, assign: Assign) -> None:
    record = start.record
    if record.random:
        record.random.restore()
    assign(record.variables)
    for owner, name, value in record.attributes:
        if (id(owner), name) in start.attributes:
            vars(owner)[name] = value


def after_error(evidence: Evidence, fix: Fix, changes: list[Change], runtime: object) -> Resumption:
    """Raises `Refusal` if there is no way to go on in which nothing happens twice and nothing is lost."""
    index = retry.place(evidence, fix, runtime)
    for outer in range(index + 1) if fix.redo else ():
        site = evidence.stack[outer]
        if outer == index or retry.is_watched(site, runtime):
            slicer = Slicer(evidence, site, fix, _successors(changes))
            try:
                if (redo := slicer.plan()).statements or outer == index:
                    return _resumption(evidence, outer, fix, redo)
            except Refusal:
                if outer == index or _feeds(slicer, site):
                    raise
    return _resumption(evidence, index, fix, Redo())


def _feeds(slicer: Slicer, site: Site) -> bool:
    """Whether the fix changes a value that a call is given."""
    return any(tree.names_written(statement) & tree.names_read(site.statement) for statement in slicer.fixed)


def while_running(evidence: Evidence, fix: Fix, changes: list[Change], has_ended: bool) -> Resumption:
    """For a fix that is found as a statement begins, or once it `has_ended`."""
    site, records = evidence.site, evidence.observations.of(StepRecords)
    plan = Resumption(Retry(site), redo=Slicer(evidence, site, fix, _successors(changes)).plan())
    if has_ended:
        plan.gradients = _gradients(evidence, site)
        does = effects.of(evidence, site.statement).apart_from_gradients()
        plan.start = Start.of(does, records.get(site.statement) or StepRecord())
        insist(effects.can_repeat(does, put_back_by([plan.start], does)))
        plan.start.attributes -= plan.redo.stored
        plan.retry.layers = retry.counted(evidence, site.statement, does.layers)
    return plan


def at_end(evidence: Evidence, fix: Fix, changes: list[Change]) -> Redo:
    return Slicer(evidence, None, fix, _successors(changes)).plan()


def _successors(changes: list[Change]) -> dict[ast.stmt, Successor]:
    return {statement: successor for old, new in changes for statement, successor in align(old, new).items()}


def _resumption(evidence: Evidence, index: int, fix: Fix, redo: Redo) -> Resumption:
    statement = evidence.stack[index].statement
    record = evidence.observations.of(StepRecords).get(statement) or StepRecord()
    does = effects.of(evidence, statement) if record.attributes else Effects(())
    start = Start.of(does, record)
    plan = retry.plan(evidence, index, fix, put_back_by([start], does) if record.attributes else set())
    # Its variables have not been assigned yet, and a live action may have moved them since.
    first_try = FirstTry(None if plan.draws_again else record.random, record.attributes, frozenset())
    record = StepRecord(record.random if plan.draws_again else None, {}, record.attributes)
    start = Start(record, start.attributes - redo.stored)
    if start.attributes and (kept := start.attributes & effects.of(evidence, *plan.reused).memory("store")):
        if kept & effects.of(evidence, statement, without=plan.reused).memory("store"):
            raise Refusal(f"a part of `{tree.brief(statement)}` would happen twice")
        start.attributes -= kept  # assigned by the parts that do not run again
        first_try.assigned = kept
    passes = [
        site for site in evidence.stack[index:] if autograd_trail.differentiated(evidence.program, site.node)
    ]
    gradients = _gradients(evidence, passes[0]) if passes and fix.retry is None else None
    return Resumption(plan, start, redo, gradients, first_try if plan.reused else None)


def _gradients(evidence: Evidence, site: Site) -> Gradients | None:
    """The record of the gradients before a backward pass that has begun, if it is enough to put them back."""
    losses = [autograd_trail.differentiated(evidence.program, node) for node in tree.walk(site.statement)]
    if not any(losses):
        return None
    nodes = autograd_graph.walk([evidence.value(loss) for loss in losses])
    leaves = [leaf for leaf in map(autograd_graph.leaf, nodes) if leaf is not None]
    record = evidence.observations.of(StepRecords).get(site.statement)
    gradients = record.gradients if record and record.gradients else Gradients([])
    held = {id(value) for _, value in objects.survey(evidence.variables)}
    if any(
        id(leaf) in held or objects.is_instance(leaf, "torch.nn.Parameter")
        for leaf in gradients.unrecorded(leaves)
    ):
        raise Refusal(f"`{tree.brief(site.statement)}` may have added to gradients, and cannot be taken back")
    reached = [leaf for leaf, _ in gradients.reached()]
    hooks = [
        h
        for leaf in reached
        for kept in (leaf._backward_hooks, leaf._post_accumulate_grad_hooks)
        for h in (kept or {}).values()
    ]
    hooks += [hook for layer in evidence.layers() for hook in layer._backward_hooks.values()]
    functions = {getattr(node, "_forward_cls", None) for node in nodes}  # of each `autograd.Function`
    hooks += [function.backward for function in functions if function and objects.is_users(function)]
    insist(effects.can_repeat(effects.of_nodes(evidence, [], [(hook, site.node) for hook in hooks])))
    return gradients
