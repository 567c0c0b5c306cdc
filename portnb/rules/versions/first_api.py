"""The notebook uses the first torch_xla API: `XlaModel`, `XlaModule` or `XLATensor`.

That API traced the model, with its loss, and had TorchScript differentiate the graph. It failed with
"differentiation of aten::mse_loss is not supported" for most losses, and has long been removed. Today a model
is moved to the device and trained by ordinary autograd. The fix pastes a small class that does so, with the
old calls, `backward`, `parameters`, `parameters_list`, `train` and `test`:

    -on_tpu = xm.XlaModel(net, [sample], loss_fn=F.mse_loss, target=wanted, num_cores=1)
    +on_tpu = ModelOnXla(net, loss_fn=F.mse_loss)
    -scores = module((torch_xla._XLAC.XLATensor(x),))[0][0].to_tensor()
    +scores = module((x.to(torch_xla.device()),))[0][0].detach().cpu()

As before, it is a copy of `net` that learns; it is `on_tpu.model`. `XlaModel` also made `net` take the
target, so `net(inputs, target)` and a trace of it become `WithLoss(net, loss_fn)`. Log lines are worded
differently, and `traced_model()` is gone.

The fix is safe for one core. For several it is an offer: their batches take turns on one core, and the
gradients are averaged as they were.
"""

from __future__ import annotations

import ast

from portnb.rules import MISSING, Editor, Evidence, Findings, on_error, on_source
from portnb.rules.versions import _history
from portnb.source import flow, scopes, tree
from portnb.source.program import Program

MESSAGES = (
    r"No module named 'torch_xla_py",
    r"(has no attribute|cannot import name) '(XlaModel|XlaModule|XLATensor)'",
    r"differentiation of \w+::\w+ is not supported",
)
SIGN = "The code calls `XlaModel`, `XlaModule` or `XLATensor`."
SOURCES = ("https://github.com/pytorch/xla/blob/a4b3d27871/torch_xla_py/xla_model.py",)

_HELPERS = {"category_eval_fn": "loss_and_hits", "update_optimizer_state": "set_optimizer_option"}
_NAMES = ("XlaModel", "XlaModule", "XLATensor", *_HELPERS)
_PACKAGES = ("torch_xla", "torch_xla_py", "_XLAC")
_GONE = "belongs to the first torch_xla API, which has been removed"


@on_source(phase="versions", after="renamed-api")
def first_api(evidence: Evidence) -> Findings:
    program = evidence.program
    if not program.mentions("|".join(_NAMES)):
        return
    yield from _imports(evidence)
    for call in program.nodes(ast.Call):
        name = _old_name(program, call.func)
        if flow.is_guarded(program, call, "AttributeError", "ImportError"):
            continue
        if name == "XlaModel":
            yield from _model(evidence, call)
        elif name:
            yield from _other_call(evidence, call, name)
        elif tree.method_name(call) == "to_tensor":
            yield from _download(evidence, call)
        else:
            yield from _call_with_target(evidence, call)


@on_error(r"'XlaModel'|NameError", on_cpu_too=True)
def declined_offer(evidence: Evidence) -> Findings:
    for call in (evidence.site.node, tree.parent(evidence.site.node)):
        if isinstance(call, ast.Call) and _old_name(evidence.program, call.func) == "XlaModel":
            yield from _model(evidence, call)


def _is_old(dotted: str) -> bool:
    return dotted.partition(".")[0] in _PACKAGES and dotted.rpartition(".")[2] in _NAMES


def _old_name(program: Program, node: ast.expr) -> str:
    dotted = program.qualified(node)
    if not dotted and isinstance(node, ast.Name):
        dotted = _history.once_imported(program, node)
    return dotted.rpartition(".")[2] if _is_old(dotted) else ""


def _imports(evidence: Evidence) -> Findings:
    for statement in evidence.program.nodes(ast.ImportFrom):
        gone = [alias for alias in statement.names if _is_old(scopes.imported(alias))]
        if gone and not flow.is_guarded(evidence.program, statement, "ImportError", "ModuleNotFoundError"):
            edit = Editor(evidence)
            edit.drop_imports(statement, gone)
            fix = edit.fix("Drop the import, and port each use.")
            yield evidence.finding(statement, "This import is gone", f"`{gone[0].name}` {_GONE}.", fix)


def _model(evidence: Evidence, call: ast.Call) -> Findings:
    model, loss = tree.argument(call, 0, "model"), tree.argument(call, 3, "loss_fn")
    cores = tree.argument(call, 4, "num_cores")
    title = "`XlaModel` no longer exists"
    cause = (
        f"`{tree.brief(call.func)}` {_GONE}. It had TorchScript differentiate the traced model and loss, "
        "which fails for most losses. Today's torch-xla uses ordinary autograd."
    )
    if model is None or tree.unpacks_arguments(call) or tree.unpacks_keywords(call):
        yield evidence.finding(call, title, f"{cause} Write out its arguments, and portnb can port it.")
        return
    edit, count = Editor(evidence), 1 if cores is None else _number(evidence, cores)
    arguments = [tree.text(model), *([f"loss_fn={tree.text(loss)}"] if loss else [])]
    arguments += [f"replicas={tree.text(cores)}"] if cores and count != 1 else []
    edit.replace(call, f"{edit.recipe('first_api.ModelOnXla', call)}({', '.join(arguments)})")
    summary = f"Train a copy of `{tree.brief(model)}` on the XLA device, by ordinary autograd."
    risk = (
        f"It asks for {count or 'several'} cores. The port uses one, on which their batches take turns; "
        "gradients are still averaged over them."
    )
    yield evidence.finding(call, title, cause, edit.fix(summary) if count == 1 else edit.offer(summary, risk))


