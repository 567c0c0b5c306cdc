"""Under another `--target`, holds each torch call that the cell makes against the target's table."""

from __future__ import annotations

import ast
import importlib.util
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from types import FrameType
from typing import Any

from portnb.facts import stack
from portnb.facts.violations import READS, LimitViolation, Violations, is_sized_by_data, latest
from portnb.live import frames, objects
from portnb.live.measures import Facts
from portnb.model import Check, Report
from portnb.observers.base import Observer, RunView
from portnb.targets import table

_RULE = "target-limit"
_MOST_LISTED = 30  # names of unknown ops in the report


class Limits(Observer):
    """It listens to torch functions: at the dispatcher, `gru_cell` and its like are already taken apart."""

    def __init__(self, run: RunView):
        super().__init__(run)
        self._table: table.Table | None = None
        self._by_op: dict[str, list[table.Limit]] = defaultdict(list)
        self._ops: set[str] = set()
        self._seen: set[Any] = set()
        self._reads: dict[Any, ast.AST | None] = {}  # by the instruction that read a number out of a tensor
        self._mode: Any = None

    def starting(self) -> None:
        if self.run.options.target == "xla" or not importlib.util.find_spec("torch"):
            return
        self._table = table.load(self.run.options.target)
        for limit in self._table.limits:
            for op in limit.ops:
                self._by_op[op].append(limit)
        self._mode = _mode_class()(self)
        sys.modules["torch"]._C._push_on_torch_function_stack(self._mode)

    def finish(self) -> None:
        if self._mode:
            native = sys.modules["torch"]._C
            modes = [native._pop_torch_function_stack() for _ in range(native._len_torch_function_stack())]
            for mode in reversed(modes):
                if mode is not self._mode:
                    native._push_on_torch_function_stack(mode)
            self._mode = None

    def amend(self, report: Report) -> Report:
        if self.run.options.target == "xla":
            return report
        title = table.load(self.run.options.target).title
        note = f"{title}: {table.CAVEAT}. An op that is missing from the table is unknown, not supported."
        unknown = sorted(self._ops - self._by_op.keys())
        checks = list(report.checks)
        if unknown:
            listed = ", ".join(unknown[:_MOST_LISTED]) + (", …" if len(unknown) > _MOST_LISTED else "")
            checks.append(Check(f"Ops that the table for {title} does not mention", "not checked", listed))
        if self._ops:
            unseen = "Backward passes, TorchScript, compiled code and branches that did not run"
            checks.append(Check(unseen, "not checked", "Their ops are not seen."))
        ran_on = report.device_note if report.device.startswith("xla") else ""
        return replace(report, device_note=f"{note} {ran_on}".strip(), checks=tuple(checks))

    def heard(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        """A torch function has returned."""
        op = getattr(function, "__name__", "")
        if op in READS:
            self._note_read(sys._getframe(2))
        if op not in self._by_op and (op in self._ops or op == "__get__" or not objects.tensors_in(result)):
            return
        caller = sys._getframe(2)
        if stack.is_ours(next(f for f in _outward(caller) if not _is_torch(f))):
            return
        self._ops.add(op)
        with _untraced() as traced:
            sizes = [] if traced else _tensors([args[1:], kwargs])  # in a trace, even shapes are tensors
            context = {
                "in_model": lambda: bool(_modules(caller)) or any(t.requires_grad for t in _tensors(args)),
                "sized_by_data": lambda: bool(sizes) or self._reads_data(caller),
            }
            facts = Facts(function, args, kwargs, result, context)
            broken = next((limit for limit in self._by_op.get(op, ()) if limit.is_broken_by(facts)), None)
            if broken:
                self._keep(broken, function, facts, caller, traced)

    def _users(self, caller: FrameType) -> Iterator[tuple[FrameType, ast.AST]]:
        """The user's frames, innermost first, with what each is running."""
        run = self.run
        for place in reversed(stack.visible([*run.callers(caller), (caller, caller.f_lasti)])):
            if node := stack.node_of(place, run.compiler):
                yield place[0], node

    def _note_read(self, caller: FrameType) -> None:
        place = caller.f_code, caller.f_lasti
        if place not in self._reads and not sys.modules["torch"].jit.is_tracing():
            self._reads[place] = stack.node_of((caller, caller.f_lasti), self.run.compiler)

    def _reads_data(self, caller: FrameType) -> bool:
        program = self.run.program
        key = "sized by data", caller.f_code, caller.f_lasti
        if key not in program.cache:
            node = next((latest(program, n) for frame, n in self._users(caller) if frame is caller), None)
            reads = [read for read in self._reads.values() if read]
            program.cache[key] = node is not None and is_sized_by_data(program, node, reads)
        return program.cache[key]

    def _keep(self, limit: table.Limit, function: Any, facts: Facts, caller: FrameType, traced: bool) -> None:
        forward = next((f for f in _outward(caller) if f.f_code.co_name == "forward"), None)
        layer = frames.locals_of(forward).get("self") if forward and _is_torch(forward) else None
        if not objects.is_instance(layer, *(f"torch.nn.{name}" for name in limit.layers)):
            layer = None
        nearest = next(f for f in _outward(caller) if not _is_torch(f))
        key = limit.title, traced, (id(layer) if layer is not None else (nearest.f_code, nearest.f_lasti))
        if key in self._seen:
            return
        self._seen.add(key)
        if not (nodes := [node for _, node in self._users(caller)]):
            return
        numbers = [(c.name, facts[c.name]) for c in limit.when if not isinstance(c.literal, bool)]
        measured = ", ".join(f"{name} = {value}" for name, value in numbers)
        args, kwargs = _detached(facts.args), _detached(facts.kwargs)
        where = nodes[0], nodes[-1], _modules(caller), layer
        self.run.observations.of(Violations).append(
            LimitViolation(limit, function, args, kwargs, *where, measured, traced)
        )


_tensors = partial(objects.tensors_in, depth=4)


def _outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _is_torch(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] == "torch"


def _modules(caller: FrameType) -> tuple[Any, ...]:
    calls = (frame for frame in _outward(caller) if frame.f_code.co_qualname == "Module._call_impl")
    return tuple(frames.locals_of(frame)["self"] for frame in calls)


def _detached(value: Any) -> Any:
    from torch.utils._pytree import tree_map

    return tree_map(lambda part: part.detach() if objects.is_tensor(part) else part, value)


@contextmanager
def _untraced() -> Iterator[bool]:
    """Keeps what is measured out of a running `torch.jit.trace`, and gives whether there is one."""
    native = sys.modules["torch"]._C
    state = native._get_tracing_state()
    native._set_tracing_state(None)
    try:
        yield state is not None
    finally:
        native._set_tracing_state(state)


@cache
def _mode_class() -> Any:
    import torch

    class Listener(torch.overrides.TorchFunctionMode):
        def __init__(self, limits: Limits):
            super().__init__()
            self.limits: Limits | None = limits

        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = function(*args, **(kwargs or {}))
            if not torch.compiler.is_compiling() and (limits := self.limits):
                self.limits = None  # it stays so after a fault, which ends the listening and nothing else
                with limits.run.contained(_RULE):
                    limits.heard(function, args, kwargs or {}, result)
                    self.limits = limits
            return result

    return Listener
