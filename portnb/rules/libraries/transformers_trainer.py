"""The Hugging Face Trainer has settings, and a default optimizer, that only a GPU serves.

The Trainer finds XLA, moves the model and the batches and ends each step itself, so portnb changes only its
settings. The same holds for its subclasses: your own, and those of trl and sentence-transformers.

    -args = TrainingArguments("out", fp16=True)
    -trainer = Trainer(model, args)
    +args = with_float32_weights(TrainingArguments("out", fp16=True, optim="adamw_torch"))
    +trainer = with_xla_autocast(Trainer(model, args))

The default optimizer is fused, which torch refuses for XLA tensors. On a TPU `fp16` is refused too, and `bf16`
narrows the weights, so that most never move. Both become XLA's autocast. `tf32` and `torch_compile` with its
default backend are switched off. A model that the Trainer's own move would part from its ties, its optimizer or another
holder of its parameters is moved first, and evaluation gathers its results on the CPU. `use_cpu=True` stays.

The fix is safe: results change only by the mixed-precision type. An 8-bit or paged optimizer has no equal on XLA,
so AdamW in its place is only offered.
"""

from __future__ import annotations

import ast
import re
from functools import partial
from typing import Any

from portnb.facts import library_objects
from portnb.fixes import module_move, wrapping
from portnb.live import moves, objects
from portnb.model import Finding, Undo
from portnb.rules import MISSING, Editor, Evidence, Findings, on_reach, on_source
from portnb.rules.libraries import _settings
from portnb.source import flow, tree

MESSAGES = ("--tf32 requires Ampere", "`fused=True` requires all the params")
SIGN = "The error comes from inside `transformers`."
_TITLE = "The Trainer is set up for a GPU"
_GPU_ONLY = ("fp16_full_eval", "tf32", "torch_compile", "use_liger_kernel")
_FUSED = ("adamw_torch_fused", "adamw_apex_fused", "adamw_torch_npu_fused")
_QUANTIZED = re.compile(r"(?=.*adamw).*(bnb|[48]bit|paged)")
_GATHERING = "eval_accumulation_steps"
_FLOAT32 = "libraries.with_float32_weights"
_STATE = "Plain AdamW takes other steps, and 8 bytes of state for each trained weight, not 2."


@on_source(phase="placement")
def training_arguments(evidence: Evidence) -> Findings:
    for call in library_objects.constructions(evidence, "arguments"):
        if _is_for_xla(evidence, call):
            yield from _settings_of(evidence, call)
            if _is_mixed(evidence, call) and not wrapping.is_wrapped(call, _FLOAT32):
                live = wrapping.wrap(edit := Editor(evidence), call, _FLOAT32)
                yield _narrows(evidence, call, edit, live)
    for call in library_objects.constructions(evidence, "trainer"):
        given = _arguments(evidence, call)
        made = library_objects.origins(evidence.program, given) if given else []
        if any(isinstance(o, ast.Call) and wrapping.is_wrapped(o, _FLOAT32) for o in made):
            yield from _autocast(evidence, call)
        elif not (given or tree.unpacks_keywords(call) or tree.unpacks_arguments(call)):
            yield from _with_arguments(evidence, call)


@on_source(phase="reads")
def gathered_predictions(evidence: Evidence) -> Findings:
    program, trainers = evidence.program, library_objects.constructions(evidence, "trainer")
    if not (program.methods("predict", "evaluate") or any(tree.keyword(c, "eval_dataset") for c in trainers)):
        return
    for call in library_objects.constructions(evidence, "arguments"):
        if not (tree.keyword(call, _GATHERING) or tree.unpacks_keywords(call)) and _is_for_xla(
            evidence, call
        ):
            made = wrapping.made(evidence, call)
            live = None if made is MISSING else partial(_update, made, {_GATHERING: 1})
            fix = _settings.change(evidence, call, {_GATHERING: "1"}).fix("Join them on the CPU.", live=live)
            cause = (
                "The Trainer joins the batches' results on the device, and each new length is a new graph."
            )
            yield evidence.finding(call, "Evaluation would compile for each batch", cause, fix)


