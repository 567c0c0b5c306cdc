"""A tensor or a layer is still on the CPU when it meets one on XLA.

The message names no variable. portnb reads the live operands of the operation that failed, follows the stray
one back to where it is made, and moves it there, once.

    -self.mask = torch.ones(n, n).triu(1).bool()
    +self.register_buffer("mask", torch.ones(n, n).triu(1).bool(), persistent=False)

    -return torch.zeros(1, batch, 64)
    +return torch.zeros(1, batch, 64, device=next(self.parameters()).device)

A tensor does not become a buffer, or stay one, where a ported cell lists a model's buffers or converts its dtype.
A batch is moved where it is used, and so is a tensor that shares its memory with an array or a view, or that
earlier code has used on the CPU. A model or a leaf that has worked there moves in place, below that code. A tensor
that learns stays a leaf under its optimizer. Where the user put a value on the CPU with `.cpu()`, or the code
writes to it in place, the other operand comes to it.

What may be `None` or a number in another call moves as `w.to(device) if hasattr(w, "to") else w`. A dict or list
that the model changes is not copied: its tensors move inside the model.

The fix is safe if nothing writes to a copy or to its source and then reads the other. Otherwise it is offered.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from portnb.facts import effects, library, placement
from portnb.fixes import added, copies
from portnb.fixes.device_variable import DeviceEditor
from portnb.live import autograd_trail, moves, objects
from portnb.model import Fix
from portnb.rules import MISSING, Editor, Evidence, Findings, on_error, on_reach, on_source
from portnb.rules.devices import _buffers, _strays
from portnb.rules.devices._relocation import Relocation
from portnb.source import flow, pasting, tree
from portnb.source.program import Program
from portnb.targets import xla

_MIXED = rf"{xla.MIXED_DEVICES}|{library.FAILED_COPY_BACK}"
_SET_DATA = r"set_data\(tensor\).*incompatible tensor type|attempting to assign a gradient with device type"
_GRADIENT = r"invalid gradient at index \d+ - expected (device|type).*(cpu.*but got.*xla|xla.*but got.*cpu)"
MESSAGES = (_MIXED, _SET_DATA, _GRADIENT)
SIGN = "Printing `.device` of each operand of the failing line shows `cpu` for one and `xla:0` for another."
SOURCES = ("https://github.com/pytorch/xla/issues/3108", "https://github.com/pytorch/xla/issues/3226")
_LOSS = re.compile(r"torch\.nn\.(\w+Loss|functional\.\w*(cross_entropy|_loss)\w*)")
_LEARNS = re.compile(r"requires_grad|Parameter\(")
_CONVOLUTION = "torch.nn.modules.conv._ConvNd"
_WEIGHTS = ("weight", "pos_weight")
_TITLE = "A tensor is on the wrong device"


@on_error(_MIXED, phase="general")
def mixed_operands(evidence: Evidence) -> Findings:
    failed = evidence.site.node
    found = _strays.operands(evidence, failed)
    strays = _strays.on_cpu(evidence, found)
    if not strays:
        yield from _inside_a_layer(evidence, found)
        return
    placed = [operand for operand in found if "xla" in operand.devices]
    up, down = Relocation(evidence, placed[0].node), Relocation(evidence)
    for stray in strays:
        up.move(stray.node, stray.value)
    # Another call of the same function may have all on the device.
    follows = isinstance(strays[0].node, ast.Name) and objects.is_tensor(strays[0].value)
    beside = (
        f"{tree.text(strays[0].node)}.device"
        if follows and _is_a_parameter(evidence, strays[0].node)
        else "cpu"
    )
    for operand in () if any(objects.is_module(o.value) for o in placed) else placed:
        down.where_used(operand.node, operand.value, beside)
    ways = [down, up] if _belongs_on_cpu(evidence, failed, strays) else [up, down]
    fixes = [fix for way in ways if (fix := _fix(way))]
    fix = min(fixes, key=lambda fix: fix.safety != "safe", default=None)
    if fix and fix.live and all(objects.is_module(stray.value) for stray in strays):
        fix = replace(fix, live_suffices=True)  # they move in place, for every frame that holds them
    names = " and ".join(f"`{tree.brief(stray.node, 40)}`" for stray in strays)
    verb = "is" if len(strays) == 1 else "are"
    cause = f"{names} {verb} on the CPU, and `{tree.brief(placed[0].node, 40)}` is on XLA."
    yield evidence.finding(failed, _TITLE, cause, fix)


@on_error(r"object has no attribute '(to|cpu)'")
def moved_what_is_no_tensor(evidence: Evidence) -> Findings:
    """A fix saw a tensor there, and a later batch or call has brought something else."""
    move = tree.call_of(evidence.site.node)
    if not move or tree.method_name(move) not in ("to", "cpu") or pasting.is_pasted(move):
        return
    is_written = tree.cell_of(move).written_for(tree.span(move.func)[1] - 1) is not None
    if is_written and added.is_added_move(evidence.program, move) and copies.is_variable(tree.receiver(move)):
        edit = Editor(evidence)
        copies.make_conditional(edit, move, evidence.value(tree.receiver(move)))
        cause = f"An earlier fix moves `{tree.brief(tree.receiver(move), 40)}`, which is not always a tensor."
        yield evidence.finding(move, "A move meets what is no tensor", cause, edit.fix("Move only tensors."))


@on_source(phase="placement")
def buffer_would_change(evidence: Evidence) -> Findings:
    if (calls := list(_buffers.registered(evidence))) and (users := _buffers.users(evidence)):
        whole = placement.of_every_cell(evidence)
        for call in calls:
            cause = f"An earlier fix made a buffer of a plain tensor, which `{tree.brief(users[0])}` would then reach."
            yield evidence.finding(
                call, "A tensor must not be a buffer", cause, _buffers.unregister(whole, call)
            )


def _is_a_parameter(evidence: Evidence, name: Any) -> bool:
    return any(isinstance(binding, ast.arg) for binding in evidence.program.bindings(name.id, name))


def _model_calls(program: Program) -> list[ast.Call]:
    """The calls of what may be a model that their statement is sure to make."""
    forms = (ast.Name, ast.Subscript, ast.Attribute) if program.mentions("Conv") else ast.Name
    calls = (call for call in program.nodes(ast.Call) if call.args and isinstance(call.func, forms))
    calls = (
        call
        for call in calls
        if isinstance(call.func, ast.Name) or not tree.is_self(tree.root_name(call.func))
    )
    certain = (c for c in calls if isinstance(tree.enclosing(c, (ast.stmt, ast.IfExp, ast.BoolOp)), ast.stmt))
    return [
        c
        for c in certain
        if not (program.called(c) or flow.definitions(program, c.func) or program.has_run(c))
    ]


@on_reach(_model_calls, after="no-device")
def input_of_a_model(evidence: Evidence, call: ast.Call) -> Findings:
    """Before the call, where a retry would repeat a hook or lose an iterator's item, or a convolution not fail."""
    model = evidence.value(tree.receiver(call) if tree.method_name(call) == "forward" else call.func)
    given = call.args[0]
    if not objects.is_module(model) or objects.devices_of(model) != {"xla"}:
        return
    if "to" in map(tree.method_name, evidence.program.values(tree.root_name(given) or given)):
        return  # a fix may have just put that line above this one
    value, is_layer = evidence.value(given), type(model).__module__.startswith("torch.nn.")
    kinds = {found.kind for found in effects.values_of(evidence, given)}
    if not (kinds == {"tensor"} or (is_layer and value is MISSING)) or isinstance(given, ast.Starred):
        return
    if not placement.on_device(evidence, given).is_no:
        return
    would_fail = not any(objects.is_instance(layer, _CONVOLUTION) for layer in model.modules())
    if would_fail and effects.can_repeat(effects.of(evidence, tree.statement_of(call))).is_yes:
        return
    code = [evidence.definition(type(layer)) for layer in model.modules() if objects.is_users(type(layer))]
    if any(
        tree.method_name(node) in ("to", "cuda", "type_as")
        for c in filter(None, code)
        for node in ast.walk(c)
    ):
        return  # it may move its input itself
    relocation = Relocation(evidence)
    relocation.move(given, value)
    if (fix := _fix(relocation)) and fix.safety == "safe":
        cause = f"`{tree.brief(given, 40)}` is on the CPU, and `{tree.brief(call.func)}` is on XLA."
        yield evidence.finding(call, _TITLE, cause, fix)


