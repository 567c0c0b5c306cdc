"""Who else holds this object, or its memory? Does anything write through it afterwards?"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from portnb.facts import dataflow, effects, parted
from portnb.facts import values as known
from portnb.facts.answer import Answer, every, no, unknown, yes
from portnb.facts.evaluation import ADDERS, Scope
from portnb.facts.evidence import Evidence
from portnb.facts.interpreter import Effect, Interpreter, in_order
from portnb.facts.values import Memory, Value
from portnb.live import autograd_graph, frames, objects
from portnb.live import holders as live
from portnb.source import flow, scopes, tree

ON_ANY_DEVICE = ("train", "eval", "to", "zero_grad", "requires_grad_")  # these change no values
_COPY, _KEPT = "the copy", "keeps the copy"  # marks among the places in memory


def memory(evidence: Evidence, node: ast.AST) -> Memory:
    """The memory that an expression's value, and all that it holds, may have."""
    return known.reach(effects.values_of(evidence, node))


def may_share(evidence: Evidence, first: ast.AST, second: ast.AST) -> Answer:
    shared = known.overlap(memory(evidence, first), memory(evidence, second))
    pair = f"`{tree.brief(first)}` and `{tree.brief(second)}`"
    if shared is None:
        return unknown(f"{pair} may share memory")
    return yes(f"{pair} share memory") if shared else no()


def holders(evidence: Evidence, tensors: Sequence[Any]) -> list[str]:
    """The live variables that hold one of these tensors, other than in a module or an optimizer, or its `id`."""
    return [
        name for name, value in objects.user_variables(evidence.variables) if live.refers_to(value, tensors)
    ]


def computed_from(evidence: Evidence, parameters: Sequence[Any]) -> Iterator[str]:
    """The live variables that hold a graph which leads to one of these parameters, and that are still to be read.

    A loss that has had no backward pass may get it in a later cell, unless this one assigns its name again.
    """
    program, own = evidence.program, set(map(id, parameters))
    is_untrained = all(parameter.grad is None for parameter in parameters)
    at = evidence.stack[-1].node if evidence.stack else program.cell.tree.body[0]
    for name, value in objects.user_variables(evidence.variables):
        if not own.isdisjoint(id(autograd_graph.leaf(node)) for node in autograd_graph.walk(value)):
            uses = (use for binding in program.bindings(name, at) for use in dataflow.uses(program, binding))
            is_kept = all(program.order(b) < program.order(at) for b in program.every_binding(name, at))
            is_open = is_untrained and is_kept and objects.is_tensor(value) and not value.dim()
            if is_open or any(
                tree.function_of(use) or program.order(use) >= program.order(at) for use in uses
            ):
                yield name


