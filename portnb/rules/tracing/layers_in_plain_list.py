"""Layers kept in a plain list or dict are not part of the model, and the tracer takes their weights for
constants.

`parameters()`, `to()` and `state_dict()` miss them too, so they are never trained, moved or saved.

    -self.floors = [nn.Linear(4, 4) for _ in range(depth)]
    +self.floors = nn.ModuleList([nn.Linear(4, 4) for _ in range(depth)])

The fix is unsafe: optimizers that are built afterwards train these layers, and the model's checkpoints gain
keys.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from portnb.live import moves, objects
from portnb.model import Undo
from portnb.rules import Editor, Evidence, Findings, on_error, on_source
from portnb.rules.tracing import _calls, _errors, _graphs, _trials
from portnb.source import flow, scopes, tree
from portnb.source.program import Program

SIGN = "An attribute of the model is a `list`, `tuple` or `dict` of layers or parameters."
SOURCES = ("https://github.com/pytorch/pytorch/issues/12946",)
_TITLE = "Layers are kept outside the model"
_RISK = "Optimizers built from now on train these layers too, and the model's checkpoints gain keys."
_WITH_WEIGHTS = ("torch.nn.Linear", "torch.nn.Conv", "torch.nn.Embedding", "torch.nn.LayerNorm")
Holder = tuple[Any, str, str]  # a module, its attribute, and the name of the container that it should be


@on_error(f"{_errors.NEEDS_GRAD}|{_errors.UNKNOWN_LAYER}", needs="torch")
def layers_in_plain_list(evidence: Evidence) -> Findings:
    tracing = _errors.failed(evidence, "trace", "graph")
    if not tracing or tracing.model is None or not (holders := _holders(tracing.model)):
        return
    edit = Editor(evidence)
    places = {(type(owner), name): kind for owner, name, kind in holders}
    values = {
        value: kind for (owner, name), kind in places.items() for value in _assigned(evidence, owner, name)
    }
    for value, kind in values.items():
        bare = isinstance(value, ast.Tuple) and not tree.text(value).startswith("(")
        edit.wrap(value, f"{edit.name(f'torch.nn.{kind}', value)}({'[' * bare}", f"{']' * bare})")
    owner, name, kind = holders[0]
    cause = (
        f"`{type(owner).__name__}.{name}` is a plain `{type(getattr(owner, name)).__name__}`, so what it "
        f"holds is not part of {tracing.name}: the tracer, `parameters()` and `state_dict()` all miss it."
    )
    fix, trial = None, None
    if all(_assigned(evidence, *place) for place in places):
        with tracing.untouched():
            _register(holders)
            trial = _trials.run(replace(tracing))
        fix = edit.offer(
            f"Keep them in an `nn.{kind}`.", _RISK, **trial.fix_arguments(then=lambda: _register(holders))
        )
    at = next(iter(values), tracing.node)
    yield evidence.finding(at, _TITLE, cause, fix, _graphs.comparison((), trial))


@on_source(needs="torch")
def in_source(evidence: Evidence) -> Findings:
    """For `portnb check`: a traced class builds a list of layers, and no other line of `__init__` reads it."""
    program = evidence.program
    for call in _calls.calls(program) if evidence.namespace is None else ():
        model = tree.argument(call, 0)
        for owner in flow.classes_of(program, model) if model and not program.has_run(call) else ():
            for target, value in _lists_of_layers(program, owner):
                edit = Editor(evidence)
                edit.wrap(value, f"{edit.name('torch.nn.ModuleList', value)}(", ")")
                cause = f"`{owner.name}.{target.attr}` is a plain `list`, so `{tree.brief(call)}` misses its layers."
                yield evidence.finding(
                    value, _TITLE, cause, edit.offer("Keep them in an `nn.ModuleList`.", _RISK)
                )


def _lists_of_layers(program: Program, owner: ast.ClassDef) -> Iterator[tuple[ast.Attribute, ast.expr]]:
    starts = [method for method in owner.body if getattr(method, "name", "") == "__init__"]
    attributes = [node for start in starts for node in ast.walk(start) if isinstance(node, ast.Attribute)]
    for target in (node for node in attributes if isinstance(node.ctx, ast.Store)):
        value = scopes.assigned(target)
        if (
            isinstance(value, (ast.List, ast.ListComp))
            and [a.attr for a in attributes].count(target.attr) == 1
        ):
            items = value.elts if isinstance(value, ast.List) else [value.elt]
            if items and all(program.called(item).startswith(_WITH_WEIGHTS) for item in items):
                yield target, value


def _holders(model: Any) -> list[Holder]:
    found, pending = [], list(model.modules())
    known = {id(part) for part in (*pending, *model.parameters())}
    for owner in pending:
        for name, value in vars(owner).items():
            if type(value) not in (list, tuple, dict) or name in ("_modules", "_parameters", "_buffers"):
                continue
            items = list(value.values() if isinstance(value, dict) else value)
            layers = all(map(objects.is_module, items))
            weights = all(objects.is_instance(item, "torch.nn.Parameter") for item in items)
            named = not isinstance(value, dict) or all(isinstance(key, str) for key in value)
            if (
                (layers or weights)
                and named
                and (outside := [item for item in items if id(item) not in known])
            ):
                kind = ("Module" if layers else "Parameter") + ("Dict" if isinstance(value, dict) else "List")
                found.append((owner, name, kind))
                known.update(map(id, outside))
                pending += [layer for item in outside if layers for layer in item.modules()]
    return found


def _assigned(evidence: Evidence, owner: type, name: str) -> list[ast.expr]:
    """What the methods of a class, or of its bases, assign to an attribute."""
    classes = {base.__name__ for base in owner.__mro__}
    targets = [node for node in evidence.program.nodes(ast.Attribute) if node.attr == name]
    own = [t for t in targets if (home := tree.enclosing(t, ast.ClassDef)) and home.name in classes]
    return [
        value for target in own if isinstance(target.ctx, ast.Store) and (value := scopes.assigned(target))
    ]


def _register(holders: list[Holder]) -> Undo:
    def register(owner: Any, name: str, kind: str) -> Undo:
        plain = getattr(owner, name)
        setattr(owner, name, objects.lookup(f"torch.nn.{kind}")(plain))

        def undo() -> None:
            delattr(owner, name)
            setattr(owner, name, plain)

        return undo

    return moves.together([register(*holder) for holder in holders])
