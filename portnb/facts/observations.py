"""What observers and rules have recorded of a run so far. It lasts until the cell ends."""

from __future__ import annotations

from typing import Any, TypeVar

from portnb.model import Check

T = TypeVar("T")


class Observations:
    """Holds one record of each class."""

    def __init__(self) -> None:
        self.checks: list[Check] = []  # these appear in the report
        self._records: dict[type, Any] = {}

    def of(self, kind: type[T]) -> T:
        """The run's record of a class, which starts as `kind()`."""
        if kind not in self._records:
            self._records[kind] = kind()
        return self._records[kind]

    def forget(self, *kinds: type) -> None:
        """Drop these records, or all."""
        for kind in kinds or list(self._records):
            self._records.pop(kind, None)
