"""Moves the live objects that earlier cells would have moved, had they run as they are written now."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from portnb.facts import effects, gpu, history, placement, sharing
from portnb.facts.evidence import Evidence
from portnb.fixes.editor import Editor, Live
from portnb.live import holders, moves, objects
from portnb.live.moves import Variable
from portnb.source import flow, tree
from portnb.source.program import Program
from portnb.targets import xla


def earlier_code(evidence: Evidence) -> Iterator[tuple[ast.AST, ast.stmt]]:
    """Each node that earlier cells may have run, with the statement of the cell that led to it."""
    everything = placement.of_every_cell(evidence).program
    for top in everything.statements:
        if evidence.program.has_run(top) and not isinstance(top, tree.FUNCTIONS):
            is_class = isinstance(top, ast.ClassDef)
            body = [s for s in top.body if not isinstance(s, tree.SCOPES)] if is_class else [top]  # type: ignore[attr-defined]
            yield from ((node, top) for node in flow.runs(everything, body))


def catch_up(edit: Editor, moving: Collection[ast.Call]) -> Live | None:
    """Any later cell may write to what moves, so it moves only if its views can go along."""
    evidence = edit.evidence
    if evidence.namespace is None or all(tree.cell_of(call).key == edit.program.cell.key for call in moving):
        return None
    live = replace(placement.of_every_cell(evidence), ran=True)
    calls = [(c, top) for c, top in earlier_code(evidence) if isinstance(c, ast.Call) and c in moving]
    held = list(holders.by_variable(evidence.namespace)) if calls else []
    steps, seen = [], set[int]()
    for call, top in calls:
        made = getattr(tree.statement_of(call), "value", None)
        is_new = made is not None and sharing.is_temporary(live, made)
        for variable in _placed(live, call, top):
            is_module = objects.is_module(value := variable.read())
            tensors = [tensor for tensor in objects.tensors_in(value) if id(tensor) not in seen]
            seen.update(map(id, tensors if is_module else ()))
            is_own = is_module or is_new or effects.cell_changes(evidence, value)
            views, left = _sharers(live.program, top, [t for t in tensors if t.is_cpu], held, is_own)
            copy = not is_own and set(map(id, views)).isdisjoint(map(id, tensors))
            apart = sharing.would_come_apart(tensors, left)
            if is_module:
                edit.require(~apart)
            if tensors and (is_module or apart.is_no):  # other tensors wait until a statement needs them
                steps.append(partial(variable.move, copy=copy, views=views))
    return (lambda: moves.together([step(xla.device()) for step in steps])) if steps else None


def _sharers(
    program: Program, top: ast.stmt, tensors: list[Any], held: list[tuple[str, Any]], is_own: bool
) -> tuple[list[Any], list[str]]:
    """The views that can go along with the tensors that `top` placed, and the variables that would be left.

    Unless they are `top`'s own, they are copies, as on a GPU, and what held their memory before may stay.
    """
    views, left = [], []
    for name, item in sharing.in_memory_of(tensors, held):
        since, is_same = _bound_since(program, name, top), any(item is tensor for tensor in tensors)
        if since and re.search(r"\.(cpu|numpy)\(", tree.text(since)):
            continue  # a copy, on a GPU too
        if since and (is_same or any(moves.start_within(item, t) is not None for t in tensors)):
            views.append(item)
        elif not is_same and (since or is_own):
            left.append(name)
    return views, left


def _bound_since(program: Program, name: str, top: ast.stmt) -> ast.stmt | None:
    """The statement below `top` that has given a variable its value."""
    latest = next(iter(_bindings_now(program, name)), None)
    is_later = latest is not None and program.order(tree.top_statement(latest)) > program.order(top)
    return tree.statement_of(latest) if latest and is_later else None


def _bindings_now(program: Program, name: str) -> list[ast.AST]:
    return program.bindings(name, program.cell.tree.body[0]) if program.cell.tree.body else []


def variables(evidence: Evidence, target: ast.AST) -> list[Variable]:
    """The live places behind a target. For `self.name` that is the attribute of every instance."""
    if isinstance(target, (ast.Tuple, ast.List)):
        return [variable for part in target.elts for variable in variables(evidence, part)]
    owner = tree.enclosing(target, ast.ClassDef)
    if owner and isinstance(target, ast.Name) and tree.scope_of(target) is owner:
        name = target.id
    elif owner and isinstance(target, ast.Attribute) and tree.is_self(target.value):
        name = target.attr
    elif isinstance(target, ast.Name) and not _is_current(evidence.program, target):
        return []
    else:
        return list(filter(None, [evidence.variable(target)]))
    kinds = [value for _, value in objects.survey(evidence.variables) if isinstance(value, type)]
    kinds = [kind for kind in kinds if objects.descends_from(kind, owner.name)]
    own = [one for one in (*kinds, *evidence.instances(owner)) if name in getattr(one, "__dict__", ())]
    defaults = [default for kind in kinds for default in _dataclass_default(kind, name)]
    return [Variable.attribute(one, name) for one in own] + defaults


def _dataclass_default(kind: Any, name: str) -> Iterator[Variable]:
    """A dataclass keeps a field's default in its `__init__` too."""
    fields = vars(kind).get("__dataclass_fields__", ())
    start = kind.__init__
    if name in fields and start.__defaults__:
        names = start.__code__.co_varnames[: start.__code__.co_argcount][-len(start.__defaults__) :]

        def write(value: Any) -> None:
            pairs = zip(names, start.__defaults__, strict=True)
            start.__defaults__ = tuple(value if key == name else old for key, old in pairs)

        yield Variable(lambda: dict(zip(names, start.__defaults__, strict=True)).get(name), write)


