#!/usr/bin/env python3
"""Port generated training notebooks to XLA, and compare each with its run on the CPU.

Prints a line for each seed that does not agree, then a tally. See tests/generated/README.md.
"""

import argparse
import importlib
import os
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def seeds(text: str) -> list[int]:
    ranges = [[int(end) for end in part.split(":")] for part in text.split(",")]
    return [seed for ends in ranges for seed in (range(*ends) if ends[1:] else ends)]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=seeds, default="0:20", help="A:B without B, or a list: 3,7,10:20")
    parser.add_argument("--jobs", type=int, default=1, help="notebooks to run at a time")
    parser.add_argument("--show", type=int, metavar="SEED", help="print this notebook, and run nothing")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="save the runs of seeds that do not agree")
    parser.add_argument("--only", type=lambda text: tuple(text.split(",")), help="drop all other fragments")
    parser.add_argument(
        "--misleading", action="store_true", help="shuffle the variables' names, add comments"
    )
    parser.add_argument("--restyled", action="store_true", help="vary the syntax and the cells' borders")
    parser.add_argument("--late", action="store_true", help="port only the end of the last ported cell")
    parser.add_argument("--again", action="store_true", help="run some cells a second time")
    parser.add_argument("--checkout", type=Path, default=ROOT, help="the checkout of portnb to test")
    return parser.parse_args()


def use_checkout(checkout: Path) -> None:
    """Take portnb and `shells` from that checkout, here and in the shells' server."""
    paths = [str(checkout.resolve()), str(checkout.resolve() / "tests")]
    os.environ.update(PYTHONPATH=os.pathsep.join(paths), PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1")
    os.chdir(checkout)  # the server's path starts with the working directory
    sys.path[:0] = paths
    importlib.import_module("shells")
    sys.path.insert(0, str(ROOT / "tests"))


def keep(folder: Path, notebook, verdict) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    files = {"notebook.py": str(notebook), "verdict.txt": f"{verdict.outcome}: {verdict.detail}\n"}
    for name, run in verdict.runs.items():
        files[f"{name}.py"] = "".join(f"# %%\n{source}\n\n" for source in run.sources)
        files[f"{name}.out"] = run.output
        files[f"{name}.values"] = "".join(f"{path}: {value}\n" for path, value in run.values.items())
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")


def main() -> int:
    args = parse()
    kept = args.keep and args.keep.resolve()
    use_checkout(args.checkout)
    from generated.generator import generate
    from generated.misleading import misleading
    from generated.restyled import ported_late, restyled, run_again
    from generated.runner import ACCEPTABLE, OUTCOMES, judge

    def build(seed: int):
        notebook = generate(seed, args.only)
        notebook = restyled(notebook, seed) if args.restyled else notebook
        notebook = ported_late(notebook, seed) if args.late else notebook
        notebook = run_again(notebook, seed) if args.again else notebook
        return misleading(notebook, seed) if args.misleading else notebook

    if args.show is not None:
        print(build(args.show), end="")
        return 0
    notebooks = [build(seed) for seed in args.seeds]
    tally: Counter[str] = Counter()
    on_cpu = 0
    with ThreadPoolExecutor(args.jobs) as pool:
        for seed, notebook, verdict in zip(args.seeds, notebooks, pool.map(judge, notebooks), strict=True):
            tally[verdict.outcome] += 1
            on_cpu += verdict.stayed_on_cpu
            if verdict.detail or verdict.stayed_on_cpu:
                outcome = verdict.outcome + (", not on XLA" if verdict.stayed_on_cpu else "")
                detail = " ".join(verdict.detail.split())[:200]
                print(f"{seed} {outcome}: {detail} [{' '.join(notebook.features)}]", flush=True)
                if kept:
                    keep(kept / str(seed), notebook, verdict)
    print(" / ".join(f"{tally[outcome]} {outcome}" for outcome in OUTCOMES))
    print(f"{on_cpu} finished without training on XLA")
    return int(not tally.keys() <= set(ACCEPTABLE))


if __name__ == "__main__":
    sys.exit(main())
