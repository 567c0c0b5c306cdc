"""A copy of weights shares their buffer on the device, and a later update of either deletes it.

     average.load_state_dict(model.state_dict())
    +for tensor in average.state_dict().values():
    +    tensor.copy_(tensor * 1)  # on XLA only a result has its own memory

On XLA `copy_` hands over the source's buffer. If the step then ends without an update, as when gradients are
accumulated, both go on holding it. The next update in place gives that buffer to its result, and reading the other
tensor fails with `buffer is deleted`.

The fix is safe: it changes no value, of any dtype.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from portnb.facts import effects, gpu, placement, training
from portnb.rules import Editor, Evidence, Findings, on_error, on_source
from portnb.source import flow, pasting, tree

_DELETED = r"Check failed: !buffer->IsDeleted\(\)"
MESSAGES = (_DELETED,)
SIGN = "Weights were copied, as into an average or a target network, and a step ended before either changed."
_HELD = (ast.Name, ast.Attribute, ast.Subscript)
_REMARK = "# on XLA only a result has its own memory"
_TITLE = "A copy of the weights shares their buffer"


@on_source(phase="reads")
def copy_between_updates(evidence: Evidence) -> Findings:
    if not (copies := list(_copies(evidence))) or not placement.uses_xla(evidence):
        return
    if not any(any(gpu.conditions(step)) for step in training.optimizer_steps(evidence)):
        return  # each step updates the weights, and so parts them from their copy
    for copy in copies:
        if placement.on_device(evidence, copy.args[0]).is_no:
            continue
        edit, receiver = Editor(evidence), tree.receiver(copy)
        if tree.method_name(copy) == "copy_":
            edit.replace(copy.args[0], f"{tree.operand(copy.args[0])} * 1")
        elif isinstance(tree.parent(copy), ast.Expr) and effects.of(evidence, receiver).only().is_yes:
            each = edit.fresh("tensor", copy)
            head = f"for {each} in {tree.operand(receiver)}.state_dict().values():"
            edit.after(copy, f"{head}\n    {each}.copy_({each} * 1)  {_REMARK}")
        cause = (
            f"After `{tree.brief(copy)}` both hold one buffer on the device, which the next update deletes."
        )
        fix = edit.fix("Give the copy its own memory.") if edit.edits else None
        yield evidence.finding(copy, _TITLE, cause, fix)


@on_error(_DELETED)
def deleted_buffer(evidence: Evidence) -> Findings:
    cause = (
        "A copy, as by `copy_` or `load_state_dict`, held its source's buffer on the device, and an update of one has "
        "deleted it for the other. Its values are lost. Keep saved weights on the CPU, or copy `source * 1`."
    )
    yield evidence.finding(evidence.site.node, _TITLE, cause)


def _copies(evidence: Evidence) -> Iterator[ast.Call]:
    """The calls that give one model the weights of another, as they are."""
    program = evidence.program
    for call in program.methods("load_state_dict", "update_parameters", "copy_"):
        if not call.args or pasting.is_pasted(call) or _is_separated(call):
            continue
        given, name = call.args[0], tree.method_name(call)
        if name == "copy_":
            loops = (loop for loop in tree.loops_around(call)[:1] if isinstance(loop, ast.For))
            is_plain = isinstance(given, _HELD) or tree.method_name(given) in ("detach", "clone", "to")
            yield from (call for loop in loops if is_plain and "parameters()" in tree.text(loop.iter))
        elif name == "update_parameters":
            yield from () if flow.methods_named(program, name) else [call]
        elif isinstance(state := program.value(given), ast.Call) and tree.method_name(state) == "state_dict":
            kinds = {value.kind for value in effects.values_of(evidence, tree.receiver(call))}
            if kinds == {"module"} and not tree.same(tree.receiver(state), tree.receiver(call)):
                yield call


def _is_separated(copy: ast.Call) -> bool:
    block = tree.block_of(statement := tree.statement_of(copy))
    loops = [item for item in block[block.index(statement) + 1 :][:1] if isinstance(item, ast.For)]
    return any(tree.text(loop.body[0]).endswith("* 1)") for loop in loops)
