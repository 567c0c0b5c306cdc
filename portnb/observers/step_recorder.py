"""Keeps the `StepRecords`: for a statement's first run, and for each run of those that lead to a backward pass."""

from __future__ import annotations

import ast
import sys
import weakref
from types import FrameType
from typing import Any

from portnb.facts.step_records import StepRecord, StepRecords
from portnb.live import autograd_graph, autograd_trail, frames, objects
from portnb.live.step_state import BatchCounts, Gradients, RandomState
from portnb.model import Fix
from portnb.observers.base import Observer, RunView
from portnb.runtime.alignment import Successor
from portnb.source import flow, scopes, tree
from portnb.source.program import Program


class StepRecorder(Observer):
    def __init__(self, run: RunView):
        super().__init__(run)
        self._records = run.observations.of(StepRecords)
        self._probes: dict[ast.stmt, _Probe] = {}
        self._passing: dict[
            int, ast.stmt
        ] = {}  # by frame, the other statement that is recorded while it runs

    def entering(self, statement: ast.stmt, frame: FrameType) -> None:
        if isinstance(statement, tree.SCOPES):
            return
        if statement not in self._probes and statement in _step_statements(self.run.program):
            self._records[statement] = StepRecord(batches=self._batch_counts(statement, frame))
            self._probes[statement] = _Probe(self.run.program, statement, frame, self._records)
        if probe := self._probes.get(statement):
            for slot in self.run.runtime.slots:  # an edited statement gets a new slot at each later edit
                slot.probe = probe if slot.now.own is statement else slot.probe
        elif not tree.blocks(statement) and any(isinstance(node, ast.Call) for node in tree.walk(statement)):
            self._forget(frame)
            self._passing[id(frame)] = statement
            random = RandomState(_mentions_random(self.run.program))
            self._records[statement] = StepRecord(random, batches=self._batch_counts(statement, frame))
            self._records.join_first_try(statement)

    def _batch_counts(self, statement: ast.stmt, frame: FrameType) -> BatchCounts | None:
        """For the models that a variable holds, or that lie within reach of those that the statement reads."""
        if "torch.nn" not in sys.modules:
            return None
        read, kind = tree.names_read(statement), objects.lookup("torch.nn.modules.batchnorm._BatchNorm")
        module, variables = objects.lookup("torch.nn.Module"), frame.f_globals | frames.locals_of(frame)
        near = {name: v for name, v in variables.items() if name in read or issubclass(type(v), module)}
        models = objects.modules(near).values()
        layers = {layer for model in models for layer in model.modules() if isinstance(layer, kind)}
        return BatchCounts(layers).record() if layers else None

    def leaving(self, statement: ast.stmt, frame: FrameType) -> None:
        if tree.function_of(statement) or tree.loops_around(statement):  # it may run again unannounced
            self._forget(frame)
        self._passing.pop(id(frame), None)
        self._records.first_tries.pop(statement, None)

    def _forget(self, frame: FrameType) -> None:
        if statement := self._passing.pop(id(frame), None):
            self._records.pop(statement, None)

    def edited(self, successors: dict[ast.stmt, Successor], fix: Fix) -> None:
        for old, successor in successors.items():
            if successor.own and old in self._records:
                self._records[successor.own] = self._records[old]
            if successor.own and old in self._probes and not successor.changed:
                self._probes[successor.own] = probe = self._probes.pop(old)
                probe.statement = successor.own
        for frame, old in self._passing.items():
            self._passing[frame] = (successors[old].own if old in successors else None) or old

    def finish(self) -> None:
        self._records.clear()
        self._records.first_tries.clear()
        self._probes.clear()


