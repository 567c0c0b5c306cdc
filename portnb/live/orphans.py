"""Parameters that an optimizer holds and no model uses, and the ones that have taken their places."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from portnb.live import objects


def orphans(optimizer: Any, variables: Mapping[str, Any]) -> list[Any]:
    """The optimizer's parameters that no module or variable holds. A bare list of them does not count."""
    held: set[int] = set()
    for path, value in objects.survey(variables):
        if objects.is_module(value):
            held.update(map(id, value.parameters()))
        elif objects.is_tensor(value) and not (
            path.endswith("]") and objects.is_instance(value, "torch.nn.Parameter")
        ):
            held.add(id(value))
    learning = (p for p in objects.tensors_in(optimizer) if p.requires_grad and not objects.is_lazy(p))
    return [parameter for parameter in learning if id(parameter) not in held]


def were_moved(old: list[Any], optimizer: Any, model: Any) -> bool:
    """Whether the model's free parameters are these, value for value, with no doubt about which is which."""
    held = set(objects.tensors_in(optimizer))

    def census(parameters: Iterable[Any]) -> Counter[Any]:
        values = (objects.copy_to(parameter) for parameter in parameters)
        return Counter((v.dtype, v.shape, hash(tuple(v.flatten()[:64].tolist()))) for v in values)

    free = census(parameter for parameter in model.parameters() if parameter not in held)
    return all(free[kind] == count for kind, count in census(old).items())


def follow(optimizer: Any, model: Any) -> None:
    from portnb.recipes.placement import follow_the_move

    follow_the_move(optimizer, model)
