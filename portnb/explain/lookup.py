"""Finds the known messages in a paste. The paste is only ever searched, never run."""

from __future__ import annotations

from dataclasses import dataclass

from portnb.explain.causes import Cause, all_causes
from portnb.explain.paste import Paste

_HEAD, _TAIL = 50_000, 150_000  # characters read at the two ends of a long paste


@dataclass(frozen=True)
class Match:
    message: str  # as it stands in the paste
    causes: tuple[Cause, ...]


@dataclass(frozen=True)
class Explanation:
    matches: tuple[Match, ...]  # in the order of the paste
    note: str = ""

    @property
    def known(self) -> bool:
        return bool(self.matches)


def explain(text: str) -> Explanation:
    """Raises ValueError for an empty paste, and for a very long one with no known message at either end."""
    is_long = len(text) > _HEAD + _TAIL
    paste = Paste(f"{text[:_HEAD]}\n…\n{text[-_TAIL:]}" if is_long else text)
    if not paste and not is_long:
        raise ValueError("There is nothing to explain. Paste an error message or a whole traceback.")
    matches = _matches(paste)
    if not is_long:
        return Explanation(matches)
    note = f"The paste has {len(text):,} characters. Only its first {_HEAD:,} and last {_TAIL:,} were read."
    if not matches:
        raise ValueError(f"{note} They hold no known message. Paste just the part around the error.")
    return Explanation(matches, note)


def _matches(paste: Paste) -> tuple[Match, ...]:
    """Causes that were recognised in the same lines are causes of one message."""
    found = [(span, cause) for cause in all_causes() for p in cause.messages if (span := paste.find(p))]
    groups: list[tuple[int, int, list[Cause]]] = []
    for (start, end), cause in sorted(found, key=lambda item: item[0][0]):
        if groups and start < groups[-1][1]:
            first, last, causes = groups.pop()
            groups.append((first, max(last, end), [*causes, cause]))
        else:
            groups.append((start, end, [cause]))
    matches: dict[tuple[Cause, ...], Match] = {}
    for start, end, causes in groups:
        best = tuple(dict.fromkeys([cause for cause in causes if not cause.general] or causes))
        matches.setdefault(best, Match(paste.quote(start, end), best))
    return tuple(matches.values())
