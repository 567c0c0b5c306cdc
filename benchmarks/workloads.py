"""Eight GPU notebooks, each in several versions on XLA. Prints Markdown tables. docs/speed.md has the method."""

from __future__ import annotations

import argparse
import contextlib
import gc
import io
import math
import os
import re
import resource
import statistics
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from time_slices import Clock, Runner, alone, race

NOTEBOOKS = Path(__file__).parent / "notebooks"
STEPS = {"mlp": 300, "cnn": 300, "transformer": 80, "lstm": 80, "generation": 200}
STEPS |= {"long_lstm": 40, "trainer": 80, "hub_generate": 64}
QUICK_STEPS = 20
LEAST_LIMIT = 4.0  # seconds that a slow version may take, or 1.25 times the reference's if more
CAREFUL, CAREFUL_LIMIT = "careful port", 5.5  # times the reference's time
RIVALS = ("device only", "eager mode", "Accelerate", CAREFUL)
WATCHED = "portnb, watched"
_GPU_CHOICE = re.compile(r"^device = torch\.device\(.*$", re.MULTILINE)
_XLA_CHOICE = "import torch_xla\ndevice = torch_xla.device()"
_SYNC = "    torch_xla.sync()\n"


@dataclass
class Run:
    seconds: float
    finished: bool = False
    step: float = math.nan  # the mean of the later half of the steps that ran
    compiles: int = 0
    executions: int = 0
    fallbacks: int = 0
    megabytes: float = math.nan
    results: tuple[float, ...] = ()
    problem: str = ""


class OutOfTime(Exception):
    pass


def new_shell(**variables: Any) -> Any:
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    shell.user_ns.update(variables)
    return shell


def port(_: Clock, cells: list[str], steps: int) -> tuple[list[str], list[str]]:
    """portnb's output for a notebook with every offer accepted, and the rules that made it."""
    import portnb

    shell = new_shell(STEPS=steps, tick=lambda: None)
    shell.run_line_magic("load_ext", "portnb")
    ported, rules = {}, []
    for cell in cells:
        with contextlib.redirect_stdout(io.StringIO()):
            shell.run_cell(f"%%port_tpu --quiet --fix all\n{cell}", store_history=True).raise_error()
        report = portnb.last_report()
        assert report is not None
        ported |= {**dict(report.earlier), report.cell: report.source}
        fixes = [(finding.rule, finding.fix) for finding in report.findings if finding.fix]
        rules += [f"`{rule}`" + " (offered, accepted)" * (fix.safety == "unsafe") for rule, fix in fixes]
    return list(ported.values()), list(dict.fromkeys(rules))


