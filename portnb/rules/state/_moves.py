"""What the rules about moving a module share: on XLA, `module.to(device)` makes new parameters."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from typing import Any

from portnb.live import objects
from portnb.rules import Editor, Evidence, placement
from portnb.source import tree


def changes_device(evidence: Evidence, call: ast.Call, module: Any) -> bool:
    goal, parameter = placement.destination(evidence, call), next(module.parameters(), None)
    return parameter is not None and {goal, parameter.device.type} == {"cpu", "xla"}


def can_rewrite(call: ast.Call) -> bool:
    return len(call.args) + sum(word.arg != "non_blocking" for word in call.keywords) <= 1


def rewrite(evidence: Evidence, call: ast.Call, optimizers: Sequence[str] = ()) -> Editor:
    """Turn `model.to(device)` into `move_model(model, device, *optimizers)`."""
    edit = Editor(evidence)
    given = placement.device_argument(evidence.program, call)
    arguments = [tree.text(given) if given else '"cpu"', *optimizers]
    start, end = tree.span(call)
    model = tree.receiver(call)
    edit.splice(call, start, tree.span(model)[0], f"{edit.recipe('placement.move_model', call)}(")
    edit.splice(call, tree.span(model)[1], end, f", {', '.join(arguments)})")
    return edit


def redirect(module: Any, method: str, optimizers: Sequence[Any]) -> Callable[[], None]:
    """A live action for a call that has begun: this once, it does what the edited source says."""

    def move(device: Any = "cpu", **options: Any) -> Any:
        from portnb.recipes.placement import move_model

        del vars(module)[method]
        return move_model(module, device, *optimizers)

    return lambda: vars(module).update({method: move})


def holders(evidence: Evidence, module: Any) -> dict[str, Any]:
    """The optimizers that hold any of a module's parameters, by expression."""
    own = set(map(id, module.parameters()))
    found = objects.optimizers(evidence.variables)
    return {path: o for path, o in found.items() if any(id(held) in own for held in objects.tensors_in(o))}


def ties(module: Any) -> list[list[str]]:
    """The names of each parameter that a module holds in more than one layer."""
    slots: dict[int, dict[tuple[int, str], str]] = {}
    for prefix, layer in module.named_modules():
        for name, parameter in layer._parameters.items():
            if parameter is not None:
                slots.setdefault(id(parameter), {})[id(layer), name] = f"{prefix}.{name}".lstrip(".")
    return [list(names.values()) for names in slots.values() if len(names) > 1]


def lists_of_parameters(evidence: Evidence, module: Any) -> dict[str, Any]:
    """The user's lists of a module's parameters, as are kept for gradient clipping."""
    own = set(map(id, module.parameters()))
    lists = {name: value for name, value in objects.user_variables(evidence.variables) if type(value) is list}
    lists = {name: value for name, value in lists.items() if own & set(map(id, value[:1000]))}
    return {name: value for name, value in lists.items() if all(map(objects.is_tensor, value))}
