"""Rewrites a cell as it arrives, so that it reaches the engine whole and can still `await`."""

from __future__ import annotations

import ast
import inspect
import re
import sys
import warnings
from collections.abc import Callable, Coroutine
from types import CodeType
from typing import Any

from IPython.core.error import UsageError
from IPython.core.inputtransformer2 import TransformerManager

from portnb.source.cell import Cell
from portnb.source.header import Header, split_header

_WRAPPER = re.compile(r"(?:[ \t]*(?:#.*)?\r?\n)*+[ \t]*(%%.*)")
_OWN_COMMANDS = re.compile(r"^\s*%(port_tpu|(load|unload|reload)_ext\s+portnb)\b", re.MULTILINE)
RUNNER = "get_ipython().magics_manager.registry['PortMagics']"


class Transformer:
    """An `input_transformers_cleanup` entry. `session` gives the options of `%port_tpu on`, or None."""

    has_side_effects = True  # so IPython does not call it to see whether input is complete

    def __init__(self, shell: Any, session: Callable[[], str | None], ported: Callable[[str], str | None]):
        self.shell, self.session, self.ported = shell, session, ported

    def __call__(self, lines: list[str]) -> list[str]:
        text = "".join(lines)
        header = split_header(text)
        if header is None and not _is_inside_a_cell():
            options = self.session()
            if options is None or _OWN_COMMANDS.search(text) or not _readable(text).tree.body:
                return (self.ported(text) or text).splitlines(keepends=True)
            header = Header(options, text, 0)
        if header is None:
            return lines
        return (header.body if self._is_automagic(header.body) else _call(header)).splitlines(keepends=True)

    def _is_automagic(self, text: str) -> bool:
        """A cell of one line may name a magic without its `%`, as in `ls` and `pip install`."""
        line = text.strip()
        return "\n" not in line and line[:1].isalpha() and self.shell.prefilter(line) != line


def _call(header: Header) -> str:
    cell = _readable(header.body)
    wrapper = _WRAPPER.match(cell.text)
    if wrapper and not cell.parses:
        return header.body  # `%%bash`, `%%writefile`: there is no Python to port
    if (code := _compiled(cell)) is None:  # a syntax error is IPython's to show, at the user's line
        return header.body if wrapper else "# %%port_tpu\n" * header.offset + header.body
    arguments = f"{header.options!r}, {cell.text!r}, {header.offset}"
    waits = code.co_flags & inspect.CO_COROUTINE
    call = f"await {RUNNER}.run_async({arguments})" if waits else f"{RUNNER}.run({arguments})"
    # `%%time` goes outside, where it treats errors and values as it does without portnb.
    return f"{wrapper[1].strip()}\n{call}\n" if wrapper else f"{call}\n"


def _readable(text: str) -> Cell:
    """The cell as it is written if that parses, and else as IPython would tidy it."""
    if (cell := Cell(text)).parses:
        return cell
    start = wrapper.end() + 1 if (wrapper := _WRAPPER.match(text)) else 0  # `%%time` tidies its own body
    return Cell(text[:start] + _tidied(text[start:]))


def _tidied(text: str) -> str:
    """Pasted code without its indent and its `>>>` prompts."""
    lines = text.splitlines(keepends=True)
    for tidy in TransformerManager().cleanup_transforms:
        lines = tidy(lines)
    return "".join(lines)


def _compiled(cell: Cell) -> CodeType | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            module = cell.parse()  # IPython compiles statement by statement, and so allows these anywhere
            anywhere = [
                s
                for s in module.body
                if isinstance(s, ast.Global) or getattr(s, "module", "") == "__future__"
            ]
            module.body = [statement for statement in module.body if statement not in anywhere]
            return compile(module, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def awaits(cell: Cell) -> bool:
    code = _compiled(cell)
    return bool(code and code.co_flags & inspect.CO_COROUTINE)


def finish(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """The result of a coroutine that awaits nothing."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    coroutine.close()
    raise UsageError("A cell that awaits needs `%%port_tpu` on its first line.")


def _is_inside_a_cell() -> bool:
    """Magics such as `%time` transform their own argument while a cell is running."""
    frame = sys._getframe()
    while frame := frame.f_back:  # type: ignore[assignment]
        if (
            frame.f_code.co_qualname == "InteractiveShell.run_code"
            or frame.f_globals.get("__name__") == _ENGINE
        ):
            return True
    return False


_ENGINE = "portnb.engine.run"
