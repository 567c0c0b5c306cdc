"""`.type(...)` with a tensor type names a device as well as a dtype.

An XLA tensor's `.type()` is a name that `.type(...)` refuses, and `torch.LongTensor` is a CPU type, so a cast
to it undoes the move that came just before.

    -ranks = ranks.type(logits.type())
    -labels = labels.to(device).type(torch.LongTensor)
    +ranks = ranks.to(logits)
    +labels = labels.to(device).to(torch.int64)

`isinstance(x, torch.FloatTensor)` is false on XLA, so it gains a test of the dtype. `x.type()` loses its `xla.`
where it is compared with such a name.

A cast to a CPU type stays unless the tensor was just sent to the device, and it stays on the way to NumPy
or beside another tensor that is on the CPU.

The fix is safe: the dtype and the values are the same. Where the type's name was kept in a variable, the fix
writes down the dtype that it held, and is only offered.
"""

from __future__ import annotations

import ast
import re

from portnb.facts import effects, placement
from portnb.fixes.catch_up import catch_up
from portnb.rules import Editor, Evidence, Findings, on_error, on_reach, on_source
from portnb.rules.cuda import _gpu, _moves
from portnb.source import flow, tree
from portnb.source.program import Program

SOURCES = ("https://github.com/pytorch/xla/issues/1772",)
_TITLE = "XLA tensors have no type to cast to"
_FALSE = "A test of the tensor's type is always false"


@on_source(phase="placement", after="cuda-move")
def casts_by_type(evidence: Evidence) -> Findings:
    program = evidence.program
    for call in program.methods("type"):
        given = tree.argument(call, 0, "dtype")
        if not given or flow.methods_named(program, "type") or flow.is_guarded(program, call, "ValueError"):
            continue
        edit = Editor(evidence)
        if (model := _tensor_whose_type(program, given)) and placement.uses_xla(evidence):
            _cast(edit, call, tree.text(model))
            cause = f"On XLA `{tree.brief(given)}` is a name that `.type` refuses."
            yield evidence.finding(call, _TITLE, cause, edit.fix("Take the other tensor's dtype and device."))
        elif (name := _cpu_type(program, given)) and _undoes_a_move(evidence, call):
            _cast(edit, call, edit.name(f"torch.{_moves.DTYPES[name]}", call))
            cause = f"`{name}` is a CPU type, so `{tree.brief(call)}` takes the tensor off the device again."
            fix = edit.fix("Change only the dtype.", live=catch_up(edit, [call]))
            yield evidence.finding(call, "The cast undoes the move", cause, fix)


@on_error(r"invalid type: 'torch\.xla\.\w+Tensor'")
def refused_type(evidence: Evidence) -> Findings:
    call, name = evidence.site.node, re.findall(r"torch\.xla\.(\w+)", evidence.message)[0]
    if not isinstance(call, ast.Call) or tree.method_name(call) != "type" or name not in _moves.DTYPES:
        return
    edit, given = Editor(evidence), tree.argument(call, 0, "dtype")
    if given and (model := _tensor_whose_type(evidence.program, given)):
        _cast(edit, call, tree.text(model))
        fix = edit.fix("Take the other tensor's dtype and device.")
    else:
        dtype = edit.name(f"torch.{_moves.DTYPES[name]}", call)
        _cast(edit, call, f"{_moves.device(edit, call)}, {dtype}")
        fix = edit.offer("Name the device and the dtype.", f"It assumes that the type is always `{dtype}`.")
    yield evidence.finding(call, _TITLE, f"`{tree.brief(call)}` was given `torch.xla.{name}`.", fix)


def _type_tests(program: Program) -> list[ast.Call]:
    calls = (call for call in program.calls("isinstance") if len(call.args) == 2)
    return [call for call in calls if any(_cpu_type(program, kind) for kind in _alternatives(call.args[1]))]


def _alternatives(kinds: ast.expr) -> list[ast.expr]:
    return kinds.elts if isinstance(kinds, ast.Tuple) else [kinds]


