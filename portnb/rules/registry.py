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
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

from portnb.model import Finding
from portnb.source.program import Program

Findings = Iterator[Finding]
Moment = Literal["source", "reach", "leave", "move", "kernel", "error", "loop", "end", "stop", "failed step"]
Needs = Literal["xla", "torch", "target"]  # torch-xla as the target; nothing but torch; another `--target`
SourcePhase = Literal["versions", "device", "placement", "state", "syncs", "reads"]
RunPhase = Literal["specific", "general", "explanation", "fallback"]  # for every moment of a running cell
After = str | tuple[str, ...]  # the rules of the same phase that must be asked first
_PHASES = (*get_args(SourcePhase), *get_args(RunPhase))
Select = Callable[[Program], Iterable[ast.AST]]
F = TypeVar("F", bound=Callable[..., Iterable[Finding]])


@dataclass(frozen=True)
class Trigger:
    rule: str
    moment: Moment
    function: Callable[..., Iterable[Finding]]
    needs: Needs
    phase: SourcePhase | RunPhase = "specific"
    after: tuple[str, ...] = ()
    pattern: str = ""
    select: Select | None = None
    times: int = 1
    kernels: tuple[str, ...] = ()
    mentioning: str = ""
    only_on_xla: bool = False  # a finding shows that the error would not be raised on the CPU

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


def _register(moment: Moment, after: After, **settings: Any) -> Callable[[F], F]:
    settings["after"] = (after,) if isinstance(after, str) else after

    def decorate(function: F) -> F:
        name = function.__module__.rpartition(".")[2].replace("_", "-")
        _registered.setdefault(function.__module__, []).append(Trigger(name, moment, function, **settings))
        return function

    return decorate


def on_source(*, needs: Needs = "xla", phase: SourcePhase = "state", after: After = ()) -> Callable[[F], F]:
    """Call `rule(evidence)` before the cell runs, and in `portnb check`, where there are no live objects."""
    return _register("source", needs=needs, phase=phase, after=after)


def on_reach(
    select: Select,
    *,
    needs: Needs = "xla",
    times: int = 1,
    phase: RunPhase = "specific",
    after: After = (),
) -> Callable[[F], F]:
    """Call `rule(evidence, node)` just before the statement of each selected node first runs."""
    return _register("reach", select=select, needs=needs, times=times, phase=phase, after=after)


def on_leave(
    select: Select, *, needs: Needs = "xla", times: int = 1, phase: RunPhase = "specific", after: After = ()
) -> Callable[[F], F]:
    """Call `rule(evidence, node)` just after that statement first ran, with the values of its parts."""
    return _register("leave", select=select, needs=needs, times=times, phase=phase, after=after)


def on_move(*, needs: Needs = "xla", phase: RunPhase = "specific", after: After = ()) -> Callable[[F], F]:
    """Call `rule(evidence, call, module)` when `.to`, `.cpu` or `.cuda` is about to be called on a module."""
    return _register("move", needs=needs, phase=phase, after=after)


def on_kernel(*kernels: str, mentioning: str = "") -> Callable[[F], F]:
    """Call `rule(evidence, call)` before the first call on XLA that needs one of these `recipes.kernels`.

    Hearing a common op has a cost. With a pattern in `mentioning`, only a notebook that holds it pays that.
    """
    return _register("kernel", kernels=kernels, mentioning=mentioning, needs="xla", after=())


def on_error(
    pattern: str,
    *,
    needs: Needs = "xla",
    phase: RunPhase = "specific",
    after: After = (),
    on_cpu_too: bool = False,
) -> Callable[[F], F]:
    """Call `rule(evidence)` when `Type: message` of an error holds `pattern`.

    An error that the user catches is theirs if the CPU raises it too: the rule needs no XLA, or says `on_cpu_too`.
    """
    only_on_xla = needs == "xla" and not on_cpu_too
    return _register("error", pattern=pattern, needs=needs, phase=phase, after=after, only_on_xla=only_on_xla)


def on_loop(*, needs: Needs = "xla", phase: RunPhase = "specific", after: After = ()) -> Callable[[F], F]:
    """Call `rule(evidence, profile)` between two iterations of a loop that has been measured."""
    return _register("loop", needs=needs, phase=phase, after=after)


def on_end(*, needs: Needs = "xla", phase: RunPhase = "specific", after: After = ()) -> Callable[[F], F]:
    """Call `rule(evidence)` when the cell has run to its end."""
    return _register("end", needs=needs, phase=phase, after=after)


def on_stop(*, needs: Needs = "xla") -> Callable[[F], F]:
    """Call `rule(evidence)` last of all, also after an error or an Interrupt. It must not read the device."""
    return _register("stop", needs=needs, after=())


def on_failed_step(pattern: str) -> Callable[[F], F]:
    """Call `rule(evidence, failure)` when a step has failed on the device, and its error has ended the cell."""
    return _register("failed step", pattern=pattern, needs="xla", after=())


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


@cache
def stages(moment: Moment) -> list[list[Trigger]]:
    """A moment's triggers in groups, in the order they are asked: by phase, and then by `after`."""
    own = [trigger for rule in all_rules().values() for trigger in rule.triggers if trigger.moment == moment]
    found = []
    for phase in _PHASES:
        alike = [trigger for trigger in own if trigger.phase == phase]
        sorter = TopologicalSorter({t: [other for other in alike if other.rule in t.after] for t in alike})
        sorter.prepare()
        while ready := sorter.get_ready():
            found.append([trigger for trigger in alike if trigger in ready])
            sorter.done(*ready)
    return found
