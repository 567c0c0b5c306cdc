"""Changing the keyword arguments with which a library is set up."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from typing import Any

from portnb.facts import library_objects
from portnb.rules import MISSING, Editor, Evidence
from portnb.source import flow, tree
from portnb.source.program import Program

AUTOCAST = "libraries.with_xla_autocast"


def calls(program: Program) -> list[ast.Call]:
    """Every call, where one of these libraries is in use: only the live values tell what each makes."""
    return program.nodes(ast.Call) if library_objects.are_used(program) else []


def possible(evidence: Evidence, call: ast.Call, name: str) -> list[Any]:
    """The values that a keyword may have, as far as the source or the live value tells."""
    given = tree.argument(call, None, name)
    if given is None:
        return []
    values = [tree.constant(origin, MISSING) for origin in flow.origins(evidence.program, given)]
    if any(value is MISSING for value in values):
        values.append(evidence.value(given))
    return [value for value in values if value is not MISSING]


def change(evidence: Evidence, call: ast.Call, settings: Mapping[str, str]) -> Editor:
    """An edit that gives keywords new code."""
    edit = Editor(evidence)
    for name, code in settings.items():
        if tree.keyword(call, name):
            edit.set_keyword(call, name, code)
    if added := [f"{name}={code}" for name, code in settings.items() if not tree.keyword(call, name)]:
        edit.add_argument(call, ", ".join(added))
    return edit


def listed(settings: Mapping[str, str]) -> str:
    return ", ".join(f"`{name}={code}`" for name, code in settings.items())