class _Probe:
    """Runs before each visit to one statement, so all that can be worked out ahead is."""

    def __init__(self, program: Program, statement: ast.stmt, frame: FrameType, records: StepRecords):
        self.statement, self._records = statement, records
        self._record = record = records[statement]
        nodes = list(flow.runs(program, [statement]))
        self._draws_elsewhere = _mentions_random(program) and any(
            "random" in program.called(n) for n in nodes
        )
        self._carried = _carried_variables(program, statement)
        self._attributes: list[tuple[weakref.ref[Any], str]] = []
        variables = frames.variables(frame)
        has_pass = any(autograd_trail.differentiated(program, node) for node in tree.walk(statement))
        stateful = _carried_attributes(program)
        models = objects.modules(variables).values() if has_pass or stateful else ()
        self._made: list[str] = []  # the variables that hold leaves, and that the step assigns
        if has_pass:
            named = {
                name: value for name, value in objects.user_variables(variables) if objects.is_tensor(value)
            }
            graph = autograd_graph.walk([variables.get(name) for name in tree.names_read(statement)])
            held = (v for _, v in objects.survey(variables) if objects.is_tensor(v) and v.requires_grad)
            tensors = [
                *map(autograd_graph.leaf, graph),
                *held,
                *named.values(),
                *(p for m in models for p in m.parameters()),
            ]
            record.gradients = Gradients({t for t in tensors if t is not None and t.is_leaf})
            assigned = tree.names_written(_unit(statement))
            self._made = [
                name for name, t in named.items() if name in assigned and t.is_leaf and t.requires_grad
            ]
        if stateful:
            owners = [layer for model in models for layer in model.modules()]
            owners += [v for _, v in objects.survey(variables) if _is_users_object(v)]
            for owner in {id(owner): owner for owner in owners}.values():
                self._attributes += [(weakref.ref(owner), name) for name in stateful if name in vars(owner)]

    def __call__(self, frame: FrameType) -> None:
        record = self._record
        record.random = RandomState(self._draws_elsewhere)
        variables = frames.variables(frame) if self._carried or self._made else {}
        if self._carried:
            record.variables = {name: variables[name] for name in self._carried if name in variables}
        if self._attributes:
            owners = ((reference(), name) for reference, name in self._attributes)
            record.attributes = [
                (o, name, vars(o)[name]) for o, name in owners if name in getattr(o, "__dict__", ())
            ]
        if record.batches:
            record.batches.record()
        if record.gradients:
            made = (variables[name] for name in self._made if name in variables)
            record.gradients.record(t for t in made if objects.is_tensor(t) and t.is_leaf)
        if self._records.first_tries:
            self._records.join_first_try(self.statement)


def earlier_statements(statement: ast.stmt) -> list[ast.stmt]:
    """Those of its function or cell that have run before a statement on the way to it, outermost and first first."""
    found: list[ast.stmt] = []
    for node in (statement, *tree.ancestors(statement)):
        if node is not statement and isinstance(node, tree.SCOPES):
            break
        if isinstance(node, ast.stmt):
            block = tree.block_of(node)
            found[:0] = block[: block.index(node)]
    return [item for item in found if not isinstance(item, (*tree.SCOPES, ast.Global, ast.Nonlocal))]


def _is_users_object(value: Any) -> bool:
    kind = type(value)
    return objects.is_users(kind) and bool(kind.__dictoffset__ and kind.__weakrefoffset__)


def _unit(statement: ast.stmt) -> ast.AST:
    return next(iter(tree.loops_around(statement)), tree.scope_of(statement))


def _step_statements(program: Program) -> set[ast.stmt]:
    """Each statement with a backward pass, and those in its loop or function that compute what it reads."""
    if "step statements" not in program.cache:
        found = program.cache["step statements"] = set()
        ends = {tree.statement_of(call) for call in autograd_trail.backward_calls(program)}
        functions = {function for end in ends if (function := tree.function_of(end))}
        callers = {
            tree.statement_of(call) for function in functions for call in flow.callers(program, function)
        }
        for end in ends | callers:
            unit, wanted = _unit(end), tree.names_read(end)
            for statement in reversed(earlier_statements(end)):
                if tree.contains(unit, statement) and wanted & tree.names_written(statement):
                    wanted |= tree.names_read(statement)
                    found.add(statement)
        found |= ends
    return program.cache["step statements"]


def _carried_variables(program: Program, statement: ast.stmt) -> list[str]:
    """The variables that a statement reads and the step then rebinds, where no earlier statement of it bound them."""
    unit = _unit(statement)
    earlier = [item for item in earlier_statements(statement) if tree.contains(unit, item)]
    start = tree.span(statement)[0]
    updated = {
        n.target.id
        for n in tree.walk(statement)
        if isinstance(n, ast.AugAssign) and isinstance(n.target, ast.Name)
    }
    return [
        name
        for name in (tree.names_read(statement) | updated).difference(*map(tree.names_written, earlier))
        for bound in [scopes.bound_in(tree.scope_of(statement)).get(name, ())]
        if any(isinstance(b, ast.Name) and tree.contains(unit, b) and tree.span(b)[0] >= start for b in bound)
    ]


def _carried_attributes(program: Program) -> set[str]:
    """The attributes that a method reads and assigns, as in `out, self.hidden = self.rnn(x, self.hidden)`."""
    found = set()
    for node in program.nodes(ast.Attribute):
        function = tree.function_of(node) if isinstance(node.ctx, ast.Store) else None
        if function and function.name != "__init__":
            reads = (other for other in tree.walk(function) if other is not node and tree.same(other, node))
            found |= {node.attr} if isinstance(tree.parent(node), ast.AugAssign) or any(reads) else set()
    return found


def _mentions_random(program: Program) -> bool:
    if "mentions random" not in program.cache:
        program.cache["mentions random"] = any(
            "random" in tree.text(statement) for statement in program.statements
        )
    return program.cache["mentions random"]