def _is_for_xla(evidence: Evidence, call: ast.Call) -> bool:
    on_cpu = any(_settings.possible(evidence, call, "use_cpu"))
    return not on_cpu and not flow.is_guarded(evidence.program, call, "ValueError")


def _is_mixed(evidence: Evidence, call: ast.Call) -> bool:
    """trl turns `bf16` on by default. A flag that the source does not settle may be on."""
    by_default = any(name.startswith("trl.") for name in library_objects.lineage(evidence, call.func))
    flags = [tree.argument(call, None, name) for name in ("fp16", "bf16")]
    is_on = any(flag and evidence.known_value(flag) not in (False, None) for flag in flags)
    return is_on or (by_default and not flags[1])


def _arguments(evidence: Evidence, trainer: ast.Call) -> ast.expr | None:
    second = tree.argument(trainer, 1, "args")
    named = (a for a in trainer.args if "arguments" in library_objects.of(evidence, a))
    return tree.argument(trainer, None, "args") or next(named, second)


def _narrows(evidence: Evidence, at: ast.expr, edit: Editor, live: Any = None) -> Finding:
    cause = (
        f"`{tree.brief(at)}` asks for mixed precision. On a TPU Accelerate refuses `fp16`, and for `bf16` it "
        "narrows the weights, so that most never move."
    )
    fix = edit.fix("Keep the weights in float32.", live=live)
    return evidence.finding(at, "Mixed precision is set up for a GPU", cause, fix)


def _autocast(evidence: Evidence, trainer: ast.Call) -> Findings:
    if not wrapping.is_wrapped(trainer, _settings.AUTOCAST):
        live = wrapping.wrap(edit := Editor(evidence), trainer, _settings.AUTOCAST)
        cause = f"`{tree.brief(trainer)}` would compute in float32, which takes more memory than on a GPU."
        fix = edit.fix("Use XLA's autocast, in bfloat16.", live=live)
        yield evidence.finding(trainer, "Mixed precision would be lost", cause, fix)


def _with_arguments(evidence: Evidence, trainer: ast.Call) -> Findings:
    """Spells out the arguments that a Trainer makes for itself, so that they can be ported."""
    edit, stock = Editor(evidence), evidence.program.called(trainer)
    package, name = stock.partition(".")[0], stock.rpartition(".")[2].removesuffix("Trainer")
    if package in ("transformers", "trl", "sentence_transformers") and not evidence.program.has_run(trainer):
        kind = edit.name(f"{package}.{name}{'Config' if package == 'trl' else 'TrainingArguments'}", trainer)
        folder = "" if package == "trl" else '"tmp_trainer", '
        edit.add_argument(trainer, f'args={kind}({folder}optim="adamw_torch")')
        cause = f"`{tree.brief(trainer)}` takes the default optimizer, a fused one that XLA cannot serve."
        yield evidence.finding(trainer, _TITLE, cause, edit.fix("Use plain AdamW."))


def _settings_of(evidence: Evidence, call: ast.Call) -> Findings:
    values: dict[str, Any] = {
        name: False for name in _GPU_ONLY if any(_settings.possible(evidence, call, name))
    }
    if tree.keyword(call, "torch_compile_backend"):
        values.pop("torch_compile", None)
    optimizers = _settings.possible(evidence, call, "optim")
    # A class of the user's may have a default of its own, which the live arguments will show.
    is_open = tree.keyword(call, "optim") or tree.unpacks_keywords(call) or not evidence.program.called(call)
    if not is_open or any(name in _FUSED for name in optimizers):
        values["optim"] = "adamw_torch"
    if any(_QUANTIZED.match(str(name)) for name in optimizers):
        yield _changed(evidence, call, {"optim": "adamw_torch"}, _STATE)
    if values:
        yield _changed(evidence, call, values)


