"""The loss has no gradient, because its graph was cut on the way from the weights.

Wrapping tensors in `torch.tensor` or `Variable` copies their numbers and leaves the graph behind. So do
`.item()`, `.numpy()`, `.detach()` and `no_grad`, and an `argmax` or a comparison has no gradient at all.
Asking the loss for `requires_grad` silences the error and trains nothing, which portnb reports too.

    -loss = torch.tensor(each).mean()
    +loss = torch.stack(each).mean()

Joining tensors that were wrapped anew is safe where nothing else cuts the graph. Of several such cuts any may be meant,
so they are offered, as is removing a `.detach()`. The other cuts are explained.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from portnb.facts import sharing, training
from portnb.facts.answer import no, yes
from portnb.live import autograd_graph, autograd_trail, objects
from portnb.model import Finding, Fix
from portnb.rules import Editor, Evidence, Findings, on_error, on_reach
from portnb.rules.autograd import _cuts
from portnb.rules.autograd._cuts import Cut
from portnb.rules.autograd._failure import Backward, optimizer_of
from portnb.source import tree
from portnb.source.program import Program

SOURCES = ("https://github.com/ronghuaiyang/arcface-pytorch/issues/56",)
_TITLE = "The loss is cut off from the weights"
_NO_GRAD = ("torch.no_grad", "torch.inference_mode")


@on_error(r"element \d+ of tensors does not require grad", needs="torch")
def no_gradient(evidence: Evidence) -> Findings:
    if backward := Backward.failed(evidence):
        yield from list(_cut_findings(backward)) or [_never_recorded(backward)]


def _silenced(program: Program) -> list[ast.Call]:
    """The backward passes of code that asks a computed tensor for `requires_grad`."""
    wrapped = (
        program.callee(call) in _cuts.WRAPPERS
        for word in program.nodes(ast.keyword)
        if word.arg == "requires_grad" and (call := tree.parent(word))
    )
    asked = (node.attr in ("requires_grad", "requires_grad_") for node in program.nodes(ast.Attribute))
    return program.methods("backward") if any(wrapped) or any(asked) else []


@on_reach(_silenced, needs="torch")
def trains_nothing(evidence: Evidence, call: ast.Call) -> Findings:
    loss = evidence.value(autograd_trail.differentiated(evidence.program, call))
    if not objects.is_tensor(loss) or not loss.requires_grad or not _is_stepped(evidence, call):
        return
    backward = Backward(evidence, call, loss)
    leaves = [leaf for node in backward.nodes if (leaf := autograd_graph.leaf(node)) is not None] or [loss]
    if not any(objects.is_instance(leaf, "torch.nn.Parameter") for leaf in leaves):
        reads_gradient = any(node.attr == "grad" for node in evidence.program.nodes(ast.Attribute))
        if not reads_gradient and not optimizer_of(evidence, leaves):
            yield from _cut_findings(
                backward, " Asking for `requires_grad` hides the error, and trains nothing."
            )


def _is_stepped(evidence: Evidence, call: ast.Call) -> bool:
    return any(tree.scope_of(step) is tree.scope_of(call) for step in training.optimizer_steps(evidence))


def _cut_findings(backward: Backward, remark: str = "") -> Iterator[Finding]:
    cuts = _cuts.find(backward)
    # A target is often detached on purpose, so a detach is blamed only if nothing else cuts the graph.
    blamed = [cut for cut in cuts if cut.op not in _cuts.DETACHERS] or cuts
    fixes = [_fix(backward, cut, alone=len(blamed) == 1) for cut in blamed]
    for cut, fix in list(zip(blamed, fixes, strict=True))[:4]:
        cause = f"{_reason(cut)} So `{tree.brief(backward.call)}` cannot reach the weights.{remark}"
        can_run = all(fixes) and not backward.evidence.program.has_run(cut.node)
        yield backward.evidence.finding(
            cut.node, _TITLE, cause, fix if can_run else None, _cuts.graphs(backward, cut)
        )


def _reason(cut: Cut) -> str:
    code, source = f"`{tree.brief(cut.node)}`", f"`{tree.brief(cut.source)}`"
    if cut.op in _cuts.WRAPPERS:
        return f"{code} copies the numbers of {source} into a new tensor, without their graph."
    if cut.op in _cuts.DETACHERS:
        return f"{code} drops the graph of {source}."
    if cut.op in _cuts.NUMBERS or (isinstance(cut.node, ast.Call) and isinstance(cut.node.func, ast.Name)):
        return f"{code} turns {source} into plain numbers, which have no graph."
    return (
        f"The {cut.op} in {code} gives discrete values, which have no gradient. Train on {source}, with "
        "a loss such as cross-entropy, and keep this for the metrics."
    )


def _fix(backward: Backward, cut: Cut, alone: bool) -> Fix | None:
    edit, node = Editor(backward.evidence), cut.node
    if cut.op in _cuts.WRAPPERS and isinstance(node, ast.Call):
        _unwrap(backward, edit, node, cut.source)
    elif wrapper := _wrapper_around(backward, node):
        _unwrap(backward, edit, wrapper, cut.source, cut)
    elif cut.op in _cuts.DETACHERS and alone and not _leaves_torch(backward, node):
        edit.replace(node, tree.operand(cut.source))
        return edit.offer("Keep the graph.", "Gradients then flow into all that lies behind it.", redo=True)
    edit.require(yes() if alone else no("the graph is cut in several places, and some may be meant"))
    return edit.fix("Use the tensors themselves, with their graph.", redo=True) if edit.edits else None


def _leaves_torch(backward: Backward, node: ast.expr | None) -> bool:
    while node is not None and backward.evidence.program.callee(node) not in _cuts.NUMBERS:
        node = backward.upstream[node]
    return node is not None


def _wrapper_around(backward: Backward, node: ast.expr) -> ast.Call | None:
    """The outer call in `torch.tensor(x.item())`, also with a comprehension, or in `Variable(x.data)`."""
    program, around = backward.evidence.program, tree.parent(node)
    around = tree.parent(around) if isinstance(around, ast.ListComp) and around.elt is node else around
    unpacks = (
        tree.method_name(node) == "item"
        or program.called(node) == "float"
        or getattr(node, "attr", "") == "data"
    )
    return (
        around
        if unpacks and isinstance(around, ast.Call) and program.callee(around) in _cuts.WRAPPERS
        else None
    )


def _unwrap(
    backward: Backward, edit: Editor, call: ast.Call, source: ast.expr, inner: Cut | None = None
) -> None:
    if len(call.args) != 1 or {word.arg for word in call.keywords} - {"requires_grad", "dtype", "device"}:
        return
    given, value = call.args[0], _cuts.seen(backward, source)
    code = tree.operand(source)
    if inner and isinstance(given, ast.ListComp):
        loops = tree.text(given)[tree.span(given.elt)[1] - tree.span(given)[0] :]
        code = f"{edit.name('torch.stack', call)}([{code}.reshape(()){loops})"
    elif inner:
        code += "" if inner.op == "data" or (value and not value.shape) else ".reshape(())"
    elif isinstance(given, (ast.List, ast.Tuple)):
        parts = [_cuts.seen(backward, part) for part in given.elts]
        if not all(part and part.kind == "tensor" and part.shape == parts[0].shape for part in parts):  # type: ignore[union-attr]
            return
        code = f"{edit.name('torch.stack', call)}({code})" + (".flatten()" if parts[0].shape else "")  # type: ignore[union-attr]
    elif value and value.kind == "list":
        code = f"{edit.name('torch.stack', call)}({code})" + (".flatten()" if value.shape else "")
    elif not (value and value.kind == "tensor"):
        return
    is_copy = edit.program.callee(call) == "tensor" or (inner and inner.op != "data")
    if (
        is_copy
        and code.startswith(tree.operand(source))
        and not sharing.is_temporary(backward.evidence, source)
    ):
        code += ".clone()"
    options = [tree.text(word) for word in call.keywords if word.arg != "requires_grad"]
    code += {"FloatTensor": ".float()", "DoubleTensor": ".double()"}.get(edit.program.callee(call), "")
    edit.replace(call, code + (f".to({', '.join(options)})" if options else ""))


def _never_recorded(backward: Backward) -> Finding:
    """No cut was seen: gradients were off, or nothing behind the loss asks for one."""
    evidence, program = backward.evidence, backward.evidence.program
    at, cause = (
        backward.call,
        f"Nothing that `{tree.brief(backward.loss or backward.call)}` comes from requires a gradient.",
    )
    modules = {
        n: value for n in backward.upstream if (value := _cuts.seen(backward, n)) and value.kind == "module"
    }
    switches = [
        switch
        for switch in program.references(*_NO_GRAD)
        if any(tree.contains(tree.statement_of(switch), node) for node in backward.upstream)
    ]
    if switches:
        at = switches[0]
        cause = f"The loss is computed under `{tree.brief(at)}`, where autograd records nothing."
    elif not objects.lookup("torch.is_grad_enabled")():
        cause = "`no_grad` or `set_grad_enabled(False)` is in force, so autograd records nothing."
    elif modules and not any(value.tracked for value in modules.values()):
        at = next(iter(modules))
        cause = f"Every parameter of `{tree.brief(at)}` is frozen, with `requires_grad=False`."
    elif modules:
        at = next(node for node, value in modules.items() if value.tracked)
        cause = f"`{tree.brief(at)}` has weights that learn, but its result reaches the loss without a graph."
    return evidence.finding(at, "The loss has no gradient", cause, None, backward.graphs([]))
