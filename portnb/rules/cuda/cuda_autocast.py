"""CUDA's autocast does nothing for XLA tensors.

The model runs in float32 without a word. XLA has an autocast of its own, and a TPU's half precision is
bfloat16.

    -with torch.cuda.amp.autocast(dtype=torch.float16):
    +with torch.autocast("xla", dtype=torch.bfloat16):

Unlike CUDA's, it leaves attention's inputs in different dtypes, as a Llama's are. Where that fails, a pasted
`autocast_attention()` adds the missing rule. NumPy has no bfloat16, so a result that goes there gets `.float()`
first. `custom_fwd` and `custom_bwd` are told of XLA too. A decorator on a function from an earlier cell takes effect
when that cell next runs.

The fix is safe: weights stay float32, and results change only by the mixed-precision type.
[`half-precision`](#half-precision) keeps in float32 what a GPU does.
"""

from __future__ import annotations

import ast
from functools import partial

from portnb.facts import effects, gpu, placement
from portnb.fixes import wrapping
from portnb.rules import Editor, Evidence, Findings, on_error, on_source
from portnb.rules.cuda import _gpu
from portnb.source import flow, tree
from portnb.source.program import Program

SOURCES = ("https://github.com/Lightning-AI/pytorch-lightning/issues/17927",)
_HALF = {"torch.float16", "torch.half"}
_ATTENTION = "libraries.autocast_attention"
_DECORATORS = [f"torch.{home}.custom_{way}" for home in ("cuda.amp", "amp") for way in ("fwd", "bwd")]
_GENERAL = ("torch.autocast", "torch.amp.autocast", "torch.amp.autocast_mode.autocast")


@on_source(phase="placement", after="cuda-move")
def gpu_autocast(evidence: Evidence) -> Findings:
    program = evidence.program
    for call in (
        *_gpu.calls(program, "amp.autocast", "amp.autocast_mode.autocast"),
        *program.calls(*_GENERAL),
    ):
        if not gpu.is_reached(program, call) or not placement.uses_xla(evidence):
            continue
        edit = Editor(evidence)
        dtype = tree.argument(call, 1, "dtype")
        half = dtype is not None and _may_be_float16(program, dtype)
        cause = f"`{tree.brief(call)}` acts only on a GPU's tensors, so on XLA everything stays in float32."
        if _gpu.member(program, call):
            _respell(edit, call, half)
        elif device := tree.argument(call, 0, "device_type"):
            if placement.device_kinds(program, device) & {*gpu.KINDS}:
                edit.replace(device, '"xla"')
            elif half and placement.is_xla(evidence, _without_type(device)):
                cause = f"`{tree.brief(call)}` asks for float16, and a TPU's half precision is bfloat16."
            else:
                continue
            if dtype and half:
                edit.replace(dtype, _bfloat16(edit, dtype))
        if edit.edits:
            fix = edit.fix("Use XLA's autocast, in bfloat16.")
            yield evidence.finding(call, "This autocast was written for a GPU", cause, fix)


@on_source(phase="placement", after="cuda-move")
def own_functions(evidence: Evidence) -> Findings:
    """`custom_fwd` keeps an `autograd.Function` in float32, but only under the autocast that it names."""
    program = evidence.program
    for node in program.references(*_DECORATORS):
        call = tree.call_of(node)
        device = tree.keyword(call, "device_type") if call else None
        is_for_a_gpu = not device or placement.device_kinds(program, device.value) & {*gpu.KINDS}
        is_applied = call or isinstance(tree.parent(node), tree.FUNCTIONS)
        if not (is_for_a_gpu and is_applied and placement.uses_xla(evidence)):
            continue
        edit = Editor(evidence)
        if not device:
            general = edit.name(program.qualified(node).replace(".cuda", ""), node)
            edit.replace(node, general if call else f'{general}(device_type="xla")')
        if call:
            edit.set_keyword(call, "device_type", '"xla"')
        cause = f"`{tree.brief(node)}` knows only a GPU's autocast, so under XLA's it casts nothing."
        yield evidence.finding(node, "This decorator was written for a GPU", cause, edit.fix("Name XLA."))


@on_error("Got unsupported ScalarType BFloat16")
def bfloat16_to_numpy(evidence: Evidence) -> Findings:
    call = evidence.site.node
    if tree.method_name(call) == "numpy" and evidence.program.references(*_GENERAL):
        edit = Editor(evidence)
        edit.append(tree.receiver(call), ".float()")
        cause = f"Autocast made `{tree.brief(tree.receiver(call))}` bfloat16, which NumPy cannot hold."
        yield evidence.finding(call, "NumPy has no bfloat16", cause, edit.fix("Widen it to float32 first."))


@on_error("Expected query, key, and value to have the same dtype")
def attention_dtypes(evidence: Evidence) -> Findings:
    contexts = evidence.program.references(*_GENERAL)
    if (
        contexts
        and "BFloat16" in evidence.message
        and not evidence.program.cell.has_code(r"autocast_attention\(\)")
    ):
        edit, place = Editor(evidence), tree.top_statement(min(contexts, key=evidence.program.order))
        edit.before(place, f"{edit.recipe(_ATTENTION, place)}()")
        cause = (
            f"In `{tree.brief(evidence.site.node)}`, attention gets both float32 and bfloat16. CUDA's autocast "
            "casts them to one dtype, and XLA's does not."
        )
        fix = edit.fix("Add that rule to XLA's autocast.", live=partial(wrapping.apply, evidence, _ATTENTION))
        yield evidence.finding(evidence.site.node, "Attention's inputs differ in dtype", cause, fix)


def _respell(edit: Editor, call: ast.Call, half: bool) -> None:
    arguments = ['"xla"']
    for index, name in enumerate(("enabled", "dtype", "cache_enabled")):
        if value := tree.argument(call, index, name):
            code = _bfloat16(edit, value) if name == "dtype" and half else tree.text(value)
            arguments.append(f"{name}={code}")
    arguments += [tree.text(word) for word in call.keywords if word.arg is None]
    edit.replace(call, f"{edit.name('torch.autocast', call)}({', '.join(arguments)})")


def _dtypes(program: Program, dtype: ast.expr) -> set[str]:
    """What a dtype may be, also as an entry of a dict."""
    found = flow.origins(program, dtype)
    tables = (program.value(origin.value) for origin in found if isinstance(origin, ast.Subscript))
    return {program.qualified(o) for o in (*found, *(v for t in tables for v in getattr(t, "values", ())))}


def _may_be_float16(program: Program, dtype: ast.expr) -> bool:
    is_ported = isinstance(dtype, ast.IfExp) and tree.text(dtype.test).startswith(
        f"{tree.operand(dtype.orelse)} =="
    )
    return not is_ported and bool(_dtypes(program, dtype) & _HALF)


def _bfloat16(edit: Editor, dtype: ast.expr) -> str:
    """Only float16 becomes bfloat16. A setting that may be float32 is still read."""
    bfloat16, given = edit.name("torch.bfloat16", dtype), tree.operand(dtype)
    if _dtypes(edit.program, dtype) <= {*_HALF, "torch.bfloat16"}:
        return bfloat16
    edit.require(effects.of(edit.evidence, dtype).only())  # it is written twice
    return f"{bfloat16} if {given} == {edit.name('torch.float16', dtype)} else {given}"


def _without_type(device: ast.expr) -> ast.expr:
    return device.value if isinstance(device, ast.Attribute) and device.attr == "type" else device
