"""A target's published limits, read from its table."""

from __future__ import annotations

import ast
import operator
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).with_name("tables")
CAVEAT = "checked against published limits, not run on this device"
_COMPARISONS = {"==": operator.eq, "!=": operator.ne, ">": operator.gt, ">=": operator.ge, "<": operator.lt}


@dataclass(frozen=True)
class Condition:
    """`groups > 1`: the name of an argument or a measure, a comparison, and a literal."""

    name: str
    compare: Callable[[Any, Any], Any]
    literal: Any

    @classmethod
    def parse(cls, text: str) -> Condition:
        try:
            name, sign, literal = text.split(maxsplit=2)
            return cls(name, _COMPARISONS[sign], ast.literal_eval(literal))
        except (KeyError, ValueError, SyntaxError):
            raise ValueError(f"{text!r} is not a condition such as 'groups > 1'") from None

    def holds(self, facts: Mapping[str, Any]) -> bool:
        """A fact that is not known meets no condition."""
        try:
            return bool(self.compare(facts[self.name], self.literal))
        except (KeyError, TypeError):
            return False


@dataclass(frozen=True)
class Limit:
    title: str
    cause: str
    advice: str
    source: str
    version: str  # what the source stated it for
    ops: tuple[str, ...]  # the names of torch functions and tensor methods
    when: tuple[Condition, ...] = ()  # all must hold; with none, every call breaks the limit
    functions: Mapping[str, str] = field(default_factory=dict)  # op -> recipe
    layers: Mapping[str, str] = field(default_factory=dict)  # class in torch.nn -> recipe
    reductions: Mapping[str, str] = field(default_factory=dict)  # what is taken of a selection -> recipe
    messages: tuple[str, ...] = ()  # patterns of the device's errors
    example: str = ""

    def is_broken_by(self, facts: Mapping[str, Any]) -> bool:
        return all(condition.holds(facts) for condition in self.when)

    @property
    def citation(self) -> str:
        return f"{self.source} (stated for {self.version})"


@dataclass(frozen=True)
class Spelling:
    """How the target writes a device call. With no `becomes`, `callee` or `drop`, it has no such call."""

    names: tuple[str, ...]
    when: tuple[Condition, ...] = ()
    becomes: str = ""  # the whole call
    callee: str = ""
    drop: tuple[str, ...] = ()  # keyword arguments


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    limits: tuple[Limit, ...]
    consequence: str = ""  # what follows from breaking any of the limits
    device: str = ""  # code for the device, where the target is reached from PyTorch
    spellings: tuple[Spelling, ...] = ()


@cache
def load(name: str) -> Table:
    """Raises ValueError, with the file's name, for a table that is not well formed."""
    path = FOLDER / f"{name}.toml"
    try:
        data = tomllib.loads(path.read_text(encoding="utf-8"))
        shared = {key: data.pop(key) for key in ("source", "version") if key in data}
        limits = tuple(Limit(**shared | _frozen(entry)) for entry in data.pop("limit", ()))
        spellings = tuple(Spelling(**_frozen(entry)) for entry in data.pop("call", ()))
        return Table(name, limits=limits, spellings=spellings, **data)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path.name}: {error}") from None


def _frozen(entry: dict[str, Any]) -> dict[str, Any]:
    fields = {key: tuple(value) if isinstance(value, list) else value for key, value in entry.items()}
    return fields | {"when": tuple(map(Condition.parse, entry.get("when", ())))}
