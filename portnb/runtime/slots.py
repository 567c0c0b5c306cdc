"""The object that instrumented code calls. It runs replacements, and tells its listener what happens."""

from __future__ import annotations

import ast
import os
import sys
import threading
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Protocol

from portnb.live.transfers import Transfers
from portnb.runtime import fragments, instrumentable, parts
from portnb.runtime.alignment import Successor
from portnb.runtime.compiler import Compiler
from portnb.runtime.functions import Functions
from portnb.runtime.handlers import Handlers, Uncatchable
from portnb.runtime.hot_code import HotCode
from portnb.runtime.instrument import Instrumenter
from portnb.runtime.taps import Tap
from portnb.source import scopes, tree
from portnb.source.program import Program

# What instrumented code needs of a runtime that does nothing, in terms that need no import.
_IDLE = """type("Idle", (), dict(
    dict.fromkeys(["flags", "iterating", "counting"], [False] * {size}),
    **dict.fromkeys(["defined", "unless_large", "unless_reusable"], lambda value, *_: value),
    failed=lambda number: False,
    uncatchable=(),
    **dict.fromkeys(["moving", "moved"], lambda number, index, value: value),
    tap=type("Tap", (), dict.fromkeys(["call", "items"], lambda value: value)),
))"""


@dataclass(eq=False)
class Slot:
    """One compiled statement, and what stands in its place in the latest version of its cell."""

    number: int
    compiled: ast.stmt
    now: Successor
    fresh: list[ast.stmt] = field(default_factory=list)  # the part of `now.before` added since it was entered
    visits: int = 0  # how many more the listener wants to hear of
    entered: bool = False  # the listener has heard of this visit
    probe: Callable[[FrameType], None] | None = None  # called before every visit, so it must be quick
    skips: Callable[[], bool] | None = None  # for a loop: whether to leave this iteration unreported

    @property
    def is_patched(self) -> bool:
        return self.now.changed or bool(self.now.before or self.now.after)

    @property
    def is_wanted(self) -> bool:
        return bool(self.visits or self.entered or self.probe or self.is_patched)


class Listener(Protocol):
    functions: Functions

    @property
    def program(self) -> Program: ...

    def entering(self, slot: Slot, frame: FrameType) -> None: ...

    def leaving(self, slot: Slot, frame: FrameType) -> None: ...

    def on_iteration(self, slot: Slot, frame: FrameType) -> bool:
        """A loop begins an iteration. Returns whether to hear of its next."""

    def failed(
        self, slot: Slot, frame: FrameType, error: BaseException
    ) -> Callable[[], Mapping[ast.AST, Any]] | None:
        """To have the statement tried again, return a function that prepares that and gives values to reuse."""

    def moving(self, slot: Slot, frame: FrameType, call: ast.Call, module: Any) -> None:
        """One of a statement's `operands` is about to move a module."""

    def evaluated(self, statement: ast.stmt, value: Any) -> None: ...

    def defined(self, function: Any) -> None: ...

    def watches(self, function: tree.Function) -> bool: ...


