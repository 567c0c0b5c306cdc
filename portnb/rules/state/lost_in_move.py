"""Tied weights, gradient hooks and parameters' attributes are lost when a model moves to XLA.

The move makes a new parameter for each layer. Two layers that shared one now train two, and hooks and
attributes stay behind on the old tensors. Nothing raises.

     model = LanguageModel().to(device)
    +model.head.weight = model.embedding.weight

With hooks or attributes, the move becomes `move_model_intact(model, device)`, a function pasted above it.

The fix is safe: it is what the same code does on a GPU. Weights that came apart in an earlier cell and have
since been trained apart are tied again only on request.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from portnb.facts import placement
from portnb.fixes import module_move
from portnb.live import moves, objects
from portnb.model import Finding
from portnb.rules import Editor, Evidence, Findings, on_move, on_source
from portnb.source import flow, tree

SOURCES = ("https://github.com/Lightning-AI/pytorch-lightning/issues/2705",)


@on_move(after="optimizer-before-move")
def about_to_lose(evidence: Evidence, call: ast.Call, module: Any) -> Findings:
    if module_move.changes_device(evidence, call, module) and not _is_tied_again(call):
        yield from _finding(
            evidence,
            call,
            module,
            module_move.ties(module),
            module_move.redirect(module, tree.method_name(call), []),
        )


@on_source(after="optimizer-before-move")
def in_source(evidence: Evidence) -> Findings:
    """Moves in earlier cells, whose objects are alive, and ties that the class itself shows."""
    for call in evidence.program.methods("to"):
        ran = evidence.program.has_run(call)
        if not (ran or evidence.namespace is None) or _is_tied_again(call):
            continue
        model = evidence.value(moves.target_of(call) or tree.receiver(call))
        kept = module_move.ties(model) if objects.is_module(model) else []
        ties = kept or list(_declared_ties(evidence, call))
        if (ties or objects.is_module(model)) and placement.destination(evidence, call) == "xla":
            broken = objects.is_module(model) and ties and not kept
            if broken and not all(_has(model, name) for names in ties for name in names):
                continue
            live = partial(_tie, model, ties, evidence) if broken else None
            yield from _finding(
                evidence, call, model, ties, live, apart=bool(broken) and _differ(model, ties)
            )


def _finding(
    evidence: Evidence, call: ast.Call, model: Any, ties: list[list[str]], live: Any, apart: bool = False
) -> Iterator[Finding]:
    hooked, marked = (
        (module_move.hooked(model), module_move.marked(model)) if objects.is_module(model) else ([], [])
    )
    if evidence.program.has_run(call) and not _set_before(evidence, call):
        hooked = marked = []  # they were put there after the move
    losses = [f"the tie between `{names[0]}` and `{names[1]}`" for names in ties[:2]]
    losses += [f"the gradient hook on `{name}`" for name in hooked[:1]] + [
        f"the attributes of `{name}`" for name in marked[:1]
    ]
    if not losses or not module_move.can_rewrite(call):
        return
    holder = moves.target_of(call) or (
        tree.receiver(call) if isinstance(tree.parent(call), ast.Expr) else None
    )
    if (
        isinstance(holder, (ast.Name, ast.Attribute))
        and not hooked
        and not marked
        and sum(map(len, ties)) <= 4
    ):
        edit, summary = Editor(evidence), "Tie the weights again after the move."
        path = partial(_path, tree.text(holder))
        edit.after(
            call, "\n".join(f"{path(other)} = {path(names[0])}" for names in ties for other in names[1:])
        )
    else:
        edit, summary = module_move.rewrite(evidence, call, model), "Move the model in a way that keeps them."
    risk = "The two have been trained apart, and the second one's values are dropped."
    fix = edit.offer(summary, risk, live=live) if apart else edit.fix(summary, live=live)
    cause = f"`{tree.brief(call)}` makes a new parameter for each layer, which drops {' and '.join(losses)}."
    yield evidence.finding(
        call, "Tied weights come apart" if ties else "The move drops what was set on parameters", cause, fix
    )


def _path(holder: str, name: str) -> str:
    return holder + "".join(f"[{part}]" if part.isdigit() else f".{part}" for part in name.split("."))


def _set_before(evidence: Evidence, call: ast.Call) -> bool:
    hooks = evidence.program.methods(*module_move.HOOKS)
    return any(evidence.program.order(hook) < evidence.program.order(call) for hook in hooks)


def _is_tied_again(call: ast.Call) -> bool:
    """Whether one of the next statements ties weights."""
    block, statement = tree.block_of(tree.statement_of(call)), tree.statement_of(call)
    following = block[block.index(statement) + 1 :][:3]
    return any(
        re.fullmatch(r".*\.tie_weights\(\)|.+\.(weight|bias)\w* = [\w.\[\]]+", tree.text(s))
        for s in following
    )


def _declared_ties(evidence: Evidence, call: ast.Call) -> Iterator[list[str]]:
    """`self.head.weight = self.embedding.weight`, in the `__init__` of the model's class."""
    for owner in flow.classes_of(evidence.program, tree.receiver(call))[:1]:
        for method in (
            item for item in owner.body if isinstance(item, ast.FunctionDef) and item.name == "__init__"
        ):
            for statement in method.body:
                if tie := re.fullmatch(
                    r"self\.([\w.]+\.weight) = self\.([\w.]+\.weight)", tree.text(statement)
                ):
                    yield [tie[2], tie[1]]


def _has(model: Any, name: str) -> bool:
    return name in dict(model.named_parameters(remove_duplicate=False))


def _differ(model: Any, ties: list[list[str]]) -> bool:
    values = [[objects.copy_to(model.get_parameter(name)) for name in names] for names in ties]
    return any(not first.equal(other) for first, *others in values for other in others)


def _tie(model: Any, ties: list[list[str]], evidence: Evidence) -> None:
    optimizers = list(filter(objects.is_optimizer, moves.holders(model, evidence.variables).values()))
    for first, *others in ties:
        for name in others:
            dropped = model.get_parameter(name)
            layer, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(layer), attribute, model.get_parameter(first))
            for optimizer in optimizers:
                optimizer.state.pop(dropped, None)
                for group in optimizer.param_groups:
                    group["params"] = [held for held in group["params"] if held is not dropped]
