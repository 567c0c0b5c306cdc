"""Finds the statements of a step that lead from a fix to the place where it is needed, to run just those again."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field

from portnb.engine.retry import Refusal, insist, is_edited
from portnb.facts import effects
from portnb.facts import values as known
from portnb.facts.effects import Effects
from portnb.facts.evidence import MISSING, Evidence, Site
from portnb.facts.step_records import StepRecord, StepRecords
from portnb.live import autograd_graph, objects
from portnb.model import Fix
from portnb.observers.step_recorder import earlier_statements
from portnb.runtime.alignment import Successor
from portnb.source import tree

_TRACES = ("torch.jit.ScriptModule", "torch.jit.ScriptFunction")


@dataclass
class Start:
    """What to put back before a statement runs again. A fix's live action may still change the record."""

    record: StepRecord = field(default_factory=StepRecord)
    attributes: known.Memory = frozenset()  # which of the record's

    @classmethod
    def of(cls, does: Effects, record: StepRecord) -> Start:
        """With the attributes that the statement reads."""
        read = {effect.name for effect in does.of_kind("read")}
        places = {(id(owner), name) for owner, name, _ in record.attributes if f".{name}" in read}
        return cls(record, frozenset(places))


@dataclass
class Redo:
    statements: list[tuple[list[ast.stmt], Start]] = field(default_factory=list)  # as the fix leaves them
    layers: list[object] = field(default_factory=list)  # that have counted the batch already
    # The variables that they assign or put back, and that must stay as they are now.
    kept: set[str] = field(default_factory=set)
    stored: known.Memory = frozenset()  # the attributes and items that they assign
    line: int = 0  # of the first, as the user numbers it


