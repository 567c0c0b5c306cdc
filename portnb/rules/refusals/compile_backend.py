"""`torch.compile` uses Inductor unless told otherwise, and Inductor cannot compile for XLA.

    -fast = torch.compile(model, mode="reduce-overhead")
    +fast = torch.compile(model, backend="eager")

XLA compiles each step anyway. `eager` leaves the step whole, and keeps the wrapper and its checkpoint keys. XLA's own
backend, `openxla`, is never chosen: it splits a step into three graphs, and scales dropout wrongly.

`mode` and `options` are Inductor's, so they go. Decorators, `model.compile()` and the backend names of older
torch-xla releases are covered too, and what an earlier cell compiled is compiled again. Any other backend
stays, and so does a model that is only ever run on the CPU.

The fix is safe: the same ops run.
"""

from __future__ import annotations

import ast
from functools import partial

from portnb.facts import placement
from portnb.live import objects
from portnb.live.moves import Variable
from portnb.model import Undo
from portnb.rules import Editor, Evidence, Findings, on_source
from portnb.rules.refusals._shared import made_earlier, refused
from portnb.source import flow, tree

MESSAGES = (r"(InductorError|BackendCompilerFailed).*xla", r"Invalid backend: '\w*(torchxla|openxla)")
SOURCES = ("https://github.com/vllm-project/vllm/pull/27049",)
_REFUSED = ("inductor", "cudagraphs", "openxla_eval", "torchxla_trace_once", "aot_torchxla_trace_once")
_OPTIONS = {"backend", "mode", "options", "fullgraph", "dynamic", "disable"}


@on_source()
def default_backend(evidence: Evidence) -> Findings:
    program = evidence.program
    methods = [call.func for call in program.methods("compile") if _compiles_module(evidence, call)]
    for node in refused(evidence, [*program.references("torch.compile"), *methods]):
        edit, call = Editor(evidence), tree.call_of(node)
        if call and _stays_on_host(evidence, call, tree.receiver(call) if node in methods else None):
            continue
        if call is None and isinstance(tree.parent(node), tree.FUNCTIONS):
            edit.append(node, '(backend="eager")')
        elif call is None or not _set_backend(edit, call):
            continue
        kept = (
            {w.arg: evidence.value(w.value) for w in call.keywords if w.arg in ("fullgraph", "dynamic")}
            if call
            else {}
        )
        live = None
        if call and node in methods and program.has_run(node):
            live = partial(_compile_in_place, evidence.value(tree.receiver(call)), kept)
        elif variable := made_earlier(evidence, call or node):
            live = partial(_compile_again, variable, kept)
        cause = f"`{tree.brief(call or node)}` uses a backend that cannot make code for the XLA device."
        fix = edit.fix("Use the backend `eager`.", live=live)
        yield evidence.finding(node, "This compiler does not know XLA", cause, fix)


def _compiles_module(evidence: Evidence, call: ast.Call) -> bool:
    program, owner = evidence.program, tree.receiver(call)
    if call.args or program.called(call) or flow.methods_named(program, "compile"):
        return False
    if not {word.arg for word in call.keywords} <= _OPTIONS:
        return False
    built = (part for origin in flow.origins(program, owner) for part in ast.walk(origin))
    from_torch = any(program.called(part).startswith(("torch.nn.", "torchvision.models.")) for part in built)
    classes = flow.classes_of(program, owner)
    is_own = any(program.qualified(base).startswith("torch.nn.") for kind in classes for base in kind.bases)
    return objects.is_module(evidence.value(owner)) or from_torch or is_own


def _stays_on_host(evidence: Evidence, call: ast.Call, owner: ast.expr | None) -> bool:
    """Whether the compiled model is called, always on the CPU, and is neither moved nor handed on."""
    program, model = evidence.program, owner or tree.argument(call, 0, "model")
    if model is None or not placement.on_device(evidence, model).is_no:
        return False
    made = {call, *flow.origins(program, model)}
    names = (n for n in program.nodes(ast.Name) if isinstance(n.ctx, ast.Load) and n is not model)
    uses = [call, *(name for name in names if made.intersection(flow.origins(program, name)))]
    if not program.whole and not any(map(tree.call_of, uses)):  # a later cell may still move it
        return False
    runs = [run for use in uses if (run := tree.call_of(use) or tree.method_call_on(use))]
    kept = (
        tree.call_of(u) or isinstance(tree.parent(u), (ast.Assign, ast.Attribute, ast.Expr)) for u in uses
    )
    return all(kept) and all(placement.on_device(evidence, run).is_no for run in runs)


def _set_backend(edit: Editor, call: ast.Call) -> bool:
    """Returns whether the call needs it."""
    backend = tree.argument(call, None, "backend")
    if tree.unpacks_keywords(call) or tree.constant(tree.argument(call, None, "disable")):
        return False
    if backend and tree.constant(edit.program.value(backend)) not in _REFUSED:
        return False
    inductors = [word for word in call.keywords if word.arg in ("mode", "options")]
    if inductors and not backend:
        edit.replace(inductors.pop(0), 'backend="eager"')
    else:
        edit.set_keyword(call, "backend", '"eager"')
    if inductors:
        edit.drop_arguments(call, *inductors)
    return True


def _known(options: dict) -> dict:
    return {name: value for name, value in options.items() if isinstance(value, bool)}


def _compile_again(variable: Variable, options: dict) -> Undo | None:
    compiled = variable.read()
    inner = getattr(
        compiled, "_orig_mod" if objects.is_module(compiled) else "_torchdynamo_orig_callable", None
    )
    if inner is None:
        return None
    return variable.set(objects.lookup("torch.compile")(inner, backend="eager", **_known(options)))


def _compile_in_place(module: object, options: dict) -> Undo | None:
    if not objects.is_module(module):
        return None
    undo = partial(setattr, module, "_compiled_call_impl", module._compiled_call_impl)  # type: ignore[attr-defined]
    module.compile(backend="eager", **_known(options))  # type: ignore[attr-defined]
    return undo
