"""Do the two branches of a test for a GPU differ in anything but where tensors are placed?"""

from __future__ import annotations

import ast
import difflib
import re
import textwrap
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import Any

from portnb.facts import effects, gpu, placement, removal
from portnb.facts.answer import Answer, no, yes
from portnb.facts.evidence import Evidence
from portnb.facts.interpreter import in_order
from portnb.source import flow, layout, scopes, tree

QUESTION = "torch.cuda.is_available"
_EXITS = (ast.Return, ast.Continue, ast.Break, ast.Raise)
_WRAPPERS = re.compile(r"torch\.(autograd\.Variable|nn\.(parallel\.)?DataParallel)")
_CONTEXTS = re.compile(r"torch\.(.*\.)?autocast|contextlib\.(nullcontext|suppress)")
_OPTIONS = ("device", "non_blocking", "pin_memory", "map_location")
_REPACKING = ("isinstance", "is_tensor", "hasattr", "items", "values", "keys", "tuple", "list", "dict", "map")
_COMPUTING = (ast.Call, ast.BinOp, ast.UnaryOp, ast.Slice, ast.Await, ast.Yield, ast.NamedExpr)


class Branches:
    """`wanted` is the result that leads to the GPU's branch.

    `relevant` are the program's guarded moves, and all that their guards depend on.
    """

    def __init__(self, evidence: Evidence, test: ast.expr, wanted: bool, relevant: Collection[ast.AST]):
        guard = tree.parent(test)
        assert isinstance(guard, (ast.If, ast.IfExp))
        self.evidence, self.program, self.relevant = evidence, evidence.program, relevant
        self.test, self.wanted, self.guard = test, wanted, guard
        sides: list[list[Any]] = [[guard.body], [guard.orelse]]
        self.rest: list[ast.stmt] = []  # what follows the guard, where only one branch gets there
        if isinstance(guard, ast.If):
            sides, block = [guard.body, guard.orelse], tree.block_of(guard)
            if _exits(guard.body) != _exits(guard.orelse):
                self.rest = block[block.index(guard) + 1 :]
                sides = [side if _exits(side) else side + self.rest for side in sides]
        self.for_gpu, self.for_cpu = sides[not wanted], self._running(sides[wanted])

    def of(self, test: ast.expr) -> Branches:
        """Those of another test, which asks for nothing but a GPU."""
        return Branches(self.evidence, test, bool(gpu.outcome(self.program, test, True)), self.relevant)

    @cached_property
    def only_places(self) -> Answer:
        """Also yes where the other branch stops the program, so that the GPU's is the only way on."""
        last = self.for_cpu[-1] if self.for_cpu else None
        called = self.program.called(getattr(last, "value", None))
        if isinstance(last, ast.Raise) or called in ("sys.exit", "exit", "quit"):
            return yes()
        for ours, theirs in (sides for is_same, *sides in self._aligned if not is_same):
            if other := next((s for s in ours if not self._may_stay(s)), None) or next(iter(theirs), None):
                return no(f"`{tree.brief(self.test)}` also decides on `{tree.brief(other)}`")
        return yes()

    @cached_property
    def merged(self) -> list[str] | None:
        """The other branch's code with the moves of the GPU's.

        None if it can take none of them, or if the GPU's branch does work of its own on the device.
        """
        parts: list[ast.AST | str] = []
        for is_same, ours, theirs in self._aligned:
            own = [] if is_same or theirs else [s for s in ours if not self._may_stay(s)]
            if any(self._has_move(s) and not self._self_move(s) for s in own):
                return None
            parts += ours if is_same else self._merge(ours, theirs)
            if lines := [_code(s) for s in own if not self._has_move(s)]:
                parts.append(f"if {QUESTION}():\n" + textwrap.indent("\n".join(lines), "    "))
        has_move = any(p.endswith(".cuda()") if isinstance(p, str) else self._has_move(p) for p in parts)
        if not has_move or (_exits(self.for_gpu) and not _exits(self.for_cpu)):
            return None
        return [part if isinstance(part, str) else _code(part) for part in parts]

    def _has_move(self, node: ast.AST) -> bool:
        return node in self.for_gpu and any(part in self.relevant for part in ast.walk(node))

    def _self_move(self, statement: ast.AST) -> str:
        """`model = model.cuda()` for `model = model.cuda().half()`."""
        root, head = self._moved_root(statement), _head(statement)
        is_own = root and isinstance(statement, ast.stmt) and head in (f"{tree.text(root)} = ", "")
        return f"{head}{tree.text(root)}.cuda()" if root and is_own else ""

    def _merge(self, ours: list[Any], theirs: list[Any]) -> Iterator[ast.AST | str]:
        """Statements as they stand, and code for those that are given a move."""
        kept, bound = [s for s in ours if self._may_stay(s)], _bound(theirs)
        roots = {_head(s): root for s in ours if s not in kept and (root := self._moved_root(s))}
        yield from (s for s in kept if not tree.names_read(s) & bound)
        for statement in theirs:
            head, value = _head(statement), _value(statement)
            root = roots.pop(head, None) if value and (head or isinstance(statement, ast.expr)) else None
            kinds = {found.kind for found in effects.values_of(self.evidence, value)} if root else set()
            can_move = root and (kinds <= {"tensor", "module"} or tree.same(root, value))
            yield f"{head}{tree.operand(value)}.cuda()" if can_move else statement
        yield from (s for s in kept if tree.names_read(s) & bound)
        yield from filter(None, (self._self_move(s) for s in ours if s not in kept and _head(s) in roots))

    def _running(self, side: Sequence[Any]) -> list[Any]:
        """The statements that run without a GPU, where further tests ask for one."""
        found = []
        for node in side:
            result = gpu.outcome(self.program, node.test, False) if isinstance(node, ast.If) else None
            is_settled = result is not None and gpu.is_direct(self.program, node.test)
            found += self._running(node.body if result else node.orelse) if is_settled else [node]
        return found

    @cached_property
    def _aligned(self) -> list[tuple[bool, list[Any], list[Any]]]:
        ours, theirs = self.for_gpu, self.for_cpu
        matcher = difflib.SequenceMatcher(None, list(map(self._form, ours)), list(map(self._form, theirs)))
        return [
            (tag == "equal", ours[a:b], [s for s in theirs[c:d] if not self._is_neutral(s)])
            for tag, a, b, c, d in matcher.get_opcodes()
        ]

    def _form(self, node: Any) -> Any:
        """Code without what it says of devices, to compare by."""
        program = self.program
        if isinstance(node, list):
            kept = (n for n in node if getattr(n, "arg", "") not in _OPTIONS or isinstance(n, ast.arg))
            return tuple(self._form(n) for n in kept if not (isinstance(n, ast.stmt) and self._is_neutral(n)))
        if not isinstance(node, ast.AST) or isinstance(node, ast.expr_context):
            return None if isinstance(node, ast.AST) else repr(node)
        if inner := self._unwrapped(node):
            return self._form(inner)
        if self._is_setting(node) or _CONTEXTS.fullmatch(program.called(node)):
            return "setting"
        if name := program.qualified(node):
            return name.replace("torch.cuda.", "torch.")
        return type(node), *(self._form(value) for _, value in ast.iter_fields(node))

    def _is_move(self, node: ast.AST) -> bool:
        if tree.method_name(node) in (*gpu.KINDS, "cpu", "pin_memory"):
            return not self.program.called(node)
        if not isinstance(node, ast.Call) or tree.method_name(node) != "to":
            return False
        device = placement.device_argument(self.program, node)
        origins = flow.origins(self.program, device) if device else []
        is_dtype = any(
            self.program.qualified(o).startswith("torch.") or "dtype" in tree.text(o) for o in origins
        )
        return device is not None and not is_dtype

    def _unwrapped(self, node: ast.AST) -> ast.expr | None:
        """`x` for `x.cuda()`, `x.to(device)`, `DataParallel(x)` and `x.module`."""
        if not isinstance(node, ast.Call):
            return node.value if isinstance(node, ast.Attribute) and node.attr == "module" else None
        if _WRAPPERS.fullmatch(self.program.called(node)) or placement.is_pasted_move(self.program, node):
            return tree.argument(node, 0, "module")
        casts = tree.method_name(node) == "to" and (len(node.args) > 1 or tree.keyword(node, "dtype"))
        return tree.receiver(node) if self._is_move(node) and not casts else None

    def _is_setting(self, node: ast.AST) -> bool:
        """A device, or the value of a flag that guards a move."""
        called = self.program.called(node)
        is_device = placement.device_text(node) or called in ("torch.device", *placement.XLA_DEVICE_CALLS)
        return bool(is_device) or (
            isinstance(tree.constant(node), bool)
            and _head(tree.parent(node) or node) in self._flag_assignments
        )

    @cached_property
    def _flag_assignments(self) -> set[str]:
        values = (node for node in self.relevant if isinstance(tree.constant(node), bool))
        return {_head(around) for node in values if isinstance(around := tree.parent(node), ast.Assign)}

    def _is_neutral(self, node: ast.AST) -> bool:
        """Whether a statement only places what is there, or only talks to or about the device."""
        if isinstance(node, ast.If) and not self._running([node]):
            return True
        if isinstance(node, (ast.If, ast.For)):
            head = node.test if isinstance(node, ast.If) else node.iter
            inner = [*node.body, *node.orelse]
            return (self._only_repacks(head) or self._is_aside(head)) and all(map(self._is_neutral, inner))
        if isinstance(node, ast.Try):
            return all(self._is_neutral(statement) for block in tree.blocks(node) for statement in block)
        if isinstance(node, ast.Assign) and self._is_setting(node.value):
            return True
        if isinstance(node, (ast.Assign, ast.Expr)) and any(map(self._unwrapped, ast.walk(node.value))):
            return _keeps_its_targets(node) and self._only_repacks(node.value)
        default = self.program.called(getattr(node, "value", None)).startswith("torch.set_default_")
        if default and re.search(r"_device|FloatTensor", tree.text(node)):
            return True
        return isinstance(node, ast.stmt) and not isinstance(node, ast.Raise) and self._is_aside(node)

    def _is_aside(self, node: Any) -> bool:
        return removal.is_aside(self.evidence, node).is_yes and not _bound([node])

    def _only_repacks(self, value: ast.expr) -> bool:
        pending: list[ast.AST] = [value]
        while pending:
            if inner := self._unwrapped(node := pending.pop()):
                pending.append(inner)
            elif isinstance(node, _COMPUTING) and tree.last_name(node) not in _REPACKING:
                return False
            else:
                pending += ast.iter_child_nodes(node)
        return True

    def _may_stay(self, statement: ast.AST) -> bool:
        """Whether a statement that only the GPU's branch has can run on XLA and change no other result."""
        if not isinstance(statement, ast.stmt):
            return False
        earlier = self.for_gpu[: self.for_gpu.index(statement)]
        needed = tree.names_read(statement) - _bound(self.for_cpu)
        if any(self._is_new(s) and not self._may_stay(s) for s in earlier if _bound([s]) & needed):
            return False
        shows_new = any(self._is_new(s) for s in earlier if _bound([s]) & needed)
        if shows_new and self.program.called(_value(statement)) == "print":
            return effects.of(self.evidence, *tree.arguments(_value(statement))).only().is_yes
        if self._is_neutral(statement):
            return True
        if not isinstance(statement, ast.Assign) or not self._is_new(statement):
            return False
        nodes = [node for node in in_order(statement) if not self._is_move(node)]
        return effects.of_nodes(self.evidence, nodes).only("bind", "draw", "statistics").is_yes or any(
            name.id in _bound([statement])  # without it the program would fail there
            and not tree.contains(self.guard, name)
            and gpu.is_reached(self.program, name)
            for name in self.program.nodes(ast.Name)
        )

    def _is_new(self, statement: ast.stmt) -> bool:
        """Whether it binds names, and only such as have no value without a GPU."""
        names = _bound([statement])
        bindings = (binding for name in names for binding in self.program.bindings(name, self.guard))
        return (
            bool(names)
            and not names & _bound(self.for_cpu)
            and all(tree.contains(self.guard, b) for b in bindings)
        )

    def _moved_root(self, statement: ast.AST) -> ast.expr | None:
        """`model` in `model.half().cuda()`, if that is what a statement assigns, returns or evaluates."""
        node, is_moved = _value(statement), False
        while tree.method_name(node) and not self.program.called(node):
            is_moved = is_moved or (self._is_move(node) and tree.method_name(node) != "cpu")
            node = tree.receiver(node)
        return node if is_moved else None


