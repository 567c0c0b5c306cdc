"""What the rules about moving a module share: on XLA, `module.to(device)` makes new parameters."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from typing import Any

from portnb.facts import placement
from portnb.facts.evidence import Evidence
from portnb.fixes.editor import Editor
from portnb.live import moves, objects
from portnb.source import tree

HOOKS = ("register_hook", "register_post_accumulate_grad_hook")


def changes_device(evidence: Evidence, call: ast.Call, module: Any) -> bool:
    goal, parameter = placement.destination(evidence, call), next(module.parameters(), None)
    return parameter is not None and {goal, parameter.device.type} == {"cpu", "xla"}


def can_rewrite(call: ast.Call) -> bool:
    return len(call.args) + sum(word.arg != "non_blocking" for word in call.keywords) <= 1


def rewrite(evidence: Evidence, call: ast.Call, module: Any, optimizers: Sequence[str] = ()) -> Editor:
    """Turn `model.to(device)` into `move_model(model, device, *optimizers)`."""
    edit = Editor(evidence)
    given = placement.device_argument(evidence.program, call)
    arguments = [tree.text(given) if given else '"cpu"', *optimizers]
    start, end = tree.span(call)
    model = tree.receiver(call)
    edit.splice(call, start, tree.span(model)[0], f"{mover(edit, evidence, call, module)}(")
    edit.splice(call, tree.span(model)[1], end, f", {', '.join(arguments)})")
    return edit


def mover(edit: Editor, evidence: Evidence, at: ast.AST, module: Any) -> str:
    """Paste the shorter function that moves this module, or any of its program's, without a loss."""
    more = bool(evidence.program.methods(*HOOKS))
    if objects.is_module(module) and not more:
        lists = [h for h in moves.holders(module, evidence.variables).values() if type(h) is list]
        more = bool(lists or hooked(module) or marked(module))
    return edit.recipe("placement.move_model_intact" if more else "placement.move_model", at)


def redirect(module: Any, method: str, optimizers: Sequence[Any]) -> Callable[[], None]:
    """A live action for a call that has begun: this once, it does what the edited source says."""

    def move(device: Any = "cpu", **options: Any) -> Any:
        from portnb.recipes.placement import move_model_intact

        del vars(module)[method]
        return move_model_intact(module, device, *optimizers)

    return lambda: vars(module).update({method: move})


def ties(module: Any) -> list[list[str]]:
    """The names of each parameter that a module holds in more than one layer."""
    slots: dict[int, dict[tuple[int, str], str]] = {}
    for prefix, layer in module.named_modules():
        for name, parameter in layer._parameters.items():
            if parameter is not None:
                slots.setdefault(id(parameter), {})[id(layer), name] = f"{prefix}.{name}".lstrip(".")
    return [list(names.values()) for names in slots.values() if len(names) > 1]


def hooked(module: Any) -> list[str]:
    """The parameters that have a gradient hook."""
    return [
        name for name, p in module.named_parameters() if p._backward_hooks or p._post_accumulate_grad_hooks
    ]


def marked(module: Any) -> list[str]:
    """The parameters on which the user has set an attribute."""
    return [name for name, p in module.named_parameters() if any(not key.startswith("_") for key in vars(p))]


def is_plain(module: Any) -> bool:
    """Whether `.to` loses nothing of the module's own."""
    return not (ties(module) or hooked(module) or marked(module))
