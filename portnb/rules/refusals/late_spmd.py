"""`use_spmd()` after the XLA device has been used kills the kernel.

Once a device has been handed out without SPMD, the first tensor made after `use_spmd()` crashes the process.

    +xr.use_spmd()
     device = torch_xla.device()
    -xr.use_spmd()

If an earlier cell has used the device, it is too late for this kernel. The call then moves into that cell,
and an `assert` in its place stops this one with the kernel alive. Restart, and run the ported cells.

The fix is safe: the code could not run in its old order.
"""

from __future__ import annotations

import ast
from dataclasses import replace

from portnb.facts import effects, placement
from portnb.facts.placement import XLA_DEVICE_CALLS
from portnb.rules import Editor, Evidence, Findings, on_error, on_reach, on_source
from portnb.source import flow, tree
from portnb.source.program import Program
from portnb.targets import xla_cores

MESSAGES = ("Replicating tensors already initialized on non-virtual XLA device",)
SIGN = "The kernel dies soon after `use_spmd()`."
SOURCES = ("https://github.com/pytorch/xla/issues/9735",)
_USE_SPMD = "torch_xla.runtime.use_spmd"
_STARTERS: tuple[str, ...] = (
    *XLA_DEVICE_CALLS,
    "torch_xla.devices",
    "torch_xla.manual_seed",
    "torch_xla.sync",
)
_STARTERS += tuple(
    f"torch_xla.core.xla_model.{name}" for name in ("get_xla_supported_devices", "mark_step", "set_rng_state")
)
_RESTART = "use_spmd() must come before the device is used: restart the kernel"
_TITLE = "`use_spmd()` comes after the device"


def _calls(program: Program) -> list[ast.Call]:
    return [call for call in program.calls(_USE_SPMD) if not program.has_run(call)]


@on_source(phase="reads")
def written_too_late(evidence: Evidence) -> Findings:
    program = evidence.program
    for call in _calls(program):
        too_late = evidence.namespace is not None and xla_cores.is_too_late_for_spmd()
        if too_late or not isinstance(tree.parent(call), ast.Expr):
            continue
        first = _first_use(program, call)
        if first and not program.has_run(first) and _is_movable(program, call, first):
            edit = Editor(evidence)
            _call_above(edit, call, first)
            edit.supersede(tree.statement_of(call), effects.of(evidence, *tree.arguments(call)).only())
            cause = (
                f"`{tree.brief(first)}` starts the device without SPMD. Switching afterwards crashes the "
                "process."
            )
            yield evidence.finding(call, _TITLE, cause, edit.fix("Turn SPMD on first."))


@on_reach(_calls)
def about_to_crash(evidence: Evidence, call: ast.Call) -> Findings:
    if not xla_cores.is_too_late_for_spmd():
        return
    program, edit = evidence.program, Editor(evidence)
    first = _first_use(program, call)
    guard = f'assert {edit.name("torch_xla.runtime.is_spmd", call)}(), "{_RESTART}"'
    if first and _is_movable(program, call, first):
        _call_above(edit, call, first)
        edit.replace(tree.statement_of(call), guard)
    else:
        edit.before(call, guard)
    cause = (
        f"This kernel has used the device without SPMD, so after `{tree.brief(call)}` the next tensor would "
        "kill it."
    )
    fix = edit.fix("Turn SPMD on first, and stop here until a restart.")
    yield replace(evidence.finding(call, _TITLE, cause, fix), halts=True)


@on_error(_RESTART.replace("()", r"\(\)"))
def needs_restart(evidence: Evidence) -> Findings:
    cause = (
        "SPMD cannot be turned on once the device has been used. Restart the kernel, and run the ported "
        "cells."
    )
    yield evidence.finding(evidence.site.node, "SPMD needs a restart", cause)


def _first_use(program: Program, call: ast.Call) -> ast.stmt | None:
    """The first statement before a call that starts the device, unless SPMD is on by then."""
    function, cells = tree.function_of(call), program.cells
    statements = function.body if function else [statement for cell in cells for statement in cell.tree.body]
    for statement in statements:
        if tree.contains(statement, call) or program.order(statement) > program.order(call):
            break
        if isinstance(statement, tree.SCOPES):
            continue
        for node in flow.runs(program, [statement]):
            if program.called(node) == _USE_SPMD or getattr(node, "value", None) == "XLA_USE_SPMD":
                return None
            device = placement.device_argument(program, node) if isinstance(node, ast.Call) else None
            if program.called(node) in _STARTERS or (
                device and "xla" in placement.device_kinds(program, device)
            ):
                return statement
    return None


def _call_above(edit: Editor, call: ast.Call, first: ast.stmt) -> None:
    arguments = ", ".join(map(tree.text, [*call.args, *call.keywords]))
    edit.before(first, f"{edit.name(_USE_SPMD, first)}({arguments})")


def _is_movable(program: Program, call: ast.Call, first: ast.stmt) -> bool:
    """Whether a call always runs, and its arguments mean the same above `first`."""
    statement = tree.statement_of(call)
    same = all(program.means_the_same(given, first) for given in tree.arguments(call))
    always = isinstance(statement, ast.Expr) and tree.parent(statement) is tree.scope_of(statement)
    return same and always
