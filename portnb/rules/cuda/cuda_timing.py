"""CUDA's `synchronize`, events and streams fail without a GPU.

XLA is lazy, so simply removing them would time the recording of the work and not the work. Even
`sync(wait=True)` returns before the device has finished.

    -start = torch.cuda.Event(enable_timing=True)
    -torch.cuda.synchronize()
    +start = XlaEvent()
    +torch_xla.sync()
    +xm.wait_device_ops()

`XlaEvent` and `XlaStream` are small classes that the fix pastes in. XLA orders all work itself, so a `with`
that chooses a stream or a GPU becomes an empty context. Calls that wait for a GPU to be there stay.

The fix is safe: no value changes. Times are the host's, and the first includes compilation.
"""

from __future__ import annotations

import ast
from functools import partial

from portnb.facts import gpu
from portnb.live import moves
from portnb.model import Undo
from portnb.rules import Editor, Evidence, Findings, on_source
from portnb.rules.cuda import _gpu, _moves
from portnb.source import scopes, tree

MESSAGES = ("Tried to instantiate dummy base class (Event|Stream)", *_gpu.NO_GPU)
SIGN = "The failing line uses `torch.cuda.synchronize`, an event or a stream."
_STAND_INS = {
    "Event": "XlaEvent",
    "Stream": "XlaStream",
    "current_stream": "XlaStream",
    "default_stream": "XlaStream",
}
_CONTEXTS = ("stream", "device", "device_of")


@on_source(phase="placement", after="cuda-move")
def gpu_timing(evidence: Evidence) -> Findings:
    program = evidence.program
    found = _gpu.calls(program, "synchronize", *_STAND_INS, *_CONTEXTS)
    found += program.calls("torch.accelerator.synchronize")
    recorded = (call for call in program.methods("record_stream") if _moves.is_torchs_method(evidence, call))
    found += [call for call in recorded if isinstance(tree.parent(call), ast.Expr)]
    outermost = [call for call in found if not any(around in found for around in tree.ancestors(call))]
    for calls in _gpu.by_line(call for call in outermost if gpu.is_reached(program, call)):
        edit = Editor(evidence)
        for call in calls:
            _rewrite(edit, call)
        made = [c for c in calls if program.has_run(c) and _gpu.member(program, c) in _STAND_INS]
        live = partial(_remake, evidence, made) if made and evidence.namespace is not None else None
        cause = f"`{tree.brief(calls[0])}` works on a GPU's queue, and XLA keeps a queue of its own."
        fix = edit.fix("Wait for the XLA device instead.", live=live)
        yield evidence.finding(calls[0], "There is no GPU to wait for", cause, fix)


def _rewrite(edit: Editor, call: ast.Call) -> None:
    name = _gpu.member(edit.program, call)
    edit.discard(*tree.arguments(call))
    if name in _STAND_INS:
        edit.replace(call, f"{edit.recipe(f'runtime.{_STAND_INS[name]}', call)}()")
    elif name in _CONTEXTS:
        edit.replace(call, f"{edit.name('contextlib.nullcontext', call)}()")
    elif tree.method_name(call) == "record_stream":
        edit.remove(tree.statement_of(call))
    elif isinstance(statement := tree.parent(call), ast.Expr):
        names = ("torch_xla.sync", "torch_xla.core.xla_model.wait_device_ops")
        edit.replace(statement, "\n".join(f"{edit.name(dotted, call)}()" for dotted in names))
    else:
        edit.replace(call, f"{edit.recipe('runtime.wait_for_device', call)}()")


def _remake(evidence: Evidence, calls: list[ast.Call]) -> Undo:
    undos = []
    for call in calls:
        statement = tree.statement_of(call)
        targets = ast.walk(statement.targets[0]) if isinstance(statement, ast.Assign) else ()
        for target in (t for t in targets if scopes.assigned(t) is call):
            if variable := evidence.variable(target):
                undos.append(
                    variable.set(evidence.variables[_STAND_INS[_gpu.member(evidence.program, call)]]())
                )
    return moves.together(undos)
