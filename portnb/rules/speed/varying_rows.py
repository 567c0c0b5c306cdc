"""Every batch has its own number of rows, as sampled pairs do, so each one compiles a new graph.

     for words, contexts in pairs(text):
    +    words, contexts = trim_to_bucket(words), trim_to_bucket(contexts)

That rounds the count down to one of a few, and loses less than an eighth of a batch.

The fix is unsafe, and so only offered: the last rows of each batch are not trained on. It is never offered
for an evaluation.
"""

from __future__ import annotations

import ast

from portnb.facts import training
from portnb.facts.profile import Profile, TensorFact
from portnb.live import objects
from portnb.rules import Editor, Evidence, Findings, on_loop
from portnb.source import pasting, tree

_FEWEST_ROWS = 16  # below that, no row is trimmed
_RISK = "Up to an eighth of each batch, at its end, is left out."


class _Rows(dict[ast.stmt, set[int]]):
    """The numbers of rows that each loop's batches have had."""


@on_loop(phase="general", after="varying-length")
def varying_rows(evidence: Evidence, profile: Profile) -> Findings:
    loop = profile.loop
    if not isinstance(loop, ast.For) or profile.explained - {"host-read", "cpu-fallback"}:
        return
    if "trim_to_bucket" in map(pasting.name_called, tree.walk(loop.body[0])):
        return
    names = [node for node in ast.walk(loop.target) if isinstance(node, ast.Name)]
    parts = {name.id: value for name in names if type(value := evidence.value(name)) is not int}
    lengths = set(map(_rows, parts.values()))
    if len(lengths) != 1 or min(lengths) < _FEWEST_ROWS or loop not in training.steps(evidence):
        return
    seen = evidence.observations.of(_Rows).setdefault(loop, set())
    seen |= lengths
    for node in profile.samples[-1].facts if profile.samples else ():
        shapes = [f.shape for f in profile.facts(node) if isinstance(f, TensorFact) and f.on_xla and f.shape]
        sizes = list(dict.fromkeys(shape[0] for shape in shapes))
        if len(sizes) > 2 and len(seen.intersection(sizes)) > 1 and len({shape[1:] for shape in shapes}) == 1:
            edit = Editor(evidence)
            trim = edit.recipe("shapes.trim_to_bucket", loop)
            edit.before(loop.body[0], f"{', '.join(parts)} = {', '.join(f'{trim}({p})' for p in parts)}")
            cause = (
                f"`{tree.brief(node)}` had {', then '.join(map(str, sizes[:3]))} rows. XLA compiles a graph for "
                "each size."
            )
            fix = edit.offer("Cut each batch down to one of a few sizes.", _RISK)
            yield evidence.finding(node, "Each batch has a new size", cause, fix)
            return


def _rows(value: object) -> int:
    if objects.is_tensor(value) or objects.is_instance(value, "numpy.ndarray"):
        return next(iter(value.shape), 0)  # type: ignore[attr-defined]
    return len(value) if type(value) is list else 0
