"""An optimizer holds parameters that no model uses any more.

The model was built again, given a new layer, or moved inside other code, after its optimizer was made. The
optimizer goes on stepping the old tensors, and nothing raises. This is checked on the live objects when a loop
first uses the optimizer, so it does not matter how it came about.

    +optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
     for batch in loader:

That fix is offered, since the optimizer's state starts anew. Where the model was only moved, a safe fix hands
the optimizer the moved parameters, with `follow_the_move(optimizer, model)`, a short function pasted above it.
"""

from __future__ import annotations

import ast
from functools import partial
from typing import Any

from portnb.live import objects, orphans
from portnb.model import Fix
from portnb.rules import Editor, Evidence, Findings, Site, on_reach
from portnb.source import flow, layout, tree
from portnb.source.program import Program

SOURCES = ("https://github.com/pytorch/xla/issues/1623",)


def _uses(program: Program) -> list[ast.Call]:
    return program.methods("zero_grad", "step")


class _Seen(set[int]):
    """The ids of the optimizers that have been looked at."""


@on_reach(_uses, needs="torch")
def holds_orphans(evidence: Evidence, call: ast.Call) -> Findings:
    node = tree.receiver(call)
    optimizer, seen = evidence.value(node), evidence.observations.of(_Seen)
    if not objects.is_optimizer(optimizer) or id(optimizer) in seen:
        return
    seen.add(id(optimizer))
    if not (lost := orphans.orphans(optimizer, evidence.variables)):
        return
    trained = {id(p) for o in objects.optimizers(evidence.variables).values() for p in objects.tensors_in(o)}
    sizes = {parameter.shape[1:] for parameter in lost}
    builds = _builds(evidence, node)
    named = [evidence.value(part) for build in builds for part in ast.walk(build)]
    candidates = {
        path: model
        for path, model in objects.modules(evidence.variables).items()
        if sizes & {p.shape[1:] for p in model.parameters() if id(p) not in trained and p.requires_grad}
    }
    # The model that the optimizer was built from, or else the one that the loop has at hand.
    at_hand = list(objects.modules(evidence.site.variables.maps[0]).values())  # type: ignore[attr-defined]
    for known in (named, at_hand):
        if len(meant := [path for path, model in candidates.items() if any(model is v for v in known)]) == 1:
            break
    else:
        return  # not-learning reports it, with no guess at a fix
    path, model = meant[0], candidates[meant[0]]
    moved = orphans.were_moved(lost, optimizer, model)
    if not (moved or optimizer.state or any(parameter.grad is None for parameter in lost)):
        return  # they get gradients, from a model that is out of sight
    cause = (
        f"`{path}` was {'moved' if moved else 'built again or changed'} after `{tree.brief(node)}` was made. "
        f"{len(lost)} of the optimizer's {len(objects.tensors_in(optimizer))} parameters are no longer the "
        "model's, so its own would never change."
    )
    fix = _follow(evidence, node, model) if moved else _rebuild(evidence, node)
    yield evidence.finding(call, "The optimizer holds parameters that the model no longer uses", cause, fix)


def _builds(evidence: Evidence, optimizer: ast.expr) -> list[ast.expr]:
    return [origin for origin in flow.origins(evidence.program, optimizer) if isinstance(origin, ast.Call)]


def _start_of_training(site: Site) -> ast.stmt:
    """The outermost statement, in a frame's own function, around the place where it stands."""
    around = (a for a in (site.statement, *tree.ancestors(site.statement)) if isinstance(a, ast.stmt))
    return [statement for statement in around if tree.function_of(statement) is tree.function_of(site.node)][
        -1
    ]


def _follow(evidence: Evidence, node: ast.expr, model: Any) -> Fix | None:
    optimizer = evidence.value(node)
    for site in evidence.stack:
        names = [name for name, value in objects.optimizers(site.variables).items() if value is optimizer]
        names += [tree.text(node)] * (site is evidence.site)
        models = [name for name, value in objects.modules(site.variables).items() if value is model]
        if names and models:
            edit, start = Editor(evidence), _start_of_training(site)
            read = tree.names_read(ast.parse(f"{names[0]}, {models[0]}"))
            loops = (
                loop for loop in tree.loops_around(site.statement) if not read & tree.names_written(loop)
            )
            edit.before(
                [site.statement, *loops][-1],
                f"{edit.recipe('placement.follow_the_move', start)}({names[0]}, {models[0]})",
            )
            return edit.fix(
                "Hand the optimizer the moved parameters.", live=partial(orphans.follow, optimizer, model)
            )
    return None


def _rebuild(evidence: Evidence, node: ast.expr) -> Fix | None:
    builds, optimizer = _builds(evidence, node), evidence.value(node)
    scheduled = any(
        "initial_lr" in group for group in optimizer.param_groups
    )  # by a scheduler of the old one
    site = evidence.site_of(builds[0]) if len(builds) == 1 else None
    if site is None and len(builds) == 1 and not tree.function_of(builds[0]):
        site = evidence.stack[0]
    if site is None or scheduled or not isinstance(tree.parent(builds[0]), ast.Assign):
        return None
    edit = Editor(evidence)
    edit.before(_start_of_training(site), layout.dedented(tree.statement_of(builds[0])))
    risk = "The optimizer's state starts anew, and it trains layers that it did not."
    return edit.offer(
        "Build the optimizer again, before it is used.",
        risk,
        live=partial(_run_again, builds[0], optimizer, site),
    )


def _run_again(build: ast.expr, optimizer: Any, site: Site) -> None:
    """The running code holds the old object, so that takes over the new one's contents."""
    vars(optimizer).update(vars(eval(ast.unparse(build), dict(site.variables))))
