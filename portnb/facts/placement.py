"""Is this value on the device? And in source: who names a device, and who moves things to one?"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from portnb.facts import values
from portnb.facts.answer import Answer, Basis, some, unknown
from portnb.facts.evidence import MISSING, Evidence
from portnb.live import objects
from portnb.source import flow, pasting, scopes, tree
from portnb.source.program import Program

XLA_DEVICE_CALLS = ("torch_xla.device", "torch_xla.core.xla_model.xla_device")
LAUNCHERS = (  # each starts a process for every chip
    "torch_xla.distributed.xla_multiprocessing.spawn",
    "accelerate.notebook_launcher",
    "torch_xla.launch",
)
ACCELERATORS = ("cuda", "mlu", "npu", "mps")
_MANAGERS = ("lightning", "pytorch_lightning", "accelerate", "fastai", "ignite", "skorch")
_ON_HOST = re.compile(
    r"len|int|float|bool|str|range|(numpy|math|random|pandas|sklearn|scipy)\..*|torch\.from_numpy"
)
_PASSES_ON = (
    "sum",
    "abs",
    "min",
    "max",
    "list",
    "tuple",
    "zip",
    "enumerate",
    "iter",
    "next",
    "copy.deepcopy",
)
_PLACING_CALL = re.compile(r"(\w+_)?(cuda|gpu|mlu|npu|xla|device)")
_PLACING_KEYWORD = re.compile(r"(\w+_)?(cuda|gpus?)|device(s|_map|_ids)?")
_GPU_TYPE = re.compile(r"\w+\.(cuda|mlu|npu)\.\w*Tensor")
_CYCLE = unknown("it depends on itself")  # as in a loop's `x = f(x)`, which adds nothing


def device_text(node: ast.AST | None) -> str:
    """`cuda` for `"cuda:0"`, `f"cuda:{rank}"`, `"cuda:%d" % rank` and the like. "" for anything else."""
    exact = isinstance(node, ast.Constant)
    if isinstance(node, ast.JoinedStr) and len(node.values) == 2:
        node = node.values[0]
    elif isinstance(node, ast.BinOp):
        node = node.left
    elif node is not None and tree.method_name(node) == "format":
        node = tree.receiver(node)
    if not (isinstance(node, ast.Constant) and isinstance(node.value, str)):
        return ""
    match = re.fullmatch(
        r"(cuda|mlu|npu|mps|cpu|xla)" + (r"(:\d+)?" if exact else r":(%[ds]|\{\w*\})?"), node.value
    )
    return match[1] if match else ""


@tree.remembered
def asks_for_device(cell: ast.Module) -> bool:
    """Whether a cell's code puts anything on a device. A word in a name or a text does not, nor does a seed."""
    loading = {
        part for n in ast.walk(cell) if getattr(n, "arg", "") == "map_location" for part in ast.walk(n)
    }
    return any(_asks_for_device(node) for node in ast.walk(cell) if node not in loading)


def _asks_for_device(node: ast.AST) -> bool:
    if isinstance(node, ast.keyword):
        follows_a_tensor = getattr(node.value, "attr", "") == "device"
        is_text = node.arg == "device" and isinstance(tree.constant(node.value), str)
        is_on = tree.constant(node.value, True) or type(tree.constant(node.value)) is int
        return bool(_PLACING_KEYWORD.fullmatch(node.arg or "") and is_on) and not (
            follows_a_tensor or is_text
        )
    if isinstance(node, ast.Call):
        given = tree.argument(node, 0) if tree.method_name(node) == "to" else None
        return (
            bool(_PLACING_CALL.fullmatch(tree.last_name(node))) or "dev" in getattr(given, "id", "").lower()
        )
    if isinstance(node, (ast.Attribute, ast.Constant)) and _GPU_TYPE.fullmatch(tree.text(node).strip("\"'")):
        return True
    return bool(device_text(node)) and not isinstance(tree.parent(node), ast.Compare)


def device_origins(program: Program, node: ast.expr) -> list[ast.expr]:
    """Where a device comes from: `flow.origins`, with each `torch.device(x)` followed by what `x` comes from."""
    found = flow.origins(program, node)
    for origin in found:  # it grows
        if isinstance(origin, ast.Call) and program.called(origin) in ("torch.device", "str") and origin.args:
            found += [inner for inner in flow.origins(program, origin.args[0]) if inner not in found]
    return found


