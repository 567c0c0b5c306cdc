"""`xmp.spawn` is called in a way that today's torch-xla, or a notebook, cannot serve.

`nprocs` may now only be 1 or `None`, which means every core. A new Python process cannot import a function
that was defined in a cell, so the workers must be forked. And once the kernel has used the device, no other
process can have it.

    -xmp.spawn(worker, args=(flags,), nprocs=8)
    +xmp.spawn(worker, args=(flags,), start_method="fork")

Letting `spawn` use the cores that exist is safe, and so is forking. After the device was used, running the
worker in this process, on one core, is an offer; to use every core, restart and leave the device to the
workers.
"""

from __future__ import annotations

import ast

from portnb.rules import MISSING, Editor, Evidence, Findings, on_error, on_reach, on_source
from portnb.source import flow, tree
from portnb.source.program import Program

MESSAGES = (
    r"Unsupported nprocs",
    r"Runtime is already initialized",
    r"Can't get attribute '\w+' on <module '__main__'",
)
SOURCES = ("https://github.com/pytorch/xla/issues/8715", "https://github.com/pytorch/xla/issues/9303")
_SPAWN, _LAUNCH = "torch_xla.distributed.xla_multiprocessing.spawn", "torch_xla.launch"


def _spawns(program: Program) -> list[ast.Call]:
    calls = program.calls(_SPAWN, _LAUNCH)
    return [c for c in calls if not program.has_run(c) and not flow.is_guarded(program, c, "ValueError")]


@on_source()
def written_options(evidence: Evidence) -> Findings:
    for call in _spawns(evidence.program):
        yield from options(evidence, call)


@on_reach(_spawns)
def options(evidence: Evidence, call: ast.Call) -> Findings:
    program, edit = evidence.program, Editor(evidence)
    is_spawn = program.called(call) == _SPAWN
    size = tree.argument(call, 2, "nprocs") if is_spawn else tree.argument(call, 3, "debug_single_process")
    count = evidence.known_value(size) if size else None
    if count is MISSING or count == 1 or tree.unpacks_keywords(call):
        return
    if is_spawn and size and count is not None:
        _any_number(edit, call, size)
        cause = f"`{tree.brief(call.func)}` now takes only `nprocs=1` or `None`, and this asks for {count}."
        fix = edit.fix("Use every core that there is.")
        yield evidence.finding(call, "`spawn` no longer takes a number of cores", cause, fix)
        return
    position = 5 if is_spawn else 2
    worker, method = tree.argument(call, 0, "fn"), tree.argument(call, position, "start_method")
    in_cell = worker and any(not tree.cell_of(d).path for d in flow.definitions(program, worker))
    if (
        worker
        and in_cell
        and not tree.cell_of(call).path
        and (method is None or tree.constant(method) == "spawn")
    ):
        edit.set_keyword(call, "start_method", '"fork"', position)
        cause = (
            f"A new process would have to import `{tree.brief(worker)}`, which exists only in this notebook."
        )
        yield evidence.finding(call, "The workers cannot start", cause, edit.fix("Fork them."))


def _any_number(edit: Editor, call: ast.Call, size: ast.expr) -> None:
    if size in call.args[:-1]:
        edit.replace(size, "None")
    else:
        edit.drop_arguments(call, size)


@on_error("Unsupported nprocs")
def computed_number(evidence: Evidence) -> Findings:
    call = evidence.site.node
    if isinstance(call, ast.Call) and evidence.program.called(call) == _SPAWN:
        edit = Editor(evidence)
        if size := tree.argument(call, 2, "nprocs"):
            _any_number(edit, call, size)
        cause = f"`{tree.brief(call.func)}` now takes only `nprocs=1` or `None`."
        fix = edit.fix("Use every core that there is.", retry=-1) if size else None
        yield evidence.finding(call, "`spawn` no longer takes a number of cores", cause, fix)


@on_error("Runtime is already initialized")
def device_was_used(evidence: Evidence) -> Findings:
    call, edit = evidence.site.node, Editor(evidence)
    called = evidence.program.called(call)
    if not isinstance(call, ast.Call) or called not in (_SPAWN, _LAUNCH):
        return
    index, name, value = (2, "nprocs", "1") if called == _SPAWN else (3, "debug_single_process", "True")
    edit.set_keyword(call, name, value, index)
    cause = (
        f"This kernel has already used the XLA device, so the processes of `{tree.brief(call.func)}` cannot "
        "have it. To use every core, restart the kernel and ask for the device only inside the worker."
    )
    risk = (
        "One worker runs instead of one for each core, so the batch of a step is smaller where there are "
        "several."
    )
    fix = edit.offer("Run the worker in this process, on one core.", risk, retry=-1)
    yield evidence.finding(call, "The device was used before `spawn`", cause, fix)
