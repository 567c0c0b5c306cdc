"""A loop goes on compiling after its first steps, for a reason that no other rule can fix.

XLA compiles once for each distinct graph, and a compile takes far longer than a step. portnb compares the
work that is pending after each statement in two iterations that compiled. It names the first statement where they
differ, with the shape or the Python number that changed. For a loop inside a library, such as a Trainer's or a
pipeline's, it names the call.

There is no fix. Give the tensor the same shape at every step, or pass the number as a tensor. The first two
steps, a learning-rate schedule and a short last batch that recurs are not reported.
"""

from __future__ import annotations

import ast

from portnb.facts import library_objects
from portnb.facts.profile import WARM_UP, LibrarySteps, Profile, Sample, TensorFact
from portnb.rules import Evidence, Findings, on_leave, on_loop, on_reach
from portnb.rules.speed._generation import generation
from portnb.rules.speed.growing_sequence import buffered
from portnb.source import tree
from portnb.source.program import Program
from portnb.targets import xla_metrics

_IN_A_ROW, _OF_RECENT = 4, 8  # iterations that compiled after the warm-up
_OTHER_CAUSES = {"cpu-fallback", "host-read", "tensor-branch"}


@on_loop(phase="explanation")
def keeps_compiling(evidence: Evidence, profile: Profile) -> Findings:
    settled, compiled = profile.settled, [sample for sample in profile.samples if sample.cost.compiles]
    count = sum(iteration.compiles > 0 for iteration in settled)
    steady = len(settled) >= _IN_A_ROW and all(iteration.compiles for iteration in settled[-_IN_A_ROW:])
    short = profile.ended and count == len(settled) >= 2
    if profile.explained - _OTHER_CAUSES or len(compiled) < 2 or not (steady or short or count >= _OF_RECENT):
        return
    if (found := generation(evidence, profile.loop)) and buffered(evidence, found):
        return  # `growing-sequence` has offered its fix
    before, after = compiled[-2:]
    statement = next((s for s, graph in after.graphs.items() if before.graphs.get(s, graph) != graph), None)
    node, change = _shape_change(before, after, statement) or _number_change(before, after, statement)
    if not change and not (steady or count >= _OF_RECENT):
        return
    if not change and statement:
        change = f"`{tree.brief(statement)}` is the first statement whose graph differs from one iteration to the next."
    elif not change:
        statement = max(after.costs, key=lambda item: after.costs[item].compiles, default=profile.loop)
        change = (
            f"No shape in your own statements changed. Most compiles came from `{tree.brief(statement)}`, so "
            "look at the library code that runs there or just before it."
        )
    cause = f"{count} of the last {len(settled)} iterations compiled a new graph. {change}"
    yield evidence.finding(node or statement or profile.loop, "The loop keeps compiling", cause)


class _Starts(dict[int, tuple[int, int]]):
    """By the line of a library's call, the compiles and the optimizer steps before it."""


def _library_calls(program: Program) -> list[ast.Call]:
    calls = program.nodes(ast.Call) if library_objects.are_used(program) else []
    return [call for call in calls if not (program.called(call) or tree.loops_around(call))]


@on_reach(_library_calls, phase="explanation")
def library_call_begins(evidence: Evidence, call: ast.Call) -> Findings:
    steps = evidence.observations.of(LibrarySteps).count
    evidence.observations.of(_Starts)[tree.line_of(call)] = xla_metrics.read().compiles, steps
    yield from ()


@on_leave(_library_calls, phase="explanation")
def library_call_ended(evidence: Evidence, call: ast.Call) -> Findings:
    owner = evidence.value(tree.receiver(call) if tree.method_name(call) else call.func)
    start = evidence.observations.of(_Starts).get(tree.line_of(call))
    if start is None or not library_objects.of_value(owner):
        return
    compiles, record = xla_metrics.read().compiles - start[0], evidence.observations.of(LibrarySteps)
    late = sum(step.compiles > 0 for step in record.steps if step.index > start[1] + WARM_UP + 1)
    if compiles >= _OF_RECENT and (late >= _IN_A_ROW or record.count == start[1]):
        steps = f", in {record.count - start[1]} steps" * (record.count > start[1])
        cause = (
            f"`{tree.brief(call)}` compiled {compiles} graphs{steps}. Each new shape of batch is a new graph."
        )
        yield evidence.finding(call, "The loop keeps compiling", cause)


def _shape_change(before: Sample, after: Sample, statement: ast.stmt | None) -> tuple[ast.AST, str] | None:
    """The first tensor on the device whose shape or type changed, unless an earlier graph already differs."""
    order = list(after.costs)
    later = set(order[order.index(statement) + 1 :]) if statement in order else set()
    for node, new in after.facts.items():
        old = before.facts.get(node)
        if not (isinstance(old, TensorFact) and isinstance(new, TensorFact) and new.on_xla):
            continue
        if (old.shape, old.dtype) != (new.shape, new.dtype) and tree.statement_of(node) not in later:
            was, now = (old.shape, new.shape) if old.shape != new.shape else (old.dtype, new.dtype)
            return (
                node,
                f"`{tree.brief(node)}` went from {was} to {now}, and each shape and type is a new graph.",
            )
    return None


def _number_change(before: Sample, after: Sample, statement: ast.stmt | None) -> tuple[ast.AST | None, str]:
    for node in tree.header(statement) if statement else ():
        old, new = before.facts.get(node), after.facts.get(node)
        if isinstance(old, (int, float)) and isinstance(new, (int, float)) and old != new and statement:
            return node, (
                f"`{tree.brief(node)}` went from {old:.6g} to {new:.6g}, and `{tree.brief(statement)}` "
                "makes it part of the graph."
            )
    return None, ""