def device_kinds(program: Program, node: ast.expr) -> set[str]:
    """The kinds of device, such as `xla` and `cpu`, that an expression may stand for. Empty if none is known."""
    origins = device_origins(program, node)
    return {"xla" if program.called(o) in XLA_DEVICE_CALLS else device_text(o) for o in origins} - {""}


def is_xla(evidence: Evidence, node: ast.expr) -> bool:
    """Whether an expression stands for the XLA device, by its source or else by its live value."""
    if kinds := device_kinds(evidence.program, node):
        return "xla" in kinds
    value = evidence.value(node)
    return (isinstance(value, str) or objects.is_instance(value, "torch.device")) and str(value).startswith(
        "xla"
    )


def device_argument(program: Program, call: ast.Call) -> ast.expr | None:
    """What may be the device in `x.to(device)`, `torch.zeros(..., device=device)` or `set_default_device`."""
    if is_pasted_move(program, call):
        return tree.argument(call, 1, "device")
    by_position = (
        tree.method_name(call) in ("to", "to_empty") or program.called(call) == "torch.set_default_device"
    )
    return tree.argument(call, 0 if by_position else None, "device")


def _live_device(evidence: Evidence, given: ast.expr) -> Any:
    """Also that of a tensor, as in `.to(x)`, or of a model, as in `.to(next(model.parameters()).device)`."""
    value = evidence.value(given)
    if isinstance(given, ast.Attribute) and given.attr == "device" and value is MISSING:
        models = (tree.receiver(n) for n in ast.walk(given) if tree.method_name(n) == "parameters")
        kinds = objects.devices_of([*map(evidence.value, models)])
        return next(iter(kinds)) if len(kinds) == 1 else None
    return value.device if objects.is_tensor(value) else value


def destination(evidence: Evidence, call: ast.Call) -> str:
    """`xla` or `cpu`, for a call of `.to` or `.cpu` that is known to go there. Otherwise ""."""
    if tree.method_name(call) == "cpu":
        return "cpu"
    if tree.method_name(call) != "to" or (given := device_argument(evidence.program, call)) is None:
        return ""
    return kind_of(evidence, given)


def kind_of(evidence: Evidence, device: ast.expr) -> str:
    """`xla` or `cpu`, or "" if it is not known to be either."""
    value = _live_device(evidence, device) if evidence.site_of(device) else None
    if isinstance(value, str) or objects.is_instance(value, "torch.device"):
        return next((kind for kind in ("xla", "cpu") if str(value).startswith(kind)), "")
    if is_xla(evidence, device):
        return "xla"
    return "cpu" if device_kinds(evidence.program, device) == {"cpu"} else ""


def copies_to_cpu(program: Program, node: ast.AST) -> bool:
    """Whether some code calls `.cpu()`, itself or in a function of the notebook's."""
    return any(tree.method_name(inner) == "cpu" for inner in flow.runs(program, [node]))


def on_device(evidence: Evidence, node: ast.expr) -> Answer:
    """Whether a tensor, a module or a container holds anything on XLA when `node` is evaluated.

    A number or an array is not on the device. Where the answer differs between branches or callers, it is a
    guessed yes.
    """
    key = on_device, node
    if key not in evidence.cache:
        evidence.cache[key] = _CYCLE
        site = evidence.site_of(node)
        is_current = site is not None and site.statement is tree.statement_of(node)
        live = _observed(evidence, node)
        found = live if is_current and live is not None else _written(evidence, node)
        evidence.cache[key] = live if found.basis == "guessed" and live is not None else found
    return evidence.cache[key]


def _observed(evidence: Evidence, node: ast.expr) -> Answer | None:
    value = evidence.value(node)
    devices = objects.devices_of(value)
    if not devices and values.observed(value).kind not in ("constant", "array"):
        return None
    return _at(node, "xla" in devices, "observed")


def _at(node: ast.AST, is_there: bool, basis: Basis = "shown") -> Answer:
    return Answer(is_there, f"`{tree.brief(node, 40)}` is on {'XLA' if is_there else 'the CPU'}", basis)


def _agreed(node: ast.AST, answers: Iterable[Answer]) -> Answer:
    """For a value that may be any of several."""
    found = [answer for answer in answers if answer is not _CYCLE]
    if found and (all(answer.is_yes for answer in found) or all(answer.is_no for answer in found)):
        return found[0]
    if any(answer.value for answer in found):
        return _at(node, True, "guessed")
    return unknown(f"the device of `{tree.brief(node, 40)}` is not known")


