"""Explains a pasted error from the rule files and the targets' tables. It needs neither torch nor IPython."""

from __future__ import annotations

from portnb.explain import render
from portnb.explain.lookup import Explanation, explain

__all__ = ["Explanation", "explain", "hint", "render_text"]

_LONGEST_HINTED = 4000  # characters of a live error that are worth reading for a hint


def render_text(paste: str) -> tuple[str, bool]:
    """The answer, and whether the message is known. Raises ValueError for a paste that is refused."""
    explanation = explain(paste)
    return render.text(explanation), explanation.known


def hint(message: str) -> str | None:
    """One line on the cause of a live error, or None if it is not one that portnb knows."""
    try:
        matches = explain(message[:_LONGEST_HINTED]).matches
    except ValueError:
        return None
    if not matches:
        return None
    first, *others = sorted(matches[0].causes, key=lambda cause: len(cause.messages))  # the most particular
    if others:
        return f"This message has {len(others) + 1} known causes. One of them: {first.summary}"
    return first.summary