class Runtime:
    uncatchable = Uncatchable
    unless_large = staticmethod(parts.unless_large)
    unless_reusable = staticmethod(parts.unless_reusable)

    def __init__(self, compiler: Compiler, listener: Listener, transfers: Transfers, tapped: bool = False):
        self.tap, self._tapped, self._transfers = Tap(), tapped, transfers
        self.flags: list[bool] = []  # for each slot: call `enter` and `leave`
        self.iterating: list[bool] = []  # for each slot that is a loop: call `iteration`
        self.slots: list[Slot] = []
        self.listener: Listener | None = listener
        self.fragments = fragments.Fragments(compiler, self, self.instrumenter)
        self._hot = HotCode(listener.functions, self._is_needed)
        self.counting, self.count = self._hot.counting, self._hot.count
        self.handlers = Handlers(compiler)
        self._translate = compiler.host.translate
        self._owner = os.getpid(), threading.get_ident()
        self._retries: dict[int, Callable[[], Mapping[ast.AST, Any]]] = {}
        self._thread = threading.local()
        self._busy = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A library may pickle an instrumented function by value. It must load where portnb is not installed."""
        return eval, (_IDLE.format(size=len(self.slots) + len(self.counting)), {"__name__": "__main__"})

    def instrumenter(self, substitutes: Mapping[ast.AST, ast.expr] | None = None) -> Instrumenter:
        watches = self.listener.watches if self.listener else lambda function: False
        return Instrumenter(
            self._translate, self._new_slot, self._hot.new_region, watches, substitutes, self._tapped
        )

    def _new_slot(self, statement: ast.stmt) -> int:
        self.slots.append(Slot(len(self.slots), statement, Successor(own=statement, changed=False), visits=1))
        self.flags.append(True)
        self.iterating.append(True)
        return len(self.slots) - 1

    def _is_needed(self, region: ast.stmt) -> bool:
        return any(
            tree.contains(region, slot.compiled) for slot in self.slots if slot.probe or slot.is_patched
        )

    def arm(self, statements: Container[ast.stmt] | None = None) -> None:
        """Have the listener hear of the next visit to these statements, or to all."""
        for slot in self.slots:
            if statements is None or slot.now.own in statements:
                slot.visits = max(slot.visits, 1)
                self.flags[slot.number] = True

    def advance(self, successors: Mapping[ast.stmt, Successor]) -> None:
        """Follow an edit, so that running frames go on with the new statements."""

        def expanded(statements: list[ast.stmt]) -> list[ast.stmt]:
            return [
                new for old in statements for new in (successors[old].all if old in successors else [old])
            ]

        self._hot.reset()
        for slot in self.slots:
            old = slot.now
            if not any(statement in successors for statement in old.all):
                continue
            step = successors[old.own] if old.own else Successor()
            before, after = expanded(old.before) + step.before, step.after + expanded(old.after)
            changed = step.changed and not self._follows_by_itself(old.own, step.own)
            new = Successor(before, step.own, after, old.changed or changed)
            if fragments.can_run(new.all if new.changed else before + after, slot.compiled):
                slot.now, slot.fresh = new, expanded(slot.fresh) + step.before
                self.flags[slot.number] |= slot.is_patched

    def _follows_by_itself(self, old: ast.stmt | None, new: ast.stmt | None) -> bool:
        """Whether an inner function's own slots carry an edit. Defined anew, it would get copies of variables."""
        if not (
            isinstance(old, tree.FUNCTIONS) and isinstance(new, tree.FUNCTIONS) and tree.function_of(new)
        ):
            return False
        heads = [[f.name, *map(ast.dump, [f.args, *f.decorator_list])] for f in (old, new)]
        added = tree.names_read(new) - tree.names_read(old)
        same = heads[0] == heads[1] and not any(scopes.local_bindings(name, new) for name in added)
        return same and self.listener is not None and self.listener.watches(old)

    def retry(self, frame: FrameType, prepare: Callable[[], Mapping[ast.AST, Any]]) -> None:
        """Call `prepare` before the statement that a frame is entering runs, or run the one it is leaving again."""
        self._retries[id(frame)] = prepare

    def close(self) -> None:
        """From now on, code that is still running (a generator, a thread) reports to nobody."""
        self.listener = None
        self.fragments.forget()
        self.handlers.forget()
        self._hot.close()
        self._retries.clear()
        self._transfers.clear()
        vars(self._thread).pop("source", None)
        for slot in self.slots:
            slot.probe = slot.skips = None
        self.flags[:] = [slot.is_patched for slot in self.slots]
        self.iterating[:] = [False] * len(self.iterating)

    def is_heard(self) -> bool:
        """Code that portnb itself runs, and code in other threads and processes, is not reported."""
        return (
            not (self._busy or self.listener is None) and (os.getpid(), threading.get_ident()) == self._owner
        )

    def _tell(self, event: str, *arguments: Any) -> Any:
        if not self.is_heard():
            return None
        return self.unheard(getattr(self.listener, event), *arguments)

    def unheard(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function. The listener hears nothing of the user's code that it runs."""
        was, self._busy = self._busy, True
        try:
            return function(*arguments)
        finally:
            self._busy = was

    def _run(
        self, statements: list[ast.stmt], frame: FrameType, reused: Mapping[ast.AST, Any] | None = None
    ) -> bool:
        """Returns whether the statements ended in a `break`, `continue` or `return`."""
        self._thread.how = self.fragments.run(statements, frame, reused) if statements else (0, None)
        return bool(self._thread.how[0])

    # What instrumented code calls

    def enter(self, number: int) -> bool:
        slot, frame = self.slots[number], sys._getframe(1)
        slot.fresh = []
        if frame.f_code.co_name == "<module>" and isinstance(tree.parent(slot.compiled), ast.Module):
            self._hot.reset()
        if self._run(slot.now.before, frame):
            return True
        if slot.visits and not slot.now.changed:
            self._tell("entering", slot, frame)
        if self._retries and (prepare := self._retries.pop(id(frame), None)):
            prepare()
        fresh, slot.fresh = slot.fresh, []
        if self._run(fresh, frame):
            return True
        if slot.now.changed:
            self._run(slot.now.all[len(slot.now.before) :], frame)
            return True
        if slot.probe and self.is_heard():
            slot.probe(frame)
        self.flags[number] = slot.is_wanted
        return False

    def leave(self, number: int) -> bool:
        slot, frame = self.slots[number], sys._getframe(1)
        if slot.entered:
            self._tell("leaving", slot, frame)
        if self._retries and (prepare := self._retries.pop(id(frame), None)):
            reused = prepare()
            del prepare  # it holds the failed attempt's frames
            fresh, slot.fresh, slot.entered = slot.fresh, [], False
            self._run(fresh + slot.now.all[len(slot.now.before) :], frame, reused)
            return True
        self.flags[number] = slot.is_wanted
        return self._run(slot.now.after, frame)

    def failed(self, number: int) -> bool:
        slot, frame, error = self.slots[number], sys._getframe(1), sys.exception()
        if error is None or isinstance(error, RecursionError):  # no room is left on the stack to look at it
            return False
        if (listener := self.listener) is None or not self.is_heard():
            return False
        with suppress(Exception):  # the listener asks again, and reports a fault
            if self.handlers.will_catch(error, slot.compiled, frame, lambda: listener.program):
                slot.entered = False
                return False
        if prepare := self._tell("failed", slot, frame, error):
            self._retries[id(frame)] = prepare
            self.flags[number] = True
        return prepare is not None

    def iteration(self, number: int) -> None:
        slot = self.slots[number]
        if slot.skips and slot.skips():
            return
        if self._tell("on_iteration", slot, sys._getframe(1)) is False:
            self.iterating[number] = False

    def moving(self, number: int, index: int, value: Any) -> Any:
        if not hasattr(type(value), "register_module"):  # a quick test for a module, since most are tensors
            self._thread.source = value
            return value
        slot = self.slots[number]
        self._tell("moving", slot, sys._getframe(1), parts.moves(slot.compiled)[index], value)
        return value

    def moved(self, number: int, index: int, value: Any) -> Any:
        source = vars(self._thread).pop("source", value)
        if source is not value and self.is_heard() and not instrumentable.is_tracing():
            self._transfers.note(parts.moves(self.slots[number].compiled)[index], source, value)
        return value

    def left_by(self, way: int) -> bool:
        return self._thread.how[0] == way

    def returned(self) -> Any:
        value, self._thread.how = self._thread.how[1], (0, None)
        return value

    def evaluated(self, number: int, value: Any) -> None:
        if self.listener:
            self.listener.evaluated(self.slots[number].now.own or self.slots[number].compiled, value)

    def defined(self, function: Any) -> Any:
        if self.listener:
            self.listener.defined(function)
        return function