def _apart(stray: ast.expr, placed: ast.expr) -> str:
    return f"`{tree.brief(stray, 40)}` is on the CPU, and `{tree.brief(placed, 40)}` is on XLA."


def _fix(relocation: Relocation, redo: bool = False) -> Fix | None:
    if not relocation.done:
        return None
    summary = ", and ".join(dict.fromkeys(relocation.done))
    return relocation.edit.fix(f"{summary[0].upper()}{summary[1:]}.", live=relocation.live, redo=redo)


def _belongs_on_cpu(evidence: Evidence, failed: ast.AST, strays: list[_strays.Operand]) -> bool:
    """The user brought it there, or it is a data set that is being indexed."""
    for stray in strays:
        origins = [stray.node, *flow.origins(evidence.program, stray.node)]
        if any(tree.method_name(node) == "cpu" for origin in origins for node in ast.walk(origin)):
            return True
    indexed = isinstance(failed, ast.Subscript) and strays[0].node is failed.value
    return indexed and objects.is_tensor(strays[0].value) and strays[0].value.numel() > 2**24


def _inside_a_layer(evidence: Evidence, found: list[_strays.Operand]) -> Findings:
    """Every operand is on XLA, so the stray is something that a library's code holds or makes."""
    if not any("xla" in operand.devices for operand in found):
        return
    for name, variables in reversed(evidence.library_calls()):
        held = {
            **variables,
            **{f"self.{k}": v for k, v in getattr(variables.get("self"), "__dict__", {}).items()},
        }
        strays = [
            key for key, value in held.items() if objects.is_tensor(value) and value.device.type == "cpu"
        ]
        if strays:
            cause = (
                f"What `{tree.brief(evidence.site.node)}` is given is on XLA, but inside it `{name}` uses "
                f"`{strays[0]}`, which is on the CPU. That is not the notebook's code, so portnb does not edit it."
            )
            yield evidence.finding(evidence.site.node, _TITLE, cause)
            return


