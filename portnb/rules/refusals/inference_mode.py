"""`torch.inference_mode` fails on XLA.

XLA tensors keep a version counter for their views, which inference mode forbids. So the first `view`,
`flatten`, slice or linear layer raises "Cannot set version_counter for inference tensor".

    -with torch.inference_mode():
    +with torch.no_grad():

Functions that it decorated in earlier cells change too. Code that never meets XLA is left alone.

The fix is safe: `no_grad` gives the same values, and also records no gradients.
"""

from __future__ import annotations

import ast
from functools import partial

from portnb.live import objects
from portnb.live.moves import Variable
from portnb.model import Finding, Undo
from portnb.rules import Editor, Evidence, Findings, on_error, on_source
from portnb.rules.refusals._shared import made_earlier, refused
from portnb.source import tree

SOURCES = ("https://github.com/cambrian-mllm/cambrian/issues/76",)
_NAMES = ("torch.inference_mode", "torch.autograd.inference_mode", "torch.autograd.grad_mode.inference_mode")
_TITLE = "XLA cannot run in inference mode"


@on_source()
def inference_mode(evidence: Evidence) -> Findings:
    for node in refused(evidence, evidence.program.references(*_NAMES)):
        call = tree.call_of(node)
        if not call or tree.constant(tree.argument(call, 0, "mode")) is not False:
            yield _finding(evidence, node)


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
    node = evidence.site.node
    cause = (
        f"`{tree.brief(node)}` runs under `torch.inference_mode`, which forbids the version counter that "
        "views of XLA tensors keep. If a library turns it on, look for its option, such as Lightning's "
        "`inference_mode=False`."
    )
    if not evidence.program.references(*_NAMES):
        yield evidence.finding(node, _TITLE, cause)
