"""The flags that `%%port_tpu`, `%port_tpu on` and `portnb port` share."""

from __future__ import annotations

import argparse
import difflib
import shlex
from typing import NoReturn

from portnb import targets
from portnb.model import Options

USAGE = (
    "--fix safe|all|none, --ignore RULE[,RULE], --verify, --write, --quiet, --target NAME, --cores one|all"
)


class OptionError(ValueError):
    """Its message names the right options."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message}. The options are {USAGE}.")


def _rule_names(text: str) -> list[str]:
    from portnb.rules import registry

    names, known = [name.strip() for name in text.split(",") if name.strip()], registry.all_rules()
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known)
            hint = f"did you mean {' or '.join(close)}? " if close else ""
            raise argparse.ArgumentTypeError(
                f"no rule is named {name!r}; {hint}The rules are {', '.join(sorted(known))}"
            )
    return names


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--fix", choices=("safe", "all", "none"), default="safe", help="which fixes apply themselves (safe)")
    add(
        "--ignore",
        type=_rule_names,
        action="extend",
        default=[],
        metavar="RULE[,RULE]",
        help="rules to leave out",
    )
    add("--verify", action="store_true", help="compare the ported code with the original on the CPU")
    add("--write", action="store_true", help="put the ported code into the running cell")
    add("--quiet", action="store_true", help="show a report only if something needs attention")
    add("--target", choices=targets.names(), default="xla", help="the device to port to (xla)")
    add("--cores", choices=("one", "all"), default="one", help="how many TPU cores to train on (one)")


def from_arguments(given: argparse.Namespace) -> Options:
    return Options(
        given.fix, frozenset(given.ignore), given.verify, given.write, given.quiet, given.target, given.cores
    )


def parse(line: str) -> Options:
    parser = _Parser(add_help=False, allow_abbrev=False)
    add_to(parser)
    try:
        words = shlex.split(line, comments=True)
    except ValueError as error:
        parser.error(str(error))
    return from_arguments(parser.parse_args(words))


def to_line(options: Options) -> str:
    """The flags that `parse` turns into these options."""
    words = [
        f"--{name} {value}"
        for name in ("fix", "target", "cores")
        if (value := getattr(options, name)) != getattr(Options, name)
    ]
    words += [f"--ignore {','.join(sorted(options.ignore))}"] if options.ignore else []
    return " ".join(words + [f"--{name}" for name in ("verify", "write", "quiet") if getattr(options, name)])
