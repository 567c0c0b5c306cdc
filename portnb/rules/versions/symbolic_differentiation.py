"""TorchScript's own differentiator meets an op that it has no formula for.

"differentiation of aten::X is not supported" does not come from autograd. It comes from the symbolic
differentiator, which works on a traced graph and knows a short, fixed list of ops. The first torch_xla API
traced the model and its loss together and sent them there, so the loss was the usual victim, and another loss
does not help. Ordinary autograd has the derivative, on XLA too:

    -gradient_graph = torch._C._jit_differentiate(traced.graph)
    +traced(inputs, target).backward()

There is no automatic fix for a direct call, since a graph and a gradient are different things. `first-api`
ports code that got here through `XlaModel` or `XlaModule`.
"""

from __future__ import annotations

import re

from portnb.rules import Evidence, Findings, on_error
from portnb.source import tree

SOURCES = ("https://github.com/pytorch/xla/blob/a4b3d27871/torch_xla_py/xla_model.py",)
_MESSAGE = r"differentiation of (\w+::\w+) is not supported"


@on_error(_MESSAGE, needs="torch")
def unsupported_op(evidence: Evidence) -> Findings:
    op, node = re.findall(_MESSAGE, evidence.message)[0], evidence.site.node
    cause = (
        f"`{tree.brief(node)}` gives a traced graph to TorchScript's symbolic differentiator, which knows "
        f"only a fixed list of ops, and `{op}` is not on it. "
        + ("Another loss does not help. " if "loss" in op or "entropy" in op else "")
        + "Ordinary autograd has no such list: call the function, traced or not, and then `backward()` on "
        "its result. That is also how today's torch-xla trains."
    )
    yield evidence.finding(node, f"TorchScript cannot differentiate `{op}`", cause)
