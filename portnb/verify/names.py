"""Names for modules and weights, taken from the variables that hold them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from portnb.live import objects

UNNAMED = "weight "


class Names:
    def __init__(self, variables: Callable[[], Mapping[str, Any]]):
        self._variables = variables
        self._modules: WeakKeyDictionary[Any, str] = WeakKeyDictionary()

    def _survey(self) -> list[tuple[str, Any]]:
        return list(objects.survey(dict(sorted(self._variables().items())), depth=5))

    def of_module(self, module: Any) -> str:
        """A module keeps the name that it had at its first call. One that no variable holds has its class's."""
        if module not in self._modules:
            models = [(path, value) for path, value in self._survey() if objects.is_module(value)]
            for path, model in (*_outermost_first(models), (type(module).__name__, module)):
                if any(layer is module for layer in model.modules()):
                    for name, layer in model.named_modules(prefix=path):
                        self._modules.setdefault(layer, name)
                    break
        return self._modules[module]

    def _held(self) -> Iterator[tuple[str, Any]]:
        found = self._survey()
        models = [(path, value) for path, value in found if objects.is_module(value)]
        for path, model in (*_outermost_first(models), *((n, m) for m, n in list(self._modules.items()))):
            yield from model.named_parameters(prefix=path)
        yield from ((p, v) for p, v in found if objects.is_tensor(v) and v.is_leaf and v.requires_grad)

    def weights(self) -> dict[str, Any]:
        """Each tensor that can learn, by every name that it has."""
        return dict(reversed(list(self._held())))

    def of_weights(self, weights: list[Any]) -> dict[str, Any]:
        names = {id(weight): name for name, weight in reversed(list(self._held()))}
        named: dict[str, Any] = {}
        for index, weight in enumerate(weights):
            name = names.get(id(weight))
            named[f"{UNNAMED}{index + 1}" if name is None or name in named else name] = weight
        return named


def _outermost_first(models: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """So that a layer is not named after a loop's variable."""
    inner = {id(child) for _, model in models for layer in model.modules() for child in layer.children()}
    return sorted(models, key=lambda pair: id(pair[1]) in inner)