def _changed(evidence: Evidence, call: ast.Call, values: dict[str, Any], risk: str = "") -> Finding:
    settings = {name: f'"{value}"' if value else "False" for name, value in values.items()}
    edit, summary = _settings.change(evidence, call, settings), f"Set {_settings.listed(settings)}."
    made = wrapping.made(evidence, call)
    live = None if made is MISSING else partial(_update, made, values)
    fix = edit.offer(summary, risk, live=live) if risk else edit.fix(summary, live=live)
    faults = [f"`{name}`" if name != "optim" else "the optimizer" for name in values]
    cause = f"In `{tree.brief(call)}`, XLA cannot serve {', '.join(faults)}."
    cause += " The default one is fused." if "optim" in values and not tree.keyword(call, "optim") else ""
    return evidence.finding(call, "The optimizer needs a GPU" if risk else _TITLE, cause, fix)


def _update(arguments: Any, values: dict[str, Any]) -> Undo:
    """Also sets what the arguments worked out from these when they were made."""
    values = dict(values)
    if "optim" in values:
        values["optim"] = type(arguments.optim)(values["optim"])
    if "torch_compile" in values:
        values["torch_compile_backend"] = None
    return moves.together([moves.Variable.attribute(arguments, name).set(v) for name, v in values.items()])


def _may_build(program: Any) -> list[ast.Call]:
    return [call for call in _settings.calls(program) if len(tree.arguments(call)) > 1]


@on_reach(_may_build)
def live_arguments(evidence: Evidence, call: ast.Call) -> Findings:
    """For settings that the source does not show: from a dict, a file, a parser or a subclass's defaults."""
    given = _arguments(evidence, call) if library_objects.made_by(evidence, call) == "trainer" else None
    arguments = evidence.value(given)
    if given is None or library_objects.of_value(arguments) != "arguments" or arguments.device.type != "xla":
        return
    optimizer = str(getattr(arguments.optim, "value", arguments.optim))
    is_quantized = _QUANTIZED.match(optimizer) and f"{optimizer}" not in "".join(
        c.text for c in evidence.program.cells
    )
    if optimizer in _FUSED or is_quantized:
        edit, summary = Editor(evidence), "Use plain AdamW."
        edit.before(call, f'{tree.text(given)}.optim = "adamw_torch"')
        cause = f"`{tree.brief(given)}` asks for the optimizer `{optimizer}`, which XLA cannot serve."
        fix = edit.offer(summary, _STATE) if is_quantized else edit.fix(summary)
        yield evidence.finding(call, _TITLE, cause, fix)
    if (arguments.fp16 or arguments.bf16) and not wrapping.is_wrapped(call, _settings.AUTOCAST):
        wrapping.wrap(edit := Editor(evidence), given, _FLOAT32)
        wrapping.wrap(edit, call, _settings.AUTOCAST)
        yield _narrows(evidence, given, edit)


@on_reach(_may_build)
def moved_by_the_trainer(evidence: Evidence, call: ast.Call) -> Findings:
    given = tree.argument(call, 0, "model") if library_objects.made_by(evidence, call) == "trainer" else None
    model = evidence.value(given)
    if given is None or not objects.is_module(model) or objects.devices_of(model) != {"cpu"}:
        return
    losses = module_move.losses(evidence, model, restored=partial(module_move.is_declared, model))
    losses += ["those of its optimizer"] * bool(tree.keyword(call, "optimizers"))
    if losses and library_objects.reaches_xla(evidence):
        edit = Editor(evidence)
        edit.name("torch_xla.device", call)
        edit.wrap(given, f"{edit.recipe('placement.move_in_place', call)}(", ', "xla")')
        cause = f"The Trainer's move makes new parameters for `{tree.brief(given)}`, and leaves behind {losses[0]}."
        fix = edit.fix("Move the parameters in place first.")
        yield evidence.finding(call, "The move leaves the old parameters in use", cause, fix)