def _of_parts(evidence: Evidence, parts: Iterable[ast.expr]) -> Answer:
    """What is computed from a tensor on the device is there too."""
    return some(answer for part in parts if (answer := on_device(evidence, part)) is not _CYCLE)


def _written(evidence: Evidence, node: ast.expr) -> Answer:
    program = evidence.program
    if isinstance(node, ast.Call):
        return _result(evidence, node)
    is_measure = getattr(node, "attr", "") in ("shape", "dtype", "device", "ndim")
    if (
        is_measure
        or isinstance(node, ast.JoinedStr)
        or program.qualified(node).startswith(("torch.", "numpy."))
    ):
        return _at(node, False)
    if isinstance(node, ast.IfExp):
        return _agreed(node, (on_device(evidence, part) for part in (node.body, node.orelse)))
    if not isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)):
        return _of_parts(evidence, tree.operands(node))
    if moves := _moves_before(evidence, node):
        return _result(evidence, moves[-1])
    if isinstance(node, ast.Subscript):
        return on_device(evidence, node.value)
    if isinstance(node, ast.Attribute):
        if getters := [method for method in flow.methods_named(program, node.attr) if method.decorator_list]:
            return _agreed(
                node, (on_device(evidence, v) for getter in getters for v in flow.returned(getter))
            )
        owner, stored = on_device(evidence, node.value), program.values(node)
        if not stored or (owner.is_yes and all(_follows_its_module(evidence, value) for value in stored)):
            return owner
        found = _agreed(node, (on_device(evidence, value) for value in stored))
        return found if found.is_yes or owner.is_no else replace(found, basis="guessed")
    bindings = program.bindings(node.id, node)
    if all(map(evidence.is_past, bindings)) and (live := _observed(evidence, node)) is not None:
        return live
    return _agreed(node, (_bound(evidence, binding) for binding in bindings))


def _follows_its_module(evidence: Evidence, value: ast.expr) -> bool:
    is_layer = evidence.program.called(value).startswith("torch.nn.")
    return is_layer or bool(flow.classes_of(evidence.program, value))


def _moves_before(evidence: Evidence, node: ast.expr) -> list[ast.Call]:
    """The calls that move a module in place before this mention of it, unless its live value shows that."""
    program = evidence.program
    is_live = evidence.value(node) is not MISSING
    if "moves" not in program.cache:
        pasted = (call for call in program.nodes(ast.Call) if is_pasted_move(program, call))
        program.cache["moves"] = [*program.methods("to", "cpu"), *pasted]
    found = []
    for call in program.cache["moves"]:
        moved = call.args[0] if is_pasted_move(program, call) else tree.receiver(call)
        if not (isinstance(tree.parent(call), ast.Expr) and tree.same(moved, node)):
            continue
        if tree.function_of(call) is tree.function_of(node):
            applies = program.order(tree.statement_of(call)) < program.order(tree.statement_of(node))
        else:
            applies = tree.function_of(call) is None
        if applies and program.means_the_same(moved, node) and not (is_live and program.has_run(call)):
            found += [call] if is_pasted_move(program, call) or destination(evidence, call) else []
    return sorted(found, key=program.order)


def has_moved(evidence: Evidence, module: Any) -> bool:
    """Whether it is a live module that has been moved, by itself or with one that holds it."""
    models = objects.modules(evidence.variables).values()
    holders = [module, *(m for m in models if module in m.modules())] if objects.is_module(module) else []
    return any("xla" in objects.devices_of(holder) for holder in holders)


def _bound(evidence: Evidence, binding: ast.AST) -> Answer:
    program, around = evidence.program, tree.parent(binding)
    if isinstance(binding, ast.arg):
        function = tree.enclosing(binding, tree.SCOPES)
        owner = tree.parent(function) if function else None
        if isinstance(owner, ast.ClassDef) and binding in function.args.args[:1]:  # type: ignore[union-attr]
            alike = [layer for layer in evidence.layers() if objects.descends_from(type(layer), owner.name)]
            devices = [found for layer in alike if (found := objects.devices_of(layer))]
            return _agreed(binding, (_at(binding, "xla" in found, "observed") for found in devices))
        return _agreed(binding, (on_device(evidence, given) for given in flow.passed(program, binding)))
    if value := scopes.assigned(binding):
        return on_device(evidence, value)
    loop = tree.parent(around) if isinstance(around, ast.Tuple) and binding is around.elts[0] else None
    if loop and program.called(getattr(loop, "iter", None)) == "enumerate":
        return _at(binding, False)
    if isinstance(around, (ast.Tuple, ast.List, ast.Starred)):
        whole = _bound(evidence, around)
        return whole if whole.value is not True else replace(whole, basis="guessed")
    if isinstance(around, (ast.For, ast.comprehension)):
        return on_device(evidence, around.iter)
    if isinstance(around, ast.AugAssign):
        return _of_parts(evidence, [around.target, around.value])
    return _agreed(binding, ())


