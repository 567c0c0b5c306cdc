"""The calls that put something on a GPU, and the live objects that they would have put there."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from portnb.facts import gpu, placement
from portnb.fixes.device_variable import DeviceEditor
from portnb.live import objects
from portnb.rules import MISSING, Editor, Evidence
from portnb.rules.cuda import _gpu
from portnb.source import flow, tree
from portnb.source.program import Program

DTYPES = {
    "FloatTensor": "float32",
    "DoubleTensor": "float64",
    "HalfTensor": "float16",
    "BFloat16Tensor": "bfloat16",
    "LongTensor": "int64",
    "IntTensor": "int32",
    "ShortTensor": "int16",
    "CharTensor": "int8",
    "ByteTensor": "uint8",
    "BoolTensor": "bool",
}


def is_torchs_method(evidence: Evidence, call: ast.Call) -> bool:
    """Whether `x.cuda()` or the like is the method of a tensor or a module, and not the user's own."""
    program, owner, name = evidence.program, tree.receiver(call), tree.method_name(call)
    if program.qualified(owner):
        return False
    if (value := evidence.value(owner)) is not MISSING and value is not None:
        home = next((kind for kind in type(value).__mro__ if name in vars(kind)), None)
        return not objects.is_users(home) if home else objects.is_tensor(value) or objects.is_module(value)
    own = flow.methods_named(program, name)
    if not own:
        return True
    if classes := flow.classes_of(program, owner):
        return not any(tree.parent(method) in classes for method in own)
    if any(tree.contains(method, call) for method in own):
        return not tree.is_self(owner)
    return all(program.called(origin).startswith("torch.") for origin in flow.origins(program, owner))


def method_moves(evidence: Evidence) -> list[ast.Call]:
    """`x.cuda()`, `x.npu()` and `x.mlu()`."""
    found = evidence.program.methods(*gpu.KINDS)
    return [call for call in found if is_torchs_method(evidence, call) and not _maps_storage(call)]


def _maps_storage(call: ast.Call) -> bool:
    function = tree.enclosing(call, ast.Lambda)
    word = tree.parent(function) if function else None
    return isinstance(word, ast.keyword) and word.arg == "map_location"


def placements(program: Program) -> list[tuple[ast.Call, ast.expr]]:
    """Each `x.to(...)` and each library call with `device=...`, with what may be its device."""
    if "placements" not in program.cache:
        words = (tree.parent(word) for word in program.nodes(ast.keyword) if word.arg == "device")
        found = dict.fromkeys([*program.methods("to"), *(c for c in words if isinstance(c, ast.Call))])
        program.cache["placements"] = [(c, d) for c in found if (d := placement.device_argument(program, c))]
    return program.cache["placements"]


def is_gpu_number(program: Program, node: ast.expr) -> bool:
    """Whether a device is given as a bare number, which torch takes for a GPU's."""
    numbers = (o for o in flow.origins(program, node) if type(tree.constant(o)) is int)
    return any(tree.constant(o) >= 0 and not gpu.never_runs(program, o) for o in numbers)


def gpu_type(program: Program, node: ast.expr | None) -> str:
    """`FloatTensor` for `torch.cuda.FloatTensor`, its name as a string, or a variable that holds either."""
    origins = flow.origins(program, node) if node else []
    texts = {o: str(o.value) if isinstance(o, ast.Constant) else program.qualified(o) for o in origins}
    names = {text for o, text in texts.items() if text in _GPU_TYPES and not gpu.never_runs(program, o)}
    # Where the type for the CPU has another dtype, that is the one that has been in use.
    on_cpu = {text for text in texts.values() if text.removeprefix("torch.") in DTYPES}
    return (on_cpu if len(on_cpu) == 1 else names).pop().rpartition(".")[2] if len(names) == 1 else ""


_GPU_TYPES = frozenset(_gpu.dotted(*DTYPES))


def typed_moves(program: Program) -> Iterator[tuple[ast.Call, str]]:
    """The calls that make, cast to or default to a GPU tensor type, each with the type's name."""
    named = program.references(*_GPU_TYPES) or any(c.value in _GPU_TYPES for c in program.nodes(ast.Constant))
    for call in program.nodes(ast.Call) if named else ():
        given = tree.method_name(call) == "type" or program.called(call) == "torch.set_default_tensor_type"
        if name := gpu_type(program, tree.argument(call, 0, "dtype") if given else call.func):
            yield call, name


def editor(evidence: Evidence) -> DeviceEditor:
    """An editor that gives the device a variable, if several moves have to name it."""
    program = evidence.program
    if "gpu moves" not in program.cache:
        calls = [*method_moves(evidence), *(call for call, _ in typed_moves(program))]
        program.cache["gpu moves"] = [call for call in calls if gpu.is_reached(program, call)]
    return DeviceEditor(evidence, program.cache["gpu moves"], alone=len(program.cache["gpu moves"]) < 2)


def not_switched_off(evidence: Evidence, calls: list[ast.Call]) -> list[ast.Call]:
    """Those that no live flag stands against. An earlier cell would skip the others when it runs again, too."""

    def is_off(test: ast.expr, wanted: bool) -> bool:
        flag = evidence.value(test) if gpu.outcome(evidence.program, test, False) is None else MISSING
        return isinstance(flag, (int, str, type(None))) and bool(flag) != wanted

    return [call for call in calls if not any(is_off(*guard) for guard in gpu.conditions(call))]


def device(edit: Editor, at: ast.AST) -> str:
    """How to write the device. A Lightning module knows its own."""
    owner, function = tree.enclosing(at, ast.ClassDef), tree.function_of(at)
    bases = [edit.program.qualified(base) for base in owner.bases] if owner else []
    own = tree.self_name(at)
    running = function and function.name != "__init__" and [a.arg for a in function.args.args[:1]] == [own]
    if running and any(base.endswith(".LightningModule") for base in bases):
        return f"{own}.device"
    return edit.device(at)
