"""`torch.utils.checkpoint` fails on XLA with "module 'torch' has no attribute 'xla'".

It looks for a device module that XLA does not have. torch-xla has its own `checkpoint`, but that refuses
`use_reentrant=False`, without which the weights get no gradient when the input needs none, and keyword arguments. The
pasted function is torch's, with XLA's random state, and a barrier that stops the compiler from undoing the
recomputation:

    -hidden = checkpoint(block, batch, use_reentrant=False)
    +hidden = checkpoint_on_xla(block, batch, use_reentrant=False)

`checkpoint_sequential` is ported in the same way. Libraries make that call themselves, so where one is told to
checkpoint, a line has them all call the pasted function:

    +use_xla_checkpoints()
     model.gradient_checkpointing_enable()

The fix is safe: gradients are the same, under dropout too, and activations are still recomputed.
"""

from __future__ import annotations

import ast
from functools import partial

from portnb.facts import library_objects
from portnb.fixes.reclassing import recipe_object
from portnb.live import objects
from portnb.model import Finding
from portnb.rules import Editor, Evidence, Findings, on_error, on_reach, on_source
from portnb.rules.refusals._shared import refused
from portnb.source import flow, pasting, tree

MESSAGES = (
    "module 'torch' has no attribute 'xla'",
    "torch has no module of `xla`",
    "XLA currently does not support use_reentrant",
)
SIGN = "The traceback passes through `checkpoint`."
SOURCES = ("https://github.com/aws-neuron/aws-neuron-sdk/issues/1317",)
_STOCK = ("torch.utils.checkpoint.checkpoint", "torch.utils.checkpoint.checkpoint_sequential")
_TITLE = "This checkpoint cannot run on XLA"
_SWITCHES = (
    *("gradient_checkpointing_enable", "activation_checkpointing_enable"),  # transformers
    *("enable_gradient_checkpointing", "set_grad_checkpointing"),  # diffusers and timm
)
_FLAGS = ("gradient_checkpointing", "activation_checkpointing", "grad_checkpointing")
_FOR_LIBRARIES = "checkpointing.use_xla_checkpoints"


@on_source()
def stock_checkpoint(evidence: Evidence) -> Findings:
    program = evidence.program
    own = program.calls("torch_xla.utils.checkpoint.checkpoint")
    unsupported = [c.func for c in own if tree.constant(tree.argument(c, None, "use_reentrant")) is False]
    for node in refused(evidence, [*program.references(*_STOCK), *unsupported], "AttributeError"):
        if pasting.is_pasted(node):
            continue
        edit, name = Editor(evidence), program.qualified(node).rpartition(".")[2]
        edit.replace(node, edit.recipe(f"checkpointing.{name}_on_xla", node))
        reason = (
            "refuses `use_reentrant=False`"
            if node in unsupported
            else "looks for `torch.xla`, which does not exist"
        )
        fix = edit.fix("Use a checkpoint that knows XLA.")
        yield evidence.finding(node, _TITLE, f"`{tree.brief(node)}` {reason}.", fix)


@on_source()
def switched_on_in_a_library(evidence: Evidence) -> Findings:
    program = evidence.program
    switches = [
        call
        for call in program.methods(*_SWITCHES)
        if not flow.callees(program, call) and tree.constant(tree.argument(call, 0, "enable")) is not False
    ]
    for call in library_objects.constructions(evidence, "arguments", "model", "settings"):
        flags = [evidence.known_value(word.value) for word in call.keywords if word.arg in _FLAGS]
        by_default = any(name[:4] == "trl." for name in library_objects.lineage(evidence, call.func))
        switches += [call] if (True in flags if flags else by_default) else []
    if switches and library_objects.reaches_xla(evidence):
        yield from _for_libraries(evidence, min(switches, key=program.order))


@on_reach(lambda program: program.methods("train", "fit") if library_objects.are_used(program) else [])
def before_a_trainer_starts(evidence: Evidence, call: ast.Call) -> Findings:
    """However it was turned on. A trainer that has failed cannot be started again in place."""
    trainer = evidence.value(tree.receiver(call))
    if library_objects.of_value(trainer) in ("trainer", "lightning") and library_objects.reaches_xla(
        evidence
    ):
        holders = [getattr(trainer, "args", trainer), *_layers(evidence)]
        if any(vars(holder).get(flag) is True for holder in holders for flag in _FLAGS):
            yield from _for_libraries(evidence, call)


@on_error("|".join(MESSAGES), phase="explanation")
def still_refused(evidence: Evidence) -> Findings:
    if any(".utils.checkpoint." in name for name, _ in evidence.library_calls()):
        yield from list(stock_checkpoint(evidence)) or _for_libraries(evidence, evidence.site.node)


def _layers(evidence: Evidence) -> list[object]:
    values = (value for _, value in objects.user_variables(evidence.variables))
    trained = [vars(value).get("model") for value in values if library_objects.of_value(value) == "trainer"]
    return [*evidence.layers(), *(m for model in filter(objects.is_module, trained) for m in model.modules())]


def _for_libraries(evidence: Evidence, at: ast.AST) -> list[Finding]:
    program, edit = evidence.program, Editor(evidence)
    if any(cell.has_code(r"use_xla_checkpoints\(\)") for cell in (*program.cells, tree.cell_of(at))):
        return []
    # A library keeps the function that it finds when it is switched on, and that place may not be known.
    own = [s for s in program.statements if not isinstance(s, (ast.Import, ast.ImportFrom, *tree.SCOPES))]
    place = min([*own, tree.top_statement(at)], key=program.order) if evidence.ran else tree.top_statement(at)
    edit.before(place, f"{edit.recipe(_FOR_LIBRARIES, place)}()")
    live = partial(_switch, evidence) if evidence.namespace is not None else None
    cause = f"`{tree.brief(at)}` has a library call `torch.utils.checkpoint`, which does not know XLA."
    return [evidence.finding(at, _TITLE, cause, edit.fix("Give it a checkpoint that does.", live=live))]


def _switch(evidence: Evidence) -> None:
    stock = objects.lookup(_STOCK[0])
    recipe_object(_FOR_LIBRARIES, evidence.namespace)()
    for fields in map(vars, _layers(evidence)):
        if isinstance(kept := fields.get("_gradient_checkpointing_func"), partial) and kept.func is stock:
            fields["_gradient_checkpointing_func"] = partial(objects.lookup(_STOCK[0]), **kept.keywords)
