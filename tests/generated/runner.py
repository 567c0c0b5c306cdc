"""Runs a notebook on the CPU, under portnb, and as ported source without portnb, and compares the three."""

import importlib.util
import json
import math
import re
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from shells import Shell

from .generator import Notebook

OUTCOMES = {
    "repaired": "portnb edited the source, and all three runs agree",
    "unchanged": "portnb edited nothing, and all three runs agree",
    "stopped": "a cell ended in an error, and the report says why",
    "unexplained": "a cell ended in an error, and the report does not say why",
    "WRONG": "a variable, a printed line or a file differs, or the ported source fails without portnb",
    "crashed": "the kernel died or hung, or portnb itself failed",
    "invalid": "the notebook fails on the CPU or before portnb has a say, which is the generator's fault",
}
ACCEPTABLE = ("repaired", "unchanged", "stopped")
RELATIVE, ABSOLUTE = 1e-4, 1e-5  # float32 rounding over a few steps
_NUMBER = re.compile(r"(-?\d+\.\d*(?:e[-+]?\d+)?)")
_SNAPSHOT = str(Path(__file__).with_name("snapshot.py"))
_PACKAGE = Path(importlib.util.find_spec("portnb").origin).parent
_SPEED_RULES = {path.stem.replace("_", "-") for path in _PACKAGE.glob("rules/speed/*.py")}


@dataclass
class Run:
    sources: list[str] = field(default_factory=list)
    output: str = ""
    errors: list[str | None] = field(default_factory=list)  # one for each cell that ran
    failure: str = ""  # the error that ended the run, which is not the notebook's own
    report: dict | None = None  # of the last cell that ran
    values: dict[str, list] = field(default_factory=dict)
    on_xla: bool = False

    @property
    def printed(self) -> list[str]:
        """The notebook's own lines, without what a tensor's repr says of its device and its history."""
        lines = re.findall(r"^log: (.*)$", self.output, re.MULTILINE)
        return [re.sub(r", (device='[^']*'|grad_fn=<\w+>)", "", line) for line in lines]


@dataclass
class Verdict:
    outcome: str
    detail: str = ""
    stayed_on_cpu: bool = False  # it finished, and the model is not on XLA
    runs: dict[str, Run] = field(default_factory=dict)


def judge(notebook: Notebook) -> Verdict:
    runs: dict[str, Run] = {}
    try:
        outcome, detail = _compare_runs(notebook, runs)
    except (AssertionError, EOFError, BrokenPipeError) as error:  # how `Shell` reports a crash or a hang
        return Verdict("crashed", str(error) or "the kernel died", runs=runs)
    finished = [run for name, run in runs.items() if name != "oracle" and not run.failure]
    return Verdict(outcome, detail, any(not run.on_xla for run in finished), runs)


def _compare_runs(notebook: Notebook, runs: dict[str, Run]) -> tuple[str, str]:
    runs["oracle"] = oracle = execute(notebook, [(cell.oracle, False) for cell in notebook.cells])
    if oracle.failure:
        return "invalid", oracle.failure
    runs["ported"] = ported = execute(notebook, [(cell.source, cell.ported) for cell in notebook.cells])
    if ported.failure and not any(cell.ported for cell in notebook.cells[: len(ported.errors)]):
        return "invalid", f"before the first ported cell: {ported.failure}"
    if ported.failure:
        # Even a run that stops must not have printed a line twice, or a wrong one.
        expected = iter(oracle.printed)
        for line in ported.printed:
            if not any(same_text(candidate, line) for candidate in expected):
                return "WRONG", f"printed {line!r} before it stopped with {ported.failure}"
        if reason := _reason(ported.report):
            return "stopped", f"{reason} <- {ported.failure}"
        return "unexplained", ported.failure if ported.report else f"in a plain cell: {ported.failure}"
    if any(differences(oracle, ported, notebook.ignored)):
        # A twin mends a failure. Where that never comes, as when all steps but one are skipped, it is no oracle.
        plain = execute(notebook, [(cell.source, False) for cell in notebook.cells])
        runs["oracle"] = oracle = oracle if plain.failure or "xla" in "".join(plain.sources) else plain
    if found := list(differences(oracle, ported, notebook.ignored)):
        return "WRONG", _summary(found)
    runs["exported"] = exported = execute(notebook, [(source, False) for source in ported.sources])
    found = [exported.failure] if exported.failure else list(differences(oracle, exported, notebook.ignored))
    if found:
        return "WRONG", f"without portnb: {_summary(found)}"
    edited = [source.strip() for source in ported.sources] != [cell.source for cell in notebook.cells]
    return "repaired" if edited else "unchanged", ""


