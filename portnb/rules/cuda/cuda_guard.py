"""A move that happens only if a GPU is there leaves the work on the CPU.

Nothing fails on a TPU runtime: the condition is false, and the TPU stays idle.

    -if torch.cuda.is_available():
    -    model.cuda()
    +model.to(device)

The condition may be a conditional expression or an early `return`. A flag is changed where it is set
(`use_cuda = True`), so a caller can still turn it off. `x.is_cuda` becomes `x.is_xla`. What earlier cells
would have moved is moved now. A branch that moves nothing, one for several GPUs, and one under a flag that
the user set to `False` all stay.

The fix is safe, because only the placement changes. Where a test of the device also decides a batch size, a
dtype or an import, that stays as it was on this machine:

    -batch_size = 256 if use_cuda else 16
    +batch_size = 256 if torch.cuda.is_available() and use_cuda else 16

A branch whose moves cannot be told from its other work is only offered.
"""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from portnb.facts import effects, gpu, placement
from portnb.facts.branches import Branches
from portnb.fixes import guards
from portnb.fixes.catch_up import catch_up
from portnb.fixes.editor import Live
from portnb.live import moves
from portnb.model import Undo
from portnb.rules import Editor, Evidence, Findings, on_source
from portnb.rules.cuda import _gpu, _moves
from portnb.source import flow, tree

_GUARDS = (ast.If, ast.IfExp)
_PASSES_ON = (ast.Assign, ast.AnnAssign, ast.Return, ast.arguments, ast.Assert, ast.FormattedValue, ast.Expr)


@on_source(phase="device", after="map-location")
def guarded_moves(evidence: Evidence) -> Findings:
    program = evidence.program
    guarded: dict[tuple[ast.expr, bool], list[ast.expr]] = defaultdict(list)
    for node in _work(evidence):
        for test, wanted in gpu.conditions(node):
            if gpu.needs_gpu(program, test, wanted) and not gpu.never_runs(program, node):
                guarded[test, wanted].append(node)
    for (test, wanted), work in guarded.items():
        if not isinstance(tree.parent(test), _GUARDS) or gpu.is_caught(program, test):
            continue
        edit, branches = Editor(evidence), Branches(evidence, test, wanted, _relevant(evidence))
        if _knows_xla(evidence, branches):
            continue
        set_flags = guards.open_branch(edit, branches)
        asked = {*gpu.questions(program, test)}
        alike = (nodes for (other, _), nodes in guarded.items() if asked & {*gpu.questions(program, other)})
        moved = [
            n for nodes in alike for n in nodes if isinstance(n, ast.Call) and tree.method_name(n) != "cpu"
        ]
        steps = list(filter(None, [set_flags, catch_up(edit, moved)]))
        live = partial(_in_order, steps) if steps else None
        fix = edit.fix("Do for XLA what was done for a GPU.", live=live)
        cause = f"`{tree.brief(work[0])}` waits on `{tree.brief(test)}`, and a TPU runtime has no GPU."
        if fix.risk and not gpu.is_direct(program, test):  # `other_decisions` would take it back
            yield evidence.finding(
                test,
                "This move is skipped without a GPU",
                f"{cause} It stays, because {branches.only_places.reason}.",
            )
        elif fix.edits:
            yield evidence.finding(test, "This move is skipped without a GPU", cause, fix)


def _in_order(steps: list[Live]) -> Undo:
    return moves.together([step() for step in steps])


@on_source(phase="device", after="map-location")
def other_decisions(evidence: Evidence) -> Findings:
    """A fix has changed a flag or the device. All that they decide besides placement must stay."""
    program = evidence.program
    known = gpu.conditions_before_port(program)
    for node, before in known.items():
        now = gpu.outcome(program, node, False)
        if (now is not None and bool(now) == before) or tree.parent(node) in known:
            continue
        if gpu.is_skipped_here(program, node) or _only_passes(evidence, node):
            continue
        edit, guard = Editor(evidence), tree.parent(node)
        if isinstance(guard, _GUARDS) and guard.test is node:
            branches = Branches(evidence, node, not before, _relevant(evidence))
            if branches.only_places.is_yes:
                continue
            if branches.merged:
                guards.equalise(edit, branches)
        if not edit.edits:
            guards.keep_outcome(edit, node, before)
        cause = f"`{tree.brief(node)}` was {before} before the port, and decides more than where tensors are."
        fix = edit.fix("Keep what it decided.")
        yield evidence.finding(node, "A test of the device decides something else", cause, fix)