def _number(evidence: Evidence, node: ast.expr) -> int | None:
    """The value of `num_cores`, live or from the source, also where it is `len(devices)`."""
    program = evidence.program
    if (value := evidence.value(node)) is not MISSING:
        return value
    origin, *others = flow.origins(program, node) or [node]
    if isinstance(origin, ast.Call) and program.called(origin) == "len" and origin.args and not others:
        listed = evidence.value(program.value(origin.args[0]))
        return len(listed) if isinstance(listed, (list, tuple)) else None
    return None if others else tree.constant(origin)


def _other_call(evidence: Evidence, call: ast.Call, name: str) -> Findings:
    edit, first = Editor(evidence), tree.argument(call, 0, "tensor")
    if name in _HELPERS:
        edit.replace(call.func, edit.recipe(f"first_api.{_HELPERS[name]}", call))
        summary = "Use a plain function that does the same."
    elif first is None:
        return
    elif name == "XLATensor":
        edit.replace(call, f"{tree.operand(first)}.to({edit.device(call)})")
        summary = "Move the tensor to the XLA device."
    else:
        module = _untraced(evidence.program, first) or first
        edit.replace(call, f"{edit.recipe('first_api.ModuleOnXla', call)}({tree.text(module)})")
        summary = f"Run a copy of `{tree.brief(module)}` on the XLA device."
    cause = f"`{tree.brief(call.func)}` {_GONE}. Today ordinary tensors and modules move to the XLA device."
    yield evidence.finding(call, f"`{name}` no longer exists", cause, edit.fix(summary))


def _untraced(program: Program, node: ast.expr) -> ast.expr | None:
    """The model behind a trace, which is better to move: a trace has the CPU and its batch size built in."""
    trace = program.value(node)
    if not (isinstance(trace, ast.Call) and program.called(trace) == "torch.jit.trace"):
        return None
    model = tree.argument(trace, 0, "func")
    if not isinstance(model, ast.Name) or _loss_of(program, model, tree.argument(trace, 1, "example_inputs")):
        return None
    return model if program.means_the_same(model, node) else None


def _download(evidence: Evidence, call: ast.Call) -> Findings:
    program = evidence.program
    if call.args or call.keywords or program.called(call) or flow.methods_named(program, "to_tensor"):
        return
    edit = Editor(evidence)
    edit.rename_method(call, "detach().cpu")
    cause = f"`{tree.brief(call)}` {_GONE}. An XLA tensor is now an ordinary tensor."
    yield evidence.finding(call, "`to_tensor` no longer exists", cause, edit.fix("Copy it to the CPU."))


def _loss_of(program: Program, model: ast.expr | None, inputs: ast.expr | None) -> ast.expr | None:
    """The loss that an earlier `XlaModel` tied to a model, if the model is now given a pair."""
    pair = inputs and program.value(inputs)
    if not isinstance(model, ast.Name) or not (
        isinstance(pair, (ast.Tuple, ast.List)) and len(pair.elts) == 2
    ):
        return None
    return _tied_loss(program, model)


def _tied_loss(program: Program, model: ast.Name) -> ast.expr | None:
    if "wrapped models" not in program.cache:
        calls = _history.nodes_near(program, "XlaModel|ModelOnXla", ast.Call)
        program.cache["wrapped models"] = [
            call
            for call in calls
            if tree.text(call.func) == "ModelOnXla" or _old_name(program, call.func) == "XlaModel"
        ]
    for call in reversed(program.cache["wrapped models"]):
        wrapped, loss = tree.argument(call, 0, "model"), tree.argument(call, 3, "loss_fn")
        if not (wrapped and loss and tree.same(wrapped, model)) or tree.text(loss) == "None":
            continue
        earlier = program.order(call) < program.order(model)
        if earlier and all(program.means_the_same(part, model) for part in (wrapped, loss)):
            return loss
    return None


def _call_with_target(evidence: Evidence, call: ast.Call) -> Findings:
    program = evidence.program
    if program.called(call) == "torch.jit.trace":
        model = tree.argument(call, 0, "func")
        loss = _loss_of(program, model, tree.argument(call, 1, "example_inputs"))
    else:
        model = call.func
        loss = _tied_loss(program, model) if isinstance(model, ast.Name) and len(call.args) == 2 else None
    if model and loss:
        edit = Editor(evidence)
        edit.wrap(model, f"{edit.recipe('first_api.WithLoss', call)}(", f", {tree.text(loss)})")
        cause = (
            f"`XlaModel` rewrote the `forward` of `{tree.brief(model)}` to take the target and return the "
            f"loss too. `{tree.brief(call)}` relies on that."
        )
        fix = edit.fix("Join the model and its loss in a module.")
        yield evidence.finding(call, "The model no longer takes the target", cause, fix)