def _keeps_its_targets(statement: ast.Assign | ast.Expr) -> bool:
    """`x = x.cuda()`, and `batch[key] = value.cuda()` in a loop over `batch`, but not `x = y.cuda()`."""
    targets = [part for t in getattr(statement, "targets", ()) for part in getattr(t, "elts", [t])]
    loops = tree.loops_around(statement)[:1] if any(isinstance(t, ast.Subscript) for t in targets) else []
    read = " ".join(tree.text(getattr(node, "iter", statement.value)) for node in (statement, *loops))
    return all(re.search(rf"\b{root.id}\b", read) for t in targets if (root := tree.root_name(t)))


def _exits(block: Sequence[ast.AST]) -> bool:
    return bool(block) and isinstance(block[-1], _EXITS)


def _value(node: Any) -> Any:
    return node.value if isinstance(node, (ast.Assign, ast.Return, ast.Expr)) else node


def _head(node: ast.AST) -> str:
    if isinstance(node, ast.Assign):
        return "".join(f"{tree.text(target)} = " for target in node.targets)
    return "return " if isinstance(node, ast.Return) else ""


def _bound(statements: Sequence[ast.AST]) -> set[str]:
    aliases = (node for s in statements for node in tree.walk(s) if isinstance(node, ast.alias))
    return set(map(scopes.bound_name, aliases)).union(*map(tree.names_written, statements))


def _code(node: Any) -> str:
    if not isinstance(node, ast.stmt):
        return tree.operand(node)
    comment = tree.cell_of(node).text[tree.span(node)[1] : layout.line_end(node)].lstrip(";")
    return ast.unparse(node) if tree.text(node).startswith("elif") else layout.dedented(node) + comment
