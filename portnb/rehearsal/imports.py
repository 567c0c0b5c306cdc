"""Has the user's own files, and the libraries that hold training loops, imported with loops that can be cut."""

from __future__ import annotations

import ast
import re
import sys
import sysconfig
from collections.abc import Callable, Mapping
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from portnb.rehearsal.rewriting import Rewriter
from portnb.runtime import compiler

_WITH_LOOPS = re.compile(r"transformers\.(trainer|generation\.utils)|diffusers\.pipelines\..*\.pipeline_\w+")
_STANDARD = sysconfig.get_path("stdlib")


def is_users_file(name: str, path: str) -> bool:
    installed = "-packages" in path or path.startswith(_STANDARD)
    return not installed and name.partition(".")[0] != "portnb"


def install(after_import: Mapping[str, Callable[[ModuleType], None]]) -> None:
    """`after_import` holds, by module, what to do with it once it is imported."""
    get_code, execute = SourceFileLoader.get_code, SourceFileLoader.exec_module

    def rewritten(loader: Any, name: str) -> CodeType | None:
        is_users = is_users_file(name, loader.path)
        if not (is_users or _WITH_LOOPS.fullmatch(name)):
            return get_code(loader, name)
        module = Rewriter(skips=is_users).visit(ast.parse(loader.get_data(loader.path), loader.path))
        return compile(module, loader.path, "exec", dont_inherit=True)

    def adapted(loader: Any, module: ModuleType) -> None:
        execute(loader, module)
        if adapt := after_import.get(module.__name__):
            adapt(module)

    SourceFileLoader.get_code = rewritten  # type: ignore[method-assign, assignment]
    SourceFileLoader.exec_module = adapted  # type: ignore[method-assign, assignment]
    compiler.FILE_TRANSFORMERS.append(Rewriter())
    for name in after_import.keys() & sys.modules.keys():
        after_import[name](sys.modules[name])
