"""`torch.utils.checkpoint` fails on XLA with "module 'torch' has no attribute 'xla'".

It looks for a device module that XLA does not have. torch-xla has its own `checkpoint`, which also stops the
compiler from undoing the recomputation. But that refuses `use_reentrant=False` and keyword arguments, and
gives the weights no gradient when the input needs none. The pasted wrapper makes up for all three:

    -hidden = checkpoint(block, batch, use_reentrant=False)
    +hidden = checkpoint_on_xla(block, batch, use_reentrant=False)

`checkpoint_sequential` is ported in the same way.

The fix is safe: gradients are the same, and activations are still recomputed. It is an offer where the code
calls `torch.autograd.grad`, which cannot pass through torch-xla's checkpoint. A `context_fn` has no port.
"""

from __future__ import annotations

from portnb.rules import Editor, Evidence, Findings, on_error, on_source
from portnb.rules.refusals._shared import is_inside, refused
from portnb.source import tree

MESSAGES = (
    "module 'torch' has no attribute 'xla'",
    "torch has no module of `xla`",
    "XLA currently does not support use_reentrant",
)
SIGN = "The traceback passes through `checkpoint`."
SOURCES = ("https://github.com/aws-neuron/aws-neuron-sdk/issues/1317",)
_STOCK = ("torch.utils.checkpoint.checkpoint", "torch.utils.checkpoint.checkpoint_sequential")
_TITLE = "This checkpoint cannot run on XLA"


@on_source()
def stock_checkpoint(evidence: Evidence) -> Findings:
    program = evidence.program
    own = program.calls("torch_xla.utils.checkpoint.checkpoint")
    unsupported = [c.func for c in own if tree.constant(tree.argument(c, None, "use_reentrant")) is False]
    for node in refused(evidence, [*program.references(*_STOCK), *unsupported], "AttributeError"):
        call = tree.call_of(node)
        if is_inside(node, "checkpoint_on_xla") or (call and tree.keyword(call, "context_fn")):
            continue
        edit, name = Editor(evidence), program.qualified(node).rpartition(".")[2]
        edit.replace(node, edit.recipe(f"checkpointing.{name}_on_xla", node))
        reason = (
            "refuses `use_reentrant=False`"
            if node in unsupported
            else "looks for `torch.xla`, which does not exist"
        )
        summary = "Use torch-xla's checkpoint, in a wrapper that keeps every gradient."
        risk = "`torch.autograd.grad` cannot pass through torch-xla's checkpoint; only `backward()` can."
        fix = edit.offer(summary, risk) if program.calls("torch.autograd.grad") else edit.fix(summary)
        yield evidence.finding(node, _TITLE, f"`{tree.brief(node)}` {reason}.", fix)


@on_error("|".join(MESSAGES), phase="explanation")
def still_refused(evidence: Evidence) -> Findings:
    if not any(".utils.checkpoint." in name for name, _ in evidence.library_calls()):
        return
    node = evidence.site.node
    cause = (
        f"`{tree.brief(node)}` reaches `torch.utils.checkpoint`, which does not know XLA. Turn gradient "
        "checkpointing off, or have it use `torch_xla.utils.checkpoint.checkpoint`."
    )
    yield from list(stock_checkpoint(evidence)) or [evidence.finding(node, _TITLE, cause)]
