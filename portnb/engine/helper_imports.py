"""Has the kernel import a helper file with its fixes, while the file stays as it is."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType

from portnb.runtime.compiler import Compiler


def install(compiler: Compiler) -> None:
    if not any(isinstance(finder, _Finder) and finder.compiler is compiler for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder(compiler))


class _Finder:
    def __init__(self, compiler: Compiler):
        self.compiler = compiler

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        helpers = self.compiler.ledger.helpers
        if not any(cell.module == name and cell.previous for cell in helpers.cells.values()):
            return None
        helpers.refresh()  # a file that the user has changed since is theirs again
        helper, spec = helpers.find(name), PathFinder.find_spec(name, path)
        if not (helper and helper.previous and spec and spec.origin and spec.origin.endswith(helper.path)):
            return None
        spec.loader = _Loader(name, spec.origin, self.compiler.plain(helper.tree.body, helper))
        return spec


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, code: CodeType):
        super().__init__(name, path)
        self._code = code

    def get_code(self, fullname: str) -> CodeType:
        return self._code