def _result(evidence: Evidence, call: ast.Call) -> Answer:
    program = evidence.program
    name, method = program.called(call), tree.method_name(call)
    device = device_argument(program, call) or tree.argument(call, None, "device_map")
    if device is not None and not program.qualified(device).startswith("torch."):  # that would be a dtype
        if isinstance(device, ast.Attribute) and device.attr == "device" and not program.values(device):
            return on_device(evidence, device.value)
        kinds, live = device_kinds(program, device), evidence.value(device)
        if not kinds and (isinstance(live, str) or objects.is_instance(live, "torch.device")):
            kinds = {str(live).partition(":")[0]}
        if kinds in ({"xla"}, {"cpu"}):
            return _at(call, kinds == {"xla"})
        return _at(call, True, "guessed") if kinds or uses_xla(evidence) else _agreed(call, ())
    if method in ("cpu", "numpy", "item", "tolist", "size", "dim", "numel") or _ON_HOST.fullmatch(name):
        return _at(call, False)
    if method == "cuda" or name.endswith(("MpDeviceLoader", "ParallelLoader")):
        return _at(call, True, "guessed" if method == "cuda" else "shown")
    if method == "type_as" and call.args:
        return on_device(evidence, call.args[0])
    defined = flow.definitions(program, call.func)
    if functions := [item for item in defined if isinstance(item, tree.FUNCTIONS)]:
        return _agreed(call, (on_device(evidence, v) for f in functions for v in flow.returned(f)))
    if name or defined:
        found = _of_parts(evidence, tree.arguments(call))
        is_plain = name.startswith("torch.") and name != "torch.load" or name in _PASSES_ON or bool(defined)
        is_sure = is_plain and (found.is_yes or not program.calls("torch.set_default_device"))
        return found if is_sure else replace(found, basis="guessed")
    found = _of_parts(evidence, [tree.receiver(call) if method else call.func, *tree.arguments(call)])
    own = [f for f in flow.callees(program, call) if f.name != "forward"]  # it may move its result
    return replace(found, basis="guessed") if own else found


def uses_xla(evidence: Evidence) -> bool:
    """Whether the code in reach puts anything on the XLA device, or works with something that is there."""
    program = evidence.program
    if "uses xla" not in program.cache:
        literal = any(device_text(node) == "xla" for node in program.nodes(ast.Constant))
        names = {node.id: node for node in program.nodes(ast.Name) if isinstance(node.ctx, ast.Load)}
        live = ("xla" in objects.devices_of(evidence.value(node)) for node in names.values())
        program.cache["uses xla"] = bool(program.calls(*XLA_DEVICE_CALLS) or literal or any(live))
    return program.cache["uses xla"]


def is_pasted_move(program: Program, call: ast.Call) -> bool:
    is_named = pasting.name_called(call) in pasting.MOVES and bool(call.args)
    return is_named and all(map(pasting.is_pasted, program.bindings(tree.text(call.func), call)))


def of_every_cell(evidence: Evidence) -> Evidence:
    """The same evidence with all of every cell in reach, and not only what this cell depends on."""
    program = evidence.program
    if "every cell" not in program.cache:
        everything = (
            program if program.whole else Program(program.cells, program.helper, evidence.namespace, True)
        )
        program.cache["every cell"] = everything
    return replace(evidence, program=program.cache["every cell"])


def as_far_as_fixes_reach(evidence: Evidence) -> Evidence:
    """A fix in this run may have sent anything of an earlier cell to the device. Short of one, this cell's reach."""
    is_edited = any(cell.version > evidence.program.cell.key for cell in evidence.program.cells)
    return of_every_cell(evidence) if is_edited else evidence


def is_managed(program: Program, node: ast.AST) -> bool:
    """Whether a node stands in a class whose device and steps a library such as Lightning looks after."""
    for owner in (around for around in tree.ancestors(node) if isinstance(around, ast.ClassDef)):
        bases = [program.qualified(base) for base in owner.bases]
        if any(
            base.partition(".")[0] in _MANAGERS or base.startswith("transformers.Trainer") for base in bases
        ):
            return True
    return False
