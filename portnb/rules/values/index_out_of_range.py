"""A class label, an embedding id or an index is out of range, and XLA returns a plausible number.

The CPU raises an IndexError here. XLA does not check, so the model trains on nonsense without a word.

portnb checks the indices of each loss, embedding, `gather`, `scatter`, `index_select` and tensor subscript, in
libraries too. It keeps them until a step has computed them, and reads them together, so no step waits. The report
says how many were read, and how many no step computed.

There is no fix: the data or the layer's size is wrong, and only the user knows which.
"""

from __future__ import annotations

from portnb.live.index_bounds import IndexBounds
from portnb.model import Check
from portnb.rules import Evidence, Findings, on_end
from portnb.source import tree

_WORDS = {
    "label": ("A class label", "{} classes"),
    "id": ("An embedding id", "a table of {} rows"),
    "index": ("An index", "an axis of {}"),
}


@on_end()
def bounds(evidence: Evidence) -> Findings:
    seen = evidence.observations.of(IndexBounds)
    seen.finish(compute=True)
    for place, (lookup, value) in seen.outside.items():
        noun, what = _WORDS[lookup.kind]
        cause = (
            f"`{tree.brief(place, 50)}` looks up {value}, which is out of range for {what.format(lookup.size)} "
            f"({lookup.lowest} to {lookup.size - 1}). The CPU would raise an error; XLA gives a plausible number."
        )
        yield evidence.finding(place, f"{noun} is out of range", cause)
    if seen.checked or seen.unread:
        evidence.observations.checks.append(_check(seen))


def _check(seen: IndexBounds) -> Check:
    detail = f"{seen.checked:,} of {seen.checked + seen.unread:,} lookups by label, id or index were read."
    if seen.unread:
        detail += " No sync computed the indices of the others, and reading them would have split the step."
    outcome = "differed" if seen.outside else "not checked" if seen.unread else "matched"
    return Check("indices in range", outcome, detail)  # type: ignore[arg-type]
