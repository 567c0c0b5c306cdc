"""What several families need to know about devices in source: who names one, and who moves things to one."""

from __future__ import annotations

import ast
import re
from dataclasses import replace

from portnb.facts.evidence import Evidence
from portnb.live import objects
from portnb.source import flow, tree
from portnb.source.program import Program

XLA_DEVICE_CALLS = ("torch_xla.device", "torch_xla.core.xla_model.xla_device")
ACCELERATORS = ("cuda", "mlu", "npu", "mps")
_AVAILABILITY = re.compile(
    r"torch(_mlu|_npu)?\.(backends\.)?(cuda|mlu|npu|mps|accelerator)\.(is_available|device_count)"
)
_MANAGERS = ("lightning", "pytorch_lightning", "accelerate", "fastai", "ignite", "skorch")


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
    by_position = (
        tree.method_name(call) in ("to", "to_empty") or program.called(call) == "torch.set_default_device"
    )
    return tree.argument(call, 0 if by_position else None, "device")


def asks_for_accelerator(program: Program, test: ast.expr) -> bool:
    """Whether a condition asks, directly or through variables, if a GPU or its kind is there."""
    seen, pending = set(), [test]
    while pending:
        for node in ast.walk(pending.pop()):
            if _AVAILABILITY.fullmatch(program.called(node)):
                return True
            if isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)) and not program.qualified(node):
                fresh = [
                    origin
                    for origin in flow.origins(program, node)
                    if origin not in seen and origin is not node
                ]
                seen.update(fresh)
                pending += fresh
    return False


def only_with_accelerator(program: Program, node: ast.AST) -> bool:
    """Whether a node stands in a branch of a condition that asks for a GPU. On a TPU it may never run."""
    for around in tree.ancestors(node):
        if isinstance(around, (ast.If, ast.IfExp)) and node is not around.test:
            negated = isinstance(around.test, ast.UnaryOp) and isinstance(around.test.op, ast.Not)
            taken = node in (around.body if isinstance(around, ast.If) else [around.body])
            if taken != negated and (
                asks_for_accelerator(program, around.test) or _compares_device(around.test)
            ):
                return True
        node = around
    return False


def _compares_device(test: ast.expr) -> bool:
    """`device.type == "cuda"`, `"cuda" in str(device)`, `x.is_cuda`."""
    for node in ast.walk(test):
        compares = isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.Eq, ast.In))
        if compares and any(device_text(part) in ACCELERATORS for part in ast.walk(node)):
            return True
        if isinstance(node, ast.Attribute) and node.attr == "is_cuda":
            return True
    return False


def destination(evidence: Evidence, call: ast.Call) -> str:
    """`xla` or `cpu`, for a call of `.to` or `.cpu` that is known to go there. Otherwise ""."""
    if tree.method_name(call) == "cpu":
        return "cpu"
    if tree.method_name(call) != "to" or (given := device_argument(evidence.program, call)) is None:
        return ""
    value = evidence.value(given) if evidence.site_of(given) else None
    if isinstance(value, str) or objects.is_instance(value, "torch.device"):
        return next((kind for kind in ("xla", "cpu") if str(value).startswith(kind)), "")
    return (
        "xla"
        if is_xla(evidence, given)
        else "cpu"
        if device_kinds(evidence.program, given) == {"cpu"}
        else ""
    )


def is_on_xla(evidence: Evidence, node: ast.expr) -> bool | None:
    """Whether a model or tensor is on XLA, by its live value or by a move in the source. None if unknown."""
    program, devices = evidence.program, objects.devices_of(evidence.value(node))
    origins = flow.origins(program, node)
    moves = [
        call for call in program.methods("to") if call in origins or tree.same(tree.receiver(call), node)
    ]
    if "xla" in devices or any(destination(evidence, call) == "xla" for call in moves):
        return True
    return False if devices or all(isinstance(origin, ast.Call) for origin in origins) else None


def uses_xla(evidence: Evidence) -> bool:
    """Whether the code in reach puts anything on the XLA device, or works with something that is there."""
    program = evidence.program
    if "uses xla" not in program.cache:
        literal = any(device_text(node) == "xla" for node in program.nodes(ast.Constant))
        names = {node.id: node for node in program.nodes(ast.Name) if isinstance(node.ctx, ast.Load)}
        live = ("xla" in objects.devices_of(evidence.value(node)) for node in names.values())
        program.cache["uses xla"] = bool(program.calls(*XLA_DEVICE_CALLS) or literal or any(live))
    return program.cache["uses xla"]


def is_pasted_move(call: ast.Call) -> bool:
    return isinstance(call.func, ast.Name) and call.func.id in ("move_model", "move_model_intact")


def of_every_cell(evidence: Evidence) -> Evidence:
    """The same evidence with all of every cell in reach, and not only what this cell depends on."""
    program = evidence.program
    if "every cell" not in program.cache:
        everything = (
            program if program.whole else Program(program.cells, program.helper, evidence.namespace, True)
        )
        program.cache["every cell"] = everything
    return replace(evidence, program=program.cache["every cell"])


def is_managed(program: Program, node: ast.AST) -> bool:
    """Whether a node stands in a class whose device and steps a library such as Lightning looks after."""
    for owner in (around for around in tree.ancestors(node) if isinstance(around, ast.ClassDef)):
        bases = [program.qualified(base) for base in owner.bases]
        if any(
            base.partition(".")[0] in _MANAGERS or base.startswith("transformers.Trainer") for base in bases
        ):
            return True
    return False
