"""Try `portnb verify`'s comparison on the `repair` cases: on each reference, or on wrong ports mutated from them.

    python scripts/verify_ports.py references tests/cases
    python scripts/verify_ports.py mutants tests/cases --count 100

The notebooks run in forked shells, which start faster than kernels.
"""

import argparse
import random
import re
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import rehearsals
from shells import Shell

from portnb.views.summary import summarise

# The mistakes of a port that is written by hand. Each is a pattern in the reference, and what takes its place.
MUTATIONS = {
    "no zero_grad": (r"\w+\.zero_grad\(.*\)", "pass"),
    "no step": (r"\w*opt\w*\.step\(\)", "pass"),
    "two steps": (r"\w*opt\w*\.step\(\)", r"\g<0>; \g<0>"),
    "no scheduler": (r"\w*sched\w*\.step\(.*\)", "pass"),
    "another rate": (r"lr=([\d.e-]+)", r"lr=\1 * 1.1"),
    "another optimizer": (r"optim\.(SGD|Adam|AdamW)\(", "optim.RMSprop("),
    "weight decay": (r"lr=[\d.e-]+", r"\g<0>, weight_decay=0.1"),
    "a scaled loss": (r"\b(\w+)\.backward\(\)", r"(\1 / 2).backward()"),
    "a summed loss": (r"\.mean\(", ".sum("),
    "another loss": (r"mse_loss", "l1_loss"),
    "another activation": (r"nn\.(ReLU|Tanh|GELU)\(.*?\)", "nn.SiLU()"),
    "no eval": (r"\.eval\(\)", ""),
    "a lost parameter": (r"\((\w+\.parameters\(\)),", r"(list(\1)[1:],"),
    "a frozen copy": (r"\((\w+)\.parameters\(\),", r"(__import__('copy').deepcopy(\1).parameters(),"),
    "a reversed batch": (r"\b([xy]\w?)\.to\(device\)", r"\1.flip(0).to(device)"),
    "narrowed inputs": (r"\b(x\w?)\.to\(device\)", r"\1.bfloat16().to(\1.dtype).to(device)"),
    "an overwritten sum": (r" \+= ", " = "),
    "a wrong sign": (r" - ", " + "),
    "another axis": (r"dim=-?1\b", "dim=0"),
    "a later start": (r"\brange\((\w+)\)", r"range(1, \1)"),
}


def cases(paths):
    """The name, setup, original, reference and check of each."""
    files = [file for given in paths for file in (sorted(given.rglob("*.py")) if given.is_dir() else [given])]
    for path in files:
        head, *parts = re.split(r"(?m)^# %% (\w+)[ \t]*\n", path.read_text(encoding="utf-8"))
        cells = list(zip(parts[::2], parts[1::2], strict=True))
        if "# expect: repair" in head and "reference" in dict(cells):
            roles = ("setup", "port", "reference", "check")
            yield path.stem, *([text for role, text in cells if role == wanted] for wanted in roles)


def verify(original, ported, folder, runner=rehearsals.run):
    found = rehearsals.verify(original, ported, folder, 10, runner)
    summary = summarise([], found, range(1, len(ported) + 1))
    return found, " ".join([*(item for row in summary.rows for item in row.items), summary.verdict])[:400]


def references(paths):
    for name, setup, original, reference, _ in cases(paths):
        with tempfile.TemporaryDirectory() as folder:
            found, said = verify(setup + original, setup + reference, Path(folder))
        runs = not found.stood_in and not found.reference.errors
        kind = "the original runs on the CPU" if runs else "the original fails on the CPU"
        yield f"{'accepted' if found.matched else 'refused'}, {kind}", name, "" if found.matched else said


def mutants(paths, count):
    """Only references that are accepted are mutated, so that each refusal is owed to the mutation."""
    chance, candidates = random.Random(0), list(cases(paths))
    chance.shuffle(candidates)
    used = Counter()
    for name, setup, original, reference, check in candidates:
        text = "\n".join(reference)
        fitting = [kind for kind, (pattern, _) in MUTATIONS.items() if re.search(pattern, text)]
        if len(fitting) < 3 or used.total() >= count:
            continue
        with tempfile.TemporaryDirectory() as folder:
            runner = remembering_originals()
            found, _ = verify(setup + original, [*setup, text], Path(folder), runner)
            if found.stood_in or not found.matched:
                continue
            for kind in sorted(fitting, key=used.__getitem__)[:5]:
                mutant = [*setup, re.sub(*MUTATIONS[kind], text, count=1)]
                (own := Path(folder, kind)).mkdir()
                found, said = verify(setup + original, mutant, own, runner)
                used[kind] += 1
                if found.port.errors:
                    outcome = "refused, as it raises an error"
                elif not found.matched:
                    outcome = "refused"
                else:
                    outcome = f"accepted, and {'passes' if passes(mutant + check, own) else 'fails'} its case's check"
                yield outcome, f"{name}, {kind}", said


def remembering_originals():
    """A runner that rehearses the original once for all its mutants."""
    done = {}

    def run(script, plan):
        if not plan.folder.name.startswith("original"):
            return rehearsals.run(script, plan)
        if plan.folder.name not in done:
            done[plan.folder.name] = rehearsals.run(script, plan)
        return replace(done[plan.folder.name])

    return run


def passes(cells, folder):
    shell = Shell(folder, portnb=False)
    try:
        return not any(shell.attempt(cell).error for cell in cells)
    finally:
        shell.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("ports", choices=("references", "mutants"))
    parser.add_argument("paths", nargs="+", type=Path, help="case files, or folders of them")
    parser.add_argument("--count", type=int, default=100, help="of mutants, at least (100)")
    given, counts = parser.parse_args(), Counter()
    tried = references(given.paths) if given.ports == "references" else mutants(given.paths, given.count)
    for outcome, name, said in tried:
        counts[outcome] += 1
        print(f"{outcome}: {name}. {said}", flush=True)
    print("", *(f"{number} {outcome}" for outcome, number in sorted(counts.items())), sep="\n")


if __name__ == "__main__":
    main()
