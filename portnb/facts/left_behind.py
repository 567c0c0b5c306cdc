"""Which variables still hold the parameters that a model had before a plain cell moved it to XLA?"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from portnb.facts import dataflow, effects, sharing
from portnb.facts import values as known
from portnb.facts.answer import Answer, every, no, unknown, yes
from portnb.facts.evidence import MISSING, Evidence
from portnb.live import holders, objects
from portnb.source import flow, scopes, tree


class Holder(NamedTuple):
    use: ast.Name  # where the cell reads it
    model: ast.expr  # from which it has the old parameters


def used_by_cell(evidence: Evidence) -> Iterator[Holder]:
    present = {id(p): p for layer in evidence.layers() for p in layer._parameters.values() if p is not None}
    if not any(parameter.is_xla for parameter in present.values()):
        return
    for use in inherited(evidence):
        held = [t for t in holders.held(evidence.value(use)) if objects.is_instance(t, "torch.nn.Parameter")]
        old = [parameter for parameter in held if parameter.is_cpu and id(parameter) not in present]
        if old and (model := next(_sources(evidence, use, held, old), None)):
            yield Holder(use, model)


def inherited(evidence: Evidence) -> list[ast.Name]:
    """One read of each variable that the cell has from an earlier one."""
    program = evidence.program
    names = (n for n in flow.runs(program, [program.cell.tree]) if isinstance(n, ast.Name))
    reads = (n for n in names if isinstance(n.ctx, ast.Load) and n.id in evidence.variables)
    old = (
        n for n in reads if scopes.is_global(n) and any(map(program.has_run, dataflow.reaching(program, n)))
    )
    return list({name.id: name for name in old}.values())


def _sources(evidence: Evidence, use: ast.Name, held: list[Any], old: list[Any]) -> Iterator[ast.expr]:
    """The models on XLA that it comes from, by no call that makes a copy, and of which it holds nothing now."""
    for node in dataflow.upstream(evidence.program, use):
        model = tree.receiver(node) if tree.method_name(node) == "parameters" else node
        parameters = list(live.parameters()) if objects.is_module(live := evidence.value(model)) else []
        is_like = {p.shape for p in parameters if p.is_xla}.intersection(p.shape for p in old)
        if is_like and set(parameters).isdisjoint(held) and not is_same_model(evidence, model).is_no:
            memory = frozenset(place for p in (*parameters, *old) for place in known.memory_of(p))

            def copies(part: ast.expr, memory: known.Memory = memory) -> bool:
                return isinstance(part, ast.Call) and not known.overlap(
                    sharing.memory(evidence, part), memory
                )

            yield from [model] * (node in dataflow.upstream(evidence.program, use, copies))


def is_same_model(evidence: Evidence, model: ast.expr) -> Answer:
    """Whether its variable has since been assigned only itself, as by `model = model.to(device)`."""
    program, root = evidence.program, tree.root_name(model)
    bindings = filter(program.has_run, program.every_binding(root.id, root) if root else ())
    return every(_keeps_it(evidence, b) for b in bindings if program.order(b) > program.order(model))


def _keeps_it(evidence: Evidence, name: Any) -> Answer:
    source, live = scopes.assigned(name), evidence.value(name)
    if source is None or name.id not in tree.names_read(source):
        return no()
    given = effects.values_of(evidence, source)
    if not all(value.live is live for value in given):
        return unknown(f"`{tree.brief(source)}` may give another model")
    return no() if any(isinstance(place, ast.AST) for value in given for place in value.own) else yes()


def taken_again(evidence: Evidence, use: ast.Name) -> Any:
    """What the variable's one assignment gives now, if that only reads, and gives the same values. Or MISSING."""
    bindings = evidence.program.bindings(use.id, use)
    source = scopes.assigned(bindings[0]) if len(bindings) == 1 else None
    if source is not None and not tree.function_of(source) and effects.of(evidence, source).only().is_yes:
        with suppress(Exception):  # a name in it may be gone
            old, new = evidence.value(use), eval(ast.unparse(source), evidence.namespace)
            pytree = objects.lookup("torch.utils._pytree")
            (before, form), (after, new_form) = pytree.tree_flatten(old), pytree.tree_flatten(new)
            if form == new_form and all(map(_follows, before, after)):
                return new
    return MISSING


def _follows(old: Any, new: Any) -> bool:
    if type(old) is not type(new) or not objects.is_tensor(old):
        return type(old) is type(new) in (str, int, float) and old == new
    return new.is_xla and old.grad is None and old.detach().equal(objects.copy_to(new))
