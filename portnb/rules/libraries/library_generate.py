"""Hugging Face's `generate` compiles about three graphs for every token.

Its cache and its list of tokens grow, and it reads values between the steps. The pasted function gives it a cache of
fixed size, keeps the tokens, the logits and the sampling on the host, and runs only the forward pass on the device.

    -tokens = model.generate(**inputs, max_new_tokens=64)
    +tokens = generate_on_xla(model, **inputs, max_new_tokens=64)

A pipeline, or a `Seq2SeqTrainer` that predicts, has its model's method replaced by that function. Each new length of
prompt still compiles two graphs. A model that has no static cache compiles one for each token, and so does
`return_dict_in_generate`, which hands the cache out.

The fix is safe: the tokens are the CPU's, and sampling draws from the CPU's random stream.
"""

from __future__ import annotations

import ast
import re
from typing import Any

from portnb.facts import library_objects
from portnb.live import objects
from portnb.rules import Editor, Evidence, Findings, on_reach
from portnb.rules.libraries import _settings
from portnb.source import pasting, tree

SOURCES = ("https://huggingface.co/docs/transformers/kv_cache",)
_RECIPE = "generation.generate_on_xla"


def _generates_on_xla(model: Any) -> bool:
    if not objects.is_module(model):
        return False
    if (own := vars(model).get("generate")) and not pasting.is_pasted_function(getattr(own, "func", None)):
        return False
    owner = next((kind for kind in type(model).__mro__ if "generate" in vars(kind)), object)
    is_stock = owner.__module__.startswith(("transformers.generation.", "peft."))
    return is_stock and objects.devices_of(model) == {"xla"}


@on_reach(_settings.calls, times=2)
def generate(evidence: Evidence, call: ast.Call) -> Findings:
    edit, owner = Editor(evidence), tree.receiver(call) if tree.method_name(call) else call.func
    value = evidence.value(owner)
    if pasting.is_pasted(call):
        return
    if tree.method_name(call) == "generate" and _generates_on_xla(value):
        edit.replace_callee(call, edit.recipe(_RECIPE, call))
    else:
        kind = library_objects.of_value(value)
        predicts = kind == "trainer" and getattr(value.args, "predict_with_generate", False)
        runs = predicts or (kind == "pipeline" and owner is call.func)
        if not (runs and _generates_on_xla(value.model)):
            return
        model, partial = f"{tree.text(owner)}.model", edit.name("functools.partial", call)
        is_set = "generate" in vars(value.model)
        setting = re.escape(f"{model}.generate = ")
        if (is_set and evidence.program.mentioning(setting)) or tree.cell_of(call).has_code(setting):
            return
        edit.before(call, f"{model}.generate = {partial}({edit.recipe(_RECIPE, call)}, {model})")
    cause = f"In `{tree.brief(call)}`, `generate` lengthens its cache and its tokens, so each token is a new graph."
    yield evidence.finding(call, "Each new token compiles anew", cause, edit.fix("Generate at fixed shapes."))