def _weighted_losses(program: Program) -> list[ast.Call]:
    """The calls of a loss that was given weights."""
    weighted = [
        call
        for call in program.nodes(ast.Call)
        if _LOSS.fullmatch(program.called(call))
        and (
            any(word.arg in _WEIGHTS for word in call.keywords)
            or (call.args and "Loss" in program.called(call))
        )
    ]
    if not weighted:
        return []
    modules = [c for c in program.nodes(ast.Call) if {*flow.origins(program, c.func)} & {*weighted}]
    return [call for call in weighted if "functional" in program.called(call)] + modules


@on_reach(_weighted_losses)
def weights_of_a_loss(evidence: Evidence, call: ast.Call) -> Findings:
    """The forward pass takes them from the CPU without complaint, and uploads them at every step or ignores them."""
    given = [word.value for word in call.keywords if word.arg in _WEIGHTS] or [call.func]
    others = [node for argument in call.args for node in ast.walk(argument) if isinstance(node, ast.expr)]
    moved = (isinstance(n, ast.Call) and placement.destination(evidence, n) == "xla" for n in others)
    value = evidence.value(given[0])
    is_made_here = given[0] is call.func and bool(_LOSS.fullmatch(evidence.program.called(call.func)))
    is_made_here = is_made_here and not placement.on_device(evidence, call.func).is_yes
    if not (is_made_here or objects.devices_of(value) == {"cpu"}):
        return
    if any(moved) or any("xla" in objects.devices_of(evidence.value(node)) for node in others):
        relocation = Relocation(evidence)
        relocation.move(given[0], value)
        cause = (
            f"The weights in `{tree.brief(given[0], 40)}` are on the CPU, and the loss is computed on XLA."
        )
        if fix := _fix(relocation):
            yield evidence.finding(call, _TITLE, cause, fix)


