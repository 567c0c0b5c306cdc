"""State that a loop carries from one backward pass to the next, with its old graph attached."""

from __future__ import annotations

import ast
from collections.abc import Collection
from functools import partial
from typing import Any

from portnb.facts.step_records import StepRecords
from portnb.live import objects
from portnb.model import Finding
from portnb.rules import Editor, Evidence, Site
from portnb.rules.autograd._failure import Backward
from portnb.source import tree


def carried_state(backward: Backward, failing: Collection[Any]) -> Finding | None:
    evidence = backward.evidence
    for site in reversed(evidence.stack):
        for loop in tree.loops_around(site.statement):
            carried = _variables(backward, site, loop) | _attributes(backward, site)
            if not carried:
                continue
            edit = Editor(evidence)
            lines = [f"{name} = {_detached(name, value)}" for name, (_, value) in carried.items()]
            edit.after(site.statement, "\n".join(lines))
            names = " and ".join(f"`{name}`" for name in carried)
            cause = (
                f"The loop carries {names} into its next iteration with the graph of the last, so "
                f"`{tree.brief(backward.call)}` goes back into steps that are already over."
            )
            risk = "Gradients then stop at the start of each iteration, as in truncated backpropagation through time."
            fix = edit.offer(
                f"Detach {names} after each backward pass.",
                risk,
                live=partial(_detach_records, evidence),
                redo=True,
            )
            at = next(iter(carried.values()))[0]
            return evidence.finding(
                at, "A carried state keeps its old graph", cause, fix, backward.graphs(failing)
            )
    return None


def _detach_records(evidence: Evidence) -> None:
    """The step is done again from the state that it began with, which the new lines would have detached."""

    def detached(value: Any) -> Any:
        return (
            objects.lookup("torch.utils._pytree.tree_map_only")(
                objects.lookup("torch.Tensor"), lambda t: t.detach(), value
            )
            if _has_graph(value)
            else value
        )

    for record in evidence.observations.of(StepRecords).values():
        record.variables = {name: detached(value) for name, value in record.variables.items()}
        record.attributes[:] = [(owner, name, detached(value)) for owner, name, value in record.attributes]


def _has_graph(value: Any) -> bool:
    if objects.is_tensor(value):
        return value.grad_fn is not None
    parts = list(value.values()) if type(value) is dict else value if type(value) in (list, tuple) else []
    return any(map(_has_graph, parts)) and all(objects.tensors_in(part) for part in parts)


def _variables(backward: Backward, site: Site, loop: ast.stmt) -> dict[str, tuple[ast.AST, Any]]:
    """Names behind the loss that get a first value outside the loop, and their next inside it."""
    found: dict[str, tuple[ast.AST, Any]] = {}
    for node in backward.upstream:
        if (
            isinstance(node, ast.Name)
            and tree.contains(loop, node)
            and _has_graph(site.variables.get(node.id))
        ):
            bindings = backward.evidence.program.bindings(node.id, node)
            inside = [binding for binding in bindings if tree.contains(loop, binding)]
            if inside and len(inside) < len(bindings):
                found[node.id] = inside[0], site.variables[node.id]
    return found


def _attributes(backward: Backward, site: Site) -> dict[str, tuple[ast.AST, Any]]:
    """Attributes that a method reads and then writes, as in `out, self.hidden = self.rnn(x, self.hidden)`."""
    program, stores = backward.evidence.program, {}
    reads = [node for node in backward.upstream if isinstance(node, ast.Attribute)]
    for store in program.nodes(ast.Attribute):
        if isinstance(store.ctx, ast.Store) and (function := tree.function_of(store)):
            end = tree.span(tree.statement_of(store))[1]
            if any(
                tree.same(r, store) and tree.function_of(r) is function and tree.span(r)[0] < end
                for r in reads
            ):
                stores[store.attr] = store
    paths = dict(objects.survey(site.variables)) if stores else {}
    for path, model in list(paths.items()):
        for name, layer in model.named_modules() if objects.is_module(model) else ():
            inner = f"{path}.get_submodule({name!r})" if name else path
            known = {id(value) for value in paths.values()}
            paths |= {f"{inner}.{k}": v for k, v in vars(layer).items() if k in stores and id(v) not in known}
    held = {path: value for path, value in paths.items() if "." in path and _has_graph(value)}
    return {
        path: (stores[name], value)
        for path, value in held.items()
        if (name := path.rpartition(".")[2]) in stores
    }


def _detached(name: str, value: Any, depth: int = 0) -> str:
    if objects.is_tensor(value):
        return f"{name}.detach()"
    part = "part" + "_" * depth
    if isinstance(value, dict):
        entry = _detached(part, next(iter(value.values())), depth + 1)
        return f"{{key: {entry} for key, {part} in {name}.items()}}"
    each = f"{_detached(part, value[0], depth + 1)} for {part} in {name}"
    return f"tuple({each})" if isinstance(value, tuple) else f"[{each}]"