def _is_current(program: Program, name: ast.Name) -> bool:
    """Whether a global still holds the object that it held at this place."""
    if tree.cell_of(name).path or not program.cell.tree.body:
        return True
    now = _bindings_now(program, name.id)
    return any(binding is name or binding in program.bindings(name.id, name) for binding in now)


def _placed(evidence: Evidence, call: ast.Call, top: ast.stmt) -> list[Variable]:
    """The variables that hold what a call put on the device."""
    program, statement = evidence.program, tree.statement_of(call)
    targets: list[ast.AST] = []
    if isinstance(statement, ast.Assign) and not _comes_back(call):
        targets += [target for target, given in _pairs(statement) if tree.contains(given, call)]
    if isinstance(around := tree.parent(call), ast.NamedExpr):
        targets.append(around.target)
    if tree.method_name(call) in ("to", "type", *gpu.KINDS) or placement.is_pasted_move(program, call):
        moved = call.args[0] if placement.is_pasted_move(program, call) else tree.receiver(call)
        is_alone = isinstance(statement, ast.Expr) and statement.value is call
        for node in [moved, *flow.origins(program, moved), *_arguments(program, moved)]:
            in_place = is_alone or objects.is_module(evidence.value(node))
            targets += [node] if in_place and isinstance(node, (ast.Name, ast.Attribute)) else []
    found = [variable for target in targets for variable in variables(evidence, target)]
    for line in history.assignments_in([top]) if tree.function_of(call) else ():
        for target, given in _pairs(line):
            if call in flow.runs(program, [given]):  # as in `model = build(device)`
                is_given = _gives(program, given, call)
                found += [
                    v for v in variables(evidence, target) if is_given or objects.modules({"made": v.read()})
                ]
    return found


def _pairs(statement: ast.Assign) -> Iterator[tuple[ast.expr, ast.expr]]:
    for target in statement.targets:
        if isinstance(target, ast.Tuple) and isinstance(statement.value, ast.Tuple):
            yield from zip(target.elts, statement.value.elts, strict=False)
        else:
            yield target, statement.value


def _gives(program: Program, build: ast.expr, move: ast.Call) -> bool:
    """Whether a call, with its own arguments and a GPU, would have returned what a move inside it made."""

    def holds(test: ast.expr, wanted: bool) -> bool:
        given = [node for node in gpu.sources(program, test) if tree.contains(build, node)]
        result = gpu.outcome(program, given[0] if given and isinstance(test, ast.Name) else test, True)
        return result is not None and bool(result) == wanted

    return move in flow.origins(program, build) and all(holds(*guard) for guard in gpu.conditions(move))


def _arguments(program: Program, node: ast.expr) -> list[ast.expr]:
    parameters = program.bindings(node.id, node) if isinstance(node, ast.Name) else []
    return [value for p in parameters if isinstance(p, ast.arg) for value in flow.passed(program, p)]


def _comes_back(call: ast.Call) -> bool:
    return any(
        tree.method_name(around) in ("cpu", "numpy", "item", "tolist") for around in tree.ancestors(call)
    )
