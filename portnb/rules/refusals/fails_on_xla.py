"""A call into torch fails on XLA tensors, and no other rule knows why.

portnb tries that one call on CPU copies of its arguments, if it changes nothing. If it fails there too, the fault is
not the device's. If it works, XLA lacks it: the finding names the op with its shapes and dtypes, and gives a few lines
for a bug report.

    -values = torch.linalg.eigvals(matrix)
    +values = on_cpu(torch.linalg.eigvals, matrix)

The fix is only offered, since each step then stops to copy tensors to the host and back.
"""

from __future__ import annotations

import ast
import re
from typing import Any

from portnb.facts import effects
from portnb.facts.evidence import message_of
from portnb.fixes import host_call
from portnb.live import objects
from portnb.rules import MISSING, Editor, Evidence, Findings, on_error
from portnb.source import tree
from portnb.targets import xla

MESSAGES = ()
_ERRORS = r"^(Runtime|NotImplemented|Index|Value|Type)Error"
_LARGEST = 1 << 26  # elements
_NOT_AN_OP = re.compile(r"backward|grad|to|cpu|cuda|numpy|item|tolist|type|save|load")


def _call(evidence: Evidence, node: ast.AST) -> tuple[str, list[Any], dict[str, Any]] | None:
    """The dotted name and the arguments of a call that only computes."""
    if not isinstance(node, ast.Call) or tree.unpacks_arguments(node) or tree.unpacks_keywords(node):
        return None
    name, given = evidence.program.called(node), list(node.args)
    if not name and tree.method_name(node) and objects.is_tensor(evidence.value(tree.receiver(node))):
        name, given = f"torch.Tensor.{tree.method_name(node)}", [tree.receiver(node), *given]
    is_op = re.fullmatch(r"torch\.(Tensor\.|nn\.functional\.|linalg\.|fft\.|special\.)?[a-z]\w*[^_]", name)
    if not is_op or _NOT_AN_OP.fullmatch(name.rpartition(".")[2]):
        return None
    values, named = (
        [*map(evidence.value, given)],
        {str(w.arg): evidence.value(w.value) for w in node.keywords},
    )
    is_known = given and not any(value is MISSING for value in (*values, *named.values()))
    own = [effect for effect in effects.of(evidence, node).all if effect.node is node]
    return (name, values, named) if is_known and all(e.kind in ("read", "draw") for e in own) else None


@on_error(_ERRORS, phase="fallback")
def works_on_the_cpu(evidence: Evidence) -> Findings:
    yield from (finding for finding in _tried_on_the_cpu(evidence) if finding.fix)


@on_error(_ERRORS, phase="fallback", on_cpu_too=True)
def fails_on_the_cpu(evidence: Evidence) -> Findings:
    yield from (finding for finding in _tried_on_the_cpu(evidence) if not finding.fix)


def _tried_on_the_cpu(evidence: Evidence) -> Findings:
    node = evidence.site.node
    if (
        not xla.started()
        or re.search(xla.OUT_OF_MEMORY, evidence.message)
        or not (call := _call(evidence, node))
    ):
        return
    name, values, named = call
    tensors = objects.tensors_in([values, named])
    if objects.devices_of(tensors) != {"xla"} or any(map(xla.needs_destroyed, tensors)):
        return
    if sum(tensor.numel() for tensor in tensors) > _LARGEST:
        return
    each, torch = objects.lookup("torch.utils._pytree.tree_map_only"), objects.lookup("torch")
    try:
        copies, named_copies = each(torch.Tensor, objects.copy_to, (values, named))
    except RuntimeError:  # what was to compute them fails, so this call may be innocent
        return
    inputs = ", ".join(objects.describe(tensor).partition(" on ")[0] for tensor in tensors[:6])
    try:
        with torch.random.fork_rng(devices=[]):
            objects.lookup(name)(*copies, **named_copies)
    except Exception as error:
        cause = f"`{tree.brief(node)}` fails on CPU copies of {inputs} too: {message_of(error).splitlines()[0][:200]}"
        yield evidence.finding(node, "The fault is not the device's", cause)
        return
    made = each(
        torch.Tensor,
        lambda t: _Code(f"torch.ones({list(t.shape)}, dtype={t.dtype}).to('xla')"),
        (values, named),
    )
    arguments = [*map(repr, made[0]), *(f"{key}={value!r}" for key, value in made[1].items())]
    cause = (
        f"`{name}` works on the CPU for {inputs}, and fails on XLA. For a report to torch-xla: "
        f"`import torch, torch_xla; {name}({', '.join(arguments)[:400]})`"
    )
    assert isinstance(node, ast.Call)
    host_call.on_cpu(edit := Editor(evidence), node)
    fix = edit.offer(
        "Run this call on the CPU.", "Each step then waits while tensors go to the host and back."
    )
    yield evidence.finding(node, "XLA lacks this op", cause, fix)


class _Code(str):
    __repr__ = str.__str__
