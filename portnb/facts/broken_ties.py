"""Which weights of a live model were one, until an unwatched move to XLA?"""

from __future__ import annotations

import ast
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from portnb.facts import left_behind
from portnb.facts.answer import Answer, no, unknown, yes
from portnb.facts.evidence import MISSING, Evidence
from portnb.live import holders, moves, objects
from portnb.live.peek import peek
from portnb.source import flow, scopes, tree

_differing = weakref.WeakKeyDictionary[Any, set[Any]]()  # to read a weight only once


class Slot(NamedTuple):
    layer: Any
    name: str
    shown: str

    @property
    def weight(self) -> Any:
        return objects.parameter_of(self.layer, self.name)


class Tie(NamedTuple):
    kept: Slot
    follower: Slot
    was_made: Answer

    def is_alike(self) -> bool:
        """Whether the two still have the same values."""
        names = _differing.setdefault(self.follower.layer, set())
        own = self.follower.name, id(self.kept.layer), self.kept.name
        if own in names or not objects.copy_to(self.kept.weight).equal(objects.copy_to(self.follower.weight)):
            names.add(own)
        return own not in names


def found(evidence: Evidence) -> list[Tie]:
    """Each pair once. A tie that may not have been made counts only if the two are alike, and moved unwatched."""
    sources = map(scopes.assigned, _targets(evidence))
    if not (objects.lookup("transformers") or any(isinstance(s, (ast.Attribute, ast.Name)) for s in sources)):
        return []  # without a search of the variables
    layers, pairs = evidence.layers(), dict[frozenset[Any], Tie]()
    for tie, root, since in (*_assigned(evidence, layers), *_passed(evidence, layers), *_listed(layers)):
        first, second = tie.kept.weight, tie.follower.weight
        if first is None or second is None or first is second or not (first.is_xla and second.is_xla):
            continue
        is_apart = (first.shape, first.dtype) != (second.shape, second.dtype) or tie.was_made.is_no
        if is_apart or _is_assigned_later(evidence, tie, root, since):
            continue
        pair = frozenset(slot[:2] for slot in (tie.kept, tie.follower))
        if tie.was_made.is_yes or (pair not in pairs and not _was_watched(tie, root) and tie.is_alike()):
            pairs[pair] = tie
    return list(pairs.values())


def _was_watched(tie: Tie, root: Any) -> bool:
    """Its move, or that of the model of which it may be a copy."""
    kinds = set(filter(objects.is_users, map(type, moves.watched)))
    return type(root) in kinds or any(slot.layer in moves.watched for slot in (tie.kept, tie.follower))


def can_restore(evidence: Evidence, tie: Tie) -> Answer:
    if not tie.is_alike():
        return no("the two have been trained apart, and the second one's values are dropped", "observed")
    for use in left_behind.inherited(evidence):
        if holders.refers_to(evidence.value(use), [tie.follower.weight]):
            return no(f"`{use.id}` holds the second one, which would no longer learn", "observed")
    return tie.was_made


def _assigned(evidence: Evidence, layers: list[Any]) -> Iterator[tuple[Tie, Any, ast.AST | None]]:
    """`self.head.weight = self.embedding.weight`. In a function, the variable may have stood for any layer."""
    for target in _targets(evidence):
        source = scopes.assigned(target)
        if not isinstance(source, ast.Attribute) or not (start := tree.root_name(target)):
            continue
        is_own = not scopes.is_global(start)
        if is_own and not tree.same(start, tree.root_name(source) or source):
            continue
        for root in layers if is_own else [MISSING]:
            kept, follower = (_slot(evidence, node, root) for node in (source, target))
            if kept.weight is not None and follower.weight is not None:
                yield Tie(kept, follower, _was_made(evidence, target, root)), root, target


def _passed(evidence: Evidence, layers: list[Any]) -> Iterator[tuple[Tie, Any, ast.AST]]:
    """`self.decoder.weight = weight`, from an argument. That may have been any other layer's."""
    unwatched = [layer for layer in layers if layer not in moves.watched]
    for target in _targets(evidence) if unwatched else ():
        source, owner = scopes.assigned(target), tree.class_of_self(tree.root_name(target))
        bindings = scopes.local_bindings(source.id, source) if isinstance(source, ast.Name) else None
        if not (owner and any(isinstance(binding, ast.arg) for binding in bindings or ())):
            continue
        doubt = unknown(f"`{tree.brief(tree.statement_of(target))}` may have been given another weight")
        for root in (layer for layer in unwatched if objects.descends_from(type(layer), owner.name)):
            if (follower := _slot(evidence, target, root)).weight is not None:
                names = ((layer, name) for layer in unwatched for name, _ in layer._parameters.items())
                others = (Slot(layer, name, f"{type(layer).__name__}.{name}") for layer, name in names)
                yield from ((Tie(kept, follower, doubt), root, target) for kept in others)