def measure(clock: Clock, cells: list[str], steps: int) -> dict[str, Any]:
    """Time the last cell, from choosing the device until the device is idle. Returns the fields of a `Run`."""
    import torch_xla
    import torch_xla.core.xla_model as xm
    import torch_xla.debug.metrics as met

    ticks: list[float] = []

    def tick() -> None:
        ticks.append(clock.now())
        if clock.is_late():
            raise OutOfTime

    shell, run = new_shell(STEPS=steps, tick=tick), Run(0.0)
    shell.showtraceback = lambda *arguments, **options: None
    for cell in cells[:-1]:
        shell.run_cell(cell, store_history=True).raise_error()
    gc.collect()
    gc.freeze()  # or one collection of torch's own objects, 0.2 s, falls into some runs and not into others
    clock.start()
    try:
        shell.run_cell(cells[-1], store_history=True).raise_error()
        torch_xla.sync()
        xm.wait_device_ops()
        run.finished = True
    except OutOfTime:
        pass
    except Exception as error:
        run.problem = type(error).__name__
    run.seconds = clock.now()
    later = ticks[len(ticks) // 2 :]
    run.step = (later[-1] - later[0]) / (len(later) - 1) if len(later) > 1 else math.nan
    run.compiles, run.executions = (
        sum((met.metric_data(name) or [0])[0] for name in (kind, f"EagerOp{kind}"))
        for kind in ("CompileTime", "ExecuteTime")
    )
    fallen = set(met.executed_fallback_ops()) - {"aten::_local_scalar_dense"}
    run.fallbacks = sum(map(met.counter_value, fallen))
    run.megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    run.results = tuple(map(float, shell.user_ns.get("results", ())))
    return vars(run)  # the shell has replaced `__main__`, where pickle would look for the class


def versions(name: str, steps: int, cache: str | None) -> tuple[dict[str, list[str]], list[str]]:
    """The cells of each version, the reference first. With a folder for `cache`, its variants too."""
    _, *parts = re.split(r"^# %% (\w+)\n", (NOTEBOOKS / f"{name}.py").read_text(), flags=re.MULTILINE)
    cell = dict(zip(parts[::2], parts[1::2], strict=True))
    setup, reference = cell["setup"], cell["reference"]
    ported, rules = alone(port, [setup, cell["gpu"]], steps)
    eager = f"{_XLA_CHOICE}\ntorch_xla.experimental.eager_mode(True)"
    found = {
        "reference": [setup, reference],
        "portnb": ported,
        WATCHED: ["%load_ext portnb", *ported[:-1], f"%%port_tpu --quiet\n{ported[-1]}"],
        "device only": [setup, cell.get("unpadded") or _GPU_CHOICE.sub(_XLA_CHOICE, cell["gpu"])],
    }
    if _GPU_CHOICE.search(cell["gpu"]):
        found["eager mode"] = [setup, _GPU_CHOICE.sub(eager, cell["gpu"])]
    others = {"Accelerate": "accelerate", CAREFUL: "careful"}
    found |= {label: [setup, cell[role]] for label, role in others.items() if role in cell}
    if cache:
        found["reference, again"] = found["reference"]
        variants = {label: text for label, text in _variants(reference, cache).items() if text != reference}
        found |= {f"reference + {label}": [setup, text] for label, text in variants.items()}
        race([Runner(measure, found["reference + warm cache"], steps)])
    return found, rules


def _variants(reference: str, cache: str) -> dict[str, str]:
    loader = "torch_xla.distributed.parallel_loader"
    prefetched = re.sub(r"\bloader(?=\)?:)", f"{loader}.MpDeviceLoader(loader, device)", reference)
    return {
        "prefetch": reference if prefetched == reference else f"import {loader}\n{prefetched}",
        "torch_xla.compile": reference.replace(_SYNC, "").replace("def step", "@torch_xla.compile\ndef step"),
        "warm cache": f"import torch_xla\ntorch_xla.runtime.initialize_cache({cache!r})\n{reference}",
        "reads at the end": reference.replace("append(loss.item())", "append(loss)"),
    }


def compare(cells: dict[str, list[str]], steps: int, repeats: int, unhurried: bool) -> dict[str, list[Run]]:
    """A rival that is stopped for being slow is not run again."""
    runs: dict[str, list[Run]] = defaultdict(list)
    for _ in range(repeats):
        labels = [label for label in cells if all(run.finished for run in runs[label])]
        runners = {label: Runner(measure, cells[label], steps) for label in labels}
        race(list(runners.values()), partial(_limit_rivals, {} if unhurried else runners))
        for label, runner in runners.items():
            stopped = {"seconds": runner.seconds, "problem": "stopped inside a step"}
            runs[label].append(Run(**(runner.answer or stopped)))
    return runs


def _limit_rivals(runners: dict[str, Runner], ended: Runner) -> None:
    if ended is runners.get("reference"):
        for label in runners.keys() & RIVALS:
            runners[label].clock.limit.value = max(
                LEAST_LIMIT, (CAREFUL_LIMIT if label == CAREFUL else 1.25) * ended.seconds
            )


def spread(values: list[float], digits: int) -> str:
    values = [value for value in values if not math.isnan(value)]
    if not values:
        return "-"
    middle, low, high = (
        f"{value:.{digits}f}" for value in (statistics.median(values), min(values), max(values))
    )
    return middle if low == high else f"{middle} ({low}–{high})"


def agreement(runs: list[Run], reference: Run) -> str:
    """Losses, or tokens, against the reference's, as far as a version got."""
    pairs = [pair for run in runs for pair in zip(run.results, reference.results, strict=False)]
    if not pairs:
        return next((run.problem for run in runs if run.problem), "none reached")
    worst = max(abs(ours - theirs) / max(abs(theirs), 1.0) for ours, theirs in pairs)
    return "agree" if worst < 1e-2 else f"DIFFER by {worst:.1g}"


def row(name: str, label: str, runs: list[Run], reference: list[Run]) -> str:
    more = "" if all(run.finished for run in runs) else "> "
    ratio = spread(relative(runs, reference), 2)
    counted = [run for run in runs if not math.isnan(run.megabytes)]
    counts = [[getattr(run, kind) for run in counted] for kind in ("compiles", "executions", "fallbacks")]
    cells = [name, label, more + spread([run.seconds for run in runs], 2), more + ratio]
    cells += [spread([1000 * run.step for run in runs], 1), *(spread(values, 0) for values in counts)]
    cells += [spread([run.megabytes for run in runs], 0), agreement(runs, reference[0])]
    return f"| {' | '.join(cells)} |"


def relative(runs: list[Run], others: list[Run], kind: str = "seconds") -> list[float]:
    """Only runs of one round are compared, since they met the same machine."""
    return [getattr(a, kind) / getattr(b, kind) for a, b in zip(runs, others, strict=False)]


def verdict(runs: dict[str, list[Run]]) -> str:
    ours, theirs = runs["portnb"], runs["reference"]
    ratio = statistics.median(relative(ours, theirs))
    faults = [f"it takes {ratio:.2f} times the reference's time"] * (ratio > 1.05)
    faults += ["it compiles more often"] * (ours[0].compiles > theirs[0].compiles)
    faults += ["its results differ"] * (agreement(ours, theirs[0]) != "agree")
    rivals = (label for label in RIVALS if label in runs and runs[label][0].finished)
    faults += [f"{label} is faster" for label in rivals if statistics.median(relative(ours, runs[label])) > 1]
    watching = [100 * (ratio - 1) for ratio in relative(runs[WATCHED], ours, "step")]
    outcome = f"misses the bar: {'; '.join(faults)}" if faults else "meets the bar"
    return f"{outcome}. Watching adds {spread(watching, 1)}% to a steady step"


def summary(results: dict[str, dict[str, list[Run]]]) -> str:
    lines = [
        "| workload | portnb s | × reference | compiles | best rival | its × portnb |",
        "|" + " --- |" * 6,
    ]
    for name, runs in results.items():
        ours, (label, ratio, stopped) = runs["portnb"], best_rival(runs)
        seconds = statistics.median(run.seconds for run in ours)
        own = statistics.median(relative(ours, runs["reference"]))
        lines.append(
            f"| {name} | {seconds:.1f} | {own:.2f} | {ours[0].compiles} | {label} | {'> ' * stopped}{ratio:.2f} |"
        )
    return "\n".join(lines)


def best_rival(runs: dict[str, list[Run]]) -> tuple[str, float, bool]:
    """Its time over portnb's, and whether it was stopped. Of stopped ones, the careful port has had the longest."""
    times = {r: statistics.median(relative(runs[r], runs["portnb"])) for r in RIVALS if r in runs}
    stopped = {label: not all(run.finished for run in runs[label]) for label in times}
    label = min(times, key=lambda label: (stopped[label], stopped[label] and label != CAREFUL, times[label]))
    return label, times[label], stopped[label]


def chart(results: dict[str, dict[str, list[Run]]], backend: str, path: Path) -> None:
    from matplotlib.figure import Figure

    axes = Figure(figsize=(7.5, 3.6), layout="constrained").subplots()
    rivals = [best_rival(runs) for runs in results.values()]
    bars = axes.barh(list(results), [ratio for _, ratio, _ in rivals], color="#7f9cc4", height=0.6)
    labels = [f"{'over ' * stopped}{ratio:.2f}: {label}" for label, ratio, stopped in rivals]
    axes.bar_label(bars, labels, padding=4, fontsize=9, bbox={"color": "white", "pad": 1})
    axes.axvline(1, color="#222222")
    axes.set(xlabel="the best rival's total time, where portnb's is 1", xmargin=0.4)
    axes.set_title(f"XLA's {backend} backend" + ", not a TPU" * (backend != "TPU"), loc="left")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(STEPS)} (all)")
    parser.add_argument("--quick", action="store_true", help=f"{QUICK_STEPS} steps, once")
    parser.add_argument("--repeats", type=int, default=3, help="rounds of all versions (3)")
    parser.add_argument("--variants", action="store_true", help="also try to beat the reference")
    parser.add_argument("--unhurried", action="store_true", help="let the slow versions finish")
    parser.add_argument("--show", action="store_true", help="print portnb's output to stderr")
    parser.add_argument("--chart", type=Path, metavar="PATH", help="draw the summary")
    options = parser.parse_args()
    if unknown := set(options.names) - set(STEPS):
        parser.error(f"no workload {', '.join(sorted(unknown))}; there are {', '.join(STEPS)}")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    backend = os.environ.setdefault("PJRT_DEVICE", "CPU")
    print(f"XLA's {backend} backend, {os.cpu_count()} host cores. Median (least–most).\n")
    heads = "workload, version, total s, × reference, steady ms a step, compiles, executions, fallbacks"
    print(f"| {heads.replace(',', ' |')} | peak MB | losses |\n|{' --- |' * 10}")
    notes, results = [], {}
    for name in options.names or STEPS:
        steps = QUICK_STEPS if options.quick else STEPS[name]
        with tempfile.TemporaryDirectory() as cache:
            cells, rules = versions(name, steps, cache if options.variants else None)
            if options.show:
                print(*cells["portnb"], sep="\n", file=sys.stderr)
            runs = compare(cells, steps, 1 if options.quick else options.repeats, options.unhurried)
        results[name] = runs
        for label in cells:
            print(row(name, label, runs[label], runs["reference"]), flush=True)
        notes.append(f"- {name}, {steps} steps, {verdict(runs)}. Fixes: {', '.join(rules)}.")
    print("", *notes, "", summary(results), sep="\n")
    if options.chart:
        chart(results, backend, options.chart)


if __name__ == "__main__":
    main()
