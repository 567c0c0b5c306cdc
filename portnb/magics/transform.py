"""Rewrites a cell as it arrives, so that it reaches the engine whole and can still `await`."""

from __future__ import annotations

import ast
import inspect
import re
import sys
from collections.abc import Callable

from portnb.source.cell import Cell
from portnb.source.header import Header, split_header

_WRAPPER = re.compile(r"(?:[ \t]*(?:#.*)?\r?\n)*[ \t]*(%%.*)")
_OWN_COMMANDS = re.compile(r"^\s*%(port_tpu|(load|unload|reload)_ext\s+portnb)\b", re.MULTILINE)
RUNNER = "get_ipython().magics_manager.registry['PortMagics']"


class Transformer:
    """An `input_transformers_cleanup` entry. `session` gives the options of `%port_tpu on`, if that is in force."""

    has_side_effects = True  # so IPython does not call it to see whether input is complete

    def __init__(self, session: Callable[[], str | None], ported: Callable[[str], str | None]):
        self.session, self.ported = session, ported

    def __call__(self, lines: list[str]) -> list[str]:
        text = "".join(lines)
        header = split_header(text)
        if header is None and not _is_inside_a_cell():
            options = self.session()
            if options is None or _OWN_COMMANDS.search(text) or not Cell(text).tree.body:
                return (self.ported(text) or text).splitlines(keepends=True)
            header = Header(options, text, 0)
        return lines if header is None else _call(header).splitlines(keepends=True)


def _call(header: Header) -> str:
    cell = Cell(header.body)
    wrapper = _WRAPPER.match(header.body)
    if wrapper and not cell.parses:  # `%%bash`, `%%writefile`: there is no Python to port
        return header.body
    arguments = f"{header.options!r}, {header.body!r}, {header.offset}"
    call = f"await {RUNNER}.run_async({arguments})" if _awaits(cell) else f"{RUNNER}.run({arguments})"
    # `%%time` goes outside, where it treats errors and values as it does without portnb.
    return f"{wrapper[1].strip()}\n{call}\n" if wrapper else f"{call}\n"


def _awaits(cell: Cell) -> bool:
    if not cell.parses or not re.search(r"\b(await|async)\b", cell.text):
        return False
    try:
        code = compile(cell.parse(), "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except SyntaxError:
        return False
    return bool(code.co_flags & inspect.CO_COROUTINE)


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