@on_reach(_type_tests)
def test_of_type(evidence: Evidence, call: ast.Call) -> Findings:
    program, (tested, kinds) = evidence.program, call.args
    if program.has_run(call) or not placement.on_device(evidence, tested).is_yes:
        return
    edit, text = Editor(evidence), tree.operand(tested)
    edit.require(effects.can_repeat(effects.of(evidence, tested)))
    names = filter(None, (_cpu_type(program, kind) for kind in _alternatives(kinds)))
    dtypes = ", ".join(edit.name(f"torch.{_moves.DTYPES[name]}", call) for name in names)
    if f"{text}.dtype in" not in tree.text(tree.statement_of(call)):
        edit.wrap(
            call, "(", f" or {edit.name('torch.is_tensor', call)}({text}) and {text}.dtype in [{dtypes}])"
        )
        cause = f"`{tree.brief(kinds)}` names a device too, so `{tree.brief(call)}` is false on XLA."
        yield evidence.finding(call, _FALSE, cause, edit.fix("Test the dtype."))


@on_source(phase="placement")
def names_of_types(evidence: Evidence) -> Findings:
    program = evidence.program
    for test in program.nodes(ast.Compare) if program.methods("type") else ():
        sides = [
            program.value(part) for side in tree.operands(test) for part in getattr(side, "elts", [side])
        ]
        is_named = any(_cpu_type(program, side) for side in sides if isinstance(side, ast.Constant))
        for asked in (s for s in sides if isinstance(s, ast.Call) and tree.method_name(s) == "type"):
            if (
                is_named
                and placement.uses_xla(evidence)
                and not placement.on_device(evidence, tree.receiver(asked)).is_no
            ):
                (edit := Editor(evidence)).append(asked, '.replace("xla.", "")')
                cause = f"On XLA `{tree.brief(asked)}` names the device too, as in `torch.xla.FloatTensor`."
                yield evidence.finding(test, _FALSE, cause, edit.fix("Leave the device out."))


def _cast(edit: Editor, call: ast.Call, arguments: str) -> None:
    edit.splice(call, tree.span(call.func)[1] - len("type"), tree.span(call)[1], f"to({arguments})")


def _tensor_whose_type(program: Program, given: ast.expr) -> ast.expr | None:
    """`y` for `y.type()`, also through a variable while `y` is still the same."""
    value = program.value(given)
    if not isinstance(value, ast.Call) or tree.method_name(value) != "type" or value.args or value.keywords:
        return None
    root = tree.root_name(value)
    same = root and program.bindings(root.id, root) == program.bindings(root.id, given)
    return tree.receiver(value) if value is given or same else None


def _cpu_type(program: Program, given: ast.expr) -> str:
    names = {str(tree.constant(o, program.qualified(o))) for o in flow.origins(program, given)}
    name = names.pop().removeprefix("torch.") if len(names) == 1 else ""
    return name if name in _moves.DTYPES else ""


def _undoes_a_move(evidence: Evidence, call: ast.Call) -> bool:
    program, tensor = evidence.program, tree.receiver(call)
    made = [*program.values(tensor), tensor][0] if isinstance(tensor, ast.Name) else tensor
    calls = (node for node in ast.walk(made) if isinstance(node, ast.Call) and isinstance(made, ast.Call))
    is_moved = any(placement.device_argument(program, node) for node in calls)
    return (
        is_moved and placement.on_device(evidence, made).value is True and not _goes_to_host(evidence, call)
    )


def _goes_to_host(evidence: Evidence, call: ast.Call) -> bool:
    program = evidence.program
    uses: list[ast.AST] = [call]
    uses += [name for name in program.nodes(ast.Name) if call in program.values(name)]
    return any(
        {"numpy", "cpu"} & {*_gpu.chained(use)}
        or program.called(tree.parent(use)).startswith("numpy.")
        or any(_is_on_host(evidence, other) for other in _other_operands(use))
        for use in uses
    )


def _other_operands(node: ast.AST) -> list[ast.expr]:
    """What a value meets in the expression around it."""
    found: list[ast.expr] = []
    for around in tree.ancestors(node):
        if isinstance(around, (ast.BinOp, ast.Compare)):
            found += [part for part in ast.iter_child_nodes(around) if isinstance(part, ast.expr)]
        elif isinstance(around, ast.Call):
            found += [*around.args, *([tree.receiver(around)] if tree.method_name(around) else [])]
        elif not isinstance(around, (ast.Attribute, ast.Subscript)):
            break
    return [part for part in found if not tree.contains(part, node)]


def _is_on_host(evidence: Evidence, node: ast.expr) -> bool:
    kinds = {value.kind for value in effects.values_of(evidence, node)}
    return kinds == {"tensor"} and placement.on_device(evidence, node).is_no
