"""safetensors cannot write XLA tensors, so `save_pretrained` fails when the training is over.

It raises "Attempted to access the data pointer on an invalid python storage", and so do `push_to_hub` and all
else that saves through it, in transformers, peft, diffusers and sentence-transformers.

    -model.save_pretrained("tuned")
    +with weights_on_cpu(model):
    +    model.save_pretrained("tuned")
    -save_file(tensors, "tensors.safetensors")
    +save_file(to_cpu(tensors), "tensors.safetensors")

Hugging Face's Trainer copies its weights itself. That of sentence-transformers then writes a checkpoint which
its library cannot load, so it is made to save as it does on a GPU. So is Lightning, whose writer for XLA fails on a
class among the hyperparameters.

The fix is safe: the files hold the same values and ties, and the model and its optimizer stay on the device.
"""

from __future__ import annotations

import ast
import re

from portnb.facts import library_objects, placement
from portnb.fixes import wrapping
from portnb.live import objects
from portnb.model import Finding
from portnb.rules import MISSING, Editor, Evidence, Findings, on_reach, on_source
from portnb.source import flow, pasting, tree
from portnb.source.program import Program

MESSAGES = (
    "Attempted to access the data pointer on an invalid python storage",
    "'mappingproxy' object does not support item assignment",
)
SOURCES = ("https://github.com/huggingface/transformers/issues/29608",)
_METHODS = ("save_pretrained", "push_to_hub", "save", "save_lora_adapter")
_FUNCTIONS = {  # with the name of the first parameter
    "safetensors.torch.save_file": "tensors",
    "safetensors.torch.save": "tensors",
    "safetensors.torch.save_model": "model",
    "huggingface_hub.save_torch_state_dict": "state_dict",
    "huggingface_hub.save_torch_model": "model",
    "timm.models.save_for_hf": "model",
    "timm.models.push_to_hf_hub": "model",
}
_WITH_WEIGHTS = {"model", "encoder", "pipeline", "diffusion"}
_NO_WEIGHTS = re.compile(r"(?i)tok|process|extractor|config|sched|data|trainer|card")


def _saves(program: Program) -> list[ast.Call]:
    methods = [
        c for c in program.methods(*_METHODS) if not program.called(c) and not flow.callees(program, c)
    ]
    return [call for call in (*methods, *program.calls(*_FUNCTIONS)) if not pasting.is_pasted(call)]


def _saved(program: Program, call: ast.Call) -> tuple[ast.expr | None, bool]:
    """What a call saves, unless that has been ported, and whether it is tensors and not their model."""
    parameter = _FUNCTIONS.get(program.called(call))
    given = tree.argument(call, 0, parameter) if parameter else tree.argument(call, None, "state_dict")
    contexts = (i for around in tree.ancestors(call) if isinstance(around, ast.With) for i in around.items)
    if any(pasting.name_called(item.context_expr) == "weights_on_cpu" for item in contexts):
        return None, False
    if given is None or parameter == "model":
        model = given or (None if parameter else tree.receiver(call))
        return None if model and placement.copies_to_cpu(program, model) else model, False
    is_copy = any(placement.copies_to_cpu(program, part) for part in (given, *flow.origins(program, given)))
    return None if is_copy else given, True


@on_source()
def before_training(evidence: Evidence) -> Findings:
    program = evidence.program
    for call in _saves(program):
        saved, is_tensors = _saved(program, call)
        if saved is None or program.has_run(call) or not library_objects.reaches_xla(evidence):
            continue
        kinds = library_objects.of(evidence, saved)
        if not (program.called(call) or is_tensors or kinds & _WITH_WEIGHTS):
            is_made = any(map(program.called, library_objects.origins(program, saved)))  # by another library
            is_known = kinds or is_made or evidence.value(saved) is not MISSING
            if is_known or tree.method_name(call) == "save" or _NO_WEIGHTS.search(tree.last_name(saved)):
                continue
        managers = library_objects.constructions(evidence, "trainer", "accelerator")
        is_moved = any(tree.function_of(call) or program.order(m) < program.order(call) for m in managers)
        if is_moved or placement.on_device(evidence, saved).value:
            yield _finding(evidence, call, saved, is_tensors)