@on_source(phase="device", after="map-location")
def tables_by_device(evidence: Evidence) -> Findings:
    """`{"cpu": 16, "cuda": 256}[device.type]` has no entry for the device that a fix has chosen."""
    program = evidence.program
    lookups = [(node.value, node.slice) for node in program.nodes(ast.Subscript)]
    lookups += [(tree.receiver(call), call.args[0]) for call in program.methods("get") if call.args]
    for owner, key in (
        lookups if any("cpu" in map(tree.constant, t.keys) for t in program.nodes(ast.Dict)) else ()
    ):
        if not isinstance(table := program.value(owner), ast.Dict):
            continue
        entries = dict(zip(map(tree.constant, table.keys), table.values, strict=True))
        if "cpu" in entries and "xla" not in entries and gpu.outcome(program, key, False) == "xla":
            edit = Editor(evidence)
            edit.append(table.values[-1], f', "xla": {tree.text(entries["cpu"])}')
            edit.require(effects.can_repeat(effects.of(evidence, entries["cpu"])))
            cause = f"`{tree.brief(key)}` is `xla` now, and `{tree.brief(owner, 40)}` has no entry for that."
            fix = edit.fix("Keep what it decided.")
            yield evidence.finding(table, "A test of the device decides something else", cause, fix)


@on_source(phase="device", after="map-location")
def cases_by_device(evidence: Evidence) -> Findings:
    """The same for `match device.type:` with a `case "cpu":`."""
    program = evidence.program
    for match in (node for node in program.nodes(ast.Match) if isinstance(node, ast.Match)):
        patterns = (node for case in match.cases for node in ast.walk(case.pattern))
        named = {tree.constant(node): node for node in patterns if isinstance(node, ast.Constant)}
        if "cpu" in named and "xla" not in named and gpu.outcome(program, match.subject, False) == "xla":
            (edit := Editor(evidence)).wrap(named["cpu"], "", ' | "xla"')
            cause = f"`{tree.brief(match.subject)}` is `xla` now, and there is no case for that."
            fix = edit.fix("Keep what it decided.")
            yield evidence.finding(match.subject, "A test of the device decides something else", cause, fix)


def _only_passes(evidence: Evidence, flag: ast.expr) -> bool:
    """Whether a flag is handed on or shown here, and decides nothing itself."""
    program, around = evidence.program, tree.parent(flag)
    call = tree.parent(around) if isinstance(around, ast.keyword) else around
    if isinstance(around, _PASSES_ON) or (
        flag in _relevant(evidence) and getattr(around, "test", None) is not flag
    ):
        return True
    return isinstance(call, ast.Call) and bool(
        re.fullmatch(r"print|.*\.autocast", program.called(call)) or flow.callees(program, call)
    )


def _relevant(evidence: Evidence) -> set[ast.AST]:
    """The guarded moves, and all that their guards depend on."""
    if _relevant not in evidence.cache:
        tests = {test for node in _work(evidence) for test, _ in gpu.conditions(node)}
        evidence.cache[_relevant] = {*_work(evidence)}.union(
            *(gpu.sources(evidence.program, t) for t in tests)
        )
    return evidence.cache[_relevant]


def _work(evidence: Evidence) -> list[ast.expr]:
    """What moves something to the accelerator or back, or chooses it, under some condition."""
    if _work not in evidence.cache:
        evidence.cache[_work] = [node for node in _placing(evidence) if any(gpu.conditions(node))]
    return evidence.cache[_work]


def _placing(evidence: Evidence) -> Iterator[ast.expr]:
    program = evidence.program
    yield from _moves.method_moves(evidence)
    yield from (call for call, _ in _moves.typed_moves(program))
    for call, device in _moves.placements(program):
        if (
            any(gpu.conditions(call))
            and not _gpu.member(program, call)
            and program.called(call) != "torch.Generator"
        ):
            kinds = placement.device_kinds(program, device)
            if kinds & {"xla", *gpu.KINDS} or _moves.is_gpu_number(program, device):
                yield call
    if placement.uses_xla(evidence):
        yield from program.methods("cpu")
        named = (n for n in program.nodes(ast.Constant) if placement.device_text(n) == "xla")
        chosen = (*named, *program.calls(*placement.XLA_DEVICE_CALLS))
        yield from (n for n in chosen if isinstance(tree.parent(n), (ast.Assign, ast.Return, ast.IfExp)))


def _knows_xla(evidence: Evidence, branches: Branches) -> bool:
    """Whether the branch that runs without a GPU already turns to XLA."""
    own = [part for part in branches.for_cpu if part not in branches.rest]
    devices = (
        d for call, d in _moves.placements(evidence.program) if any(tree.contains(p, call) for p in own)
    )
    return any(placement.is_xla(evidence, device) for device in devices)
