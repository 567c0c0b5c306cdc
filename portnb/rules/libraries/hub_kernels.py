"""A Hugging Face model looks for fused kernels for its device, and fails because XLA is not on the list.

Recent versions of `transformers` swap some layers for kernels from the Hub unless they are told not to. They
look again whenever `train()` or `eval()` changes the mode, so the error comes long after the model was loaded.

    -model = AutoModel.from_pretrained(name)
    +model = AutoModel.from_pretrained(name, use_kernels=False)

The fix is safe: the model keeps the plain torch layers that those kernels stand in for, and XLA fuses them itself.
"""

from __future__ import annotations

import ast
import sys
from functools import partial
from typing import Any

from portnb.facts import library_objects
from portnb.live import objects
from portnb.model import Finding
from portnb.rules import Editor, Evidence, Findings, on_error, on_reach
from portnb.source import tree

SOURCES = ("https://github.com/huggingface/kernels",)


@on_error(r"Unsupported device type 'xla'\. Supported device types")
def failed_search(evidence: Evidence) -> Findings:
    if any(name.startswith("kernels.") for name, _ in evidence.library_calls()):
        name, variables = evidence.library_calls()[0]
        sets_mode = name.endswith((".train", ".eval")) and objects.is_module(variables.get("self"))
        yield _finding(evidence, evidence.site.node, len(evidence.stack) - 1 if sets_mode else None)


@on_reach(lambda program: program.methods("train"))
def before_a_trainer_starts(evidence: Evidence, call: ast.Call) -> Findings:
    """A trainer that has failed cannot be started again in place."""
    trainer = evidence.value(tree.receiver(call))
    if objects.is_instance(trainer, "transformers.trainer.Trainer"):
        on_xla = trainer.args.device.type == "xla"
        if on_xla and any(map(_uses_kernels, trainer.model.modules())) and _refuses_xla():
            yield _finding(evidence, call)


def _uses_kernels(layer: Any) -> bool:
    return bool(vars(layer).get("_use_kernels"))


def _refuses_xla() -> bool:
    """Asked of a layer that has no kernel, so that nothing is downloaded."""
    kernels = sys.modules["kernels"]
    try:
        kernels.kernelize(objects.lookup("torch.nn.Identity")(), mode=kernels.Mode.TRAINING, device="xla")
    except ValueError:
        return True
    return False


def _finding(evidence: Evidence, at: ast.AST, retry: int | None = None) -> Finding:
    edit = Editor(evidence)
    loads = [
        call
        for call in library_objects.constructions(evidence, "model")
        if tree.method_name(call) == "from_pretrained"
        and all(
            name[:5] != "peft." for name in library_objects.lineage(evidence, library_objects.maker(call))
        )
    ]
    for call in loads:
        if tree.constant(tree.argument(call, None, "use_kernels")) is not False:
            edit.set_keyword(call, "use_kernels", "False")
    live = partial(_plain_layers, list(filter(_uses_kernels, evidence.layers())))
    fix = edit.fix("Load it without them.", live=live, retry=retry) if edit.edits else None
    cause = (
        f"`{tree.brief(at)}` has `transformers` look for fused kernels for the model's device, and that "
        "search does not know XLA. `use_kernels=False` keeps the plain layers."
    )
    return evidence.finding(loads[0] if fix else at, "XLA has no Hub kernels", cause, fix)


def _plain_layers(models: list[Any]) -> None:
    """Taking the kernels out is a search too, so the model must pass for one on the CPU meanwhile."""
    for model in models:
        vars(model)["_kernels_device"] = "cpu"
        try:
            model.use_kernels = False
        finally:
            del vars(model)["_kernels_device"]
