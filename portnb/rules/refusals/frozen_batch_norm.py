"""XLA cannot run `backward()` through a BatchNorm layer that is in evaluation mode.

That is met in fine-tuning with frozen statistics, saliency maps, adversarial examples and style transfer. The
message speaks of "the size of mean" and an "offset factor".

    +allow_frozen_batch_norm(model)
     model(images).sum().backward()

That short function, pasted above, gives each BatchNorm layer a hook which computes its evaluation-mode output
by the formula. The layers and the checkpoint's keys stay as they are.

The fix is safe: values and gradients are the same.
"""

from __future__ import annotations

import ast
from functools import partial
from typing import Any

from portnb.live import objects
from portnb.rules import Editor, Evidence, Findings, Site, on_error
from portnb.source import flow, tree


@on_error(r"size of mean should be compatible with feature count, but the size of offset factor is 0")
def in_evaluation_mode(evidence: Evidence) -> Findings:
    edit, models, seen = Editor(evidence), dict[str, Any](), set[Any]()
    for site in evidence.stack:
        for path, model in objects.modules(site.variables).items():
            frozen = {layer for layer in model.modules() if _is_frozen(layer)} - seen
            if frozen and "xla" in objects.devices_of(model) and (start := _first_use(evidence, site, path)):
                edit.before(start, f"{edit.recipe('batch_norm.allow_frozen_batch_norm', start)}({path})")
                models[path] = model
                seen |= frozen
    names = " and ".join(f"`{path}`" for path in models) or "The model"
    cause = f"{names} holds BatchNorm in evaluation mode, and XLA's backward pass needs a training batch's statistics."
    summary, live = "Compute those layers by their formula.", partial(_allow, list(models.values()))
    fix = edit.fix(summary, live=live, redo=True) if models else None
    yield evidence.finding(evidence.site.node, "XLA cannot differentiate frozen BatchNorm", cause, fix)


def _is_frozen(layer: Any) -> bool:
    return objects.is_instance(layer, "torch.nn.modules.batchnorm._BatchNorm") and not layer.training


def _first_use(evidence: Evidence, site: Site, path: str) -> ast.stmt | None:
    """The first statement of a frame's own code that reads a model after it was last assigned."""
    name, found = path.partition(".")[0].partition("[")[0], None
    for statement in tree.scope_of(site.statement).body:  # type: ignore[attr-defined]
        nodes = [] if isinstance(statement, tree.SCOPES) else flow.runs(evidence.program, [statement])
        if name in tree.names_written(statement) and not tree.contains(statement, site.statement):
            found = None
        elif found is None and any(isinstance(node, ast.Name) and node.id == name for node in nodes):
            found = statement
        if tree.contains(statement, site.statement):
            break
    return found


def _allow(models: list[Any]) -> None:
    from portnb.recipes.batch_norm import allow_frozen_batch_norm

    for model in models:
        allow_frozen_batch_norm(model)
