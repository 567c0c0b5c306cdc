"""Finds the models that are trained without any device being named."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

from portnb.live import objects
from portnb.rules import MISSING, Evidence, placement, training
from portnb.source import flow, scopes, tree
from portnb.source.program import Program

_MEANT_FOR_HOST = re.compile(r"(^|[_.])(cpu|host)($|[_.\d])", re.IGNORECASE)
_HOST_METHODS = ("to_sparse", "to_sparse_csr", "share_memory", "double")
_HOST_CALLS = re.compile(r"torch\.(sparse.*|optim\.SparseAdam|(ao\.)?quantization\..*|distributed\..*)")
_MANAGERS = ("accelerate", "lightning", "pytorch_lightning", "fastai", "ignite", "skorch")


@dataclass(frozen=True)
class Unplaced:
    model: ast.expr  # `model`, where it must have moved: mostly in its optimizer's `model.parameters()`
    optimizer: ast.Call
    step: ast.Call


def unplaced(evidence: Evidence) -> list[Unplaced]:
    """The models that this cell trains, if nothing in reach says where."""
    program = evidence.program
    steps = training.optimizer_steps(evidence)
    if not steps or _has_a_place(evidence):
        return []
    running = set(flow.runs(program, _to_run(program)))
    steps = [step for step in steps if step in running and not placement.is_managed(program, step)]
    found: dict[tuple[ast.AST, str], Unplaced] = {}
    for call in program.nodes(ast.Call) if steps else ():
        if training.builds_optimizer(program, call) and not placement.is_managed(program, call):
            for model in _models(program, call):
                first = _first_needed(program, model)
                if _can_move(evidence, model) and (first is model or _is_beside(program, first, model)):
                    found.setdefault(_identity(program, model), Unplaced(first, call, steps[0]))
    return list(found.values())


def _first_needed(program: Program, model: ast.expr) -> ast.expr:
    """The model in a forward pass above this mention whose backward pass is below it. Else this mention."""
    here, found = program.order(model), [model]
    pending = [tree.receiver(call) for call in program.methods("backward") if program.order(call) > here]
    seen = set(pending)
    while pending:
        for node in ast.walk(pending.pop()):
            if isinstance(node, ast.Call):
                callee = tree.receiver(node) if tree.method_name(node) == "forward" else node.func
                if tree.same(callee, model) and tree.function_of(node) is tree.function_of(model):
                    found += [callee] if _identity(program, callee) == _identity(program, model) else []
            elif isinstance(node, ast.Name):
                fresh = [value for value in program.values(node) if value not in seen]
                seen.update(fresh)
                pending += fresh
    return min(found, key=program.order)


def _is_beside(program: Program, forward: ast.expr, model: ast.expr) -> bool:
    """A step that an earlier cell began on the CPU has to end there."""
    return tree.cell_of(forward) is tree.cell_of(model) and not program.has_run(forward)


def _identity(program: Program, model: ast.expr) -> tuple[ast.AST, str]:
    bindings = program.bindings(model.id, model) if isinstance(model, ast.Name) else []
    return bindings[0] if bindings else tree.scope_of(model), tree.text(model)


def _to_run(program: Program) -> list[ast.stmt]:
    statements = program.statements if program.whole else program.cell.tree.body
    return [statement for statement in statements if not isinstance(statement, tree.SCOPES)]


def _has_a_place(evidence: Evidence) -> bool:
    """Whether the code chooses a device, leaves that to a library, or does what only the CPU can."""
    program = evidence.program
    if program.methods("cuda", "mlu", "npu", *_HOST_METHODS):
        return True
    for call in program.nodes(ast.Call):
        name, device = program.called(call), placement.device_argument(program, call)
        if device and _names_device(evidence, call, device):
            return True
        if _HOST_CALLS.fullmatch(name) or tree.constant(tree.argument(call, None, "sparse")):
            return True
        if name.partition(".")[0] in _MANAGERS and not name.endswith("seed_everything"):
            return True
    names = {node.id: node for node in program.nodes(ast.Name) if isinstance(node.ctx, ast.Load)}
    tensors = [tensor for node in names.values() for tensor in objects.tensors_in(evidence.value(node))]
    return any(tensor.device.type != "cpu" or tensor.is_sparse for tensor in tensors)


def _names_device(evidence: Evidence, call: ast.Call, device: ast.expr) -> bool:
    """Not a dtype, nor `x.device`, which only follows another tensor."""
    program = evidence.program
    if kinds := placement.device_kinds(program, device):
        return kinds != {"cpu"} or "numpy" not in map(tree.method_name, tree.ancestors(call))
    if isinstance(device, ast.Attribute) and device.attr in ("device", "dtype"):
        return bool(program.values(device)) and not tree.text(program.value(device)).endswith(".device")
    return "dev" in tree.text(program.value(device)).removesuffix(".device").lower()


def _models(program: Program, optimizer: ast.Call) -> Iterator[ast.expr]:
    """The modules whose parameters an optimizer is given, directly or through lists and groups."""
    seen: set[ast.AST] = set()
    pending = list(filter(None, [tree.argument(optimizer, 0, "params")]))
    while pending:
        for node in ast.walk(pending.pop(0)):
            if tree.method_name(node) in ("parameters", "named_parameters"):
                yield from _whole_model(tree.receiver(node))
            elif isinstance(node, ast.Name) and not _is_owner(node):
                fresh = [value for value in program.values(node) if value not in seen]
                seen.update(fresh)
                pending += fresh


def _is_owner(node: ast.AST) -> bool:
    return isinstance(tree.parent(node), (ast.Attribute, ast.Subscript))


def _whole_model(part: ast.expr) -> Iterator[ast.expr]:
    """`model` for `model.head`, and `self.model` for `self.model.head`."""
    root = tree.root_name(part)
    if root is None or any(isinstance(node, ast.Call) for node in ast.walk(part)):
        return
    owner, around = tree.enclosing(root, ast.ClassDef), tree.parent(root)
    is_module = owner is not None and any(tree.text(base).endswith("Module") for base in owner.bases)
    if root is not part and isinstance(around, ast.Subscript):
        yield part  # one of a list or dict of models
    elif root is not part and root.id == "self" and not is_module and isinstance(around, ast.Attribute):
        yield around
    else:
        yield root


def _can_move(evidence: Evidence, model: ast.expr) -> bool:
    program, value = evidence.program, evidence.value(model)
    if _MEANT_FOR_HOST.search(tree.text(model)) or tree.enclosing(model, ast.Lambda):
        return False
    for name in (node for node in ast.walk(model) if isinstance(node, ast.Name)):
        if any(tree.enclosing(b, ast.comprehension) for b in scopes.local_bindings(name.id, name) or ()):
            return False
    if any(tree.same(tree.receiver(call), model) for call in program.methods("cpu")):
        return False
    origins = flow.origins(program, model)
    if any(tree.method_name(o) == "cpu" or program.called(o).startswith("torch.jit.") for o in origins):
        return False
    if value is not MISSING:
        return objects.is_module(value)
    classes = flow.classes_of(program, model)
    return all(owner.bases for owner in classes)  # a class of the user's own may have no `.to`
