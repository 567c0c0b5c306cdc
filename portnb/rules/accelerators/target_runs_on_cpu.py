"""A cell that is checked for another `--target` insists on a device that this runtime does not have.

The check runs the cell here, on the CPU. A request for a GPU gets the usual fallback, so that the code does
on a GPU what it did before.

    -device = torch.device("cuda")
    +device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

The fix is safe. Code for the target's own package (`torch_mlu`, `torch_npu`, the `tpu` device) is what the
user means to keep, so it is only explained.
"""

from __future__ import annotations

import ast

from portnb.facts import gpu, placement
from portnb.facts.device_choices import choices
from portnb.fixes.editor import Live
from portnb.live import moves, objects
from portnb.rules import Editor, Evidence, Findings, on_error, on_source
from portnb.source import flow, tree

MESSAGES = ()
_GPU_ONLY = tuple(f"torch.cuda.{name}" for name in ("synchronize", "set_device", "reset_peak_memory_stats"))
_ABSENT = (
    r"No module named 'torch_(mlu|npu|tpu)|has no attribute '(mlu|npu|tpu)'"
    r"|device type at start of device string: (mlu|npu|tpu)"
)
_TITLE = "The check runs on the CPU"


@on_source(needs="target", phase="device")
def asks_for_gpu(evidence: Evidence) -> Findings:
    is_available = objects.lookup("torch.cuda.is_available")
    if evidence.namespace is None or (is_available and is_available()):
        return
    program = evidence.program
    devices = [part for c in choices(program) if not c.optional for part in ast.walk(c.node)]
    nodes: list[ast.AST] = [part for part in devices if placement.device_text(part) == "cuda"]
    nodes = [node for node in nodes if tree.parent(node) not in nodes]
    for call in (*program.methods("cuda"), *program.calls(*_GPU_ONLY)):
        is_left = gpu.is_skipped_here(program, call) or flow.is_guarded(program, call)
        if not is_left and not flow.methods_named(program, "cuda"):
            nodes.append(call)
    for node in nodes:
        edit = Editor(evidence)
        _fall_back(edit, node)
        if edit.edits:
            cause = f"`{tree.brief(node)}` needs a GPU, and this runtime has none."
            fix = edit.fix("Use the CPU where there is no GPU.", live=_rebinding(evidence, node))
            yield evidence.finding(node, _TITLE, cause, fix)


def _fall_back(edit: Editor, node: ast.AST) -> None:
    test = f"{edit.name('torch.cuda.is_available', node)}()"
    if isinstance(node, ast.Call) and tree.method_name(node) == "cuda":
        index = tree.argument(node, 0, "device")
        device = (tree.operand(index) if index else '"cuda"') + f' if {test} else "cpu"'
        rest = [tree.text(word) for word in node.keywords if word.arg != "device"]
        start = tree.span(node.func)[1] - len("cuda")
        edit.splice(node, start, tree.span(node)[1], f"to({', '.join([device, *rest])})")
    elif edit.program.called(node) not in _GPU_ONLY:
        bracketed = isinstance(tree.parent(node), (ast.IfExp, ast.BoolOp))
        edit.wrap(node, "(" * bracketed, f' if {test} else "cpu"' + ")" * bracketed)
    elif isinstance(tree.parent(node), ast.Expr):
        edit.nest([tree.statement_of(node)], f"if {test}:")


def _rebinding(evidence: Evidence, node: ast.AST) -> Live | None:
    """`device = torch.device("cuda")` in an earlier cell raised nothing, and its variable is alive."""
    around = tree.parent(node)
    wrapped = around is not None and evidence.program.called(around) == "torch.device"
    target = moves.target_of(around if around and wrapped else node)
    variable = evidence.variable(target) if target and evidence.program.has_run(node) else None
    if variable is None or not str(variable.read()).startswith("cuda"):
        return None
    return lambda: variable.set(type(variable.read())("cpu"))


@on_error(_ABSENT, needs="target")
def asks_for_target(evidence: Evidence) -> Findings:
    cause = (
        f"`--target {evidence.options.target}` runs the cell here to see its ops, and "
        f"`{tree.brief(evidence.site.node)}` needs the device's own package. Check the model in a cell "
        "without the device's calls, or use `portnb check`, which runs nothing."
    )
    yield evidence.finding(evidence.site.node, _TITLE, cause)
