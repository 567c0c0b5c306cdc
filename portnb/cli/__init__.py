"""The command line. Each command is a module here with a `run`, imported only when it is chosen."""

from __future__ import annotations

import argparse
import importlib
import io
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from portnb import __version__
from portnb import options as flags
from portnb.cli.terminal import printable
from portnb.notebook.files import FileError

_EXITS = (
    "exit status: 0 the notebook runs (check: nothing to change); 1 a failure remains (check: there are "
    "findings; verify: it differed or failed); 2 bad arguments or unreadable input"
)
_STEPS = 10  # of a long loop in a rehearsal


def main(arguments: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    words = list(sys.argv[1:] if arguments is None else arguments)
    end = words.index("--") if "--" in words and words[0] in ("port", "verify") else len(words)
    given = _parser().parse_args(words[:end], argparse.Namespace(arguments=words[end + 1 :]))
    try:
        status = importlib.import_module(f"{__name__}.{given.command}").run(given)
        sys.stdout.flush()
        return status
    except FileError as error:
        print(f"portnb: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("portnb: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
    return seconds


def _steps(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of steps above 0")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "portnb", description="Port a PyTorch notebook to the TPU.", epilog=_EXITS
    )
    parser.add_argument("--version", action="version", version=f"portnb {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    port = command("port", "run a notebook in a fresh kernel, port it, and write a plain notebook")
    port.add_argument(
        "input", type=Path, metavar="IN", help="a notebook, or a .py file with its arguments after `--`"
    )
    port.add_argument("-o", "--output", type=Path, metavar="OUT", required=True, help="the ported copy")
    port.add_argument("--report", type=Path, metavar="PATH", help=".html or .json; written on failure too")
    port.add_argument("--timeout", type=_seconds, metavar="SECONDS", help="for one cell (no limit)")
    port.add_argument(
        "--rehearse",
        type=_steps,
        nargs="?",
        const=_STEPS,
        metavar="STEPS",
        help=f"cut long loops after STEPS ({_STEPS}), change no file, and verify OUT",
    )
    flags.add_to(port)

    verify = command("verify", "rehearse a notebook on the CPU and its port on XLA, and compare them")
    verify.add_argument("original", type=Path, metavar="ORIGINAL", help="the notebook as it was")
    verify.add_argument("ported", type=Path, metavar="PORTED", help="its port, by portnb or by anyone")
    verify.add_argument("--steps", type=_steps, default=_STEPS, help=f"of each long loop ({_STEPS})")
    verify.add_argument("--report", type=Path, metavar="PATH", help=".html or .json")
    verify.add_argument("--timeout", type=_seconds, metavar="SECONDS", help="for one cell (no limit)")

    check = command("check", "show findings and a diff, without running anything")
    check.add_argument(
        "inputs", type=Path, nargs="+", metavar="IN", help="notebooks, .py files, or folders of notebooks"
    )
    check.add_argument("--format", choices=("text", "json"), default="text", help="how to print (text)")
    flags.add_to(check)

    command("doctor", "say what runtime this is, and whether torch and torch-xla match")

    rules = command("rules", "list the rules, or print the manual page of one")
    rules.add_argument("name", nargs="?", metavar="NAME")

    explain = command("explain", "explain an error message")
    explain.add_argument("file", type=Path, nargs="?", metavar="FILE", help="holds it (standard input)")
    return parser
