"""Which of the user's functions can be instrumented without their noticing."""

from __future__ import annotations

import ast
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from portnb.source import flow, tree
from portnb.source.program import Program

_DYNAMO = ("torch.compile", "torch.export.export", "torch.onnx.export", "torch.onnx.dynamo_export")
_NUMBA = ("numba", "numba.jit", "numba.njit", "numba.vectorize", "numba.guvectorize")  # it reads bytecode too
_READS_ITS_FRAME = ("locals", "vars", "dir")


def can_watch(program: Program, function: tree.Function) -> bool:
    if "watchable" not in program.cache:
        program.cache["watchable"] = {}
    if function not in program.cache["watchable"]:
        calls = [node for node in tree.walk(function) if isinstance(node, ast.Call)]
        introspects = any(program.called(call) in _READS_ITS_FRAME and not call.args for call in calls)
        program.cache["watchable"][function] = not introspects and (
            not (uses_dynamo(program) or program.references(*_NUMBA)) or _drives(program, function)
        )
    return program.cache["watchable"][function]


def uses_dynamo(program: Program) -> bool:
    """Dynamo reads bytecode, so the functions that it may be given must be the user's own, to the letter."""
    if "dynamo" not in program.cache:
        flagged = any(word.arg == "torch_compile" for word in program.nodes(ast.keyword))
        in_place = any(not program.called(call) for call in program.methods("compile"))
        program.cache["dynamo"] = bool(program.references(*_DYNAMO, "torch._dynamo") or flagged or in_place)
    return program.cache["dynamo"]


def _drives(program: Program, function: tree.Function) -> bool:
    """Whether a function runs the compiled code, rather than being run by it."""
    given = [call.args[0] for call in program.calls(*_DYNAMO) if call.args]
    if any(function in flow.definitions(program, node) for node in given):
        return False
    if any(node in program.references(*_DYNAMO) for d in function.decorator_list for node in ast.walk(d)):
        return False
    inside = list(flow.runs(program, function.body))
    trains = any(tree.method_name(node) == "backward" for node in inside) and any(
        isinstance(node, tree.LOOPS) for node in tree.walk(function)
    )
    return trains or any(program.called(node) in _DYNAMO for node in inside)


def is_tracing() -> bool:
    """While a tracer runs, tensors are not what they seem, and portnb's own torch calls would be recorded."""
    torch = sys.modules.get("torch")
    if torch is None or not hasattr(torch, "compiler"):
        return False
    return bool(torch._C._is_tracing() or torch.compiler.is_compiling() or _has_fake_mode(torch))


def _has_fake_mode(torch: object) -> bool:
    native = torch._C  # type: ignore[attr-defined]
    return native._get_dispatch_mode(native._TorchDispatchModeKey.FAKE) is not None


def may_hook_optimizers(program: Program) -> bool:
    """Not where a whole step may be compiled, since dynamo would then trace portnb's hooks too."""
    if not uses_dynamo(program):
        return True
    functions = (tree.function_of(call) for call in program.methods("step"))
    return all(function is None or can_watch(program, function) for function in functions) and not any(
        call.args and getattr(call.args[0], "attr", "") == "step" for call in program.calls(*_DYNAMO)
    )


def unrecorded() -> AbstractContextManager[Any]:
    """For portnb's own tensor work. A dispatch mode would record it, and make XLA tensors of another kind."""
    modes = sys.modules.get("torch.utils._python_dispatch")
    return modes._disable_current_modes() if modes and modes._len_torch_dispatch_stack() else nullcontext()
