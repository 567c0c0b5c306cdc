"""An integer tensor is asked for gradients, which only floating-point and complex tensors can have.

    -lengths = torch.tensor([2, 3, 5], requires_grad=True)
    +lengths = torch.tensor([2, 3, 5], requires_grad=True, dtype=torch.float32)

The fix is safe, since the numbers stay the same. It is only offered where the code names an integer dtype, or
where the numbers are too large to be held exactly. Indices, token ids and class labels must stay integers, so
they are explained.
"""

from __future__ import annotations

import ast
from typing import Any

from portnb.live import moves, objects
from portnb.rules import MISSING, Editor, Evidence, Findings, on_error, on_source
from portnb.rules.autograd._failure import refused_op
from portnb.source import flow, tree

SOURCES = ("https://github.com/pytorch/pytorch/issues/53466",)
_TITLE = "An integer tensor cannot have a gradient"
_SUMMARY = "Make it a floating-point tensor."
_EXACT = 2**24  # float32 holds every integer up to this
_TAKES_IDS = ("embedding", "cross_entropy", "nll_loss", "one_hot", "gather", "index_select")
_LAYERS_OF_IDS = (
    "torch.nn.Embedding",
    "torch.nn.EmbeddingBag",
    "torch.nn.CrossEntropyLoss",
    "torch.nn.NLLLoss",
)


@on_error(r"[Oo]nly Tensors of floating point (and complex )?dtype can require gradients", needs="torch")
def integer_gradient(evidence: Evidence) -> Findings:
    node, statement, edit = evidence.site.node, evidence.site.statement, Editor(evidence)
    dtype = str(objects.lookup("torch.get_default_dtype")())
    cast = ".double()" if dtype == "torch.float64" else ".float()"
    holder, risk = moves.target_of(node), ""
    data: ast.expr | None
    if isinstance(node, ast.Attribute) and node.attr == "requires_grad":
        holder = data = node.value
        edit.before(statement, f"{tree.text(data)} = {tree.text(data)}{cast}")
    elif not isinstance(node, ast.Call):
        return
    elif tree.method_name(node) == "requires_grad_":
        data = tree.receiver(node)
        if isinstance(statement, ast.Expr) and isinstance(data, (ast.Name, ast.Attribute)):
            holder = data
            edit.before(statement, f"{tree.text(data)} = {tree.text(data)}{cast}")
        else:
            edit.append(data, cast)
    elif evidence.program.callee(node) in ("Parameter", "Variable") and (
        data := tree.argument(node, 0, "data")
    ):
        edit.append(data, cast)
    elif tree.keyword(node, "requires_grad"):
        data = tree.argument(node, 0, "data")
        risk = "The code asks for an integer dtype." if tree.keyword(node, "dtype") else ""
        edit.set_keyword(node, "dtype", edit.name(dtype, node))
    else:
        return
    value = evidence.value(data)
    graphs = refused_op(evidence, node, "requires_grad", [data] if data else [])
    cause = f"`{tree.brief(holder or node)}` holds integers, and is asked for a gradient."
    if use := holder and _use_as_ids(evidence, holder):
        advice = f"`{tree.brief(use)}` needs them as integers, so drop the request."
        yield evidence.finding(node, _TITLE, f"{cause} {advice}", None, graphs)
    elif objects.is_instance(value, "torch.nn.Parameter"):
        yield evidence.finding(node, _TITLE, f"{cause} Leave this parameter frozen.", None, graphs)
    else:
        risk = risk or (
            "Some of the numbers would be rounded." if cast == ".float()" and _is_large(value) else ""
        )
        yield evidence.finding(
            node, _TITLE, cause, edit.offer(_SUMMARY, risk) if risk else edit.fix(_SUMMARY), graphs
        )


@on_source(needs="torch")
def in_source(evidence: Evidence) -> Findings:
    """For `portnb check`: whole numbers that are written out. A cell that runs is judged by its error."""
    program = evidence.program
    for call in program.calls("torch.tensor", "torch.arange") if evidence.namespace is None else ():
        asked = tree.constant(tree.argument(call, None, "requires_grad")) is True
        if not asked or tree.keyword(call, "dtype") or not call.args or not all(map(_is_whole, call.args)):
            continue
        if program.has_run(call) or flow.is_guarded(program, call, "RuntimeError"):
            continue
        holder, edit = moves.target_of(call), Editor(evidence)
        edit.set_keyword(call, "dtype", f"{edit.name('torch.get_default_dtype', call)}()")
        fix = None if holder and _use_as_ids(evidence, holder) else edit.fix(_SUMMARY)
        cause = f"`{tree.brief(holder or call)}` holds integers, and is asked for a gradient."
        yield evidence.finding(call, _TITLE, cause, fix)


def _is_whole(node: ast.expr) -> bool:
    if isinstance(node, (ast.List, ast.Tuple)):
        return bool(node.elts) and all(map(_is_whole, node.elts))
    number = tree.constant(node.operand if isinstance(node, ast.UnaryOp) else node)
    return isinstance(number, int) and not _is_large(number)


def _is_large(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return any(map(_is_large, value))
    if objects.is_instance(value, "torch.Tensor", "numpy.ndarray"):
        return bool(((value > _EXACT) | (value < -_EXACT)).any()) if value.itemsize > 2 else False
    return isinstance(value, int) and abs(value) > _EXACT


def _use_as_ids(evidence: Evidence, holder: ast.expr) -> ast.AST | None:
    program = evidence.program
    for read in program.nodes(type(holder)):
        if not tree.same(read, holder) or tree.scope_of(read) is not tree.scope_of(holder):
            continue
        use = tree.parent(read)
        use = tree.parent(use) if isinstance(use, ast.Tuple) else use
        if isinstance(use, ast.Subscript) and use.value is not read:
            return use
        if isinstance(use, ast.Call) and read in use.args:
            layer = evidence.value(use.func)
            inner = layer.modules() if layer is not MISSING and objects.is_module(layer) else ()
            if program.callee(use) in _TAKES_IDS or any(
                objects.is_instance(m, *_LAYERS_OF_IDS) for m in inner
            ):
                return use
    return None
