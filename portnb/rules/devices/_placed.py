"""Whether a notebook has said where its training belongs."""

from __future__ import annotations

import ast
import re

from portnb.facts import placement
from portnb.fixes import added
from portnb.live import objects
from portnb.rules import Evidence
from portnb.source import flow, tree
from portnb.source.program import Program

_HOST_METHODS = ("to_sparse", "to_sparse_csr", "share_memory", "double")
_HOST_CALLS = re.compile(r"torch\.(sparse.*|optim\.SparseAdam|(ao\.)?quantization\..*|distributed\..*)")
_MANAGERS = ("accelerate", "lightning", "pytorch_lightning", "fastai", "ignite", "skorch")


def has_a_place(evidence: Evidence) -> bool:
    """Whether the code chooses a device, leaves that to a library, or does what only the CPU can."""
    program = evidence.program
    if not all(map(_is_a_share, program.methods(*_HOST_METHODS))):
        return True
    by_user = not added.only_fixes_placed(program)  # a fix that moved one model has not chosen for the next
    for call in program.nodes(ast.Call):
        name = program.called(call)
        if by_user and _names_device(program, call) and not _follows_a_flag(program, call):
            return True
        if _HOST_CALLS.fullmatch(name) or tree.constant(tree.argument(call, None, "sparse")):
            return True
        if name.partition(".")[0] in _MANAGERS and not name.endswith("seed_everything"):
            return True
    names = {node.id: node for node in program.nodes(ast.Name) if isinstance(node.ctx, ast.Load)}
    tensors = [tensor for node in names.values() for tensor in objects.tensors_in(evidence.value(node))]
    return any((by_user and tensor.device.type != "cpu") or tensor.is_sparse for tensor in tensors)


def _is_a_share(call: ast.Call) -> bool:
    """`correct.double() / total`, which says nothing of the model's type."""
    around = tree.parent(call)
    return (
        tree.method_name(call) == "double"
        and isinstance(around, ast.BinOp)
        and isinstance(around.op, ast.Div)
    )


def _follows_a_flag(program: Program, move: ast.Call) -> bool:
    """Whether a layer moves a tensor only if it is told to, as in `if self.cuda: mask = mask.cuda()`.

    That says nothing of where the model trains: no value of the flag would move it.
    """
    function = tree.function_of(move)
    tests = (a.test for a in tree.ancestors(move) if isinstance(a, (ast.If, ast.IfExp)))
    if function is None or not any(isinstance(test, (ast.Name, ast.Attribute)) for test in tests):
        return False
    owner = tree.parent(function)
    is_layer = any(tree.parent(forward) is owner for forward in flow.methods_named(program, "forward"))
    root = tree.root_name(tree.receiver(move)) if tree.method_name(move) else None
    return is_layer and function.name != "__init__" and not tree.is_self(root)


def _names_device(program: Program, call: ast.Call) -> bool:
    """Not a dtype, nor `x.device`, which only follows another tensor."""
    if tree.method_name(call) in ("cuda", "mlu", "npu"):
        return True
    if (device := placement.device_argument(program, call)) is None:
        return False
    if kinds := placement.device_kinds(program, device):
        return kinds != {"cpu"} or "numpy" not in map(tree.method_name, tree.ancestors(call))
    if isinstance(device, ast.Attribute) and device.attr in ("device", "dtype"):
        return bool(program.values(device)) and not tree.text(program.value(device)).endswith(".device")
    return "dev" in tree.text(program.value(device)).removesuffix(".device").lower()
