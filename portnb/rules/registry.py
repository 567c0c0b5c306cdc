"""The decorators that say when a rule is consulted, and the list of all rules."""

from __future__ import annotations

import ast
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeVar

from portnb.model import Finding
from portnb.source.program import Program

Findings = Iterator[Finding]
Moment = Literal["source", "reach", "leave", "move", "error", "loop", "end"]
Needs = Literal["xla", "torch", "target"]  # torch-xla as the target; nothing but torch; another `--target`
Select = Callable[[Program], Iterable[ast.AST]]
F = TypeVar("F", bound=Callable[..., Iterable[Finding]])


@dataclass(frozen=True)
class Trigger:
    rule: str
    moment: Moment
    function: Callable[..., Iterable[Finding]]
    needs: Needs
    rank: int = 0  # lower goes first; after an error, a rank that finds something ends the search
    pattern: str = ""
    select: Select | None = None
    times: int = 1
    sampled: bool = False

    def matches(self, message: str) -> bool:
        return re.search(self.pattern, message, re.DOTALL) is not None


@dataclass(frozen=True)
class Rule:
    name: str
    family: str
    doc: str
    triggers: tuple[Trigger, ...]
    messages: tuple[str, ...] = ()  # patterns of the errors that this fault causes
    sign: str = ""  # how to tell this cause from others of the same message
    sources: tuple[str, ...] = ()

    @property
    def summary(self) -> str:
        return " ".join(self.doc.partition("\n\n")[0].split())


_registered: dict[str, list[Trigger]] = {}


def _register(moment: Moment, **settings: Any) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        name = function.__module__.rpartition(".")[2].replace("_", "-")
        _registered.setdefault(function.__module__, []).append(Trigger(name, moment, function, **settings))
        return function

    return decorate


def on_source(*, needs: Needs = "xla", rank: int = 0) -> Callable[[F], F]:
    """Call `rule(evidence)` before the cell runs, and in `portnb check`, where there are no live objects."""
    return _register("source", needs=needs, rank=rank)


def on_reach(select: Select, *, needs: Needs = "xla", times: int = 1, rank: int = 0) -> Callable[[F], F]:
    """Call `rule(evidence, node)` just before the statement of each selected node first runs."""
    return _register("reach", select=select, needs=needs, times=times, rank=rank)


def on_leave(
    select: Select, *, needs: Needs = "xla", times: int = 1, sampled: bool = False, rank: int = 0
) -> Callable[[F], F]:
    """Call `rule(evidence, node)` just after that statement first ran, with the values of its parts.

    With `sampled` it is called again from time to time, as often as a small share of the run's time allows.
    """
    return _register("leave", select=select, needs=needs, times=times, sampled=sampled, rank=rank)


def on_move(*, needs: Needs = "xla", rank: int = 0) -> Callable[[F], F]:
    """Call `rule(evidence, call, module)` when `.to`, `.cpu` or `.cuda` is about to be called on a module."""
    return _register("move", needs=needs, rank=rank)


def on_error(pattern: str, *, needs: Needs = "xla", rank: int = 0) -> Callable[[F], F]:
    """Call `rule(evidence)` when `Type: message` of an error that the user does not catch holds `pattern`."""
    return _register("error", pattern=pattern, needs=needs, rank=rank)


def on_loop(*, needs: Needs = "xla", rank: int = 0) -> Callable[[F], F]:
    """Call `rule(evidence, profile)` between two turns of a loop that has been measured."""
    return _register("loop", needs=needs, rank=rank)


def on_end(*, needs: Needs = "xla", rank: int = 0) -> Callable[[F], F]:
    """Call `rule(evidence)` when the cell has run to its end."""
    return _register("end", needs=needs, rank=rank)


broken: dict[str, str] = {}  # rules that could not be imported, with the reason


@cache
def all_rules() -> dict[str, Rule]:
    rules = {}
    for path in sorted(Path(__file__).parent.glob("[!_]*/[!_]*.py")):
        name, module = path.stem.replace("_", "-"), f"{__package__}.{path.parent.name}.{path.stem}"
        try:
            importlib.import_module(module)
        except Exception as error:
            broken[name] = f"{type(error).__name__}: {error}"
            continue
        own, declared = tuple(_registered.get(module, ())), vars(sys.modules[module])
        messages = declared.get("MESSAGES", [trigger.pattern for trigger in own if trigger.pattern])
        about = tuple(messages), declared.get("SIGN", ""), tuple(declared.get("SOURCES", ()))
        rules[name] = Rule(name, path.parent.name, inspect.cleandoc(declared["__doc__"] or ""), own, *about)
    return rules


def triggers(moment: Moment) -> list[Trigger]:
    found = [
        trigger for rule in all_rules().values() for trigger in rule.triggers if trigger.moment == moment
    ]
    return sorted(found, key=lambda trigger: trigger.rank)
