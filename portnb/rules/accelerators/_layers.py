"""Puts a recipe's class in place of a torch layer, in the source and in the live model."""

from __future__ import annotations

import ast
import inspect
import json
from dataclasses import dataclass
from typing import Any

from portnb.facts.violations import LimitViolation, latest
from portnb.fixes import reclassing
from portnb.live import moves, objects
from portnb.model import Fix
from portnb.rules import MISSING, Editor, Evidence
from portnb.source import flow, tree


@dataclass(frozen=True)
class Origin:
    """Where the source can change a layer."""

    base: str  # the class in torch.nn
    mentions: tuple[ast.expr, ...] = ()  # of that class: in constructors, or as the base of the user's own
    holder: str = ""  # else the variable whose model a library built, and
    before: ast.AST | None = None  # the statement that first ran it


def origin_of(evidence: Evidence, violation: LimitViolation) -> Origin | None:
    program, layer = evidence.program, violation.layer
    base = next(name for name in violation.limit.layers if objects.is_instance(layer, f"torch.nn.{name}"))
    kind = objects.lookup(f"torch.nn.{base}")
    mentions = program.references(f"torch.nn.{base}", f"{kind.__module__}.{base}")
    if type(layer) is not kind:
        heir = reclassing.heir(layer, kind)
        bases = [
            m for m in mentions if isinstance(c := tree.parent(m), ast.ClassDef) and c.name == heir.__name__
        ]
        return Origin(base, tuple(bases)) if bases else None
    if built := tuple(mention for mention in mentions if _may_have_built(evidence, mention, violation)):
        return Origin(base, built)
    variables = objects.user_variables(evidence.namespace or {})
    holders = [
        name for name, value in variables if objects.is_module(value) and _path(value, layer) is not None
    ]
    if not holders or not (outermost := latest(program, violation.outermost)):
        return None
    statement = tree.top_statement(outermost)
    holder = min(holders, key=lambda name: name not in tree.names_read(statement))
    return None if holder in tree.names_written(statement) else Origin(base, (), holder, statement)


def swap_layers(evidence: Evidence, origin: Origin, violations: list[LimitViolation], summary: str) -> Fix:
    edit, recipe = Editor(evidence), violations[0].limit.layers[origin.base]
    layers = list({id(violation.layer): violation.layer for violation in violations}.values())
    at = origin.before or min(origin.mentions, key=evidence.program.order)
    name = edit.recipe(recipe, at)
    for mention in origin.mentions:
        edit.replace(mention, edit.recipe(recipe, mention))
    if origin.before:
        paths = [json.dumps(_path((evidence.namespace or {})[origin.holder], layer)) for layer in layers]
        path = paths[0] if len(paths) == 1 else edit.fresh("layer_name", at)
        swap = f"{origin.holder}.get_submodule({path}).__class__ = {name}"
        listed = "".join(f"    {each},\n" for each in paths)
        edit.before(at, swap if len(paths) == 1 else f"for {path} in (\n{listed}):\n    {swap}")
    kind, home = objects.lookup(f"torch.nn.{origin.base}"), evidence.globals_of(tree.cell_of(at)) or {}
    traced = any(violation.traced for violation in violations)
    return edit.fix(summary, live=lambda: reclassing.reclass(layers, kind, home[name]), redo=traced)


def _path(model: Any, layer: Any) -> str | None:
    return next((name for name, module in model.named_modules() if module is layer), None)


def _may_have_built(evidence: Evidence, mention: ast.expr, violation: LimitViolation) -> bool:
    """Whether nothing speaks against it. A needless swap is harmless, since the recipes are exact."""
    call, layer = tree.call_of(mention), violation.layer
    if call is None:
        return tree.method_name(tree.method_call_on(mention)) == "from_pretrained"
        return False
    target = moves.target_of(call)
    if isinstance(target, ast.Attribute) and tree.is_self(target.value):
        owners = [*violation.modules, *objects.modules(evidence.variables).values()]
        held = {name for o in owners for name, m in o.named_modules(remove_duplicate=False) if m is layer}
        if held and target.attr not in {name.rpartition(".")[2] for name in held}:
            return False
    if tree.unpacks_keywords(call) or tree.unpacks_arguments(call):
        return True
    deciding = {condition.name for condition in violation.limit.when}
    for index, (name, parameter) in enumerate(inspect.signature(type(layer)).parameters.items()):
        given = tree.argument(call, index, name)
        if given is None and name not in deciding:
            continue
        origins = flow.origins(evidence.program, given) if given else []
        values = [tree.constant(origin, MISSING) for origin in origins] or [parameter.default]
        if not any(_agrees(value, vars(layer).get(name, MISSING)) for value in values):
            return False
    return True


def _agrees(given: Any, held: Any) -> bool:
    """Layers keep `3` as `(3, 3)`, and a negative index as a positive one."""
    if given is None and isinstance(held, int):
        return False
    if type(given) is not int or given < 0 or not isinstance(held, (int, tuple)):
        return True
    return set(held) == {given} if isinstance(held, tuple) else held == given
