"""A model is set up for bitsandbytes, flash-attn or xformers, whose kernels exist only for CUDA.

    -model = AutoModelForCausalLM.from_pretrained(name, quantization_config=four_bits)
    +model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)

| in place of | portnb offers | which costs |
| --- | --- | --- |
| 4-bit or 8-bit weights | bfloat16 | 2 bytes a weight: 4 or 2 times the memory |
| an 8-bit or paged optimizer | torch's own | 8 bytes of state for each trained weight, not 2 |
| flash-attn, xformers | torch's attention | a matrix of length by length, for each head |

The fix is unsafe, and so only offered: the model may no longer fit, and without quantization its results differ.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from portnb.facts import library_objects
from portnb.rules import Editor, Evidence, Findings, on_source
from portnb.rules.libraries import _settings
from portnb.source import flow, tree

MESSAGES = (
    r"quantization requires (the latest version of )?bitsandbytes",
    r"FlashAttention\d has been toggled on",
)
_ATTENTION = (
    "Attention then holds a matrix of length by length for each head, so long sequences take more memory."
)
_OPTIMIZER = re.compile(r"bitsandbytes\.optim\.(?:Paged)?(AdamW|Adam)(?:8bit|32bit)?")
Offer = tuple[ast.AST, Editor, str, str]  # with the summary and the cost


@on_source(phase="placement")
def needs_cuda(evidence: Evidence) -> Findings:
    for node, edit, summary, cost in (*_loads(evidence), *_calls(evidence)):
        if not evidence.program.has_run(node) and not flow.is_guarded(evidence.program, node, "ImportError"):
            cause = f"`{tree.brief(node)}` needs kernels that exist only for CUDA."
            yield evidence.finding(node, "A TPU cannot run this library", cause, edit.offer(summary, cost))


def _loads(evidence: Evidence) -> Iterator[Offer]:
    program = evidence.program
    for call in library_objects.constructions(evidence, "model"):
        if any("flash" in str(name) for name in _settings.possible(evidence, call, "attn_implementation")):
            edit = _settings.change(evidence, call, {"attn_implementation": '"sdpa"'})
            yield (
                tree.keyword(call, "attn_implementation") or call,
                edit,
                "Use torch's attention.",
                _ATTENTION,
            )
        for word in call.keywords:
            made = [
                o
                for o in flow.origins(program, word.value)
                if program.called(o).endswith("BitsAndBytesConfig")
            ]
            is_flag = (
                word.arg in ("load_in_4bit", "load_in_8bit") and evidence.known_value(word.value) is True
            )
            if made or is_flag:
                edit = Editor(evidence)
                dtype = edit.name("torch.bfloat16", call)
                if given := tree.keyword(call, "dtype") or tree.keyword(call, "torch_dtype"):
                    edit.replace(given.value, dtype)
                    edit.replace(word, "quantization_config=None")
                else:
                    edit.replace(word, f"dtype={dtype}")
                times = 4 if any("4bit" in tree.text(node) for node in (word, *made)) else 2
                cost = f"Each billion weights then take 2 GB, about {times} times as much, and are not quantized."
                yield word, edit, "Load the weights in bfloat16.", cost


def _calls(evidence: Evidence) -> Iterator[Offer]:
    program = evidence.program
    for call in program.methods("enable_xformers_memory_efficient_attention"):
        if isinstance(statement := tree.parent(call), ast.Expr):
            (edit := Editor(evidence)).remove(statement)
            yield call, edit, "Use torch's attention.", _ATTENTION
    for node in program.nodes(ast.Attribute, ast.Name) if program.mentioning("bitsandbytes") else ():
        if match := _OPTIMIZER.fullmatch(program.qualified(node)):
            edit = Editor(evidence)
            edit.replace(node, edit.name(f"torch.optim.{match[1]}", node))
            cost = "Its state takes 8 bytes for each trained weight, not 2, and its steps are not quantized."
            yield node, edit, f"Use torch's {match[1]}.", cost
