"""Keep a Colab form field (`#@param`) able to show the value that a fix gave it."""

from __future__ import annotations

import ast
import json
import re

from portnb.model import Edit
from portnb.source import layout, tree
from portnb.source.cell import Cell

_FIELD = re.compile(
    r"[ \t]*# ?@param\b(?P<settings>[ \t]*(?P<choices>\[[^\r\n]*?\](?=\s*(\{|$)))?[^\r\n]*)", re.M
)
_BOUND = re.compile(r"\b(min|max)\W+?(-?\d+\.?\d*(?:e-?\d+)?)")
_RAW = ' {type:"raw"}'


def corrections(old: Cell, new: Cell) -> list[Edit]:
    """Edits of `new`, for each field whose line has changed. Colab would reset a value that it does not offer."""
    edits = []
    for statement in new.tree.body if "@param" in new.text else ():
        for node in tree.all_nodes(statement):
            field = _FIELD.match(new.text, tree.span(node)[1]) if isinstance(node, ast.Assign) else None
            if field and isinstance(node, ast.Assign) and tree.text(node) + field[0] not in old.text:
                settings = _settings(node.value, field["settings"], field["choices"])
                if settings != field["settings"]:
                    edits.append(layout.edit(new, *field.span("settings"), settings))
    return edits


def _settings(value: ast.expr, settings: str, choices: str | None) -> str:
    literal, is_raw = tree.constant(value), re.search(r"""type\W+raw["']""", settings)
    if not is_raw and not isinstance(literal, (str, int, float)):
        return _RAW
    if choices:
        shown = tree.text(value) if is_raw else literal
        if re.search(rf"""[\[,]\s*(["']?){re.escape(str(shown))}\1\s*[,\]]""", choices):
            return settings
        return settings.replace("[", f"[{json.dumps(shown)}, ", 1)
    bounds = {name: float(number) for name, number in _BOUND.findall(settings)}
    if isinstance(literal, (int, float)) and not bounds.get("min", literal) <= literal <= bounds.get(
        "max", literal
    ):
        return _RAW
    return settings