def execute(notebook: Notebook, cells: list[tuple[str, bool]]) -> Run:
    """Run (source, ported) cells in a fresh shell, which has portnb only if a cell needs it."""
    run, portnb = Run(sources=[source for source, _ in cells]), any(ported for _, ported in cells)
    with tempfile.TemporaryDirectory() as folder, closing(Shell(Path(folder), portnb)) as shell:
        for source, ported in cells:
            result = shell.port(source, fails=None) if ported else shell.attempt(source)
            assert result.error != "the kernel died", result.error
            run.output += result.output + "\n"
            run.errors.append(result.error)
            run.report = result.report
            if result.error and result.error.partition(":")[0] != notebook.raises:
                run.failure = result.error
                break
        if portnb:
            run.sources = shell.cells()
        if not run.failure:
            state = Path(folder, "snapshot")
            call = f"['dump'](globals(), {notebook.model!r}, {str(state)!r})"
            if error := shell.attempt(f"__import__('runpy').run_path({_SNAPSHOT!r}){call}").error:
                run.values = {"unreadable": [error, []]}
            else:
                snapshot = json.loads(state.read_text(encoding="utf-8"))
                run.values, run.on_xla = snapshot["values"], snapshot["on_xla"]
    return run


def _reason(report: dict | None) -> str:
    """The finding that says why a cell stopped. An applied fix is no such reason, nor is a remark on speed."""
    for finding in reversed(report["findings"] if report else []):
        fix = finding["fix"]
        offered = fix and not fix["applied"] and report["status"] == "offered"
        if offered or (not fix and finding["cause"] and finding["rule"] not in _SPEED_RULES):
            return f"{finding['rule']}: {finding['title']}"
    return ""


def _summary(found: list[str]) -> str:
    return found[0] + (f" (and {len(found) - 1} more)" if found[1:] else "")


def differences(expected: Run, actual: Run, ignored: tuple[str, ...] = ()) -> Iterator[str]:
    """A port may add variables and attributes, but neither files nor printed lines."""
    for run in (expected, actual):
        if "unreadable" in run.values:
            yield f"the variables cannot be read: {run.values['unreadable'][0]}"
            return
    raised, wanted = ([error for error in run.errors if error] for run in (actual, expected))
    if raised != wanted:
        yield f"raised {raised}, not {wanted}"
    if len(actual.printed) != len(expected.printed):
        yield f"printed {len(actual.printed)} lines, not {len(expected.printed)}"
    else:
        for wanted_line, line in zip(expected.printed, actual.printed, strict=True):
            if not same_text(wanted_line, line):
                yield f"printed {line!r}, not {wanted_line!r}"
    for path, (description, numbers) in expected.values.items():
        if path in ignored:
            continue
        its_description, its_numbers = actual.values.get(path, ("missing", []))
        if not same_text(description, its_description):
            yield f"{path} is {its_description}, not {description}"
        elif unequal := [pair for pair in zip(its_numbers, numbers, strict=True) if not _close(*pair)]:
            yield "{} has {:.6g}, not {:.6g}".format(path, *unequal[0])
    for path in sorted(actual.values.keys() - expected.values.keys()):
        if re.fullmatch(r"file \w+\.\w+", path):
            yield f"{path} should not exist"


def same_text(expected: str, actual: str) -> bool:
    """Equal but for the rounding of decimal fractions, which may change their last printed digit."""
    ours, theirs = _NUMBER.split(expected), _NUMBER.split(actual)
    if ours[::2] != theirs[::2]:
        return False
    for one, other in zip(ours[1::2], theirs[1::2], strict=True):
        digits = max(len(number.partition(".")[2]) for number in (one, other))
        if not _close(float(one), float(other), slack=10.0 ** -max(digits, 3)):
            return False
    return True


def _close(one: float, other: float, slack: float = 0.0) -> bool:
    if isinstance(one, int):
        return one == other
    both_nan = math.isnan(one) and math.isnan(other)
    return both_nan or math.isclose(one, other, rel_tol=RELATIVE, abs_tol=ABSOLUTE + slack)
