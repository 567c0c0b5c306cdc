"""Compiles cells, and remembers which version of which cell each file name stands for."""

from __future__ import annotations
import __future__

import ast
import linecache
import sys
import warnings
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from portnb.live import frames
from portnb.runtime.host import Host
from portnb.runtime.instrument import RUNTIME, Copier, is_future
from portnb.source import tree
from portnb.source.cell import Cell
from portnb.source.ledger import Ledger

# They are to helper files what the shell's tree transformers are to cells.
FILE_TRANSFORMERS: list[ast.NodeTransformer] = []


class Compiler:
    def __init__(self, host: Host, ledger: Ledger):
        self.host, self.ledger = host, ledger
        self._sources: dict[str, tuple[Cell, int]] = {}
        self._filenames: dict[int, str] = {}

    def ran_as(self, cell: Cell, filename: str, shift: int = 0) -> None:
        """Note code that the shell compiled. `shift` is the number of leading lines that it dropped."""
        self._sources[filename] = cell, shift

    def source(self, code: CodeType, module: dict[str, Any]) -> tuple[Cell, int] | None:
        """The cell version that code was compiled from, and what to add to its line numbers."""
        if known := self._sources.get(code.co_filename):
            return known
        if module is self.host.namespace:  # `%%time` and its kind compile under names of their own
            cells = (
                cell for cell in reversed(self.ledger.cells.values()) if cell.text.lstrip().startswith("%%")
            )
            return next(((cell, 1) for cell in cells if f"def {code.co_name}(" in cell.text), None)
        name = module.get("__name__")
        if isinstance(name, str) and "-packages" not in code.co_filename and name in sys.modules:
            helper = self.ledger.helpers.find(name)
            if helper and code.co_filename.removesuffix(" (ported)").endswith(helper.path):
                loaded = self._loaded_version(helper, code.co_filename)
                if code in _code_in(loaded.tree):  # the file may have changed since it was imported
                    return loaded, 0
        return None

    def node_at(self, frame: FrameType, instruction: int) -> ast.AST | None:
        """The node that a frame is running, in the version of the cell that it was compiled from."""
        if (source := self.source(frame.f_code, frame.f_globals)) is None:
            return None
        line, end_line, *columns = frames.position(frame.f_code, instruction)
        if line is None or end_line is None:
            return None
        return tree.node_at(source[0], (line + source[1], end_line + source[1], *columns))

    @staticmethod
    def _loaded_version(helper: Cell, filename: str) -> Cell:
        loaded = "".join(linecache.getlines(filename)) if filename.endswith(" (ported)") else None
        while helper.previous and helper.text != loaded:
            helper = helper.previous
        return helper

    def filename(self, cell: Cell) -> str:
        if cell.version not in self._filenames:
            if cell.path:
                name = f"{cell.path} (version {len(cell.since(cell.key) or ()) + 1})"
                linecache.cache[name] = len(cell.text), None, cell.lines, name
            else:
                name = self.host.register("# %%port_tpu\n" * cell.offset + cell.text, cell.count)
            self._filenames[cell.version] = name
            self._sources[name] = cell, 0
        return self._filenames[cell.version]

    def compile(self, body: list[ast.stmt], cell: Cell, runtime: object = None) -> CodeType:
        """Compile copied statements of a cell. `runtime` takes the place of the instrumenter's constant."""
        futures = [s for s in cell.tree.body if isinstance(s, ast.ImportFrom) and s.module == "__future__"]
        flags = sum({getattr(__future__, alias.name).compiler_flag for s in futures for alias in s.names})
        # IPython compiles statement by statement, and so allows a `__future__` import anywhere.
        module = ast.Module(sorted(body, key=lambda statement: not is_future(statement)), [])
        if cell.path:
            module = _transformed(module)
        else:
            module, flags = self.host.transform(module), self.host.future_flags(flags)
        with warnings.catch_warnings():
            if cell.previous or runtime is None:  # the user has seen them for the first version
                warnings.simplefilter("ignore", SyntaxWarning)
            code = compile(module, self.filename(cell), "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True)
        return code if runtime is None else _bound(code, runtime)

    def plain(self, statements: list[ast.stmt], cell: Cell) -> CodeType:
        return self.compile(Copier(self.host.translate).block(statements), cell)


def _transformed(module: ast.Module) -> ast.Module:
    for transformer in FILE_TRANSFORMERS:
        module = transformer.visit(module)
    return module


@tree.remembered
def _code_in(module: ast.Module) -> set[CodeType]:
    """Every piece of code that importing a helper file makes."""
    with warnings.catch_warnings(action="ignore"):
        try:
            code = compile(_transformed(ast.parse(tree.cell_of(module).text)), "", "exec", dont_inherit=True)
        except SyntaxError:
            return set()
    return {code, *inner_code(code)}


def _bound(code: CodeType, runtime: object) -> CodeType:
    constants = [
        _bound(item, runtime)
        if isinstance(item, CodeType)
        else runtime
        if type(item) is str and item == RUNTIME
        else item
        for item in code.co_consts
    ]
    return code.replace(co_consts=tuple(constants))


def inner_code(code: CodeType) -> Iterator[CodeType]:
    for item in code.co_consts:
        if isinstance(item, CodeType):
            yield item
            yield from inner_code(item)


def code_of(definition: tree.Function | ast.Lambda, module: CodeType) -> CodeType | None:
    """A definition's code within the code compiled from its statement."""
    wanted = getattr(definition, "name", "<lambda>"), tree.first_line(definition)
    found = {code for code in inner_code(module) if (code.co_name, code.co_firstlineno) == wanted}
    return found.pop() if len(found) == 1 else None
