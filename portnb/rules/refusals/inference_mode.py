"""`torch.inference_mode` fails on XLA.

XLA tensors keep a version counter for their views, which inference mode forbids. So the first `view`,
`flatten`, slice or linear layer raises "Cannot set version_counter for inference tensor".

    -with torch.inference_mode():
    +with torch.no_grad():

Functions that it decorated in earlier cells change too. Code that never meets XLA is left alone. A library's
functions and methods that turn it on, as a `SentenceTransformer`'s do, get `no_grad` from a pasted function:

    -model = SentenceTransformer(name, device=device)
    +model = without_inference_mode(SentenceTransformer(name, device=device))

The fix is safe: `no_grad` gives the same values, and also records no gradients.
"""

from __future__ import annotations

import ast
import sys
from functools import partial

from portnb.facts import library_objects
from portnb.fixes import wrapping
from portnb.live import objects
from portnb.live.moves import Variable
from portnb.model import Finding, Undo
from portnb.rules import Editor, Evidence, Findings, on_error, on_source
from portnb.rules.refusals._shared import made_earlier, refused
from portnb.source import pasting, tree

SOURCES = ("https://github.com/cambrian-mllm/cambrian/issues/76",)
_NAMES = ("torch.inference_mode", "torch.autograd.inference_mode", "torch.autograd.grad_mode.inference_mode")
_TITLE = "XLA cannot run in inference mode"
_RECIPE = "libraries.without_inference_mode"
_FORBIDS = "which forbids the version counter that views of XLA tensors keep."


@on_source()
def inference_mode(evidence: Evidence) -> Findings:
    for node in refused(evidence, evidence.program.references(*_NAMES)):
        call = tree.call_of(node)
        if not call or tree.constant(tree.argument(call, 0, "mode")) is not False:
            yield from [] if pasting.is_pasted(node) else [_finding(evidence, node)]


@on_source()
def in_an_encoder(evidence: Evidence) -> Findings:
    for call in library_objects.constructions(evidence, "encoder"):
        if not wrapping.is_wrapped(call, _RECIPE) and library_objects.reaches_xla(evidence):
            live = wrapping.wrap(edit := Editor(evidence), call, _RECIPE)
            cause = f"`{tree.brief(call)}` predicts under `torch.inference_mode`, {_FORBIDS}"
            yield evidence.finding(call, _TITLE, cause, edit.fix("Have it use `no_grad`.", live=live))


def _finding(evidence: Evidence, node: ast.expr) -> Finding:
    edit, call = Editor(evidence), tree.call_of(node)
    mode = tree.argument(call, 0, "mode") if call else None
    is_function = mode is not None and (callable(evidence.value(mode)) or isinstance(mode, ast.Lambda))
    if call and mode and not is_function and tree.constant(mode) is not True:
        edit.replace(call, f"{edit.name('torch.set_grad_enabled', node)}(not {tree.operand(mode)})")
    elif call and not is_function:
        edit.replace(call, f"{edit.name('torch.no_grad', node)}()")
    else:
        edit.replace(node, edit.name("torch.no_grad", node))
    variable = made_earlier(evidence, call or node)
    cause = f"Views of XLA tensors keep a version counter, which `{tree.brief(node)}` forbids."
    fix = edit.fix("Use `no_grad`.", live=partial(_redecorate, variable) if variable else None)
    return evidence.finding(node, _TITLE, cause, fix)


def _redecorate(variable: Variable) -> Undo | None:
    """Change the context inside torch's wrapper, so that every holder of the function follows."""
    function = variable.read()
    while function:
        for cell in getattr(function, "__closure__", None) or ():
            old = cell.cell_contents
            if (
                objects.is_instance(getattr(old, "__self__", None), "torch.inference_mode")
                and old.__self__.mode
            ):
                cell.cell_contents = objects.lookup("torch.no_grad")
                return partial(setattr, cell, "cell_contents", old)
        function = getattr(function, "__wrapped__", None)
    return None


@on_error("Cannot set version_counter for inference tensor", phase="explanation")
def set_elsewhere(evidence: Evidence) -> Findings:
    node, calls = evidence.site.node, evidence.library_calls()
    cause = f"`{tree.brief(node)}` runs under `torch.inference_mode`, {_FORBIDS}"
    contexts = ((held, getattr(held.get("ctx_factory"), "__self__", None)) for _, held in calls)
    decorated = [held for held, context in contexts if objects.is_instance(context, _NAMES[0])]
    model = tree.receiver(node) if tree.method_name(node) else getattr(node, "func", None)
    edit, owner, function = Editor(evidence), None, decorated[0]["func"] if decorated else None
    if model and decorated and decorated[0] is calls[0][1] and objects.is_module(evidence.value(model)):
        owner = evidence.value(model)
        edit.before(node, f"{edit.recipe(_RECIPE, node)}({tree.text(model)})")
    elif function and function.__qualname__.isidentifier() and not objects.is_users(function):
        owner, top = sys.modules[function.__module__], tree.top_statement(node)
        found = f'{edit.name("importlib.import_module", top)}("{function.__module__}")'
        edit.before(top, f"{edit.recipe(_RECIPE, top)}({found})")
    if owner is not None:
        live = partial(wrapping.apply, evidence, _RECIPE, owner)
        fix = edit.fix("Have it use `no_grad`.", live=live, retry=len(evidence.stack) - 1)
        yield evidence.finding(node, _TITLE, cause, fix)
    elif all(map(pasting.is_pasted, evidence.program.references(*_NAMES))):
        hint = "If a library turns it on, look for its option, such as Lightning's `inference_mode=False`."
        yield evidence.finding(node, _TITLE, f"{cause} {hint}")
