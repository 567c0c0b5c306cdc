"""IPython, as the engine sees it."""

from __future__ import annotations

import ast
import itertools
import sys
from typing import Any

_numbers = itertools.count()


class ShellHost:
    def __init__(self, shell: Any):
        self.shell = shell

    @property
    def namespace(self) -> dict[str, Any]:
        return self.shell.user_ns

    def register(self, text: str, count: int | None) -> str:
        # Kernels name a file by a hash of the raw text, and each version needs a name of its own.
        unique = f"{text}\n# {next(_numbers)}"
        return self.shell.compile.cache(text, count or 0, raw_code=unique)

    def translate(self, line: str) -> str:
        return self.shell.input_transformer_manager.transform_cell(line)

    def transform(self, module: ast.Module) -> ast.Module:
        return self.shell.transform_ast(module) if self.shell.ast_transformers else module

    def future_flags(self, added: int = 0) -> int:
        self.shell.compile.flags |= added
        return self.shell.compile.flags

    def evaluated(self, value: Any, last: bool) -> Any:
        mode = self.shell.ast_node_interactivity
        if mode == "all" and not last:
            sys.displayhook(value)
        return None if mode == "none" else value

    def hide_own_frames(self, error: BaseException) -> None:
        """Have IPython show an error with the traceback that it has now, and not the frames that it gains."""
        from portnb.facts import stack

        shell, traceback = self.shell, stack.users_traceback(error.__traceback__)
        if hasattr(error, "_render_traceback_") or traceback is None:
            return

        def render() -> list[str]:
            sys.last_traceback = error.__traceback__ = traceback  # for `%debug` and `%tb`
            return shell.InteractiveTB.structured_traceback(type(error), error, traceback, tb_offset=0)

        error._render_traceback_ = render  # type: ignore[attr-defined]