@on_reach(lambda program: program.methods("log_prob"))
def distribution(evidence: Evidence, call: ast.Call) -> Findings:
    """A prior on the CPU takes XLA values without complaint, and then breaks the backward pass."""
    node = tree.receiver(call)
    parts, given = list(_distributions_in(evidence.value(node))), tree.argument(call, 0, "value")
    held = [tensor for part in parts for tensor in objects.tensors_in(vars(part))]
    if not any(t.dim() for t in held) or any(t.requires_grad or t.is_xla for t in held):
        return
    tensors = list(_built_from(evidence, node))
    if not (tensors and given and placement.on_device(evidence, given).is_yes):
        return
    edit = DeviceEditor(evidence)
    for tensor in tensors:
        copies.to_device(edit, tensor)

    def live() -> None:
        for part in parts:
            vars(part).update(moves.moved(vars(part), xla.device()))

    cause = (
        f"The distribution `{tree.brief(node, 40)}` is on the CPU, and the values that it scores are on XLA."
    )
    yield evidence.finding(call, _TITLE, cause, edit.fix("Build it on the device.", live=live))


def _distributions_in(value: Any) -> Iterator[Any]:
    """A distribution and those that it is made of, as a mixture is."""
    if objects.is_instance(value, "torch.distributions.Distribution"):
        yield value
        yield from (inner for part in vars(value).values() for inner in _distributions_in(part))


def _built_from(evidence: Evidence, node: ast.expr) -> Iterator[ast.expr]:
    """The tensors that a distribution, and each one inside it, is given where it is made."""
    program = evidence.program
    made = [o for o in flow.origins(program, node) if program.called(o).startswith("torch.distributions.")]
    for argument in tree.arguments(made[0]) if len(made) == 1 and isinstance(made[0], ast.Call) else ():
        if inner := list(_built_from(evidence, argument)):
            yield from inner
        elif any(value.kind == "tensor" for value in effects.values_of(evidence, argument)):
            yield argument


@on_error(_SET_DATA)
def assigned_data(evidence: Evidence) -> Findings:
    statement = evidence.site.statement
    target = statement.targets[0] if isinstance(statement, ast.Assign) else None
    if not (isinstance(statement, ast.Assign) and isinstance(target, ast.Attribute)):
        return
    owner, value = evidence.value(target.value), evidence.value(statement.value)
    if objects.is_tensor(owner) and objects.is_tensor(value) and owner.device != value.device:
        edit = Editor(evidence)
        copies.to_device(edit, statement.value, f"{tree.operand(target.value)}.device")
        cause = (
            f"`{tree.brief(target.value)}` is on {owner.device}, and its `.{target.attr}` cannot be set to "
            f"`{tree.brief(statement.value, 40)}`, which is on {value.device}."
        )
        yield evidence.finding(statement, _TITLE, cause, edit.fix("Move the new values to its device first."))


@on_reach(lambda program: program.calls("torch.nn.utils.vector_to_parameters"))
def assigned_vector(evidence: Evidence, call: ast.Call) -> Findings:
    """Before the call, which would use up its iterator of parameters."""
    vector, weights = tree.argument(call, 0, "vec"), tree.argument(call, 1, "parameters")
    if not (vector and weights):
        return
    if placement.on_device(evidence, vector).is_no and placement.on_device(evidence, weights).is_yes:
        relocation = Relocation(evidence)
        relocation.where_used(vector, evidence.value(vector))
        yield evidence.finding(call, _TITLE, _apart(vector, weights), _fix(relocation))


def _learning_operands(program: Program) -> list[ast.expr]:
    parts = (part for node in program.nodes(ast.BinOp) for part in (node.left, node.right))
    return [part for part in parts if any(_LEARNS.search(tree.text(made)) for made in program.values(part))]


@on_reach(_learning_operands)
def learnable_operand(evidence: Evidence, node: ast.expr) -> Findings:
    """Before the arithmetic, so that the step need not be redone when its backward pass fails."""
    leaf, operation = evidence.value(node), tree.parent(node)
    is_stray = objects.is_tensor(leaf) and leaf.is_cpu and leaf.is_leaf and leaf.requires_grad and leaf.ndim
    if is_stray and isinstance(operation, ast.BinOp) and placement.on_device(evidence, operation).is_yes:
        relocation = Relocation(evidence)
        if relocation.make_learnable(node, leaf):
            cause = (
                f"`{tree.brief(node, 40)}` learns and is on the CPU, and `{tree.brief(operation)}` is on XLA."
            )
            yield evidence.finding(node, _TITLE, cause, _fix(relocation))


