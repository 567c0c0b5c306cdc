"""An autograd function is made and then called, with a `forward` that is not static. torch no longer runs these.

    -class Reverse(torch.autograd.Function):
    +class Reverse(LegacyFunction):
         def __init__(self, strength):

The pasted base class runs the same `forward` and `backward` through today's API. The fix is safe: values and
gradients are those that the methods give.
"""

from __future__ import annotations

import ast
from functools import partial
from typing import Any

from portnb.fixes.reclassing import recipe_object
from portnb.live.moves import Variable
from portnb.model import Undo
from portnb.rules import Editor, Evidence, Findings, on_source
from portnb.source import flow, tree

MESSAGES = ("Legacy autograd function with non-static forward",)
SOURCES = ("https://github.com/NVIDIA/apex/issues/470",)
_BASES, _RECIPE = ("torch.autograd.Function", "torch.autograd.function.Function"), "legacy.LegacyFunction"


@on_source(needs="torch")
def legacy_function(evidence: Evidence) -> Findings:
    program = evidence.program
    for owner in program.nodes(ast.ClassDef):
        if len(owner.bases) != 1 or program.qualified(owner.bases[0]) not in _BASES:
            continue
        methods = [m for m in owner.body if isinstance(m, ast.FunctionDef) and m.name == "forward"]
        applied = (tree.receiver(call) for call in program.methods("apply"))
        is_made = any(owner in flow.definitions(program, call.func) for call in program.nodes(ast.Call))
        if not methods or methods[0].decorator_list or not is_made or owner.name in map(tree.text, applied):
            continue
        edit, variables = Editor(evidence), evidence.globals_of(tree.cell_of(owner))
        edit.replace(owner.bases[0], edit.recipe(_RECIPE, owner))
        is_live = variables is not None and program.has_run(owner) and owner.name in variables
        live = partial(_rebuild, variables or {}, owner.name) if is_live else None
        cause = f"`{owner.name}` is made and then called, and its `forward` is not static."
        fix = edit.fix("Run it through today's API.", live=live)
        yield evidence.finding(owner, "This autograd function is in the old style", cause, fix)


def _rebuild(variables: dict[str, Any], name: str) -> Undo | None:
    old = variables[name]
    members = {key: value for key, value in vars(old).items() if key not in ("_backward_cls", "__dict__")}
    new = type(name, (recipe_object(_RECIPE, variables),), members)
    for cell in (cell for member in members.values() for cell in getattr(member, "__closure__", None) or ()):
        if cell.cell_contents is old:  # for `super()`
            cell.cell_contents = new
    return Variable.item(variables, name).set(new)