class Slicer:
    """Looks at one frame. With no site it looks at the whole cell, which has ended."""

    def __init__(
        self, evidence: Evidence, site: Site | None, fix: Fix, successors: dict[ast.stmt, Successor]
    ):
        self.evidence, self.fix, self.successors = evidence, fix, successors
        self.end = site.statement if site else None
        self.variables = site.variables if site else evidence.variables
        self.records = evidence.observations.of(StepRecords)
        body = evidence.program.cell.tree.body
        self.earlier = (
            earlier_statements(self.end) if self.end else [s for s in body if not isinstance(s, tree.SCOPES)]
        )
        self.does = {statement: effects.of(evidence, statement) for statement in self.earlier}
        self.fixed = self._reached_by_the_fix()

    def _reached_by_the_fix(self) -> set[ast.stmt]:
        """The statements that it edits, and those that use their results. A live action stands in for a model's."""
        found, names = set(), set[str]()
        for statement, does in self.does.items():
            is_reached = is_edited(self.fix, statement, does) or names & does.names("read")
            if is_reached and not (self.fix.live and self._makes_a_model(does)):
                found.add(statement)
                names |= does.names("bind")
            names |= {name for new in self._inserted(statement) for name in tree.names_written(new)}
        return found

    def _inserted(self, statement: ast.stmt) -> list[ast.stmt]:
        """What the fix puts above a statement. A live action does what that would have done."""
        successor = self.successors.get(statement)
        return successor.before if successor and not self.fix.live else []

    def _makes_a_model(self, does: Effects) -> bool:
        """Or a tensor that an optimizer holds."""
        values = [self.variables.get(name) for name in does.names("bind")]
        if leaves := [
            tensor for tensor in objects.tensors_in(values) if tensor.requires_grad and tensor.is_leaf
        ]:
            optimizers = list(objects.optimizers(self.evidence.variables).values())
            if not set(leaves).isdisjoint(objects.tensors_in(optimizers)):
                return True
        kinds = ("torch.nn.Module", "torch.optim.Optimizer", "torch.nn.Parameter")
        return any(objects.is_instance(v, *kinds) and not objects.is_instance(v, *_TRACES) for v in values)

    def _is_recorded_work(self, name: str) -> bool:
        """Whether a variable holds what the old code recorded: a tensor with a graph, or a trace."""
        value = self.variables.get(name)
        return bool(autograd_graph.walk(value, limit=1)) or objects.is_instance(value, *_TRACES)

    def plan(self) -> Redo:
        """Raises `Refusal` if they cannot run again with nothing happening twice."""
        needed = self._end_effects().names("read")
        later = {n for s in self.fixed for n in self.does[s].names("bind") if self._is_recorded_work(n)}
        try:
            return self._plan(needed | later)
        except Refusal:
            if not later - needed or self.end is None:
                raise
            return self._plan(needed)  # a graph that is left as it was fails when it is used

    def _end_effects(self) -> Effects:
        head = [n for n in tree.header(self.end) if isinstance(n, ast.expr)] if self.end else []
        return effects.of_nodes(self.evidence, head)

    def _assigned_by_calls(self) -> Effects:
        """What the functions that the last statement calls may have assigned before it failed."""
        assignments = self._end_effects().of_kind("bind", "store")
        return Effects(tuple(e for e in assignments if tree.statement_of(e.node) is not self.end))

    def _plan(self, needed: set[str], forced: frozenset[ast.stmt] = frozenset()) -> Redo:
        """Goes back through the statements, with the variables whose values are still wanted."""
        chosen: dict[ast.stmt, Start] = {}
        after = [self._assigned_by_calls()]  # the effects of all that has run since the statement in hand
        outdated: dict[str, str] = {}  # the wanted variables that have changed since they were read, and how
        redo, rebound = Redo(), set[str]()
        wanted = self._before_insertions(self.end, set(needed), redo) if self.end else set(needed)
        for statement in reversed(self.earlier):
            does = self.does[statement]
            for loop in self._loops_left(statement):
                after.append(effects.of(self.evidence, loop))
                wanted -= self._from_earlier_iterations(loop, after[-1], wanted, outdated)
            binds = does.names("bind")
            defined = {name for name in wanted if name in binds or self._changes(does, name)}
            after.append(does)
            is_stale = any(name in outdated or self._is_recorded_work(name) for name in defined)
            if statement in forced or (defined and (is_stale or statement in self.fixed)):
                self._check(statement, next((outdated[name] for name in defined if name in outdated), ""))
                record = self.records.get(statement) or StepRecord()
                chosen = {statement: Start.of(does, record)} | chosen
                redo.statements.insert(0, (self._successor(statement), chosen[statement]))
                redo.kept |= (binds | record.variables.keys()) & rebound
                wanted -= set() if tree.blocks(statement) and not isinstance(statement, ast.With) else binds
                outdated = {name: how for name, how in outdated.items() if name in wanted}
                seen = [_seen_by(does, chosen[statement], later) for later in after]
                for name in _read_first(does):
                    how = self._outdated(name, does, seen, is_put_back=name in record.variables)
                    outdated |= {name: how} if how else {}
                    wanted |= set() if name in record.variables and not how else {name}
            else:
                wanted -= binds
                rebound |= binds - {name for s in chosen for name in self.does[s].names("bind")}
            wanted = self._before_insertions(statement, wanted, redo)
        if outdated:
            raise Refusal(next(iter(outdated.values())))
        if lost := self._changes_to_renewed(chosen, redo) | self._overwritten(chosen):
            return self._plan(needed, forced | lost)
        return self._finish(redo, chosen)

    def _from_earlier_iterations(
        self, loop: ast.stmt, does: Effects, wanted: set[str], outdated: dict[str, str]
    ) -> set[str]:
        """The wanted variables to which a running loop may have given their values, so that no line above it can."""
        names = {name for name in wanted if name in does.names("bind") or self._changes(does, name)}
        fixed = {
            name
            for statement in self.fixed
            if not tree.contains(loop, statement)
            for name in self.does[statement].names("bind")
        }
        items = tree.names_written(getattr(loop, "target", ast.Pass()))
        for name in names:
            if name in outdated or name in fixed or (name in items and self._is_recorded_work(name)):
                raise Refusal(
                    outdated.get(name) or f"`{name}` comes from an earlier iteration, which is over"
                )
        return names

    def _changes_to_renewed(self, chosen: dict[ast.stmt, Start], redo: Redo) -> set[ast.stmt]:
        """The other statements that have changed an object which the chosen ones make anew."""
        found, renewed = set(), set[str]()
        for statement, does in self.does.items():
            if statement in chosen:
                renewed |= does.names("bind") - redo.kept
            elif any(self._changes(does, name) for name in renewed & does.names("read")):
                found.add(statement)
        return found

    def _overwritten(self, chosen: dict[ast.stmt, Start]) -> set[ast.stmt]:
        """The other statements that have assigned an attribute or an item which the chosen ones assign or put back."""
        found, places = set(), known.Memory()
        for statement, does in self.does.items():
            if statement in chosen:
                places |= _stored(does) | chosen[statement].attributes
            elif known.overlap(_stored(does), places) is not False:
                found.add(statement)
        return found

    def _before_insertions(self, statement: ast.stmt, wanted: set[str], redo: Redo) -> set[str]:
        inserted = self._inserted(statement)
        if inserted and statement is not self.end:  # the retry runs those above its own statement
            redo.statements.insert(0, (inserted, Start()))
        for new in reversed(inserted):
            wanted = (wanted - tree.names_written(new)) | tree.names_read(new)
        return wanted

    def _successor(self, statement: ast.stmt) -> list[ast.stmt]:
        successor = self.successors.get(statement)
        return [statement] if successor is None else list(filter(None, [successor.own]))

    def _loops_left(self, statement: ast.stmt) -> list[ast.stmt]:
        """The running loops that begin just after a statement, all of whose bodies may have run since."""
        loops = tree.loops_around(self.end) if self.end else []
        return [loop for loop in loops if earlier_statements(loop)[-1:] == [statement]]

    def _memory(self, name: str) -> known.Memory:
        """Of every value that a variable has had in this frame's code."""
        nodes = (node for statement in self.earlier for node in tree.walk(statement))
        mentions = [
            n for n in nodes if isinstance(n, ast.Name) and n.id == name and isinstance(n.ctx, ast.Load)
        ]
        value = self.variables.get(name, MISSING)
        held = [] if value is MISSING else [known.observed(value)]
        return known.reach([*held, *(v for node in mentions for v in effects.values_of(self.evidence, node))])

    def _changes(self, does: Effects, name: str) -> bool:
        changes = does.memory("store", "write") - {known.GRADIENTS, known.RANDOM_STATE}
        return bool(changes) and known.overlap(changes, self._memory(name)) is True

    def _outdated(self, name: str, reader: Effects, after: list[Effects], is_put_back: bool) -> str:
        """How a variable's value has changed since a statement read it, or ""."""
        if not is_put_back and any(name in does.names("bind") for does in after):
            return f"`{name}` has been assigned since"
        memory = self._memory(name)
        if objects.is_module(self.variables.get(name)):  # which does not cover its plain attributes
            reads = (read.memory for read in reader.of_kind("read"))
            memory = memory.union(*(held for held in reads if known.wholes(held) != held))
        memory -= {known.GRADIENTS}
        for does in after:
            if not (answer := does.changes(memory)).is_no:
                return f"`{name}` is needed as it was, and {answer.reason}"
        return ""

    def _check(self, statement: ast.stmt, why: str) -> None:
        does = self.does[statement]
        changes_a_model = any(
            objects.is_module(self.variables.get(name))
            and self._changes(Effects(tuple(does.of_kind("write"))), name)
            for name in does.names("read")
        )
        if self._makes_a_model(does) or changes_a_model:
            raise Refusal(why or f"`{tree.brief(statement)}` makes a model, which other objects hold")
        for around in tree.ancestors(self.end) if self.end else ():
            if isinstance(around, ast.With) and not tree.contains(around, statement):
                managers = (self.evidence.program.called(item.context_expr) for item in around.items)
                if not all(name == "open" or name.startswith("tqdm.") for name in managers):
                    raise Refusal(
                        f"`{tree.brief(statement)}` ran outside `{tree.brief(around.items[0].context_expr)}`"
                    )

    def _finish(self, redo: Redo, chosen: dict[ast.stmt, Start]) -> Redo:
        does, starts = effects.of(self.evidence, *chosen), list(chosen.values())
        insist(effects.can_repeat(does, put_back_by(starts, does)))
        if leaving := [e for e in does.of_kind("exit") if not isinstance(e.node, (ast.Assert, ast.Raise))]:
            raise Refusal(f"`{tree.brief(leaving[0].node)}` can leave the step")
        for count, statement in enumerate(chosen, 1):
            own = self.does[statement]
            if own.of_kind("draw") and statement not in self.records:
                raise Refusal(f"`{tree.brief(statement)}` would draw other random numbers")
            attributes = Effects(tuple(effect for effect in own.all if effect.name.startswith(".")))
            insist(effects.can_repeat(attributes, put_back_by(starts[:count], attributes)))
        for statement, start in chosen.items():  # what an earlier one has made anew is not put back
            start.attributes -= redo.stored
            redo.stored |= _stored(self.does[statement])
        if first := next(iter(chosen), None):
            self._check_settings(self.earlier[self.earlier.index(first) :])
            redo.layers, redo.line = does.layers, tree.line_of(first)
        return redo

    def _check_settings(self, statements: list[ast.stmt]) -> None:
        """A change that is given no object, as `torch.set_grad_enabled(False)` is, acts on a library."""
        for statement in statements:
            for effect in self.does[statement].of_kind("write", "unknown"):
                if effect.memory <= {known.EARLIER}:
                    raise Refusal(f"`{tree.brief(effect.node)}` may have changed a library's settings")


