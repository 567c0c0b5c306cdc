"""An XLA tensor is handed to NumPy, scikit-learn, pandas or matplotlib.

Those libraries read host memory, so the tensor has to be copied there first.

    -accuracy_score(labels, guesses.numpy())
    +accuracy_score(labels.cpu(), guesses.cpu().numpy())

The operands that need it are found from their live values, also inside lists, tuples and dicts.

The fix is safe: the values are the same.
"""

from __future__ import annotations

import ast

from portnb.live import objects
from portnb.rules import MISSING, Editor, Evidence, Findings, on_error
from portnb.rules.devices import _strays
from portnb.source import tree

_TO_NUMPY = r"can't convert xla\S* device type tensor to numpy"
MESSAGES = (_TO_NUMPY,)
SOURCES = ("https://github.com/keras-team/keras/pull/20042",)


@on_error(
    _TO_NUMPY + r"|unsupported operand type.*'numpy\.\w+' and 'Tensor'|setting an array element with a seq"
)
def to_numpy(evidence: Evidence) -> Findings:
    failed = evidence.site.node
    found = _strays.operands(evidence, failed)
    placed = [o for o in found if "xla" in o.devices and not objects.is_module(o.value)]
    if not placed and tree.method_name(failed) == "numpy":
        placed = [operand for operand in found if operand.value is MISSING]  # a comprehension's variable
    elif not placed and len(found) == 1 and found[0].value is MISSING and "xla" in evidence.message:
        placed = found
    if not placed:
        return
    edit = Editor(evidence)
    for operand in placed:
        tracked = any(tensor.requires_grad for tensor in objects.tensors_in(operand.value))
        suffix = ".detach().cpu()" if tracked else ".cpu()"
        wrapping = _strays.converted(operand.node, operand.value, suffix, edit.fresh("value", failed))
        if wrapping is None:
            edit.wrap(operand.node, f"{edit.recipe('placement.to_cpu', failed)}(", ")")
        elif wrapping[0]:
            edit.wrap(operand.node, *wrapping)
        else:
            edit.append(operand.node, wrapping[1])
    names = " and ".join(f"`{tree.brief(operand.node, 40)}`" for operand in placed)
    reader = tree.brief(failed.func, 40) if isinstance(failed, ast.Call) else "numpy"
    reader = ".numpy()" if tree.method_name(failed) == "numpy" else reader
    cause = (
        f"{names} {'is' if len(placed) == 1 else 'are'} on XLA, and `{reader}` reads only the CPU's memory."
    )
    yield evidence.finding(failed, "NumPy cannot read the device", cause, edit.fix("Copy to the CPU first."))
