"""Makes a module's plain tensor a buffer, and a plain tensor again once code would treat the two differently."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import partial
from typing import Any

from portnb.facts import effects, optional, placement
from portnb.fixes.device_variable import DeviceEditor
from portnb.live import moves, objects
from portnb.model import Fix
from portnb.rules import Editor, Evidence
from portnb.rules.devices import _lineage
from portnb.source import pasting, tree
from portnb.targets import xla

_LISTS = ("buffers", "named_buffers")
_CONVERTS = ("half", "bfloat16", "float", "double", "type", "to")


def users(evidence: Evidence) -> list[ast.Call]:
    """The calls that list a module's buffers, or convert them to another dtype."""
    whole = placement.of_every_cell(evidence)
    calls = (call for call in whole.program.methods(*_LISTS, *_CONVERTS) if not pasting.is_pasted(call))
    return [call for call in calls if tree.method_name(call) in _LISTS or _converts_a_module(whole, call)]


def _converts_a_module(evidence: Evidence, call: ast.Call) -> bool:
    if tree.method_name(call) == "to" and not tree.argument(call, 1, "dtype"):
        given = call.args[0] if call.args else call
        is_dtype = objects.is_instance(evidence.value(given), "torch.dtype")
        if not (is_dtype or evidence.program.qualified(evidence.program.value(given)).startswith("torch.")):
            return False
    return any(value.kind == "module" for value in effects.values_of(evidence, tree.receiver(call)))


def can_register(evidence: Evidence, module: Any, source: ast.expr) -> bool:
    """torch refuses a buffer before `Module.__init__`, under a name of the class, and of anything but a tensor."""
    target, statement, program = moves.target_of(source), tree.statement_of(source), evidence.program
    if not isinstance(target, ast.Attribute) or getattr(statement, "targets", ()) != [target]:
        return False
    family = {kind.__name__ for kind in (*type(module).__mro__, *type(module).__subclasses__())}
    others = (tree.enclosing(n, ast.ClassDef) for n in program.stores(target.attr) if n is not target)
    starts = (call for call in program.methods("__init__") if tree.scope_of(call) is tree.scope_of(source))
    return not (
        hasattr(type(module), target.attr)
        or any(owner and owner.name in family for owner in others)
        or any(program.order(call) > program.order(source) for call in starts)
        or optional.may_be_no_tensor(evidence, source)
        or users(evidence)
    )


def register(edit: Editor, source: ast.expr) -> None:
    target = moves.target_of(source)
    assert isinstance(target, ast.Attribute)
    start, end = tree.span(tree.statement_of(source))
    opening = f'{tree.text(target.value)}.register_buffer("{target.attr}", '
    edit.splice(source, start, tree.span(source)[0], opening + "(" * _lineage.brackets(source))
    edit.splice(source, end, end, ", persistent=False)")


def register_live(kind: type, name: str, failed: Any, evidence: Evidence) -> None:
    """Every live instance gets the buffer, on the device that the model around it is on."""
    device, seen = xla.device(), set()
    for model in [*objects.modules(evidence.variables).values(), failed]:
        moved = model is failed or "xla" in objects.devices_of(model)
        for module in model.modules():
            if (
                kind in type(module).__mro__
                and module not in seen
                and objects.is_tensor(vars(module).get(name))
            ):
                seen.add(module)
                tensor = vars(module).pop(name)
                module.register_buffer(name, tensor.to(device) if moved else tensor, persistent=False)


def registered(evidence: Evidence) -> Iterator[ast.Call]:
    """The calls of `register_buffer` that fixes wrote."""
    for cell in (cell for cell in evidence.program.cells if cell.previous and "register_buffer" in cell.text):
        calls = (node for node in ast.walk(cell.tree) if isinstance(node, ast.Call))
        for call in (call for call in calls if tree.method_name(call) == "register_buffer"):
            if cell.written_for(tree.span(call.func)[1] - 1) is not None and not pasting.is_pasted(call):
                yield call


def unregister(evidence: Evidence, call: ast.Call) -> Fix:
    edit, name, source = DeviceEditor(evidence), tree.constant(call.args[0]), call.args[1]
    edit.replace(
        call, f"{tree.text(tree.receiver(call))}.{name} = {tree.operand(source)}.to({edit.device(call)})"
    )
    owner = getattr(tree.enclosing(call, ast.ClassDef), "name", "")
    live = partial(_unregister_live, evidence, owner, name)
    return edit.fix(f"Keep `{name}` as a plain tensor on the device.", live=live)


def _unregister_live(evidence: Evidence, owner: str, name: str) -> None:
    for layer in evidence.layers():
        if name in layer._buffers and objects.descends_from(type(layer), owner):
            layer._non_persistent_buffers_set.discard(name)
            vars(layer)[name] = layer._buffers.pop(name).to(xla.device())