def put_back_by(starts: list[Start], does: Effects) -> set[str]:
    """The variables, and the attributes that some code assigns, which get their earlier values."""
    held = {place for start in starts for place in start.attributes}
    stores = does.of_kind("store")
    missed = {e.name for e in stores if not any((p, e.name[1:]) in held for p in known.wholes(e.memory))}
    return {name for start in starts for name in start.record.variables} | {e.name for e in stores} - missed


def _read_first(does: Effects) -> list[str]:
    """The variables that code reads before it has assigned them."""
    first: dict[str, str] = {}
    for effect in does.of_kind("read", "bind"):
        first.setdefault(effect.name, effect.kind)
    return [name for name, kind in first.items() if kind == "read" and name.isidentifier()]


def _stored(does: Effects) -> known.Memory:
    return does.memory("store") - {known.GRADIENTS}


def _seen_by(does: Effects, start: Start, later: Effects) -> Effects:
    """The later effects that can reach a statement when it runs again. Statistics are left alone."""

    def reaches(effect: effects.Effect) -> bool:
        own = tree.self_name(effect.node)
        if effect.kind != "store" or not tree.text(effect.node).startswith(f"{own}."):
            return effect.kind != "statistics"
        if effect in does.all:  # judged with the repeat
            return False
        if tree.text(effect.node) != own + effect.name:
            return known.overlap(effect.memory, does.memory("read")) is not False
        is_read = any(read.name == effect.name for read in does.of_kind("read"))
        return is_read and effect.name not in put_back_by([start], Effects((effect,)))

    return Effects(tuple(filter(reaches, later.all)))
