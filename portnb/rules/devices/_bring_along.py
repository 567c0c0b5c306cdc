"""After a device variable is edited, moves what earlier cells had put on the old device."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from portnb.facts import effects, placement, sharing
from portnb.fixes.editor import Editor, Live
from portnb.live import moves, objects
from portnb.live.moves import Variable
from portnb.model import Undo
from portnb.rules import Evidence
from portnb.source import flow, scopes, tree
from portnb.source.program import Program
from portnb.targets import xla


def bring_along(edit: Editor, choice: list[ast.AST]) -> Live | None:
    """`choice` is the code that chose the device. No earlier cell runs again."""
    evidence, program = edit.evidence, edit.program
    if evidence.namespace is None or tree.cell_of(choice[0]).key == program.cell.key:
        return None
    live = replace(placement.of_every_cell(evidence), ran=True)
    everything = live.program
    ran = [s for s in everything.statements if program.has_run(s) and not isinstance(s, tree.FUNCTIONS)]

    def is_chosen(node: ast.expr | None) -> bool:
        origins = placement.device_origins(everything, node) if node else []
        return any(tree.contains(outer, origin) for origin in origins for outer in choice)

    holders: list[Variable] = []
    placed: list[tuple[Variable, bool]] = []  # each with whether it holds what its statement made
    for statement in ran:
        body = (
            [s for s in statement.body if not isinstance(s, tree.SCOPES)]
            if isinstance(statement, ast.ClassDef)
            else [statement]
        )
        for node in flow.runs(everything, body):
            if isinstance(getattr(node, "ctx", None), ast.Store) and is_chosen(scopes.assigned(node)):
                holders += _variables(live, node)
            elif isinstance(node, (ast.Dict, ast.keyword)):
                holders += _entries(live, node, is_chosen)
            if isinstance(node, ast.Call) and is_chosen(placement.device_argument(everything, node)):
                value = getattr(tree.statement_of(node), "value", None)
                is_new = value is not None and sharing.is_temporary(live, value)
                placed += [(variable, is_new) for variable in _placed(live, node, statement)]
    holders = [holder for holder in holders if _is_device(holder.read())]

    def is_changed(variable: Variable) -> bool:
        return effects.cell_changes(evidence, variable.read())

    own = [v for v, is_new in placed if (is_new or objects.is_module(v.read())) and is_changed(v)]
    tensors = [tensor for variable in own for tensor in objects.tensors_in(variable.read())]
    edit.require(~sharing.has_views_since_a_move(evidence, tensors))
    copies = [(variable, not is_new and not is_changed(variable)) for variable, is_new in placed]

    def move() -> Undo:
        device = xla.device() if holders or placed else None
        undos = [holder.set("xla" if isinstance(holder.read(), str) else device) for holder in holders]
        return moves.together([*undos, *(variable.move(device, copy=copy) for variable, copy in copies)])

    return move


def _is_device(value: Any) -> bool:
    return isinstance(value, str) or objects.is_instance(value, "torch.device")


def _variables(evidence: Evidence, target: ast.AST) -> list[Variable]:
    """The live places behind a target. For `self.name` that is the attribute of every instance."""
    if isinstance(target, (ast.Tuple, ast.List)):
        return [variable for part in target.elts for variable in _variables(evidence, part)]
    owner = tree.enclosing(target, ast.ClassDef)
    if owner and isinstance(target, ast.Name) and tree.scope_of(target) is owner:
        name = target.id
    elif owner and isinstance(target, ast.Attribute) and tree.text(target.value) == "self":
        name = target.attr
    elif isinstance(target, ast.Name) and not _is_current(evidence.program, target):
        return []
    else:
        return list(filter(None, [evidence.variable(target)]))
    values = [value for _, value in objects.survey(evidence.variables)]
    values += [inner for value in values if objects.is_module(value) for inner in value.modules()]
    kinds = {id(v): v if isinstance(v, type) else type(v) for v in values}
    own = {id(v): v for v in values if any(kind.__name__ == owner.name for kind in kinds[id(v)].__mro__)}
    found = [
        Variable.attribute(value, name) for value in own.values() if name in getattr(value, "__dict__", ())
    ]
    return found + [default for value in own.values() for default in _dataclass_default(value, name)]


def _dataclass_default(kind: Any, name: str) -> Iterator[Variable]:
    """A dataclass keeps a field's default in its `__init__` too."""
    fields = vars(kind).get("__dataclass_fields__", ()) if isinstance(kind, type) else ()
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
    now = program.bindings(name.id, program.cell.tree.body[0])
    return any(binding is name or binding in program.bindings(name.id, name) for binding in now)


def _entries(evidence: Evidence, node: ast.Dict | ast.keyword, is_chosen: Any) -> Iterator[Variable]:
    """The device inside `config = {"device": ...}` or `config = Config(device=...)`."""
    if isinstance(node, ast.Dict):
        pairs, whole = [(tree.constant(k), v) for k, v in zip(node.keys, node.values, strict=True)], node
    else:
        pairs, whole = [(node.arg, node.value)], tree.parent(node)  # type: ignore[assignment]
    owner = evidence.value(moves.target_of(whole))
    for key, value in pairs:
        if (
            isinstance(key, str)
            and (isinstance(owner, dict) or key in getattr(owner, "__dict__", ()))
            and is_chosen(value)
        ):
            yield Variable.item(owner, key) if isinstance(owner, dict) else Variable.attribute(owner, key)


def _placed(evidence: Evidence, call: ast.Call, top: ast.stmt) -> list[Variable]:
    """The variables that hold what a call put on the device."""
    statement = tree.statement_of(call)
    targets: list[ast.AST] = []
    if isinstance(statement, ast.Assign) and not _comes_back(call):
        targets += statement.targets
    if tree.method_name(call) == "to" or placement.is_pasted_move(call):
        moved = call.args[0] if placement.is_pasted_move(call) else tree.receiver(call)
        for node in [moved, *flow.origins(evidence.program, moved), *_arguments(evidence.program, moved)]:
            in_place = objects.is_module(evidence.value(node)) or (
                statement.__dict__.get("value") is call and not targets
            )
            targets += [node] if in_place and isinstance(node, (ast.Name, ast.Attribute)) else []
    found = [variable for target in targets for variable in _variables(evidence, target)]
    if tree.function_of(call) and isinstance(top, ast.Assign):  # as in `model = build(device)`
        made = _variables(evidence, top.targets[0])
        found += [variable for variable in made if objects.is_module(variable.read())]
    return found


def _arguments(program: Program, node: ast.expr) -> list[ast.expr]:
    parameters = program.bindings(node.id, node) if isinstance(node, ast.Name) else []
    return [value for p in parameters if isinstance(p, ast.arg) for value in flow.passed(program, p)]


def _comes_back(call: ast.Call) -> bool:
    return any(
        tree.method_name(around) in ("cpu", "numpy", "item", "tolist") for around in tree.ancestors(call)
    )
