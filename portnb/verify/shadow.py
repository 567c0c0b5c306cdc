"""Copies of the user's variables, and a way to run the user's functions on them in place of the real ones."""

from __future__ import annotations

import dis
import random
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from portnb.live import objects
from portnb.live.peek import MISSING
from portnb.runtime.compiler import inner_code
from portnb.targets import xla
from portnb.verify import kinds
from portnb.verify.copies import Frozen

Place = tuple[Any, str]  # a module's globals, a class or a closure's cell, and a name in it
Key = tuple[int, str]


class Shadow:
    """The variables that code can reach, through its functions, their classes and their closures.

    `names` are read from `module`, and `own` are a running function's variables. `known` places are left out.
    """

    def __init__(
        self, module: dict[str, Any], names: Iterable[str], own: Mapping[str, Any], known: Container[Key] = ()
    ):
        self.places: dict[Key, Place] = {}
        self.functions: list[FunctionType] = []
        self._known, self._own, self._seen = known, list(own), set[int]()
        self._random, self._frozen = random_state(), Frozen()
        for value in own.values():
            self._frozen.add(value)
        for name in names:
            self._keep(module, name)
        while fresh := [v for v in (*self._frozen.shared, *self._frozen.kinds) if id(v) not in self._seen]:
            for value in fresh:
                self._follow(value)
        self.shared = self._frozen.close().shared
        self.attached, self._frozen.attached = self._frozen.attached, []

    def _keep(self, owner: Any, name: str) -> None:
        key, value = (id(owner), name), _read(owner, name)
        if not (
            value is MISSING or key in self.places or key in self._known or name.startswith(objects.HIDDEN)
        ):
            self.places[key] = owner, name
            self._frozen.add(value)

    def _follow(self, value: Any) -> None:
        """Code is not copied, but the variables that it names are."""
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        if type(value) is FunctionType:
            own = kinds.is_users(sys.modules.get(value.__globals__.get("__name__", "")))
            if own or value.__globals__.get("__name__") == "__main__":
                self.functions.append(value)
                for name in _global_names(value.__code__):
                    self._keep(value.__globals__, name)
                for cell in value.__closure__ or ():
                    self._keep(cell, "")
                for name in ("__defaults__", "__kwdefaults__", *vars(value)):
                    self._keep(value, name)
            self._follow(vars(value).get("__wrapped__"))
        elif type(value) is ModuleType and kinds.is_users(value):
            for name, _ in objects.user_variables(vars(value)):
                self._keep(vars(value), name)
        elif issubclass(type(value), type):
            for owner in filter(kinds.is_users, value.__mro__):
                self._follow_class(owner)

    def _follow_class(self, owner: type) -> None:
        for name, member in list(vars(owner).items()):
            if isinstance(member, (staticmethod, classmethod, property, cached_property)):
                for part in ("__func__", "fget", "fset", "func"):
                    self._follow(getattr(member, part, None))
            elif hasattr(type(member), "__get__") or issubclass(type(member), type):
                self._follow(member)
            elif not (name.startswith(("__", "_abc_")) or type(owner).__module__ == "enum"):
                self._keep(owner, name)

    @contextmanager
    def standing_in(self, on_cpu: bool, stand_in: Callable[[Any], Any]) -> Iterator[dict[str, Any]]:
        """Puts fresh copies in every place, and yields those of the function's own variables."""
        values, places = self._frozen.thaw(on_cpu, stand_in), list(self.places.values())
        modules = {id(owner): owner for owner, _ in places if type(owner) is dict}
        names = {key: set(module) for key, module in modules.items()}
        real, real_random = [_read(*place) for place in places], random_state()
        try:
            for place, value in zip(places, values[len(self._own) :], strict=True):
                _write(*place, value)
            self._random()
            yield dict(zip(self._own, values, strict=False))
        finally:
            for key, module in modules.items():
                for name in module.keys() - names[key]:
                    del module[name]
            for place, value in zip(places, real, strict=True):
                _write(*place, value)
            real_random()


def _read(owner: Any, name: str) -> Any:
    if type(owner) is CellType:
        with suppress(ValueError):
            return owner.cell_contents
        return MISSING
    if type(owner) is FunctionType:
        return getattr(owner, name, MISSING)
    return (owner if isinstance(owner, dict) else vars(owner)).get(name, MISSING)


def _write(owner: Any, name: str, value: Any) -> None:
    if value is _read(owner, name):
        return
    if not isinstance(owner, dict):
        name = name or "cell_contents"
        delattr(owner, name) if value is MISSING else setattr(owner, name, value)
    elif value is MISSING:
        del owner[name]
    else:
        owner[name] = value


def _global_names(code: CodeType) -> list[str]:
    instructions = (i for part in (code, *inner_code(code)) for i in dis.get_instructions(part))
    return sorted({i.argval for i in instructions if i.opname.endswith(("_GLOBAL", "LOAD_NAME"))})


def random_state() -> Callable[[], None]:
    """Returns a function that puts every global generator back to where it is now."""
    torch, numpy = sys.modules["torch"], sys.modules.get("numpy.random")
    states = random.getstate(), torch.get_rng_state(), numpy and numpy.get_state(), xla.random_state()

    def restore() -> None:
        random.setstate(states[0])
        torch.set_rng_state(states[1])
        if numpy:
            numpy.set_state(states[2])
        xla.set_random_state(states[3])

    return restore
