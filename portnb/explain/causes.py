"""Every cause that portnb knows: its rules, the targets' limits, and the messages in `messages.toml`."""

from __future__ import annotations

import textwrap
import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from portnb import targets
from portnb.explain.paste import Paste
from portnb.rules import registry
from portnb.targets import table

# A rule may listen to errors as common as these, and tell by live values. A paste has none to tell by.
_ORDINARY = Paste("""
AssertionError: x
AttributeError: 'NoneType' object has no attribute 'x'
AttributeError: module 'x' has no attribute 'y'
ImportError: cannot import name 'x' from 'y'
IndexError: list index out of range
KeyError: 'x'
ModuleNotFoundError: No module named 'x'
NameError: name 'x' is not defined
NotImplementedError: x
RuntimeError: x
TypeError: f() got an unexpected keyword argument 'x'
TypeError: f() missing 1 required positional argument: 'x'
TypeError: f() takes 1 positional argument but 2 were given
TypeError: 'int' object is not callable, 'int' object is not subscriptable, 'int' object is not iterable
TypeError: unsupported operand type(s) for +: 'int' and 'str'
ValueError: too many values to unpack (expected 2)
ZeroDivisionError: division by zero
""")


@dataclass(frozen=True)
class Cause:
    summary: str
    details: str  # paragraphs, of which the indented ones are code
    messages: tuple[str, ...]
    sources: tuple[str, ...] = ()
    sign: str = ""  # how to tell it from other causes of the same message
    rule: str = ""  # the rule that deals with it in a cell
    general: bool = False  # it is shown only where no other cause is known for the message


@cache
def all_causes() -> tuple[Cause, ...]:
    return (*_of_rules(), *_of_limits(), *_of_messages())


def is_telling(pattern: str) -> bool:
    return not _ORDINARY.find(pattern)


def _of_rules() -> list[Cause]:
    causes = []
    for rule in registry.all_rules().values():
        if telling := tuple(filter(is_telling, rule.messages)):
            details = rule.doc.partition("\n\n")[2]
            sources = rule.sources or (f"portnb's own rule, {rule.name}",)
            causes.append(Cause(rule.summary, details, telling, sources, rule.sign, rule.name))
    return causes


def _of_limits() -> list[Cause]:
    causes = []
    for target in map(table.load, targets.names()[1:]):
        for limit in (limit for limit in target.limits if limit.messages):
            paragraphs = [
                f"{limit.cause} {target.consequence}",
                limit.advice,
                textwrap.indent(limit.example, "    "),
                f"`%%port_tpu --target {target.name}` finds this in PyTorch code. It is {table.CAVEAT}.",
            ]
            causes.append(
                Cause(f"{limit.title}.", "\n\n".join(paragraphs), limit.messages, (limit.citation,))
            )
    return causes


def _of_messages() -> list[Cause]:
    entries = tomllib.loads(Path(__file__).with_name("messages.toml").read_text(encoding="utf-8"))["cause"]
    return [Cause(**entry | {key: tuple(entry[key]) for key in ("messages", "sources")}) for entry in entries]
