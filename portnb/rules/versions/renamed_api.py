"""A module or function of an older torch-xla has been renamed or removed.

    -from torch_xla.core.xla_model import get_ordinal
    +from torch_xla.runtime import global_ordinal as get_ordinal
    -lr = 0.01 * xm.xrt_world_size()
    +lr = 0.01 * xr.world_size()

The names are in `_renames.toml` beside this rule, each with its source. Arguments that are gone (`defval`,
and `devkind` of `get_xla_supported_devices`) are dropped. Names that still work, such as `xm.mark_step`,
stay. So does a name inside the user's own `try`, or behind a `hasattr` or a check of the version.

The fix is safe: it is the same function under a new name. Where there is none, the finding says what to use.
"""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from portnb.rules import Editor, Evidence, Findings, on_source
from portnb.rules.versions import _history
from portnb.source import flow, scopes, tree
from portnb.source.program import Program

MESSAGES = (
    r"module 'torch_xla[\w.]*' has no attribute '(?!XlaMod|XLATensor)",
    r"cannot import name '\w+' from 'torch_xla",
    r"No module named 'torch_xla(_py|\.)",
    r"unexpected keyword argument '(devkind|defval)'",
)
SOURCES = (
    "https://github.com/pytorch/xla/issues/8915",
    "https://github.com/huggingface/transformers/pull/37741",
)
_XM = "torch_xla.core.xla_model"
_TITLE = "torch-xla no longer has this name"


@dataclass(frozen=True)
class Change:
    source: str
    now: str = ""
    value: str = ""
    advice: str = ""
    drop_arguments: bool = False


@cache
def changes() -> dict[str, Change]:
    import tomllib

    table = tomllib.loads(Path(__file__).with_name("_renames.toml").read_text(encoding="utf-8"))
    return {name: Change(**entry) for name, entry in table.items()}


def _today(dotted: str) -> tuple[str, Change | None]:
    """Today's name for an old one, and the last change that it went through."""
    change = None
    while dotted.startswith("torch_xla"):
        old = max((name for name in changes() if f"{dotted}.".startswith(f"{name}.")), key=len, default="")
        if not old:
            break
        change = changes()[old]
        if not change.now:
            break
        dotted = change.now + dotted[len(old) :]
    return dotted, change


def _is_handled(program: Program, node: ast.AST) -> bool:
    tests = [a.test for a in tree.ancestors(node) if isinstance(a, (ast.If, ast.IfExp))]
    if any(re.search(r"hasattr|version", tree.text(test), re.IGNORECASE) for test in tests):
        return True
    in_handler = tree.enclosing(node, ast.ExceptHandler) is not None
    return in_handler or flow.is_guarded(
        program, node, "AttributeError", "ImportError", "ModuleNotFoundError"
    )


@on_source(phase="versions", after="xrt-settings")
def old_imports(evidence: Evidence) -> Findings:
    program = evidence.program
    statements: list[ast.Import | ast.ImportFrom] = [
        *program.nodes(ast.Import),
        *program.nodes(ast.ImportFrom),
    ]
    for statement in statements:
        if "torch_xla" in tree.text(statement) and not _is_handled(program, statement):
            yield from _import(evidence, statement)


def _import(evidence: Evidence, statement: ast.Import | ast.ImportFrom) -> Findings:
    gone, lines, causes = [], [], []
    for alias in statement.names:
        old = scopes.loaded(alias)
        new, change = _today(old)
        if change is None:
            continue
        if change.now and isinstance(statement, ast.Import):
            lines.append(f"import {new}" + (f" as {alias.asname}" if alias.asname else ""))
        elif change.now:
            lines.append(_history.import_line(new, alias.asname or alias.name))
        elif not change.value and _is_used(evidence.program, alias):
            yield evidence.finding(statement, _TITLE, f"`{old}` has been removed. {change.advice}")
            continue
        gone.append(alias)
        causes.append(
            f"`{old}` is now `{new}`." if change.now else f"`{old}` has been removed. {change.advice}"
        )
    if gone:
        edit = Editor(evidence)
        edit.drop_imports(statement, gone, *lines)
        failed_earlier = evidence.program.has_run(statement) and evidence.namespace is not None
        live = partial(exec, "\n".join(lines), evidence.namespace) if failed_earlier else None
        fix = edit.fix("Import today's name." if lines else "Drop the import.", live=live)
        yield evidence.finding(statement, "This import is from an older torch-xla", " ".join(causes), fix)


def _is_used(program: Program, alias: ast.alias) -> bool:
    """Old preambles import much that they never use. What a later cell uses is found by its old import."""
    names = (node for node in program.nodes(ast.Name) if isinstance(node.ctx, ast.Load))
    return any(node.id == (alias.asname or alias.name) for node in names)


@on_source(phase="versions", after="xrt-settings")
def old_names(evidence: Evidence) -> Findings:
    program = evidence.program
    if not program.mentions("torch_xla"):
        return
    nodes: list[ast.Attribute | ast.Name] = [*program.nodes(ast.Attribute), *program.nodes(ast.Name)]
    for node in nodes:
        if isinstance(tree.parent(node), ast.Attribute) or not isinstance(node.ctx, ast.Load):
            continue
        old = _old_meaning(program, node)
        new, change = _today(old)
        if change is None or _is_handled(program, node):
            continue
        edit, call = Editor(evidence), tree.call_of(node)
        if change.now:
            edit.replace(node, edit.name(new, node))
            cause, fix = f"`{tree.brief(node)}` is now `{new}`.", edit.fix("Use today's name.")
        elif change.value and call:
            edit.replace(call, change.value)
            edit.discard(*tree.arguments(call))
            cause, fix = f"`{old}` has been removed. {change.advice}", edit.fix(f"Write `{change.value}`.")
        else:
            yield evidence.finding(node, _TITLE, f"`{old}` has been removed. {change.advice}")
            continue
        yield evidence.finding(node, _TITLE, cause, fix)


def _old_meaning(program: Program, node: ast.expr) -> str:
    """The dotted name behind a use, unless it is a bare name whose import is the place to mend."""
    root = tree.root_name(node)
    if root is None or "(" in (written := tree.text(node)):
        return ""
    if dotted := program.qualified(node):
        return "" if node is root else dotted
    earlier = _history.once_imported(program, root)
    return earlier and earlier + written[len(root.id) :]


@on_source(phase="versions", after="xrt-settings")
def old_arguments(evidence: Evidence) -> Findings:
    program = evidence.program
    if not program.mentions("torch_xla"):
        return
    bare = [change.now for change in changes().values() if change.drop_arguments]
    for call in program.calls(*bare, f"{_XM}.get_local_ordinal", f"{_XM}.get_xla_supported_devices"):
        gone: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
        edit = Editor(evidence)
        if program.called(call).endswith("devices"):
            kind = tree.argument(call, 0, "devkind")
            by_position = kind in call.args
            if kind is None or (by_position and not isinstance(evidence.value(program.value(kind)), str)):
                continue
            gone = [kind]
        if gone and not flow.is_guarded(program, call, "TypeError"):
            edit.drop_arguments(call, *gone)
            cause = (
                f"`{tree.brief(call.func)}` no longer takes `{tree.brief(gone[0])}`: the runtime knows it."
            )
            yield evidence.finding(call, "torch-xla dropped this argument", cause, edit.fix("Leave it out."))