@on_reach(_saves, times=8)
def about_to_save(evidence: Evidence, call: ast.Call) -> Findings:
    saved, is_tensors = _saved(evidence.program, call)
    if saved is None:
        return
    value = evidence.value(saved)
    kind = library_objects.of_value(value)
    if tree.method_name(call) == "save" and not evidence.program.called(call) and kind != "encoder":
        return
    if value is MISSING:  # the result of a call, such as `model.merge_and_unload()`
        is_on_xla = placement.on_device(evidence, saved).value
    else:
        is_on_xla = "xla" in objects.devices_of(vars(value) if kind in ("pipeline", "diffusion") else value)
    if is_on_xla:
        yield _finding(evidence, call, saved, is_tensors)


@on_source()
def checkpoints_of_an_encoder(evidence: Evidence) -> Findings:
    recipe = "libraries.with_own_checkpoints"
    for call in library_objects.constructions(evidence, "trainer"):
        is_encoders = any("sentence_transformers." in c for c in library_objects.lineage(evidence, call.func))
        if is_encoders and not wrapping.is_wrapped(call, recipe) and library_objects.reaches_xla(evidence):
            live = wrapping.wrap(edit := Editor(evidence), call, recipe)
            cause = (
                f"On XLA `{tree.brief(call)}` saves bare weights, which sentence-transformers cannot load."
            )
            fix = edit.fix("Save the whole model, from CPU copies.", live=live)
            yield evidence.finding(call, "The checkpoints would not open", cause, fix)


@on_reach(lambda program: program.methods("fit") if library_objects.are_used(program) else [], times=2)
def class_among_hyperparameters(evidence: Evidence, call: ast.Call) -> Findings:
    trainer, model = map(evidence.value, (tree.receiver(call), tree.argument(call, 0, "model")))
    if library_objects.of_value(trainer) != "lightning" or "XLA" not in type(trainer.strategy).__name__:
        return
    classes = [name for name, value in getattr(model, "hparams", {}).items() if isinstance(value, type)]
    if classes and not tree.cell_of(call).has_code("use_plain_checkpoints"):
        edit = Editor(evidence)
        recipe = edit.recipe("libraries.use_plain_checkpoints", call)
        edit.before(call, f"{recipe}({tree.text(tree.receiver(call))})")
        cause = f"The hyperparameter `{classes[0]}` is a class, which Lightning cannot put in a checkpoint on XLA."
        yield evidence.finding(call, "The save would fail", cause, edit.fix("Save CPU copies with torch."))


def _finding(evidence: Evidence, call: ast.Call, saved: ast.expr, is_tensors: bool) -> Finding:
    edit, statement = Editor(evidence), tree.statement_of(call)
    is_path = not any(isinstance(node, ast.Call) for node in ast.walk(saved))
    is_direct = tree.enclosing(call, (ast.stmt, ast.Lambda, *tree.COMPREHENSIONS)) is statement
    if is_tensors:
        edit.wrap(saved, f"{edit.recipe('placement.to_cpu', call)}(", ")")
    elif is_direct and not tree.blocks(statement) and (is_path or tree.parent(call) is statement):
        opening = f"with {edit.recipe('libraries.weights_on_cpu', call)}({tree.text(saved)})"
        if is_path:
            edit.nest([statement], f"{opening}:")
        else:
            name, (start, end), text = edit.fresh("saved", call), tree.span(saved), tree.cell_of(call).text
            inner = text[tree.span(statement)[0] : start] + name + text[end : tree.span(statement)[1]]
            edit.replace(statement, f"{opening} as {name}:\n    {inner}")
    else:
        edit.wrap(saved, f"{edit.recipe('placement.to_cpu', call)}(", ")")  # a copy of the whole model
    cause = f"`{tree.brief(call)}` gives XLA tensors to safetensors, which cannot read them."
    return evidence.finding(call, "The save would fail", cause, edit.fix("Save CPU copies."))