def _targets(evidence: Evidence) -> list[ast.Attribute]:
    """The attributes that are assigned in a function, or by code that has finished."""
    if _targets not in evidence.cache:
        program = evidence.program
        stores = (node for node in program.nodes(ast.Attribute) if isinstance(node.ctx, ast.Store))
        here = program.order(tree.top_statement(evidence.stack[0].statement))
        evidence.cache[_targets] = [n for n in stores if tree.function_of(n) or program.order(n) < here]
    return evidence.cache[_targets]


def _value(evidence: Evidence, node: ast.AST, root: Any) -> Any:
    start = tree.root_name(node)
    if start is None or scopes.is_global(start):
        return evidence.value(node)
    return peek(node, lambda part: root if part is start else MISSING)


def _slot(evidence: Evidence, node: ast.Attribute, root: Any) -> Slot:
    return Slot(_value(evidence, node.value, root), node.attr, tree.text(node).removeprefix("self."))


def _was_made(evidence: Evidence, target: ast.expr, root: Any) -> Answer:
    """In a line that always runs as the model is made, or that waits only for a flag which is true."""
    statement, function = tree.statement_of(target), tree.function_of(target)
    doubt = unknown(f"`{tree.brief(statement)}` may not have run")
    if function:
        owner = tree.parent(function)
        if not isinstance(owner, ast.ClassDef):
            return doubt
        if not objects.descends_from(type(root), owner.name) or _is_unused(evidence, function, root):
            return no()
        calls = (c for c in flow.callers(evidence.program, function) if _is_in_constructor(c))
        if function.name != "__init__" and not any(_was_made(evidence, c, root).is_yes for c in calls):
            return doubt
    if not isinstance(branch := tree.parent(statement), ast.If):
        return yes() if scopes.is_certain(target) else doubt
    stored = _value(evidence, branch.test, root) if isinstance(branch.test, ast.Attribute) else MISSING
    origins = flow.origins(evidence.program, branch.test)
    flags = [stored] if stored is not MISSING else [*map(evidence.known_value, origins)]
    if flags and scopes.is_certain(branch) and all(flag is flags[0] and type(flag) is bool for flag in flags):
        return yes() if flags[0] == (statement in branch.body) else no()
    return doubt


def _is_unused(evidence: Evidence, method: tree.Function, root: Any) -> bool:
    """Whether neither the notebook nor a library's base class knows of a method."""
    is_named = any(node.attr == method.name for node in evidence.program.nodes(ast.Attribute))
    return not is_named and sum(method.name in vars(kind) for kind in type(root).__mro__) == 1


def _is_in_constructor(call: ast.Call) -> bool:
    is_own = bool(tree.method_name(call) and tree.class_of_self(tree.receiver(call)))
    return is_own and getattr(tree.function_of(call), "name", "") == "__init__"


def _listed(layers: list[Any]) -> Iterator[tuple[Tie, Any, None]]:
    """By a model of transformers."""
    for model in layers:
        for names in (vars(model).get("all_tied_weights_keys") or {}).items():
            with suppress(AttributeError):  # a layer has been taken out
                paths = ((name, *name.rpartition(".")[::2]) for name in names)
                follower, kept = (Slot(model.get_submodule(layer), own, name) for name, layer, own in paths)
                yield Tie(kept, follower, yes(basis="observed")), model, None


def _is_assigned_later(evidence: Evidence, tie: Tie, root: Any, since: ast.AST | None) -> bool:
    """As by `head.weight = nn.Parameter(head.weight.clone())`, which parts the two on any device."""
    order = evidence.program.order
    own = {id(part) for slot in tie[:2] for part in (slot.layer, slot.weight) if part is not root}
    for target in _targets(evidence):
        if owner := tree.enclosing(target, ast.ClassDef):  # transformers ties at the end of `__init__`
            is_later = (
                since and order(target) > order(since) and objects.descends_from(type(root), owner.name)
            )
        else:
            is_later = since is None or order(target) > order(since)
        is_tie = isinstance(scopes.assigned(target), ast.Attribute)
        if is_later and not is_tie and id(_value(evidence, target, root)) in own:
            return True
    return False