@on_error(_GRADIENT)
def given_gradient(evidence: Evidence) -> Findings:
    """The one that a backward pass starts from, as in `grad_outputs=torch.ones(scores.size())`."""
    call = evidence.site.node
    output = autograd_trail.differentiated(evidence.program, call)
    if not (isinstance(call, ast.Call) and output and objects.devices_of(evidence.value(output)) == {"xla"}):
        return
    places = {"torch.autograd.grad": (2, "grad_outputs"), "torch.autograd.backward": (1, "grad_tensors")}
    given = tree.argument(call, *places.get(evidence.program.called(call), (0, "gradient")))
    relocation = Relocation(evidence, output)
    for part in _strays.unpacked(given) if given else ():
        value = evidence.value(part)
        if any(tensor.is_cpu and tensor.dim() for tensor in objects.tensors_in(value)):
            relocation.move(part, value)
    if given and (fix := _fix(relocation)):
        yield evidence.finding(call, _TITLE, _apart(given, output), fix)


@on_error(_GRADIENT, phase="general")
def learnable_tensor(evidence: Evidence) -> Findings:
    """`+ - * /` take a CPU tensor without complaint, and only its gradient has nowhere to go."""
    losses = [t for o in _strays.operands(evidence, evidence.site.node) for t in objects.tensors_in(o.value)]
    leaves = _cpu_leaves([loss.grad_fn for loss in losses])
    relocation, names = Relocation(evidence), []
    if not leaves:
        cause = "The forward pass took a tensor from the CPU without complaint, and the backward pass cannot."
        yield evidence.finding(evidence.site.node, _TITLE, cause)
    # A model's weights move with it, and not through a list that holds them too.
    models = [m for m in objects.modules(evidence.variables).values() if objects.devices_of(m) == {"cpu"}]
    weights = set(objects.tensors_in(models))
    for node in evidence.program.nodes(ast.Name, ast.Attribute):
        value = evidence.value(node) if isinstance(node.ctx, ast.Load) else None  # type: ignore[attr-defined]
        if isinstance(node, ast.Attribute) and not objects.is_tensor(value) and tree.is_self(node.value):
            value = next((leaf for leaf in leaves if _is_attribute(evidence, leaf, node.attr)), None)
        held, move = set(objects.tensors_in(value, 1)), relocation.make_learnable
        if isinstance(node, ast.Name) and any(value is model for model in models):
            move = relocation.where_made
        elif (
            objects.is_module(value)
            or objects.is_optimizer(value)
            or (held & weights and not objects.is_tensor(value))
        ):
            continue
        if held.intersection(leaves) and move(node, value):
            leaves = [leaf for leaf in leaves if leaf not in held]
            names.append(f"`{tree.brief(node, 40)}`")
    if names or leaves:
        cause = (
            f"{' and '.join(names) or 'A tensor that learns'} stayed on the CPU. Arithmetic with XLA tensors accepts "
            "that, but `backward()` then has a gradient on XLA for a tensor that is not there."
        )
        yield evidence.finding(evidence.site.node, _TITLE, cause, _fix(relocation, redo=True))


def _is_attribute(evidence: Evidence, leaf: Any, name: str) -> bool:
    models = objects.modules(evidence.variables).values()
    return any(vars(module).get(name) is leaf for model in models for module in model.modules())


def _cpu_leaves(roots: list[Any]) -> list[Any]:
    """The CPU tensors that gradients reach without a move on the way."""
    leaves, seen = [], set()
    while roots:
        node = roots.pop()
        if node is None or node in seen or "ToCopy" in node.name():
            continue
        seen.add(node)
        if hasattr(node, "variable") and node.variable.device.type == "cpu":
            leaves.append(node.variable)
        roots += [following for following, _ in node.next_functions]
    return leaves