def in_memory_of(tensors: Sequence[Any], held: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Those of some variables' tensors and arrays that are in the memory of these tensors."""
    places = frozenset(place for tensor in tensors for place in known.memory_of(tensor))
    shared = ((name, item) for name, item in held if known.overlap(frozenset(known.memory_of(item)), places))
    return shared if tensors else iter(())


def has_views(evidence: Evidence, *values: Any) -> Answer:
    """Whether a live variable holds another tensor or an array in their memory, which no move takes along."""
    tensors = [tensor for value in values for tensor in objects.tensors_in(value)]
    return would_come_apart(tensors, (name for value in values for name in _viewers(evidence, value)))


def _viewers(evidence: Evidence, value: Any) -> Iterator[str]:
    """One that is the whole of a module's frozen tensor does not count: `stale-copy` keeps the two alike."""
    tensors = objects.tensors_in(value)
    frozen = [tensor for tensor in tensors if objects.is_module(value) and not tensor.requires_grad]
    wholes = parted.wholes(evidence.namespace or {}, frozen)
    own, held = set(map(id, (*tensors, *wholes))), live.by_variable(evidence.variables)
    return (name for name, item in in_memory_of(tensors, held) if id(item) not in own)


def would_come_apart(tensors: Sequence[Any], left_behind: Iterable[str]) -> Answer:
    """Whether a move would part these tensors from each other, or from one of some variables."""
    if len(tensors) > 1 and live.overlapping(tensors):
        return yes("two of its tensors share their memory, and would come apart", "observed")
    for name in left_behind:
        return yes(f"`{name}` shares its memory, and would no longer follow it", "observed")
    return no(basis="observed")


def keeps_gradients(evidence: Evidence) -> bool:
    """Whether any code keeps a weight's gradient, or a view of one, other than as its `.grad`."""
    statements = {tree.statement_of(n) for n in evidence.program.nodes(ast.Attribute) if n.attr == "grad"}
    kept = [s.value for s in statements if isinstance(s, (ast.Assign, ast.Return)) and s.value]
    kept += [a for s in statements for c in tree.walk(s) if tree.method_name(c) in ADDERS for a in c.args]  # type: ignore[attr-defined]
    return any(known.GRADIENTS in memory(evidence, value) for value in kept)


def is_temporary(evidence: Evidence, node: ast.expr) -> bool:
    """Whether an expression makes the memory of its value, so that nothing else holds that yet."""
    return _is_made_by(evidence, memory(evidence, node), node)


def _is_made_by(evidence: Evidence, places: Memory, code: ast.AST) -> bool:
    origins = [place for place in known.wholes(places) if isinstance(place, (ast.AST, str))]
    return bool(origins) and set(flow.runs(evidence.program, [code])).issuperset(origins)


def can_copy(evidence: Evidence, node: ast.expr) -> Answer:
    """Whether an expression can give a copy: nothing writes to one of the two and then looks at the other."""
    return yes() if is_temporary(evidence, node) else every(_conflicts(evidence, node, [node], ""))


def can_rebind(evidence: Evidence, name: ast.Name) -> Answer:
    """Whether a variable can be assigned a copy of its value, just above the statement that holds `name`."""
    program, start = evidence.program, tree.span(tree.statement_of(name))[0]
    own = set(program.bindings(name.id, name))
    uses = [
        use
        for use in tree.walk(tree.scope_of(name))
        if isinstance(use, ast.Name) and use.id == name.id and tree.span(use)[0] >= start
        if own.intersection(program.bindings(use.id, use))
    ]
    if tells := next((use for use in uses if _tells_a_copy(evidence, use)), None):
        return no(f"`{tree.brief(tree.parent(tells) or tells, 40)}` would tell a copy from `{name.id}`")
    return every(_conflicts(evidence, name, uses, name.id))


def _tells_a_copy(evidence: Evidence, use: ast.Name) -> bool:
    """By its identity, which is also a tensor's hash, or by the attributes that the user has set on it."""
    around, value = tree.parent(use) or use, evidence.value(use)
    if isinstance(around, ast.Compare) and isinstance(around.ops[0], (ast.Is, ast.IsNot)):
        return not any(isinstance(side, ast.Constant) for side in tree.operands(around))
    if isinstance(around, ast.Call) and evidence.program.called(around) == "id":
        return True
    if isinstance(around, ast.Compare):
        table: ast.AST | None = around.comparators[0]
    else:
        table = tree.receiver(around) if tree.method_name(around) == "get" else getattr(around, "value", None)
    return objects.is_tensor(value) and (bool(vars(value)) or isinstance(evidence.value(table), (dict, set)))


def _is_read_later(evidence: Evidence, name: str, node: ast.AST) -> bool:
    """Whether code in reach that may run after a node reads a variable."""
    pieces = _afterwards(evidence, node, False)
    return any(name in effects.of_nodes(evidence, nodes).names("read") for nodes in pieces)


def is_still_read(evidence: Evidence, name: str, statement: ast.stmt) -> bool | None:
    """Whether the value that a variable has now is read after a statement. None if only a later cell could."""
    program = evidence.program
    earlier = [binding for binding in program.bindings(name, statement) if program.has_run(binding)]
    later = [b for b in program.every_binding(name, statement) if program.order(b) > program.order(statement)]
    uses = (use for binding in earlier for use in dataflow.uses(program, binding) if not program.has_run(use))
    if _is_read_later(evidence, name, statement) and (not earlier or any(uses)):
        return True
    return False if later else None


def replaced_by(evidence: Evidence, statement: ast.stmt) -> set[int]:
    """The ids of the tensors and arrays that only variables hold which a statement assigns before it reads them."""
    names = parted.rebound_in(statement)
    for read in (n for n in tree.walk(statement) if isinstance(n, ast.Name) and n.id in names):
        seen = evidence.program.bindings(read.id, read) if isinstance(read.ctx, ast.Load) else []
        if not all(tree.contains(statement, binding) for binding in seen):
            names.remove(read.id)
    held = list(live.by_variable(evidence.variables)) if names else []
    return {id(item) for _, item in held} - {id(item) for name, item in held if name not in names}


def _conflicts(evidence: Evidence, node: ast.expr, copies: list[Any], rebound: str) -> Iterator[Answer]:
    source, shown = memory(evidence, node) - {known.EARLIER}, f"`{tree.brief(node, 40)}`"
    traced = replace(evidence)
    traced.cache[Interpreter] = _Tracer(evidence, copies)
    later = [
        e for nodes in _afterwards(evidence, node, bool(rebound)) for e in effects.of_nodes(traced, nodes).all
    ]
    is_read = any(
        e.kind == "read" and known.overlap(e.memory, source) and not tree.contains(node, e.node)
        for e in later
    )
    change: Effect | None = None  # the latest write to the source
    keepers: dict[str, ast.AST] = {rebound: node} if rebound else {}  # the variables that hold the copy
    renewed: dict[str, ast.AST] = {}  # those assigned since that write
    is_stored = False
    for effect in later:
        if effect.kind == "bind":
            renewed[effect.name] = effect.node
        elif _KEPT in effect.memory and not isinstance(effect.node, ast.Name):
            is_stored = True
        elif _KEPT in effect.memory and not tree.function_of(effect.node):
            keepers[effect.name] = effect.node
        elif changes_values(effect) and _COPY in effect.memory:
            if is_read or _is_held(evidence, node, rebound):
                yield no(f"`{_quoted(effect)}` would change only a copy of {shown}")
        elif changes_values(effect) and known.overlap(effect.memory, source):
            change, renewed = effect, {}
        elif effect.kind == "unknown" and _COPY in effect.memory and is_read:
            yield unknown(f"`{_quoted(effect)}` may change the copy of {shown}")
        elif change and effect.kind == "read" and _COPY in effect.memory:
            root = tree.root_name(effect.node)
            is_inner = root and tree.function_of(root) not in (None, tree.function_of(node))
            is_new = root and root.id in renewed and scopes.is_certain(renewed[root.id], root)
            if not (is_inner or is_new or (not rebound and tree.contains(effect.node, node))):
                yield no(f"`{_quoted(change)}` changes {shown}, and `{_quoted(effect)}` would not see that")
    outlives = keepers.keys() - renewed.keys() - {rebound if scopes.local_bindings(rebound, node) else ""}
    if change and (is_stored or outlives):
        yield no(f"`{_quoted(change)}` changes {shown}, and the copy that is kept would not follow")


def changes_values(effect: Effect) -> bool:
    """To the values of a tensor or an array."""
    if effect.kind == "store":
        return effect.name in ("", ".data")
    return effect.kind == "write" and tree.method_name(effect.node) not in ON_ANY_DEVICE


def _quoted(effect: Effect) -> str:
    return tree.brief(tree.statement_of(effect.node) if effect.kind == "store" else effect.node, 40)


def _is_held(evidence: Evidence, node: ast.expr, rebound: str) -> bool:
    """Whether the source of a copy outlasts the function, or the variable, that it is in."""
    home = tree.function_of(node) or (tree.top_statement(node) if rebound else node)
    if not _is_made_by(evidence, memory(evidence, node), home):
        return True
    held = in_memory_of(objects.tensors_in(evidence.value(node)), live.by_variable(evidence.namespace or {}))
    return any(name != rebound for name, _ in held)


def _afterwards(
    evidence: Evidence, node: ast.AST, whole: bool, entered: tuple[ast.AST, ...] = ()
) -> Iterator[list[ast.AST]]:
    """The pieces of code that may run after a node: the rest of each block around it, and each loop again."""
    program, statement = evidence.program, tree.statement_of(node)
    nodes = list(in_order(statement))
    is_simple = node in nodes and not whole and not tree.enclosing(node, tree.COMPREHENSIONS)
    yield nodes[nodes.index(node) + 1 :] if is_simple else nodes
    for around in (statement, *tree.ancestors(statement)):
        if isinstance(around, tree.LOOPS):
            yield list(in_order(around))
        if isinstance(around, tree.FUNCTIONS):
            site = evidence.site_of(node)
            running = evidence.stack[: evidence.stack.index(site)][-1:] if site else ()
            calls = [caller.node for caller in running] + flow.callers(program, around)
            for call in dict.fromkeys(calls if around not in entered else ()):
                yield from _afterwards(evidence, call, True, (*entered, around))
            return
        if isinstance(around, ast.stmt):
            block = (
                program.statements if isinstance(tree.parent(around), ast.Module) else tree.alongside(around)
            )
            yield [part for s in block if program.order(s) > program.order(around) for part in in_order(s)]


class _Tracer(Interpreter):
    """Takes some expressions to give a copy, and notes what keeps that copy."""

    def __init__(self, evidence: Evidence, copies: list[ast.AST]):
        super().__init__(evidence)
        self._copies = set(copies)

    def _values(self, node: ast.AST, scope: Scope) -> Any:
        found = known.merged(super()._values(node, scope))
        if node not in self._copies:
            return found
        copy = Value("array" if all(v.kind == "array" for v in found) else "tensor", own=frozenset([_COPY]))
        is_several = all(value.kind == "container" for value in found)
        return [Value("container", own=frozenset([node, _COPY]), parts=(copy,)) if is_several else copy]

    def _run(self, node: ast.AST, scope: Scope) -> None:
        super()._run(node, scope)
        kept: known.Values = ()
        if isinstance(node, ast.Call) and tree.method_name(node) in ADDERS:
            is_container = any(v.kind != "tensor" for v in self.values(tree.receiver(node), scope))
            kept = self.all_of(tree.arguments(node), scope) if is_container else ()
        elif isinstance(getattr(node, "ctx", None), ast.Store) and not isinstance(
            node, (ast.Tuple, ast.List)
        ):
            into = self.values(node.value, scope) if isinstance(node, ast.Subscript) else known.UNKNOWN
            is_filled = all(value.kind in ("tensor", "array") for value in into)
            is_inner = tree.enclosing(node, ast.comprehension) or isinstance(tree.parent(node), ast.AugAssign)
            kept = () if is_filled or is_inner else self._bound(node, scope)
        if _COPY in known.reach(kept):
            self._add("read", node, frozenset([_KEPT]), name=getattr(node, "id", ""))


def is_sole_holder(evidence: Evidence, node: ast.expr, tensor: Any) -> Answer:
    """Whether a change in place of a live tensor shows only through the variable that `node` starts from.

    A function's other variables count if it reads them later, and the notebook's always do.
    """
    root = tree.root_name(node)

    def holding(variables: Mapping[str, Any]) -> list[str]:
        return [name for name, item in live.by_variable(variables) if _have_common_elements(item, tensor)]

    own = root.id if root else ""
    is_global = not (root and scopes.local_bindings(own, root))
    others = [name for name in holding(evidence.namespace or {}) if not (is_global and name == own)]
    for site in evidence.stack:
        if frames.is_function(site.frame):
            names = [
                n for n in holding(frames.locals_of(site.frame)) if n != own or site is not evidence.site
            ]
            others += [name for name in names if _is_read_after(evidence, name, site.statement)]
    if others:
        return no(f"`{others[0]}` holds the same tensor, and would no longer see the change", "observed")
    return yes(basis="observed")


def _have_common_elements(first: Any, second: Any) -> bool:
    """The parts that `chunk` gives share their storage, and no element."""
    if not known.overlap(*(frozenset(known.memory_of(item)) for item in (first, second))):
        return False
    if not objects.is_tensor(first) or first._base is None or first._base is not second._base:
        return True
    torch = objects.lookup("torch")
    marks = torch.zeros(first.untyped_storage().nbytes() // first.element_size(), dtype=torch.bool)
    marks.as_strided(first.shape, first.stride(), first.storage_offset()).fill_(True)
    return bool(marks.as_strided(second.shape, second.stride(), second.storage_offset()).any())


def _is_read_after(evidence: Evidence, name: str, statement: ast.stmt) -> bool:
    program, loops = evidence.program, tree.loops_around(statement)
    now, end = set(program.bindings(name, statement)), tree.span(statement)[1]
    uses = (use for binding in now for use in dataflow.uses(program, binding))
    return any(
        tree.span(use)[0] > end
        or (loops and tree.contains(loops[-1], use) and not any(tree.contains(loops[-1], b) for b in now))
        for use in uses
    )
