"""Count `--verify`'s false alarms, and the wrong steps that it catches, under an emulation of a TPU's rounding."""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import tpu_rounding
from shells import Shell


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=tpu_rounding.WORKLOADS)
    parser.add_argument("--seeds", type=int, default=17, help="right cells of each workload (17)")
    given, counts = parser.parse_args(), {"right": Counter(), "wrong": Counter()}
    for workload in given.workloads:
        with tempfile.TemporaryDirectory() as folder:
            shell = tpu_rounding.prepare(Shell(Path(folder)))
            for seed, fault in enumerate([*[None] * given.seeds, *tpu_rounding.FAULTS]):
                outcome, detail = tpu_rounding.outcome(shell, workload, seed, fault)
                counts["wrong" if fault else "right"][outcome] += 1
                if outcome != ("differed" if fault else "matched"):
                    print(f"{workload}, seed {seed}, {fault or 'right'}: {outcome}. {detail}", flush=True)
            shell.close()
    for kind, outcomes in counts.items():
        print(f"{outcomes.total()} {kind} cells: {dict(outcomes)}")


if __name__ == "__main__":
    main()
