"""On XLA, `einsum` and max pooling drop second-order gradients, with no error.

torch-xla gives these ops a backward pass of its own, which autograd cannot look into. A gradient penalty, or
a loss on a derivative, then sends too little gradient or none, and the model learns other weights.

    -u = torch.einsum("ni,ih->nh", xy, w)
    +u = einsum_by_matmul("ni,ih->nh", xy, w)
    -nn.MaxPool2d(2)
    +MaxPool2dByIndices(2)

The fix is safe: the values are the same, and the gradients become those of the CPU. It is made only for ops
behind a gradient that is taken with `create_graph=True`.
"""

from __future__ import annotations

import ast

from portnb.facts import placement
from portnb.facts.dataflow import upstream
from portnb.fixes import reclassing
from portnb.live import autograd_graph, autograd_trail
from portnb.model import Comparison, Finding
from portnb.rules import Editor, Evidence, Findings, on_leave, on_source
from portnb.rules.autograd._failure import NEVER_RAN, Backward
from portnb.source import tree
from portnb.source.program import Program

_EINSUM = "einsum.einsum_by_matmul"
_FUNCTIONS = {
    "torch.einsum": _EINSUM,
    **{
        f"{home}.max_pool{rank}d": f"max_pooling.max_pool{rank}d_by_indices"
        for home in ("torch", "torch.nn.functional")
        for rank in (2, 3)
    },
}
_LAYERS = {f"torch.nn.MaxPool{rank}d": f"max_pooling.MaxPool{rank}dByIndices" for rank in (2, 3)}
_TWICE = tuple(f"torch.autograd.functional.{name}" for name in ("hessian", "hvp", "vhp"))
_ONCE = tuple(f"torch.autograd.functional.{name}" for name in ("jacobian", "vjp", "jvp"))
_SUMMARY = "Use an equivalent form that autograd can differentiate twice."


def _keeps_graph(call: ast.Call) -> bool:
    return tree.may_be_on(call, "create_graph")


def _inner_gradients(program: Program) -> list[ast.Call]:
    return [call for call in autograd_trail.backward_calls(program) if _keeps_graph(call)]


@on_source(phase="reads")
def in_source(evidence: Evidence) -> Findings:
    program = evidence.program
    calls = (
        _inner_gradients(program) + program.calls(*_TWICE) + list(filter(_keeps_graph, program.calls(*_ONCE)))
    )
    if not calls or not program.references(*_FUNCTIONS, *_LAYERS) or not placement.uses_xla(evidence):
        return
    behind: dict[ast.expr, ast.Call] = {}
    for call in calls:
        if output := autograd_trail.differentiated(program, call) or tree.argument(call, 0, "func"):
            found = upstream(program, output, stop=lambda node: program.callee(node) in ("detach", "cpu"))
            behind |= dict.fromkeys(found, call)
    for use in program.calls(*_FUNCTIONS):
        if use in behind and _is_affected(program, use):
            edit = Editor(evidence)
            edit.replace_callee(use, edit.recipe(_FUNCTIONS[program.called(use)], use))
            yield _finding(evidence, use, program.callee(use), behind[use], edit, NEVER_RAN)
    for layer, recipe in _LAYERS.items():
        mentions = reclassing.layer_mentions(program, layer)
        if mentions := [m for m in mentions if m in behind and _is_affected(program, tree.parent(m))]:
            edit, first = Editor(evidence), mentions[0]
            for mention in mentions:
                edit.replace(mention, edit.recipe(recipe, mention))
            live = reclassing.live_action(evidence, layer, recipe)
            yield _finding(
                evidence, first, layer.rpartition(".")[2], behind[first], edit, NEVER_RAN, live=live
            )


def _is_affected(program: Program, call: ast.AST | None) -> bool:
    if not isinstance(call, ast.Call):
        return True
    if program.called(call) == "torch.einsum":  # the recipe needs an equation
        first = tree.argument(call, 0)
        return first is not None and (
            len(call.args) < 2 or not isinstance(call.args[1], ast.List) or _is_text(first)
        )
    return not tree.constant(tree.argument(call, None, "return_indices"))


def _is_text(node: ast.expr) -> bool:
    return isinstance(node, ast.JoinedStr) or isinstance(tree.constant(node), str)


@on_leave(_inner_gradients)
def in_graph(evidence: Evidence, call: ast.Call) -> Findings:
    """What the source did not show, such as a layer that a library built."""
    program = evidence.program
    backward = Backward(evidence, call, evidence.value(autograd_trail.differentiated(program, call)))
    opaque = [node for node in backward.nodes if "torch_xla::" in node.name()]
    for op in ("Einsum", "MaxPool2d", "MaxPool3d"):
        if not (failing := [node for node in opaque if autograd_graph.op_name(node) == op]):
            continue
        makers = [statements for node in failing if (statements := backward.trail.makers(node))]
        edit, layer, live = Editor(evidence), f"torch.nn.{op}", None
        for use in program.calls(*_FUNCTIONS):
            same_op = program.callee(use).replace("_", "") == op.lower()
            if same_op and _is_affected(program, use) and any(tree.statement_of(use) in m for m in makers):
                edit.replace_callee(use, edit.recipe(_FUNCTIONS[program.called(use)], use))
        if layer in _LAYERS and makers:
            reclassing.reclass_in_source(evidence, edit, layer, _LAYERS[layer], makers[0])
            live = reclassing.live_action(evidence, layer, _LAYERS[layer])
        at = makers[0][-1] if makers else call
        yield _finding(evidence, at, op, call, edit, backward.graphs(failing), live=live, redo=True)


def _finding(
    evidence: Evidence, at: ast.AST, op: str, call: ast.Call, edit: Editor, graphs: Comparison, **how: object
) -> Finding:
    cause = (
        f"The gradient from `{tree.brief(call)}` is differentiated again. On XLA that second pass stops at "
        f"`{op}` with no error, so the weights would get the wrong gradient."
    )
    fix = edit.fix(_SUMMARY, **how) if edit.edits else None  # type: ignore[arg-type]
    return evidence.finding(at, f"XLA drops the second derivative of `{op}`", cause, fix, graphs)
