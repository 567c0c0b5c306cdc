"""What a question about the user's program gets: yes, no or unknown, with a reason and a basis."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NoReturn

Basis = Literal["observed", "shown", "guessed"]  # in the live objects; by the source; from a name


@dataclass(frozen=True)
class Answer:
    value: bool | None  # None is unknown
    reason: str = ""  # a clause that a report can quote, with code in `backticks`
    basis: Basis = "shown"

    @property
    def is_yes(self) -> bool:
        """Yes, and not by a guess. Only this can make a fix safe."""
        return self.value is True and self.basis != "guessed"

    @property
    def is_no(self) -> bool:
        return self.value is False and self.basis != "guessed"

    def __invert__(self) -> Answer:
        return Answer(None if self.value is None else not self.value, self.reason, self.basis)

    def __bool__(self) -> NoReturn:
        raise TypeError("an answer may be unknown: ask `is_yes`, `is_no` or `value`")


def yes(reason: str = "", basis: Basis = "shown") -> Answer:
    return Answer(True, reason, basis)


def no(reason: str = "", basis: Basis = "shown") -> Answer:
    return Answer(False, reason, basis)


def unknown(reason: str) -> Answer:
    return Answer(None, reason, "guessed")


def every(answers: Iterable[Answer]) -> Answer:
    """Yes if all are. Otherwise the first no, or else the first that is in doubt."""
    doubt = None
    for answer in answers:
        if answer.is_no:
            return answer
        if doubt is None and not answer.is_yes:
            doubt = answer
    return yes() if doubt is None else doubt


def some(answers: Iterable[Answer]) -> Answer:
    """No if all are. Otherwise the first yes, or else the first that is in doubt."""
    return ~every(~answer for answer in answers)
