"""A Hugging Face model looks for fused kernels for its device, and fails because XLA is not on the list.

Recent versions of `transformers` swap some layers for kernels from the Hub unless they are told not to. They
look again whenever `train()` or `eval()` changes the mode, so the error comes long after the model was loaded.

    -model = AutoModel.from_pretrained(name)
    +model = AutoModel.from_pretrained(name, use_kernels=False)

The fix is safe: the model keeps the plain torch layers that those kernels stand in for, and XLA fuses them itself.
"""

from __future__ import annotations

import re
from functools import partial
from typing import Any

from portnb.live import objects
from portnb.rules import Editor, Evidence, Findings, on_error
from portnb.source import tree

SOURCES = ("https://github.com/huggingface/kernels",)
_NO_MODEL = re.compile(r"(?i)tokenizer|config|processor|extractor|scheduler|pipeline|embedding")


@on_error(r"Unsupported device type 'xla'\. Supported device types")
def hub_kernels(evidence: Evidence) -> Findings:
    if not any(name.startswith("kernels.") for name, _ in evidence.library_calls()):
        return
    edit = Editor(evidence)
    loads = evidence.program.methods("from_pretrained")
    loads = [call for call in loads if not _NO_MODEL.search(tree.text(call.func))]
    for call in loads:
        if tree.constant(tree.argument(call, None, "use_kernels")) is not False:
            edit.set_keyword(call, "use_kernels", "False")
    models = [layer for layer in evidence.layers() if vars(layer).get("_use_kernels")]
    name, variables = evidence.library_calls()[0]
    sets_mode = name.endswith((".train", ".eval")) and objects.is_module(variables.get("self"))  # no trainer
    live, retry = partial(_plain_layers, models), len(evidence.stack) - 1 if sets_mode else None
    fix = edit.safe("Load it without them.", live=live, retry=retry) if edit.edits else None
    cause = (
        f"`{tree.brief(evidence.site.node)}` has `transformers` look for fused kernels for the model's device, "
        "and that search does not know XLA. `use_kernels=False` keeps the plain layers."
    )
    yield evidence.finding(loads[0] if fix else evidence.site.node, "XLA has no Hub kernels", cause, fix)


def _plain_layers(models: list[Any]) -> None:
    """Taking the kernels out is a search too, so the model must pass for one on the CPU meanwhile."""
    for model in models:
        vars(model)["_kernels_device"] = "cpu"
        try:
            model.use_kernels = False
        finally:
            del vars(model)["_kernels_device"]
