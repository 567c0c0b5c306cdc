"""A move that happens only if a GPU is there leaves the work on the CPU.

Nothing fails on a TPU runtime: the condition is false, and the TPU stays idle.

    -if torch.cuda.is_available():
    -    model.cuda()
    +model.to(device)

The condition may be a flag such as `use_cuda`, a conditional expression or an early `return`. Where it asks
about one tensor or device, it is kept and asks about XLA: `x.is_cuda` becomes `x.is_xla`. What earlier cells
would have moved is moved now. A branch that moves nothing, one for several GPUs, and one under a flag that
the user set to `False` all stay.

The fix is safe: the code does what it did with one GPU.
"""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Iterator

from portnb.facts import placement
from portnb.rules import Editor, Evidence, Findings, on_source
from portnb.rules.cuda import _gpu, _guards, _moves
from portnb.source import layout, tree
from portnb.source.program import Program


@on_source(phase="device", after="map-location")
def guarded_moves(evidence: Evidence) -> Findings:
    program = evidence.program
    guarded: dict[tuple[ast.expr, bool], list[ast.Call]] = defaultdict(list)
    for call in _work(evidence):
        for test, wanted in _guards.conditions(call):
            if _guards.needs_gpu(program, test, wanted) and not _guards.never_runs(program, call):
                guarded[test, wanted].append(call)
    for (test, wanted), calls in guarded.items():
        edit = Editor(evidence)
        if (
            _guards.is_caught(program, test)
            or _knows_xla(evidence, test, wanted)
            or not _open(edit, test, wanted)
        ):
            continue
        moved = [call for call in calls if tree.method_name(call) != "cpu"]
        cause = f"`{tree.brief(calls[0])}` waits on `{tree.brief(test)}`, and a TPU runtime has no GPU."
        fix = edit.fix("Do for XLA what was done for a GPU.", live=_moves.catch_up(evidence, moved))
        yield evidence.finding(test, "This move is skipped without a GPU", cause, fix)


def _work(evidence: Evidence) -> Iterator[ast.Call]:
    """The calls that move something to the accelerator, or back from it."""
    program = evidence.program
    yield from _moves.method_moves(evidence)
    yield from (call for call, _ in _moves.typed_moves(program))
    for call, device in _moves.placements(program):
        asked = any(_guards.needs_gpu(program, *condition) for condition in _guards.conditions(call))
        if asked and not _gpu.member(program, call) and program.called(call) != "torch.Generator":
            kinds = placement.device_kinds(program, device)
            if kinds & {"xla", *_gpu.KINDS} or _moves.is_gpu_number(program, device):
                yield call
    for call in program.methods("cpu"):
        if any(_guards.needs_gpu(program, *c) for c in _guards.conditions(call)) and placement.uses_xla(
            evidence
        ):
            yield call


def _knows_xla(evidence: Evidence, test: ast.expr, wanted: bool) -> bool:
    """Whether the branch that runs without a GPU already turns to XLA."""
    guard = tree.parent(test)
    if not isinstance(guard, (ast.If, ast.IfExp)):
        return False
    other = guard.orelse if wanted else guard.body
    nodes = [node for part in (other if isinstance(other, list) else [other]) for node in ast.walk(part)]
    devices = (device for call, device in _moves.placements(evidence.program) if call in nodes)
    return any(placement.is_xla(evidence, device) for device in devices)


def _open(edit: Editor, test: ast.expr, wanted: bool) -> bool:
    """Make a test give the wanted result on XLA. Returns whether there is a way."""
    program, guard = edit.program, tree.parent(test)
    named = [
        n for part in ast.walk(test) if isinstance(part, ast.expr) and (n := _guards.named_gpu(program, part))
    ]
    for node in named:
        if isinstance(node, ast.Attribute):
            edit.splice(node, tree.span(node)[1] - len(node.attr), tree.span(node)[1], "is_xla")
        else:
            edit.replace(node, edit.device(node) if isinstance(node, ast.Call) else '"xla"')
    if named:
        return True
    if rest := _other_conditions(program, test, wanted):
        edit.replace(test, (" and " if wanted else " or ").join(map(_bracketed, rest)))
    elif isinstance(guard, ast.IfExp):
        edit.replace(guard, _bracketed(guard.body if wanted else guard.orelse))
    elif isinstance(guard, ast.If):
        _keep_branch(edit, guard, wanted)
    return bool(rest) or isinstance(guard, (ast.If, ast.IfExp))


def _other_conditions(program: Program, test: ast.expr, wanted: bool) -> list[ast.expr]:
    """`training` in `use_cuda and training`."""
    if not (isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) == wanted):
        return []
    return [part for part in test.values if not _guards.needs_gpu(program, part, wanted)]


def _bracketed(node: ast.expr) -> str:
    loose = isinstance(node, (ast.BoolOp, ast.IfExp, ast.Lambda, ast.NamedExpr)) or "\n" in tree.text(node)
    return tree.operand(node) if loose and not isinstance(node, ast.Tuple) else tree.text(node)


def _keep_branch(edit: Editor, guard: ast.If, wanted: bool) -> None:
    branch, cell = guard.body if wanted else guard.orelse, tree.cell_of(guard)
    strings = (n for s in branch for n in ast.walk(s) if isinstance(n, (ast.Constant, ast.JoinedStr)))
    chained = any(tree.text(statement).startswith("elif") for statement in (guard, *branch[:1]))
    if chained or any(string.lineno != string.end_lineno for string in strings):
        edit.replace(guard.test, str(wanted))
    elif not branch:
        edit.remove(guard)
    else:
        outer, inner = layout.indentation(guard), layout.indentation(branch[0])
        start = tree.span(branch[0])[0]
        header_end = tree.span(guard.test)[1] if wanted else layout.line_end(guard.body[-1])
        comments = re.findall(r"#[^\r\n]*", cell.text[header_end:start])
        code = cell.text[start : layout.line_end(branch[-1])].replace(f"\n{inner}", f"\n{outer}")
        end = layout.line_end(guard)
        if isinstance(branch[-1], ast.Return):  # what follows was the way for the CPU, and can no longer run
            end = layout.line_end(tree.block_of(guard)[-1])
        edit.splice(guard, tree.span(guard)[0], end, f"\n{outer}".join([*comments, code]))
