"""A copy of weights shares their buffer on the device, and a later update of either deletes it.

     average.load_state_dict(model.state_dict())
    +for tensor in average.state_dict().values():
    +    tensor.copy_(tensor * 1)  # on XLA only a result has its own memory

On XLA `copy_` hands over the source's buffer. If a step then ends without an update, as in evaluation or when
gradients are accumulated, both go on holding it. The next update in place gives that buffer to its result, and
reading the other tensor fails with `buffer is deleted`. So a teacher is lost to its student, and the best weights to
the model that they were restored to. A copy that training follows at once is left alone.

The fix is safe: it changes no value, of any dtype.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from portnb.facts import dataflow, effects, gpu, placement, training
from portnb.rules import Editor, Evidence, Findings, on_error, on_source
from portnb.source import flow, pasting, scopes, tree
from portnb.source.program import Program

_DELETED = r"Check failed: !buffer->IsDeleted\(\)"
_NO_VALUE = r"Check failed: handle->HasValue\(\)"  # of a deleted buffer, and of a step that failed
MESSAGES = (_DELETED,)
SIGN = "Weights were copied, as into an average or a target network, and a step ended before either changed."
_HELD = (ast.Name, ast.Attribute, ast.Subscript)
_STATEMENTS = (ast.Expr, ast.Assign)
_REMARK = "# on XLA only a result has its own memory"
_TITLE = "A copy of the weights shares their buffer"


@on_source(phase="reads")
def copy_between_updates(evidence: Evidence) -> Findings:
    if not (copies := list(_copies(evidence))) or not placement.uses_xla(evidence):
        return
    for copy in copies:
        edit, receiver = Editor(evidence), tree.receiver(copy)
        is_on_host = placement.on_device(evidence, receiver).is_no or _is_from_host(evidence, copy)
        if is_on_host or _is_updated_first(evidence, copy):
            continue
        if tree.method_name(copy) == "copy_":
            edit.replace(_source(copy), f"{tree.operand(_source(copy))} * 1")
        elif isinstance(tree.parent(copy), _STATEMENTS) and effects.of(evidence, receiver).only().is_yes:
            each = edit.fresh("tensor", copy)
            head = f"for {each} in {tree.operand(receiver)}.state_dict().values():"
            edit.after(copy, f"{head}\n    {each}.copy_({each} * 1)  {_REMARK}")
        cause = (
            f"After `{tree.brief(copy)}` both hold one buffer on the device, which the next update deletes."
        )
        fix = edit.fix("Give the copy its own memory.") if edit.edits else None
        yield evidence.finding(copy, _TITLE, cause, fix)


@on_error(_NO_VALUE)
def read_of_deleted_buffer(evidence: Evidence) -> Findings:
    if any(_copies(placement.of_every_cell(evidence))):
        yield from deleted_buffer(evidence)


@on_error(_DELETED)
def deleted_buffer(evidence: Evidence) -> Findings:
    cause = (
        "A copy, as by `copy_` or `load_state_dict`, held its source's buffer on the device, and an update of one has "
        "deleted it for the other. Its values are lost. Keep saved weights on the CPU, or copy `source * 1`."
    )
    yield evidence.finding(evidence.site.node, _TITLE, cause)


def _copies(evidence: Evidence) -> Iterator[ast.Call]:
    """The calls that give a model the weights of another, or of a snapshot, as they are."""
    program = evidence.program
    for call in program.methods("load_state_dict", "update_parameters", "copy_"):
        if not tree.arguments(call) or pasting.is_pasted(call) or _is_separated(call):
            continue
        given, name = _source(call), tree.method_name(call)
        if name == "copy_":
            loops = (loop for loop in tree.loops_around(call)[:1] if isinstance(loop, ast.For))
            is_plain = isinstance(given, _HELD) or tree.method_name(given) in ("detach", "clone", "to")
            yield from (call for loop in loops if is_plain and "parameters()" in tree.text(loop.iter))
        elif name == "update_parameters":
            yield from () if flow.methods_named(program, name) else [call]
        elif {value.kind for value in effects.values_of(evidence, tree.receiver(call))} == {"module"}:
            owners = [tree.receiver(o) for o in flow.origins(program, given) if _is_state_dict(o)]
            is_of_another = any(not tree.same(owner, tree.receiver(call)) for owner in owners)
            if is_of_another or (_restores(program, call) and not _is_last_use(program, given)):
                yield call


def _source(copy: ast.Call) -> ast.expr:
    return tree.argument(copy, 0, "state_dict") or tree.arguments(copy)[0]


def _is_state_dict(node: ast.AST) -> bool:
    return tree.method_name(node) == "state_dict"


def _restores(program: Program, copy: ast.Call) -> bool:
    """For a load of `deepcopy(model.state_dict())`, or of a dict of clones."""
    made = (origin for origin in flow.origins(program, _source(copy)) if not _is_state_dict(origin))
    return any(_is_state_dict(node) for origin in made for node in tree.walk(origin))


def _is_from_host(evidence: Evidence, copy: ast.Call) -> bool:
    """A snapshot that was taken before a fix moved its model is on the CPU only in this session."""
    program, given = evidence.program, _source(copy)
    made = (node for origin in flow.origins(program, given) for node in tree.walk(origin))
    goals = (placement.destination(evidence, node) for node in made if isinstance(node, ast.Call))
    is_earlier = _restores(program, copy) and any(map(program.has_run, flow.origins(program, given)))
    return placement.on_device(evidence, given).is_no and (not is_earlier or "cpu" in goals)


def _is_last_use(program: Program, given: ast.expr) -> bool:
    """For a variable that ends with its function, and is not read again."""
    if not isinstance(given, ast.Name) or not (function := tree.function_of(given)):
        return False
    bindings = program.bindings(given.id, given)
    is_local = given.id in scopes.bound_in(function) and not any(isinstance(b, ast.arg) for b in bindings)
    is_read_once = all(use is given for binding in bindings for use in dataflow.uses(program, binding))
    return is_local and is_read_once and not tree.loops_around(given)


def _is_updated_first(evidence: Evidence, copy: ast.Call) -> bool:
    """Whether the next step to end surely trains, and so parts the weights from their copy."""
    program, steps = evidence.program, training.steps(evidence)
    if any(any(gpu.conditions(step)) for step in training.optimizer_steps(evidence)):
        return False
    start = tree.loops_around(copy)[0] if tree.method_name(copy) == "copy_" else tree.statement_of(copy)
    if (loops := training.nearest_loops(program, start)) and all(loop in steps for loop in loops):
        return not _restores(program, copy)  # a restore takes the place of its step's update
    following = tree.block_of(start)[tree.block_of(start).index(start) + 1 :]
    while following:
        statement, *following = following
        if statement in steps and isinstance(statement, tree.LOOPS):
            return True
        if isinstance(statement, tree.LOOPS):
            following = statement.body
        elif any(
            isinstance(n, tree.LOOPS) or training.is_sync(program, n) for n in flow.runs(program, [statement])
        ):
            break
    return False


def _is_separated(copy: ast.Call) -> bool:
    block = tree.block_of(statement := tree.statement_of(copy))
    loops = [item for item in block[block.index(statement) + 1 :][:1] if isinstance(item, ast.For)]
    return any(tree.text(loop.body[0]).endswith("* 1)") for loop in loops)
