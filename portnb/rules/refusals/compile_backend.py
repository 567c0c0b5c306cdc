"""`torch.compile` uses Inductor unless told otherwise, and Inductor cannot compile for XLA.

    -fast = torch.compile(model, mode="reduce-overhead")
    +fast = torch.compile(model, backend="openxla")

`mode` and `options` are Inductor's, so they go. Decorators, `model.compile()` and the backend names of older
torch-xla releases are covered too, and what an earlier cell compiled is compiled again. Any other backend
stays, and so does a model that is only ever run on the CPU.

The fix is safe: another compiler runs the same code.
"""

from __future__ import annotations

import ast
from functools import partial

from portnb.facts import placement
from portnb.live import objects
from portnb.live.moves import Variable, target_of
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
            edit.append(node, '(backend="openxla")')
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
        fix = edit.fix("Compile with XLA's backend, `openxla`.", live=live)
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
    """Whether the compiled model is made on the CPU, and every use of it is known to leave it there."""
    program, model = evidence.program, owner or tree.argument(call, 0, "model")
    if model is None or program.calls("torch.set_default_device"):
        return False
    made = {call, *flow.origins(program, model)}
    if not all(isinstance(origin, ast.Call) for origin in made):
        return False
    names = (name for name in program.nodes(ast.Name) if isinstance(name.ctx, ast.Load))
    uses = [*made, *(name for name in names if made.intersection(flow.origins(program, name)))]
    if not program.whole and not any(map(tree.call_of, uses)):  # a later cell may still move it
        return False
    return not any(_may_meet_xla(evidence, use) for use in uses)


def _may_meet_xla(evidence: Evidence, use: ast.expr) -> bool:
    program, around, statement = evidence.program, tree.parent(use), tree.statement_of(use)
    if isinstance(around, ast.Call) and use in around.args:
        known = program.called(around) in ("torch.compile", "print") or flow.callees(program, around)
        if not known:
            return True
    elif not isinstance(around, (ast.Call, ast.Attribute, ast.Expr)) and not isinstance(
        target_of(use), ast.Name
    ):
        return True
    if tree.enclosing(statement, ast.With) and "device" in tree.text(tree.top_statement(use)):
        return True
    for node in flow.runs(program, [statement]):
        if isinstance(node, ast.Call) and placement.device_argument(program, node):
            return True
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and _is_placed(evidence, node):
            return True
    return False


def _is_placed(evidence: Evidence, name: ast.Name) -> bool:
    made = (node for origin in flow.origins(evidence.program, name) for node in ast.walk(origin))
    placed = any(isinstance(n, ast.Call) and placement.device_argument(evidence.program, n) for n in made)
    return placed or "xla" in objects.devices_of(evidence.value(name))


def _set_backend(edit: Editor, call: ast.Call) -> bool:
    """Returns whether the call needs it."""
    backend = tree.argument(call, None, "backend")
    if tree.unpacks_keywords(call) or tree.constant(tree.argument(call, None, "disable")):
        return False
    if backend and tree.constant(edit.program.value(backend)) not in _REFUSED:
        return False
    inductors = [word for word in call.keywords if word.arg in ("mode", "options")]
    if inductors and not backend:
        edit.replace(inductors.pop(0), 'backend="openxla"')
    else:
        edit.set_keyword(call, "backend", '"openxla"')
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
    return variable.set(objects.lookup("torch.compile")(inner, backend="openxla", **_known(options)))


def _compile_in_place(module: object, options: dict) -> Undo | None:
    if not objects.is_module(module):
        return None
    undo = partial(setattr, module, "_compiled_call_impl", module._compiled_call_impl)  # type: ignore[attr-defined]
    module.compile(backend="openxla", **_known(options))  # type: ignore[attr-defined]
    return undo
