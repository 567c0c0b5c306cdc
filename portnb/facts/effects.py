"""What does this code do besides give a value? May it move, or run again?"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from portnb.facts import values as known
from portnb.facts.answer import Answer, every, no, unknown, yes
from portnb.facts.evaluation import TooComplex
from portnb.facts.evidence import Evidence
from portnb.facts.interpreter import Effect, EffectKind, Interpreter, in_order
from portnb.facts.values import Memory, Values
from portnb.source import scopes, tree

_CHANGES: tuple[EffectKind, ...] = ("store", "write", "statistics")


@dataclass(frozen=True)
class Effects:
    """Those of a piece of code, in order. Changes to objects that it makes itself are left out."""

    all: tuple[Effect, ...]
    functions: tuple[ast.AST, ...] = ()  # the user's, that it runs
    runs_a_module: bool = False

    @property
    def layers(self) -> list[Any]:
        """The live layers that count a batch in their running statistics."""
        return [effect.layer for effect in self.of_kind("statistics") if effect.layer is not None]

    def apart_from_gradients(self) -> Effects:
        return replace(self, all=tuple(effect for effect in self.all if effect.memory != {known.GRADIENTS}))

    def apart_from_variables_of(self, functions: Sequence[ast.AST | None]) -> Effects:
        """For code in frames that will be thrown away, with their local variables."""

        def is_local(effect: Effect) -> bool:
            node = effect.node
            inside = isinstance(node, ast.Name) and (tree.function_of(node) or node) in functions
            return inside and bool(scopes.local_bindings(effect.name, node))

        return replace(self, all=tuple(effect for effect in self.all if not is_local(effect)))

    def of_kind(self, *kinds: EffectKind) -> list[Effect]:
        return [effect for effect in self.all if effect.kind in kinds]

    def names(self, kind: EffectKind) -> set[str]:
        """The variables that it reads, or binds."""
        return {effect.name for effect in self.of_kind(kind) if effect.name.isidentifier()}

    def memory(self, *kinds: EffectKind) -> Memory:
        return frozenset().union(*(effect.memory for effect in self.of_kind(*kinds)))

    def only(self, *allowed: EffectKind) -> Answer:
        """Whether it does nothing but read, and what is allowed."""
        return every(_refusal(effect) for effect in self.all if effect.kind not in ("read", *allowed))

    def changes(self, memory: Memory) -> Answer:
        """Whether it may change anything in some memory."""
        return ~every(_untouched(effect, memory) for effect in self.of_kind(*_CHANGES, "unknown"))


def cell_changes(evidence: Evidence, live: Any) -> bool:
    """Whether the cell that is being ported is known to change a live object."""
    if "cell's effects" not in evidence.cache:
        evidence.cache["cell's effects"] = of(evidence, *evidence.program.cell.tree.body)
    return (
        evidence.cache["cell's effects"].changes(known.reach([known.observed(live)]) - {known.EARLIER}).is_yes
    )


def values_of(evidence: Evidence, node: ast.AST) -> Values:
    """What an expression may stand for."""
    try:
        return _interpreter(evidence).values(node)
    except (TooComplex, RecursionError):
        return known.UNKNOWN


def of(evidence: Evidence, *code: ast.AST, without: Iterable[ast.AST] = ()) -> Effects:
    """The effects of whole statements or expressions, but for the parts in `without`."""
    skipped = {node for part in without for node in ast.walk(part)}
    return of_nodes(evidence, [node for piece in code for node in in_order(piece) if node not in skipped])


def of_nodes(
    evidence: Evidence, nodes: Sequence[ast.AST], calling: Sequence[tuple[Any, ast.AST]] = ()
) -> Effects:
    """The effects of just these nodes, and of calling some live objects, each at a node."""
    try:
        found = _interpreter(evidence).effects(nodes, calling)
    except (TooComplex, RecursionError):
        return Effects((Effect("unknown", nodes[-1] if nodes else calling[0][1]),))
    made = {*nodes, *(node for _, node in calling)}
    functions = tuple(effect.node for effect in found if effect.kind == "make" and effect.name != "module")
    made.update(node for function in functions for node in tree.all_nodes(function))

    def matters(effect: Effect) -> bool:
        if isinstance(effect.node, (ast.Break, ast.Continue)):
            return tree.loops_around(effect.node)[0] not in made
        return not (effect.kind == "make" or (effect.kind in _CHANGES and _is_new(effect.memory, made)))

    return Effects(tuple(filter(matters, found)), functions, any(e.kind == "make" and e.name for e in found))


def _is_new(memory: Memory, made: set[ast.AST]) -> bool:
    origins = [place for place in known.wholes(memory) if isinstance(place, (ast.AST, str))]
    return bool(origins) and all(place in made for place in origins)


def _interpreter(evidence: Evidence) -> Interpreter:
    if Interpreter not in evidence.cache:
        evidence.cache[Interpreter] = Interpreter(evidence)
    return evidence.cache[Interpreter]


def can_repeat(effects: Effects, own: Iterable[str] = ()) -> Answer:
    """Whether running code once more leaves things as once would, given the same random state and statistics.

    `own` are the variables, and the attributes as `.name`, that will be put back first.
    """
    return every(_repeats(effects, set(own)))


def _repeats(effects: Effects, own: set[str]) -> Iterator[Answer]:
    reads: list[Effect] = []
    bound: set[str] = set()
    for effect in effects.all:
        if effect.kind == "read":
            reads += [] if effect.name in bound or _is_only_tested(effect.node) else [effect]
        elif effect.kind in ("bind", "store"):  # an assignment can be repeated unless it builds on itself
            if effect.name:
                earlier = (read for read in reads if read.name == effect.name)
            else:
                earlier = (
                    r
                    for r in reads
                    if not _is_target(r.node) and known.overlap(r.memory, effect.memory) is not False
                )
            if effect.name not in own and any(True for _ in earlier):
                yield no(f"`{tree.brief(tree.statement_of(effect.node))}` would happen twice")
            bound.add(effect.name)
        elif effect.kind == "unknown":
            yield _refusal(effect)
        elif effect.kind in ("write", "output"):
            yield no(f"`{tree.brief(effect.node)}` would happen twice")


def _is_only_tested(node: ast.AST) -> bool:
    """As in `if self.table is None: self.table = ...`."""
    around = tree.parent(node)
    return isinstance(around, ast.Compare) and isinstance(around.ops[0], (ast.Is, ast.IsNot))


def _is_target(node: ast.AST) -> bool:
    """`table` in `table[key] = value`."""
    around = tree.parent(node)
    is_item = isinstance(around, ast.Subscript) and isinstance(around.ctx, ast.Store) and around.value is node
    return is_item and not isinstance(tree.parent(around), ast.AugAssign)  # type: ignore[arg-type]


def can_swap(first: Effects, second: Effects) -> Answer:
    """Whether two pieces of code give the same results and output in either order."""
    return every([*_leaves_alone(first, second), *_leaves_alone(second, first)])


def _leaves_alone(one: Effects, other: Effects) -> Iterator[Answer]:
    names = other.names("read") | other.names("bind")
    memory = other.memory("read", *_CHANGES) | ({known.RANDOM_STATE} if other.of_kind("draw") else set())
    for effect in one.all:
        sets_a_library = effect.kind == "write" and not effect.memory  # as `os.environ[name] = value` does
        both_do = effect.kind in ("draw", "output") and other.of_kind(effect.kind)
        if effect.kind in ("unknown", "exit") or sets_a_library or both_do:
            yield _refusal(effect)
        elif effect.kind == "bind" and effect.name in names:
            yield no(f"both use `{effect.name}`")
        elif effect.kind in _CHANGES:
            yield _untouched(effect, memory)


def _untouched(effect: Effect, memory: Memory) -> Answer:
    shared = known.overlap(effect.memory, memory)
    if effect.kind == "unknown" and (
        shared or not effect.memory
    ):  # a library can change only what it is given
        shared = None
    if shared is None:
        return unknown(f"what `{tree.brief(effect.node)}` changes is not known")
    return no(f"`{tree.brief(_shown(effect))}` changes it") if shared else yes()


_PHRASES = {
    "bind": "assigns a variable",
    "store": "changes an object",
    "write": "changes an object",
    "draw": "draws random numbers",
    "statistics": "may update running statistics",
    "output": "prints or writes",
    "exit": "can leave the block",
}


def _refusal(effect: Effect) -> Answer:
    if effect.kind == "unknown":
        return unknown(f"what `{tree.brief(effect.node)}` does is not known")
    return no(f"`{tree.brief(_shown(effect))}` {_PHRASES[effect.kind]}")


def _shown(effect: Effect) -> ast.AST:
    return tree.statement_of(effect.node) if effect.kind in ("bind", "store") else effect.node
