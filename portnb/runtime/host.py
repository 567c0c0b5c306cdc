"""What the engine needs from the shell that it runs in."""

from __future__ import annotations

import ast
from typing import Any, Protocol


class Host(Protocol):
    @property
    def namespace(self) -> dict[str, Any]: ...

    def register(self, text: str, count: int | None) -> str:
        """Make source known to tracebacks, and return the file name to compile it under."""

    def translate(self, line: str) -> str:
        """The Python for a `!` or `%` line."""

    def transform(self, module: ast.Module) -> ast.Module:
        """Apply the shell's own tree transformers."""

    def future_flags(self, added: int = 0) -> int:
        """The compiler flags of the `__future__` imports so far, with `added` from now on."""

    def evaluated(self, value: Any, last: bool) -> Any:
        """Deal with the value of a top-level expression. What is returned for the last is the cell's value."""
